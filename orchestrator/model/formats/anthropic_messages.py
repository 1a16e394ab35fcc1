"""Anthropic's Messages API, as someone else's agent uses it."""

import collections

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
from fumehood.orchestrator.model.usage import WEB_SEARCHES, usage_of_message
from fumehood.tools.result import Json

# Each kind of delta has its piece in this field.
PIECE_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}


def _is_a_web_search(block: Json) -> bool:
    """Return whether a block of a reply has the provider search the web."""
    return bool(block["type"] == "server_tool_use" and block["name"] == "web_search")


class MessagesFormat(ModelFormat):
    """Reads the requests and the replies of /v1/messages."""

    maker = "anthropic"

    def news_in(self, request: Json) -> RequestNews:
        """Return the results and the user's words that a request ends with."""
        news = RequestNews({}, [])
        for message in after_the_last(is_assistants, request["messages"]):
            content = message["content"]
            for block in [text_block(content)] if isinstance(content, str) else content:
                if block["type"] == "tool_result":
                    text = "\n".join(texts_of(block.get("content")))
                    news.outputs[block["tool_use_id"]] = ToolOutput(
                        text, bool(block.get("is_error"))
                    )
                elif block["type"] == "text" and message["role"] == "user":
                    news.user_texts.append(str(block["text"]))
        return news

    def words_in(self, event: Json) -> str:
        """Return the piece of the model's text that an event of a stream has, or ""."""
        return str(event["delta"].get("text", "")) if "delta" in event else ""

    def is_last(self, event: Json) -> bool:
        """Return whether an event ends its stream."""
        return event.get("type") == "message_stop"

    def reply_of_stream(self, events: list[Json]) -> ModelReply:
        """Return the reply that the events of a stream add up to."""
        message: Json = {"usage": {}}
        blocks: dict[int, Json] = {}
        pieces: dict[int, list[str]] = collections.defaultdict(list)
        for event in events:
            match event.get("type"):
                case "message_start":
                    message |= event["message"]
                case "content_block_start":
                    blocks[event["index"]] = dict(event["content_block"])
                case "content_block_delta" if event["delta"]["type"] in PIECE_FIELDS:
                    field = PIECE_FIELDS[event["delta"]["type"]]
                    pieces[event["index"]].append(event["delta"][field])
                case "message_delta":
                    counted = {kind: n for kind, n in event.get("usage", {}).items() if n}
                    message |= event["delta"] | {"usage": message["usage"] | counted}
        for index, parts in pieces.items():
            kind = blocks[index]["type"]
            blocks[index][kind if kind in ("text", "thinking") else "input"] = "".join(parts)
        reply = self.reply_of(message | {"content": list(blocks.values())})
        return reply._replace(streamed="".join(map("".join, pieces.values())))

    def reply_of(self, body: Json) -> ModelReply:
        """Return the reply in a body that was not streamed."""
        content = []
        for block in body["content"]:
            if block["type"] == "tool_use":
                content.append(use_block(block["id"], block["name"], block["input"]))
            elif block["type"] in ("text", "thinking") and block[block["type"]]:
                content.append({"type": block["type"], block["type"]: block[block["type"]]})
        usage = usage_of_message(body["usage"])
        if not body.get("stop_reason"):  # The API counts the searches only at a reply's end.
            usage[WEB_SEARCHES] = sum(map(_is_a_web_search, body["content"]))
        return ModelReply(body.get("id", ""), content, body.get("stop_reason") or "", usage)
