"""The only fake: a loopback Messages server that refuses what the real API refuses."""

import base64
import contextlib
import hashlib
import json
import re
import struct
import time
import zlib
from dataclasses import dataclass, field

from fumehood.orchestrator.model.scripted import ScriptedServer, stream_events, text, use

__all__ = ["DONE", "FakeApi", "HttpError", "Reply", "bash", "results", "text", "turn_of", "use"]
KEY = "test-key"
_PARAMETER = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
DONE = [text("Done.")]


def bash(command, **more):
    return use("bash", command=command, **more)


def turn_of(request):
    return sum(message["role"] == "assistant" for message in request["messages"])


def results(request):
    """The tool results that a request ends with."""
    return [block for block in request["messages"][-1]["content"] if block["type"] == "tool_result"]


@dataclass
class Reply:
    blocks: list
    stop_reason: str | None = None
    edit: object = None  # changes the list of events, to break the stream
    stop_details: dict | None = None


@dataclass
class HttpError:
    status: int
    kind: str
    message: str = "refused"
    headers: dict = field(default_factory=dict)
    code: str | None = None


def _signature(request, messages):
    history = json.dumps([request.get("system"), request.get("tools"), messages], sort_keys=True)
    history = history.replace('"cache_control": {"type": "ephemeral"}, ', "")
    return hashlib.sha256(history.encode()).hexdigest()[:24]


def violation(request):
    try:
        json.dumps(request, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return "lone surrogate"
    for schema in (tool["input_schema"] for tool in request.get("tools", ())):
        names = schema.get("properties", {})
        if {"anyOf", "oneOf", "allOf"} & schema.keys() or not all(map(_PARAMETER.fullmatch, names)):
            return "a tool's schema is not supported"
    messages, owed = request["messages"], []
    if messages[0]["role"] != "user":
        return "the first message must be the user's"
    for index, message in enumerate(messages):
        content = message["content"]
        blocks = [text(content)] if isinstance(content, str) else content
        if not blocks or any(b["type"] == "text" and not b["text"].strip() for b in blocks):
            return f"message {index} has empty content"
        answers = [block for block in blocks if block["type"] == "tool_result"]
        if [block["tool_use_id"] for block in answers] != owed or blocks[: len(owed)] != answers:
            return f"message {index} must start with one result for each tool_use before it"
        for block in answers:
            parts = (
                [text(block["content"])] if isinstance(block["content"], str) else block["content"]
            )
            if block.get("is_error") and not all(part.get("text") for part in parts):
                return "an is_error result must be text, and not empty"
        owed = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if owed and blocks[0]["type"] != "thinking":
            return f"message {index} has lost its thinking block"
        if blocks[-1]["type"] == "thinking":
            return f"message {index} ends with a thinking block"
        for block in blocks:
            genuine = {"type": "thinking", "thinking": "hm"}
            if block["type"] == "thinking" and block != genuine | {
                "signature": _signature(request, messages[:index])
            }:
                return (
                    f"the thinking block of message {index}, or the history before it, has changed"
                )
    return "a tool_use has no result" if owed else None


def _bedrock_frame(event):
    """An event of the type "exception" becomes one of Bedrock's own errors in mid-stream."""
    if event["type"] == "exception":
        fields = {b":message-type": b"exception", b":exception-type": event["kind"].encode()}
        body = json.dumps({"message": "Try again."}).encode()
    else:
        fields = {b":message-type": b"event", b":event-type": b"chunk"}
        body = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    headers = b"".join(
        bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items()
    )
    frame = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


class FakeApi(ScriptedServer):
    """`script` is a function of the request, or a list of replies to give in turn."""

    def __init__(self, script, window=None):
        queue = None if callable(script) else iter(script)
        super().__init__(script if callable(script) else lambda _: next(queue))
        self.window, self.requests, self.times, self.violations = window, [], [], []
        self._thread, self.paths = None, []
        self.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": self.url}

    def answer(self, handler, request):
        if handler.path.endswith("/oauth/token"):  # a workload identity is exchanged for a token
            self._send(handler, 200, {"access_token": KEY, "expires_in": 3600}, {})
            return
        self.paths.append(handler.path)
        if in_path := re.search(r"/models?/([^/:]+)", handler.path):  # as Bedrock and Vertex do
            request = {"model": in_path[1], "stream": True} | request
        if request.get("thread", {}).get("type") == "continue":  # as the SDK's tool_runner does
            request = self._thread | {"messages": self._thread["messages"] + request["messages"]}
        reply = self._reply(handler, request)
        with contextlib.suppress(ConnectionError):
            if isinstance(reply, HttpError):
                error = {"type": reply.kind, "message": reply.message}
                error |= {"error_code": reply.code} if reply.code else {}
                headers = {"request-id": "req_test", **reply.headers}
                self._send(handler, reply.status, {"type": "error", "error": error}, headers)
                return
            reply = reply if isinstance(reply, Reply) else Reply(reply)
            thinking = {
                "type": "thinking",
                "thinking": "hm",
                "signature": _signature(request, request["messages"]),
            }
            events = list(stream_events(request, [thinking, *reply.blocks], reply.stop_reason))
            events[-2]["delta"]["stop_details"] = reply.stop_details
            answer = {"role": "assistant", "content": [thinking, *reply.blocks]}
            self._thread = request | {"messages": [*request["messages"], answer]}
            events = reply.edit(events) if reply.edit else events
            if handler.path.endswith("/invoke-with-response-stream"):
                handler.send_response(200)
                handler.send_header("Content-Type", "application/vnd.amazon.eventstream")
                handler.end_headers()
                handler.wfile.write(b"".join(map(_bedrock_frame, events)))
            elif request.get("stream"):
                handler.stream(events)
            else:
                whole = events[0]["message"] | events[-2]["delta"] | answer
                self._send(handler, 200, whole, {})

    def _reply(self, handler, request):
        given = [handler.headers[name] for name in ("Authorization", "api-key", "x-api-key")]
        if given[0] != f"Bearer {KEY}" and KEY not in given:
            return HttpError(401, "authentication_error", "invalid key")
        if problem := violation(request):
            self.violations.append(problem)
            return HttpError(400, "invalid_request_error", problem)
        if self.window and (size := len(json.dumps(request)) // 4) > self.window:
            return HttpError(
                400,
                "invalid_request_error",
                f"prompt is too long: {size} tokens > {self.window} maximum",
            )
        self.requests.append(request)
        self.times.append(time.monotonic())
        return self.script(request)

    def _send(self, handler, status, body, headers):
        handler.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(json.dumps(body).encode())
