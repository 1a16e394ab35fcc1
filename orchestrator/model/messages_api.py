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
from fumehood.orchestrator.model.api_errors import (
    Retryable,
    ThinkingDisplayRefused,
    Unsendable,
    classify,
)
from fumehood.orchestrator.model.formats.anthropic_messages import PIECE_FIELDS
from fumehood.orchestrator.model.stopping import Stopped
from fumehood.orchestrator.model.usage import tokens_in_bytes, usage_of_message
from fumehood.sandbox.config import settings
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import encodable

# Such a function takes an offset in the reply's text, or None for thinking, and the next piece.
OnText = Callable[[int | None, str], None]
_TRIES_UNREACHABLE = 5
_FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 60
_SHOWN_THINKING = {"thinking": {"type": "adaptive", "display": "summarized"}}


def always_thinks(model: str) -> bool:
    """Return whether a model thinks in every reply, as Claude does from version 5 on.

    Such a model says what it is doing only in its thinking.
    """
    return bool(re.search(r"claude-[a-z]+-([5-9]|[1-9]\d)\b", model))


@dataclass(frozen=True)
class Response:
    """A whole reply of the model."""

    content: list[Json]
    stop_reason: str
    usage: Json
    stop_details: Json


class ModelClient:
    """Asks the model. Runs that share one back off together when the API pushes back on any."""

    def __init__(self, sdk_client: Any = None) -> None:
        """Use one of the SDK's synchronous clients, or with None make one from the settings."""
        self._sdk_client = sdk_client
        # No request is sent before this time of the monotonic clock.
        self._not_before = 0.0
        # This turns false once the API has refused to display the model's thinking.
        self._can_display = True

    @property
    def has_credentials(self) -> bool:
        """Return whether there seems to be anything with which to ask Anthropic's API."""
        return self._sdk_client is not None or settings.has_model_key("anthropic")

    @functools.cached_property
    def api(self) -> Any:
        """Return the SDK's client. Raises `Failure` if the credentials cannot be read."""
        return providers.connect(self._sdk_client)

    def ask(
        self,
        request: Json,
        stop: threading.Event,
        wasted: Callable[[Json, str], None],
        show: OnText | None = None,
    ) -> Response:
        """Send a request, with retries where they may help, and return the whole reply.

        `wasted` gets the tokens of each failed try, and why it failed. `show` gets each new piece
        of text. It is given for a turn of a conversation, which is then cached. Raises `Stopped`
        once `stop` is set, `Unsendable` if the API refuses the conversation, and otherwise
        `Failure`.
        """
        if not self.has_credentials:  # An orchestrator may have only another maker's key.
            raise Failure(settings.missing_key("anthropic"))
        if show:
            request = providers.with_cache_mark(self.api, request)
        tries = 0
        while True:
            self._wait_out_shared_backoff(stop)
            usage: Json = {}
            displays = bool(show and self._can_display and always_thinks(request["model"]))
            try:
                whole = request | _SHOWN_THINKING if displays else request
                return self._stream_or_stop(whole, usage, stop, show or (lambda *_: None))
            except ThinkingDisplayRefused:
                if not displays:
                    raise
                self._can_display = False
            except Stopped:
                if usage:
                    wasted(dict(usage), "stopped")
                raise
            except (Failure, Unsendable):
                if usage:
                    wasted(dict(usage), "the reply broke off")
                raise
            except Retryable as again:
                tries += 1
                pause = max(again.pause, _backoff_seconds(tries))
                if again.shared:
                    self._not_before = max(self._not_before, time.monotonic() + pause)
                wasted(usage, again.why)
                if tries >= again.tries:
                    raise Failure(
                        f"The model API at {self.api.base_url.host} failed {tries} times "
                        f"({again.why}). Check ANTHROPIC_BASE_URL, or resume the run later."
                    ) from None
                stop.wait(pause)

    def _wait_out_shared_backoff(self, stop: threading.Event) -> None:
        """Wait until the pause that all runs share is over, or `stop` is set."""
        while not stop.is_set():
            remaining = self._not_before - time.monotonic()
            if remaining <= 0:
                return
            # The jitter keeps the runs from all asking at the same moment.
            stop.wait(remaining + random.uniform(0, 0.25))

    def _stream_or_stop(
        self, request: Json, usage: Json, stop: threading.Event, show: OnText
    ) -> Response:
        """Make one try of a request, and raise `Stopped` as soon as `stop` is set.

        The try runs in a thread, as a read from a silent stream cannot be interrupted. `usage` is
        filled with the tokens so far, and `show` gets the text as it comes.
        """
        reply: concurrent.futures.Future[Response] = concurrent.futures.Future()

        def work() -> None:
            """Stream the reply, and put it or its error in the future."""
            try:
                reply.set_result(self._stream(request, usage, stop, show))
            except Exception as error:
                reply.set_exception(error)

        if not stop.is_set():
            # The thread gets this context, so that the SDK's spans are below the turn's.
            traced = contextvars.copy_context().run
            threading.Thread(target=traced, args=(work,), name="model", daemon=True).start()
        while not concurrent.futures.wait([reply], 0.1).done:
            if stop.is_set():
                raise Stopped
        return reply.result()

    def _stream(self, request: Json, usage: Json, stop: threading.Event, show: OnText) -> Response:
        """Make one try of a request in this thread, and return the whole reply.

        `usage` is filled with the tokens so far, and `show` gets the text as it comes. Raises
        `Retryable` if another try may help, `Stopped` if `stop` is set, and otherwise `Unsendable`
        or `Failure`.
        """
        inputs: dict[int, list[str]] = collections.defaultdict(list)
        message = None
        try:
            with self.api.messages.stream(**request) as stream:
                shown = 0
                received_bytes = 0
                for event in stream:
                    if stop.is_set():
                        raise Stopped
                    message = stream.current_message_snapshot
                    if event.type in ("message_start", "message_delta"):
                        usage.update(usage_of_message(message.usage.to_dict(warnings=False)))
                    if event.type != "content_block_delta" or event.delta.type not in PIECE_FIELDS:
                        continue
                    piece = getattr(event.delta, PIECE_FIELDS[event.delta.type])
                    # The API counts the output only at its end, which the reply may never reach.
                    received_bytes += len(piece.encode(errors="replace"))
                    usage["output_tokens"] = tokens_in_bytes(received_bytes)
                    if event.delta.type == "input_json_delta":
                        inputs[event.index].append(piece)
                    elif event.delta.type == "text_delta":
                        show(shown, piece)
                        shown += len(piece)
                    else:
                        show(None, piece)
            if message is None or message.stop_reason is None:
                raise Retryable("the stream ended early")
            if message.stop_reason == "tool_use":
                # Each input is parsed here, as the SDK would accept a plausible fragment.
                for parts in inputs.values():
                    json.loads("".join(parts) or "{}")
        except anthropic.APIStatusError as error:
            raise classify(error, request["model"]) from None
        except anthropic.APIConnectionError:
            raise Retryable("no connection", _TRIES_UNREACHABLE) from None
        except (httpx2.HTTPError, ValueError, RuntimeError, IndexError) as error:
            if "credentials" in str(error):  # This is how Bedrock's client says that it has none.
                raise providers.settings_failure(error) from None
            raise Retryable("the stream broke") from None
        except (anthropic.AnthropicError, ImportError, TypeError) as error:
            raise providers.settings_failure(error) from None
        details = message.stop_details.to_dict(warnings=False) if message.stop_details else {}
        return Response(_sendable_blocks(message.content), message.stop_reason, usage, details)


