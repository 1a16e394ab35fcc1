"""OpenAI's Responses and Chat Completions APIs, as someone else's agent uses them."""

from fumehood.orchestrator.api.events import Usage
from fumehood.orchestrator.model.formats.model_format import (
    ModelFormat,
    ModelReply,
    RequestNews,
    ToolOutput,
    after_the_last,
    is_assistants,
    text_block,
    texts_of,
    use_block,
)
from fumehood.orchestrator.model.usage import WEB_SEARCHES
from fumehood.tools.result import Json

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def _usage(counts: Json | None, input_name: str, output_name: str) -> Usage:
    """Return OpenAI's counts of tokens as ours, where the input leaves out what was cached."""
    counts = counts or {}
    cached = (counts.get(f"{input_name}_details") or {}).get("cached_tokens") or 0
    return {
        "input_tokens": (counts.get(input_name) or 0) - cached,
        "output_tokens": counts.get(output_name) or 0,
        "cache_read_input_tokens": cached,
    }


def _stop_reason(content: list[Json], was_cut_off: bool) -> str:
    """Return the Messages API's reason why a whole reply with this content has stopped."""
    if any(block["type"] == "tool_use" for block in content):
        return "tool_use"
    return "max_tokens" if was_cut_off else "end_turn"


def _is_from_the_model(item: Json) -> bool:
    """Return whether an item of the Responses API's input came with a reply of the model."""
    kind = item.get("type", "message")
    return bool(item.get("role") == "assistant" or kind.endswith("_call") or kind == "reasoning")


def _ends_an_item(event: Json) -> bool:
    """Return whether an event of the Responses API's stream has a whole item of the output."""
    return event.get("type") == "response.output_item.done"


def _is_a_web_search(item: Json) -> bool:
    """Return whether an item of the output is a search. Opening a page or reading in one is not."""
    action = item.get("action") or {}
    return bool(item["type"] == "web_search_call" and action.get("type", "search") == "search")


class ResponsesFormat(ModelFormat):
    """Reads the requests and the replies of /v1/responses."""

    maker = "openai"

    def offers_tools(self, request: Json) -> bool:
        """Return whether a request lets the model call any tool, which its input may also list."""
        items = request["input"] if isinstance(request.get("input"), list) else ()
        return any(part.get("tools") for part in (request, *items))

    def news_in(self, request: Json) -> RequestNews:
        """Return the results and the user's words that a request ends with."""
        items = request.get("input") or []
        if isinstance(items, str):
            return RequestNews({}, [items])
        news = RequestNews({}, [])
        for item in after_the_last(_is_from_the_model, items):
            if "call_id" in item:
                output = item.get("output")
                texts = texts_of(output) if isinstance(output, str | list) else []
                news.outputs[item["call_id"]] = ToolOutput("\n".join(texts))
            elif item.get("role") == "user":
                news.user_texts.extend(texts_of(item["content"]))
        return news

    def words_in(self, event: Json) -> str:
        """Return the piece of the model's text that an event of a stream has, or ""."""
        return str(event["delta"]) if event.get("type") == "response.output_text.delta" else ""

    def is_last(self, event: Json) -> bool:
        """Return whether an event ends its stream."""
        return event.get("type") in _LAST_EVENTS

    def reply_of_stream(self, events: list[Json]) -> ModelReply:
        """Return the reply that the events of a stream add up to."""
        output = [event["item"] for event in events if _ends_an_item(event)]
        body = {"status": "failed"}
        if events and self.is_last(events[-1]):
            body = events[-1]["response"] | {"status": events[-1]["type"].removeprefix("response.")}
        streamed = "".join(str(event.get("delta", "")) for event in events)
        return self.reply_of(body | {"output": output})._replace(streamed=streamed)

    def reply_of(self, body: Json) -> ModelReply:
        """Return the reply in a body that was not streamed."""
        content: list[Json] = []
        for item in body["output"]:
            if item["type"] == "message":
                content += map(text_block, texts_of(item["content"]))
            elif "call_id" in item:
                arguments = item.get("arguments", item.get("input", item.get("action", {})))
                content.append(
                    use_block(item["call_id"], item.get("name", item["type"]), arguments)
                )
        status = body.get("status")
        reason = "" if status == "failed" else _stop_reason(content, status == "incomplete")
        last_id = body["output"][-1].get("id", "") if body["output"] else ""
        usage = _usage(body.get("usage"), "input_tokens", "output_tokens")
        usage[WEB_SEARCHES] = sum(map(_is_a_web_search, body["output"]))
        return ModelReply(last_id, content, reason, usage)


