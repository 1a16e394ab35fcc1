"""A loopback stand-in for the Messages API, which plays a script. It is not a model."""

import json
import secrets
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from fumehood.tools.result import Json

_CHARACTERS_PER_TOKEN = 4
# The server checks this often whether it has been told to shut down.
_SHUTDOWN_POLL_SECONDS = 0.02


def text(words: str) -> Json:
    """Return a text block for a scripted reply."""
    return {"type": "text", "text": words}


def use(tool: str, /, **arguments: Any) -> Json:
    """Return a tool_use block, with a random id, that calls `tool` with `arguments`."""
    return {
        "type": "tool_use",
        "id": f"toolu_{secrets.token_hex(8)}",
        "name": tool,
        "input": arguments,
    }


def _estimate_tokens(value: Json | list[Json]) -> int:
    """Return a rough count of the tokens in `value`, at four characters of its JSON to a token."""
    return len(json.dumps(value)) // _CHARACTERS_PER_TOKEN


def _block_events(index: int, block: Json) -> Iterator[Json]:
    """Yield the events that stream a reply's block at `index`: a start, deltas and a stop.

    The start has the block with its content left empty, and each delta fills in one whole field.
    """
    if block["type"] == "tool_use":
        empty_block = {**block, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    else:
        fields = [name for name in ("text", "thinking", "signature") if name in block]
        empty_block = block | dict.fromkeys(fields, "")
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in fields]
    yield {"type": "content_block_start", "index": index, "content_block": empty_block}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


def stream_events(
    request: Json, blocks: list[Json], stop_reason: str | None = None
) -> Iterator[Json]:
    """Yield the events in which the Messages API would stream `blocks` as its reply to `request`.

    `stop_reason` defaults to "tool_use" if a block calls a tool, and otherwise to "end_turn".
    Tokens are counted as four characters each.
    """
    message = {
        "id": "msg_scripted",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [],
        "usage": {"input_tokens": _estimate_tokens(request), "output_tokens": 1},
    }
    yield {"type": "message_start", "message": message}
    for index, block in enumerate(blocks):
        yield from _block_events(index, block)
    if not stop_reason:
        calls_a_tool = any(block["type"] == "tool_use" for block in blocks)
        stop_reason = "tool_use" if calls_a_tool else "end_turn"
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": stop_reason},
        "usage": {"output_tokens": _estimate_tokens(blocks)},
    }
    yield {"type": "message_stop"}


class ScriptedHandler(BaseHTTPRequestHandler):
    """Handles one HTTP request to a `ScriptedServer`."""

    server: "ScriptedServer"

    def do_POST(self) -> None:
        """Read the request's JSON body, and have the server answer it."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.answer(self, json.loads(body))

    def stream(self, events: Iterator[Json]) -> None:
        """Respond with status 200, and send `events` as server-sent events."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_: Any, **__: Any) -> None:
        """Log nothing, since the run itself shows what happens."""


class ScriptedServer(ThreadingHTTPServer):
    """An HTTP server at `url` that answers like the Messages API, with the replies of a script."""

    request_queue_size = 128

    def __init__(
        self, script: Callable[[Json], list[Json]], address: tuple[str, int] = ("127.0.0.1", 0)
    ) -> None:
        """Listen at `address`, by default a free port on loopback. Serving starts with `with`.

        `script` gets the body of each request, and returns the content blocks of the reply.
        """
        super().__init__(address, ScriptedHandler)
        self.script = script
        self.url = f"http://{address[0]}:{self.server_port}"

    def answer(self, handler: ScriptedHandler, request: Json) -> None:
        """Stream the script's reply to `request` through `handler`."""
        handler.stream(stream_events(request, self.script(request)))

    def __enter__(self) -> Self:
        """Start serving in a background thread."""
        threading.Thread(
            target=self.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True
        ).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop serving, and close the listening socket."""
        self.shutdown()
        self.server_close()
