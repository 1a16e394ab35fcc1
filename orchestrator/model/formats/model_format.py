"""The little that fumehood needs to know of a model API, to stand between it and an agent.

Whatever the API, turns and results come out as content blocks of the Messages API. A request comes
from a sandbox, so a format may raise any of `MALFORMED` for one that has the wrong shape.
"""

import abc
import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from fumehood.orchestrator.api.events import Usage
from fumehood.sandbox.config.settings import Maker
from fumehood.tools.result import Json

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


class ToolOutput(NamedTuple):
    """What an agent tells the model that one of its tools has given."""

    text: str
    is_error: bool = False


class RequestNews(NamedTuple):
    """What a request adds to the conversation, after the model's last reply."""

    # These are keyed by the id that the model gave to each call.
    outputs: dict[str, ToolOutput]
    user_texts: list[str]


class ModelReply(NamedTuple):
    """A reply of the model, or as much of one as has come."""

    # The agent's own record of the conversation has this id.
    id: str
    content: list[Json]
    # This is empty if the reply broke off.
    stop_reason: str
    usage: Usage
    # These are all the pieces of output that a stream has brought, reasoning included.
    streamed: str = ""


class ModelFormat(abc.ABC):
    """Reads the requests and the replies of one API."""

    maker: Maker

    def for_sending(self, request: Json) -> Json:
        """Return a request as it must be sent, so that its reply says what it has cost."""
        return request

    def offers_tools(self, request: Json) -> bool:
        """Return whether a request lets the model call any tool."""
        return bool(request.get("tools"))

    @abc.abstractmethod
    def news_in(self, request: Json) -> RequestNews:
        """Return the results and the user's words that a request ends with."""

    @abc.abstractmethod
    def words_in(self, event: Json) -> str:
        """Return the piece of the model's text that an event of a stream has, or ""."""

    @abc.abstractmethod
    def is_last(self, event: Json) -> bool:
        """Return whether an event ends its stream. An empty one stands for data that is no JSON."""

    @abc.abstractmethod
    def reply_of_stream(self, events: list[Json]) -> ModelReply:
        """Return the reply that the events of a stream add up to."""

    @abc.abstractmethod
    def reply_of(self, body: Json) -> ModelReply:
        """Return the reply in a body that was not streamed."""


def after_the_last(matches: Callable[[Json], bool], items: list[Json]) -> list[Json]:
    """Return the items that follow the last one that `matches`, or all of them if none does."""
    latest = itertools.takewhile(lambda each: not matches(each), reversed(items))
    return list(latest)[::-1]


def is_assistants(message: Json) -> bool:
    """Return whether a message has the model's role."""
    return bool(message["role"] == "assistant")


def texts_of(content: Any) -> list[str]:
    """Return the pieces of text in a message's content. Any other part is named in brackets."""
    if isinstance(content, str):
        return [content]
    return [str(part.get("text", f"[{part.get('type')}]")) for part in content or ()]


def text_block(words: str) -> Json:
    """Return the content block for some of the model's words."""
    return {"type": "text", "text": words}


def use_block(call_id: str, name: str, arguments: Any) -> Json:
    """Return the content block for a call, whose `arguments` may be the text of their JSON."""
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments or "{}")
        except ValueError:
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else {"input": arguments}
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