def _backoff_seconds(tries: int) -> float:
    """Return the pause after so many failed tries. It doubles up to a limit, and has jitter."""
    seconds = min(_FIRST_BACKOFF_SECONDS * 2.0 ** (tries - 1), _MAX_BACKOFF_SECONDS)
    return seconds * random.uniform(0.8, 1.2)


def _is_refused_block(block: Json) -> bool:
    """Return whether the API would refuse to take back a block: blank text, unsigned thinking."""
    if block["type"] == "text":
        return not block["text"].strip()
    return block["type"] == "thinking" and not block.get("signature")


def _sendable_blocks(blocks: Any) -> list[Json]:
    """Return a reply's blocks as JSON, less those that the API would refuse to take back."""
    dumped = [block.to_dict(mode="python", exclude_none=True, warnings=False) for block in blocks]
    for block, source in zip(dumped, blocks, strict=True):
        block.pop("parsed_output", None)
        if block["type"] == "tool_use":
            block["input"] = source.input  # The dump has dropped the input's nulls.
    kept = [block for block in dumped if not _is_refused_block(block)]
    while kept and kept[-1]["type"] in ("thinking", "redacted_thinking"):
        kept.pop()  # A turn may not end with thinking.
    return list(json.loads(encodable(json.dumps(kept, ensure_ascii=False))))
