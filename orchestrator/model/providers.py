"""Makes the SDK's client for Anthropic's own API or for a cloud's."""

from typing import Any

import anthropic

from fumehood.sandbox.config import settings
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line

_CLOUDS = (anthropic.AnthropicBedrock, anthropic.AnthropicVertex, anthropic.AnthropicFoundry)
_CLIENTS = dict(zip(settings.PROVIDERS, (anthropic.Anthropic, *_CLOUDS), strict=True))
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


def connect(sdk_client: Any = None) -> Any:
    """Return a client of the SDK: a copy of `sdk_client`, or with None one from the settings.

    The client retries nothing: the SDK would not once a stream has begun, so the caller does it
    all. Raises `Failure` if the credentials or settings do not work.
    """
    if sdk_client is not None:
        return sdk_client.with_options(max_retries=0)
    try:
        return _CLIENTS[settings.provider()](max_retries=0, timeout=300)
    except InvalidInput:
        raise
    except (anthropic.AnthropicError, ValueError) as error:
        raise settings_failure(error) from None


def keyless(url: str) -> Any:
    """Return a client of the SDK for a server of our own, which must not get the user's key."""
    return anthropic.Anthropic(api_key="no-key-needed", base_url=url)


def settings_failure(error: Exception) -> Failure:
    """Return the `Failure` to raise for an error of the SDK about its credentials or settings."""
    return Failure(f"The model's credentials or settings do not work: {one_line(str(error), 400)}")


def with_cache_mark(api: Any, request: Json) -> Json:
    """Return a request with its whole conversation marked for the prompt cache.

    Where the mark goes depends on whether the SDK's client `api` is for Anthropic or for a cloud.
    """
    if type(api) is anthropic.Anthropic:
        return request | _CACHE_MARK
    *earlier, last = request["messages"]  # A cloud may take the mark only on a block.
    blocks = [*last["content"][:-1], last["content"][-1] | _CACHE_MARK]
    return request | {"messages": [*earlier, last | {"content": blocks}]}