class ChatFormat(ModelFormat):
    """Reads the requests and the replies of /v1/chat/completions."""

    maker = "openai"

    def for_sending(self, request: Json) -> Json:
        """Return a request whose stream, if it has one, will end with its counts of tokens."""
        if not request.get("stream"):
            return request
        options = request.get("stream_options") or {}
        return request | {"stream_options": options | {"include_usage": True}}

    def news_in(self, request: Json) -> RequestNews:
        """Return the results and the user's words that a request ends with."""
        news = RequestNews({}, [])
        for message in after_the_last(is_assistants, request["messages"]):
            texts = texts_of(message.get("content"))
            if message["role"] == "tool":
                news.outputs[message["tool_call_id"]] = ToolOutput("\n".join(texts))
            elif message["role"] == "user":
                news.user_texts.extend(texts)
        return news

    def words_in(self, event: Json) -> str:
        """Return the piece of the model's text that an event of a stream has, or ""."""
        choices = event.get("choices") or [{}]
        return str(choices[0].get("delta", {}).get("content") or "")

    def is_last(self, event: Json) -> bool:
        """Return whether an event is the closing [DONE], which is no JSON."""
        return not event

    def reply_of_stream(self, events: list[Json]) -> ModelReply:
        """Return the reply that the events of a stream add up to. Only the first choice counts."""
        body: Json = {}
        finish_reason = None
        calls: dict[int, Json] = {}
        reasoning = []
        for event in events:
            body |= {name: event[name] for name in ("id", "usage") if event.get(name)}
            for choice in (event.get("choices") or ())[:1]:
                finish_reason = choice.get("finish_reason") or finish_reason
                delta = choice.get("delta", {})
                # Servers use either of these names, and some send the same text under both.
                reasoning.append(delta.get("reasoning_content") or delta.get("reasoning") or "")
                for piece in delta.get("tool_calls") or ():
                    function = {"name": piece["function"].get("name"), "arguments": ""}
                    first = {"id": piece.get("id"), "function": function}
                    call = calls.setdefault(piece["index"], first)
                    call["function"]["arguments"] += piece["function"].get("arguments") or ""
        message = {"content": "".join(map(self.words_in, events)), "tool_calls": calls.values()}
        choices = [{"message": message, "finish_reason": finish_reason}]
        arguments = [call["function"]["arguments"] for call in calls.values()]
        streamed = "".join(map(str, [*reasoning, message["content"], *arguments]))
        return self.reply_of(body | {"choices": choices})._replace(streamed=streamed)

    def reply_of(self, body: Json) -> ModelReply:
        """Return the reply in a body that was not streamed. Only the first choice counts."""
        choice = body["choices"][0]
        message = choice["message"]
        content = [text_block(message["content"])] if message.get("content") else []
        for call in message.get("tool_calls") or ():
            function = call["function"]
            content.append(use_block(call["id"], function["name"], function["arguments"]))
        finish_reason = choice.get("finish_reason")
        reason = _stop_reason(content, finish_reason == "length") if finish_reason else ""
        usage = _usage(body.get("usage"), "prompt_tokens", "completion_tokens")
        return ModelReply(body.get("id", ""), content, reason, usage)
