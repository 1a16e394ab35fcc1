"""Counts what a request to a model has used, and estimates tokens that no API has counted."""

from typing import Any

from fumehood.orchestrator.api.events import TOKEN_KINDS, Usage
from fumehood.tools.result import Json

# A request's usage may have these counts beside its tokens. They add to its cost, and are not
# journaled. The second is the part of the cache's writes that is kept for an hour.
WEB_SEARCHES = "web_searches"
HOUR_CACHE_WRITES = "hour_cache_writes"

_IMAGE_TOKENS = 2000
_TOKENS_AROUND_A_DICT = 4
_BYTES_PER_TOKEN = 3


def usage_of_message(reported: Json) -> Usage:
    """Return all that is paid for, from the `usage` of a reply of the Messages API."""
    usage = {kind: reported.get(kind) or 0 for kind in TOKEN_KINDS}
    tool_uses = reported.get("server_tool_use") or {}
    usage[WEB_SEARCHES] = tool_uses.get("web_search_requests") or 0
    cache_writes = reported.get("cache_creation") or {}
    usage[HOUR_CACHE_WRITES] = cache_writes.get("ephemeral_1h_input_tokens") or 0
    return usage


def only_tokens(usage: Usage) -> Usage:
    """Return the counts of a request's usage that add up to its tokens."""
    return {kind: count for kind, count in usage.items() if kind in TOKEN_KINDS}


def tokens_in_bytes(size: int) -> int:
    """Estimate the tokens of a text that has so many bytes, on the high side."""
    return size // _BYTES_PER_TOKEN + 1


def estimate_tokens(value: Any) -> int:
    """Estimate the tokens of a JSON value, on the high side."""
    if isinstance(value, dict):
        if value.get("type") == "image":
            return _IMAGE_TOKENS
        return _TOKENS_AROUND_A_DICT + estimate_tokens(list(value.values()))
    if isinstance(value, list):
        return sum(map(estimate_tokens, value))
    return tokens_in_bytes(len(str(value).encode(errors="replace")))
