"""A loopback stand-in for the Messages API, which plays a script. It is not a model."""

import json
import secrets
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from fumehood.tools.result import Json


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def use(tool: str, /, **arguments: Any) -> Json:
    return {
        "type": "tool_use",
        "id": f"toolu_{secrets.token_hex(8)}",
        "name": tool,
        "input": arguments,
    }


def stream_events(
    request: Json, blocks: list[Json], stop_reason: str | None = None
) -> Iterator[Json]:
    """A reply as the API would stream it. Tokens are counted as four characters each."""
    usage = {"input_tokens": len(json.dumps(request)) // 4, "output_tokens": 1}
    message = {
        "id": "msg_scripted",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
    }
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    for index, block in enumerate(blocks):
        if block["type"] == "tool_use":
            start, deltas = (
                {**block, "input": {}},
                [("input_json_delta", "partial_json", json.dumps(block["input"]))],
            )
        else:
            fields = [name for name in ("text", "thinking", "signature") if name in block]
            start, deltas = (
                block | dict.fromkeys(fields, ""),
                [(f"{f}_delta", f, block[f]) for f in fields],
            )
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for kind, name, value in deltas:
            yield {
                "type": "content_block_delta",
                "index": index,
                "delta": {"type": kind, name: value},
            }
        yield {"type": "content_block_stop", "index": index}
    calls = any(block["type"] == "tool_use" for block in blocks)
    delta = {"stop_reason": stop_reason or ("tool_use" if calls else "end_turn")}
    yield {
        "type": "message_delta",
        "delta": delta,
        "usage": {"output_tokens": len(json.dumps(blocks)) // 4},
    }
    yield {"type": "message_stop"}


class Handler(BaseHTTPRequestHandler):
    """One request."""

    server: "ScriptedServer"

    def do_POST(self) -> None:
        self.server.answer(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def stream(self, events: Iterator[Json]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_: Any, **__: Any) -> None:
        """Silent: the run itself shows what happens."""


class ScriptedServer(ThreadingHTTPServer):
    """`script` gets each request, and returns the blocks of its reply."""

    request_queue_size = 128

    def __init__(
        self, script: Callable[[Json], list[Json]], address: tuple[str, int] = ("127.0.0.1", 0)
    ) -> None:
        super().__init__(address, Handler)
        self.script, self.url = script, f"http://{address[0]}:{self.server_port}"

    def answer(self, handler: Handler, request: Json) -> None:
        handler.stream(stream_events(request, self.script(request)))

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
