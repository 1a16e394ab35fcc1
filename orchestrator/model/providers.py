"""Makes the SDK's client for Anthropic's own API or for a cloud's."""

from typing import Any

import anthropic

from fumehood.sandbox.config import settings
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line

_CLOUDS = (anthropic.AnthropicBedrock, anthropic.AnthropicVertex, anthropic.AnthropicFoundry)
_CLIENTS = dict(zip(settings.PROVIDERS, (anthropic.Anthropic, *_CLOUDS), strict=True))
_CACHED = {"cache_control": {"type": "ephemeral"}}


def connect(ready: Any = None) -> Any:
    """The ready client, or one from the settings. Raises `Failure`.

    It retries nothing: the SDK would not once a stream has begun, so the caller does it all.
    """
    if ready is not None:
        return ready.with_options(max_retries=0)
    try:
        return _CLIENTS[settings.provider()](max_retries=0, timeout=300)
    except InvalidInput:
        raise
    except (anthropic.AnthropicError, ValueError) as error:
        raise unusable(error) from None


def keyless(url: str) -> Any:
    """For a server of our own, which must not get the user's key."""
    return anthropic.Anthropic(api_key="no-key-needed", base_url=url)


def unusable(error: Exception) -> Failure:
    return Failure(f"The model's credentials or settings do not work: {one_line(str(error), 400)}")


def cached(api: Any, request: Json) -> Json:
    """The request with its whole conversation marked for the prompt cache."""
    if type(api) is anthropic.Anthropic:
        return request | _CACHED
    *earlier, last = request["messages"]  # a cloud may take the mark only on a block
    blocks = [*last["content"][:-1], last["content"][-1] | _CACHED]
    return request | {"messages": [*earlier, last | {"content": blocks}]}
