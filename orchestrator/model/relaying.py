"""Sends an agent's own request on to the model's API, with the key that the agent never sees."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import anthropic
import httpx2

from fumehood.orchestrator.model import providers
from fumehood.orchestrator.model.messages_api import ModelClient
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.settings import Maker
from fumehood.tools.result import Failure, Json

_OPENAI_URL = "https://api.openai.com/v1"
_SILENCE_SECONDS = 600
# Only these headers of an agent's are passed on. Others could choose an account or a workspace.
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta", "session-id")
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Unreachable(Exception):
    """The API gave no answer, or broke off in the middle of one."""


@functools.cache
def _openai_client() -> httpx2.Client:
    """Return the client whose connections all requests to OpenAI's API share."""
    return httpx2.Client(timeout=_SILENCE_SECONDS)


@contextlib.contextmanager
def relayed(
    model: ModelClient, maker: Maker, path: str, headers: Mapping[str, str], request: Json
) -> Iterator[httpx2.Response]:
    """Send a request to a `path` of a maker's API, and yield the response with its body unread.

    Raises `Unreachable`, also within the block, and `Failure` if there is no key that works.
    """
    passed = {name: headers[name] for name in _PASSED_HEADERS if name in headers}
    try:
        if maker == "openai":
            response = _send_to_openai(path, passed, request)
        else:
            response = _send_to_anthropic(model, path, passed, request)
        with contextlib.closing(response):
            yield response
    except (httpx2.HTTPError, anthropic.APIConnectionError) as error:
        raise Unreachable(type(error).__name__) from None


def _send_to_openai(path: str, headers: dict[str, str], request: Json) -> httpx2.Response:
    """Send a request to OpenAI's API, or to the address that stands in for it."""
    key = settings.get("OPENAI_API_KEY")
    if not key:
        raise Failure(settings.missing_key("openai"))
    url = (settings.get("OPENAI_BASE_URL") or _OPENAI_URL).rstrip("/") + path.removeprefix("/v1")
    client = _openai_client()
    with_key = headers | {"authorization": f"Bearer {key}"}
    return client.send(
        client.build_request("POST", url, json=request, headers=with_key), stream=True
    )


def _send_to_anthropic(
    model: ModelClient, path: str, headers: dict[str, str], request: Json
) -> httpx2.Response:
    """Send a request through the SDK's client, which knows every kind of credential."""
    if not model.has_credentials:
        raise Failure(settings.missing_key("anthropic"))
    if isinstance(model.api, anthropic.AnthropicBedrock):
        raise Failure("Bedrock streams in a format of its own, which other agents cannot read.")
    options: anthropic.RequestOptions = {"headers": headers, "timeout": _SILENCE_SECONDS}
    try:
        response: httpx2.Response = model.api.post(
            path, body=request, cast_to=httpx2.Response, options=options, stream=True
        )
    except anthropic.APIStatusError as error:
        return error.response
    except anthropic.APIConnectionError:
        raise
    except (anthropic.AnthropicError, ImportError, TypeError) as error:
        raise providers.settings_failure(error) from None
    return response


def without_key(response: httpx2.Response) -> bytes:
    """Return the body of an error, less the key, in case a gateway has quoted the request."""
    body = response.read()
    for name in _KEY_HEADERS:
        if key := response.request.headers.get(name, "").removeprefix("Bearer "):
            body = body.replace(key.encode(), b"[the key]")
    return body
