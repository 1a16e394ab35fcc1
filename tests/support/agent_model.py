"""A scripted model for other people's agents, which speaks Anthropic's API and OpenAI's two.

It runs each "$ command" of the user's messages in turn, with whichever shell tool it is offered.
"""

import contextlib
import json
import re
import secrets

from fumehood.orchestrator.model.scripted import ScriptedServer, stream_events, text, use

ANTHROPIC_KEY = "sk-made-up-anthropic-key-5d41402abc"
OPENAI_KEY = "sk-made-up-openai-key-7215ee9c7d"
USAGE = {"input": 100, "output": 10}


def _texts(content):
    return (
        [content] if isinstance(content, str) else [part.get("text", "") for part in content or ()]
    )


def conversation(request):
    """Return what the user has said, and the outputs of the calls."""
    said, outputs = [], []
    for item in request.get("messages") or request["input"]:
        if item.get("role") == "tool" or "output" in item:
            outputs.append("\n".join(_texts(item.get("output", item.get("content")))))
        elif item.get("role") == "user":
            said += _texts(item["content"])
            blocks = [] if isinstance(item["content"], str) else item["content"]
            outputs += [
                "\n".join(_texts(b["content"])) for b in blocks if b["type"] == "tool_result"
            ]
    return "\n".join(part for part in said if not part.lstrip().startswith("<")), outputs


def next_step(request):
    """Return the next command, or else None and the answer."""
    said, outputs = conversation(request)
    commands = re.findall(r"(?:^| )\$ (.*)", said, re.M)
    if len(outputs) < len(commands):
        return commands[len(outputs)], f"Step {len(outputs) + 1}."
    return None, f"Finished after {len(outputs)} commands."


def tool_names(request):
    parts = [request, *(item for item in request.get("input", ()) if isinstance(item, dict))]
    tools = [tool for part in parts for tool in part.get("tools") or ()]
    tools += [inner for tool in tools for inner in tool.get("tools", ())]
    return [tool.get("name") or tool.get("function", {}).get("name") for tool in tools]


class AgentModel(ScriptedServer):
    def __init__(self, before_reply=lambda request: None):
        super().__init__(None)
        self.before_reply, self.requests, self.headers = before_reply, [], []
        self.env = {
            "ANTHROPIC_API_KEY": ANTHROPIC_KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_API_KEY": OPENAI_KEY,
            "OPENAI_BASE_URL": f"{self.url}/v1",
        }

    def answer(self, handler, request):
        path = handler.path.partition("?")[0]
        is_anthropics = path.startswith("/v1/messages")
        given = handler.headers["x-api-key"] or handler.headers["Authorization"].split()[-1]
        with contextlib.suppress(ConnectionError):
            if given != (ANTHROPIC_KEY if is_anthropics else OPENAI_KEY):
                return self.send(handler, 401, {"error": {"message": f"{given} is wrong"}})
            if path.endswith("count_tokens"):
                return self.send(handler, 200, {"input_tokens": 100})
            self.requests.append(request)
            self.headers.append(dict(handler.headers))
            if status := self.before_reply(request):
                return self.send(handler, status, {"error": {"message": f"you sent {given}"}})
            command, words = next_step(request) if tool_names(request) else (None, "A title")
            reply = {"/v1/messages": self.messages, "/v1/responses": self.responses}
            return reply.get(path, self.chat)(handler, request, command, words)

    def send(self, handler, status, body):
        handler.send_response(status)
        handler.send_header("Content-Type", "application/json")
        handler.end_headers()
        handler.wfile.write(json.dumps(body).encode())

    def messages(self, handler, request, command, words):
        blocks = [text(words), *([use("Bash", command=command)] if command else [])]
        if command and command.startswith("delegate ") and "Agent" in tool_names(request):
            task = {"prompt": f"$ {command[9:]}", "description": "Help", "run_in_background": False}
            blocks[-1] = use("Agent", **task)
        events = list(stream_events(request, blocks))
        events[0]["message"] |= {"id": f"msg_{secrets.token_hex(8)}"}
        events[0]["message"]["usage"]["input_tokens"] = USAGE["input"]
        events[-2]["usage"]["output_tokens"] = USAGE["output"]
        if request.get("stream"):
            return handler.stream(events)
        whole = events[0]["message"] | events[-2]["delta"] | {"content": blocks}
        whole["usage"] |= events[-2]["usage"]
        return self.send(handler, 200, whole)

    def responses(self, handler, request, command, words):
        content = [{"type": "output_text", "text": words, "annotations": []}]
        message = {"type": "message", "role": "assistant", "content": content}
        items = [message | {"id": f"msg_{secrets.token_hex(8)}"}]
        if command:
            call = {"id": f"fc_{secrets.token_hex(8)}", "call_id": f"call_{secrets.token_hex(8)}"}
            arguments = {"cmd": command, "yield_time_ms": 30_000}
            if "exec_command" in tool_names(request):
                call |= {
                    "type": "function_call",
                    "name": "exec_command",
                    "arguments": json.dumps(arguments),
                }
            else:  # Newer models call their tools from a script.
                script = f"text((await tools.exec_command({json.dumps(arguments)})).output)"
                call |= {"type": "custom_tool_call", "name": "exec", "input": script}
            items.append(call)
        usage = {
            "input_tokens": USAGE["input"],
            "output_tokens": USAGE["output"],
            "total_tokens": 110,
        }
        response = {
            "id": f"resp_{secrets.token_hex(8)}",
            "status": "completed",
            "output": items,
            "usage": usage,
        }
        if not request.get("stream"):
            return self.send(handler, 200, response)
        return handler.stream(
            [
                {"type": "response.created", "response": {"id": response["id"]}},
                {"type": "response.output_item.added", "item": items[0] | {"content": []}},
                {"type": "response.output_text.delta", "delta": words},
                *({"type": "response.output_item.done", "item": item} for item in items),
                {"type": "response.completed", "response": response},
            ]
        )

    def chat(self, handler, request, command, words):
        message = {"role": "assistant", "content": words}
        if command:
            function = {"name": "shell", "arguments": json.dumps({"command": command})}
            message["tool_calls"] = [
                {"index": 0, "id": f"call_{secrets.token_hex(8)}", "function": function}
            ]
        reason = "tool_calls" if command else "stop"
        usage = {"usage": {"prompt_tokens": USAGE["input"], "completion_tokens": USAGE["output"]}}
        if not request.get("stream"):
            return self.send(
                handler, 200, {"choices": [{"message": message, "finish_reason": reason}]} | usage
            )
        chunks = [
            {"choices": [{"delta": message}]},
            {"choices": [{"delta": {}, "finish_reason": reason}]},
        ]
        if request.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": []} | usage)
        handler.stream([])
        for data in (*map(json.dumps, chunks), "[DONE]"):
            handler.wfile.write(f"data: {data}\r\n\r\n".encode())
        return None
