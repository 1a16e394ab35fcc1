"""One request to the Messages API: streamed, retried if that can help, and whole or not at all."""

import collections
import concurrent.futures
import contextvars
import functools
import json
import random
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic
import httpx2

from fumehood.orchestrator.model import providers
from fumehood.orchestrator.model.api_errors import Again, NoDisplay, judged
from fumehood.orchestrator.model.prices import KINDS
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import encodable

# Takes how much of the reply's text came before, or None for thinking, and more of it.
OnText = Callable[[int | None, str], None]
_TRIES_UNREACHABLE = 5
_SHOWN_THINKING = {"thinking": {"type": "adaptive", "display": "summarized"}}


class Stopped(Exception):
    """The run was asked to stop."""


def always_thinks(model: str) -> bool:
    """Claude does from version 5 on, and says what it is doing only in its thinking."""
    return bool(re.search(r"claude-[a-z]+-([5-9]|[1-9]\d)\b", model))


@dataclass(frozen=True)
class Response:
    """A whole reply of the model."""

    content: list[Json]
    stop_reason: str
    usage: Json
    stop_details: Json


class Model:
    """Runs that share a Model back off together when the API pushes back on one of them.

    `ready` is one of the SDK's synchronous clients. Without it, one is made from the settings.
    """

    def __init__(self, ready: Any = None) -> None:
        self._ready, self._not_before, self._can_display = ready, 0.0, True

    @functools.cached_property
    def api(self) -> Any:
        """Raises `Failure` if the credentials cannot be read."""
        return providers.connect(self._ready)

    def ask(
        self,
        request: Json,
        stop: threading.Event,
        wasted: Callable[[Json, str], None],
        show: OnText | None = None,
    ) -> Response:
        """`wasted` hears of each failed try, with its tokens.

        `show` is given for a turn of a conversation, which is cached. It gets each new word.
        """
        tries, request = 0, providers.cached(self.api, request) if show else request
        while True:
            while (pause := self._not_before - time.monotonic()) > 0 and not stop.is_set():
                stop.wait(pause + random.uniform(0, 0.25))
            usage: Json = {}
            displays = bool(show and self._can_display and always_thinks(request["model"]))
            try:
                whole = request | _SHOWN_THINKING if displays else request
                return self._stream_or_stop(whole, usage, stop, show or (lambda *_: None))
            except NoDisplay:
                if not displays:
                    raise
                self._can_display = False
            except Stopped:
                if usage:
                    wasted(dict(usage), "stopped")
                raise
            except Again as again:
                tries += 1
                pause = max(again.pause, min(0.5 * 2 ** (tries - 1), 60) * random.uniform(0.8, 1.2))
                if again.shared:
                    self._not_before = max(self._not_before, time.monotonic() + pause)
                wasted(usage, again.why)
                if tries >= again.tries:
                    raise Failure(
                        f"The model API at {self.api.base_url.host} failed {tries} times "
                        f"({again.why}). Check ANTHROPIC_BASE_URL, or resume the run later."
                    ) from None
                stop.wait(pause)

    def _stream_or_stop(
        self, request: Json, usage: Json, stop: threading.Event, show: OnText
    ) -> Response:
        """In a thread, as a read from a silent stream cannot be interrupted."""
        reply: concurrent.futures.Future[Response] = concurrent.futures.Future()

        def work() -> None:
            try:
                reply.set_result(self._stream(request, usage, stop, show))
            except Exception as error:
                reply.set_exception(error)

        if not stop.is_set():
            traced = contextvars.copy_context().run  # so that the SDK's spans are below the turn's
            threading.Thread(target=traced, args=(work,), name="model", daemon=True).start()
        while not concurrent.futures.wait([reply], 0.1).done:
            if stop.is_set():
                raise Stopped
        return reply.result()

    def _stream(self, request: Json, usage: Json, stop: threading.Event, show: OnText) -> Response:
        inputs: dict[int, list[str]] = collections.defaultdict(list)
        message = None
        try:
            with self.api.messages.stream(**request) as stream:
                shown = 0
                for event in stream:
                    if stop.is_set():
                        raise Stopped
                    message = stream.current_message_snapshot
                    usage.update({kind: getattr(message.usage, kind, 0) or 0 for kind in KINDS})
                    if event.type != "content_block_delta":
                        continue
                    if event.delta.type == "input_json_delta":
                        inputs[event.index].append(event.delta.partial_json)
                    elif event.delta.type == "text_delta":
                        show(shown, event.delta.text)
                        shown += len(event.delta.text)
                    elif event.delta.type == "thinking_delta":
                        show(None, event.delta.thinking)
            if message is None or message.stop_reason is None:
                raise Again("the stream ended early")
            if message.stop_reason == "tool_use":
                for parts in inputs.values():  # the SDK would accept a plausible fragment
                    json.loads("".join(parts) or "{}")
        except anthropic.APIStatusError as error:
            raise judged(error, request["model"]) from None
        except anthropic.APIConnectionError:
            raise Again("no connection", _TRIES_UNREACHABLE) from None
        except (httpx2.HTTPError, ValueError, RuntimeError, IndexError) as error:
            if "credentials" in str(error):  # as the client for Bedrock says that it has none
                raise providers.unusable(error) from None
            raise Again("the stream broke") from None
        except (anthropic.AnthropicError, ImportError, TypeError) as error:
            raise providers.unusable(error) from None
        details = message.stop_details.to_dict(warnings=False) if message.stop_details else {}
        return Response(_sendable(message.content), message.stop_reason, usage, details)


def _sendable(blocks: Any) -> list[Json]:
    """The blocks unchanged, less those that the API would refuse to take back."""
    dumped = [block.to_dict(mode="python", exclude_none=True, warnings=False) for block in blocks]
    for block, source in zip(dumped, blocks, strict=True):
        block.pop("parsed_output", None)
        if block["type"] == "tool_use":
            block["input"] = source.input  # with its nulls
    kept = [
        block
        for block in dumped
        if not (block["type"] == "text" and not block["text"].strip())
        and not (block["type"] == "thinking" and not block.get("signature"))
    ]
    while kept and kept[-1]["type"] in ("thinking", "redacted_thinking"):
        kept.pop()  # a turn may not end with one
    return list(json.loads(encodable(json.dumps(kept, ensure_ascii=False))))
