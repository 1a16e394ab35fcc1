"""One request to the Messages API: streamed, retried if that can help, and whole or not at all."""

import collections
import concurrent.futures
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

from fumehood.orchestrator.model.prices import KINDS
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import encodable, one_line

OnText = Callable[[int, str], None]  # takes how much of the reply came before, and more of it
_TRIES = 9  # about two minutes of backoff
_TRIES_UNREACHABLE = 5
_PASSING = ("overloaded_error", "api_error", "rate_limit_error", "timeout_error")


class Stopped(Exception):
    """The run was asked to stop."""


class Unsendable(Exception):
    """The API will not take something in the conversation, such as an image."""


class TooLong(Unsendable):
    """`window` is the model's, if the API named it."""

    def __init__(self, window: int | None) -> None:
        self.window = window


@dataclass(frozen=True)
class Response:
    """A whole reply of the model."""

    content: list[Json]
    stop_reason: str
    usage: Json


class _Again(Exception):
    def __init__(
        self, why: str, tries: int = _TRIES, pause: float = 0, shared: bool = False
    ) -> None:
        self.why, self.tries, self.pause, self.shared = why, tries, pause, shared


class Model:
    """Runs that share a Model back off together when the API pushes back on one of them."""

    def __init__(self, api_key: str | None = None, base_url: str | None = None) -> None:
        # The SDK retries nothing once a stream has begun, so all retries are done here.
        self._api = anthropic.Anthropic(
            api_key=api_key, base_url=base_url, max_retries=0, timeout=300
        )
        self._not_before = 0.0

    def ask(
        self,
        request: Json,
        stop: threading.Event,
        wasted: Callable[[Json, str], None],
        show: OnText,
    ) -> Response:
        """`wasted` hears of each failed try, with its tokens. `show` gets the text as it comes."""
        tries = 0
        while True:
            while (pause := self._not_before - time.monotonic()) > 0 and not stop.is_set():
                stop.wait(pause + random.uniform(0, 0.25))
            usage: Json = {}
            try:
                return self._stream_or_stop(request, usage, stop, show)
            except Stopped:
                if usage:
                    wasted(dict(usage), "stopped")
                raise
            except _Again as again:
                tries += 1
                pause = max(again.pause, min(0.5 * 2 ** (tries - 1), 60) * random.uniform(0.8, 1.2))
                if again.shared:
                    self._not_before = max(self._not_before, time.monotonic() + pause)
                wasted(usage, again.why)
                if tries >= again.tries:
                    raise Failure(
                        f"The model API at {self._api.base_url.host} failed {tries} times "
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
            threading.Thread(target=work, name="model", daemon=True).start()
        while not concurrent.futures.wait([reply], 0.1).done:
            if stop.is_set():
                raise Stopped
        return reply.result()

    def _stream(self, request: Json, usage: Json, stop: threading.Event, show: OnText) -> Response:
        inputs: dict[int, list[str]] = collections.defaultdict(list)
        try:
            with self._api.messages.stream(**request) as stream:
                message, shown = None, 0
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
            if message is None or message.stop_reason is None:
                raise _Again("the stream ended early")
            if message.stop_reason == "tool_use":
                for parts in inputs.values():  # the SDK would accept a plausible fragment
                    json.loads("".join(parts) or "{}")
        except anthropic.APIStatusError as error:
            raise _judged(error, request["model"]) from None
        except anthropic.APIConnectionError:
            raise _Again("no connection", _TRIES_UNREACHABLE) from None
        except (httpx2.HTTPError, ValueError, RuntimeError, IndexError):
            raise _Again("the stream broke") from None
        return Response(_sendable(message.content), message.stop_reason, usage)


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


def _judged(error: anthropic.APIStatusError, model: str) -> Exception:
    body: Any = error.body
    detail = body.get("error") if isinstance(body, dict) else None
    detail = detail if isinstance(detail, dict) else {}
    status, message = error.status_code, one_line(str(detail.get("message", error.message)), 300)
    if (
        status in (408, 409, 429)
        or status >= 500
        or (status == 200 and detail.get("type") in _PASSING)
    ):
        after = error.response.headers.get("retry-after", "")
        pause = min(float(after), 300) if re.fullmatch(r"\d+(\.\d+)?", after) else 0
        shared = status in (429, 529) or detail.get("type") in (
            "overloaded_error",
            "rate_limit_error",
        )
        return _Again(str(detail.get("type", f"HTTP {status}")), pause=pause, shared=shared)
    if status in (401, 403):
        return Failure(f"The model API refused the key ({message}). Check ANTHROPIC_API_KEY.")
    if status == 404:
        return Failure(
            f"The model API does not know {model}. Check --model and ANTHROPIC_BASE_URL."
        )
    if status == 413 or re.search(r"\bimage\b", message):
        return Unsendable(message)
    if re.search(r"too long|context (window|limit)", message):
        window = re.search(r"> (\d+)", message)
        return TooLong(window and int(window[1]))
    return Failure(f"The model API refused the request (HTTP {status}): {message}")
