"""Keeps a conversation's images within what one request may hold."""

import base64
from collections.abc import Iterable, Iterator

from fumehood.tools.in_sandbox import images
from fumehood.tools.result import Json, Result

_MOST, _MOST_IF_LARGE, _LARGE = 100, 20, 2000  # images, images, and pixels
_ROOM = 26_000_000  # of the 32 MB of a request


def _data(blocks: Iterable[Json] | str) -> Iterator[str]:
    for block in () if isinstance(blocks, str) else blocks:
        if block.get("type") == "image":
            yield block["source"]["data"]
        else:
            yield from _data(block.get("content") or "")


def admitted(result: Result, earlier: Iterable[Json]) -> Result:
    """The result, or a refusal if its image would make the API refuse the whole conversation.

    `earlier` are the messages and results so far.
    """
    if not (new := list(_data(result.content))):
        return result
    every = [*_data(earlier), *new]
    why = ""
    if len(every) > _MOST or sum(map(len, every)) > _ROOM:
        why = f"its {len(every) - 1} images leave no room for one of this size"
    elif len(every) > _MOST_IF_LARGE and any(
        images.longest_side(base64.b64decode(data)) > _LARGE for data in every
    ):
        why = f"it may have over {_MOST_IF_LARGE} images only if none is past {_LARGE:,} pixels"
    if not why:
        return result
    refusal = Result.failed("tool_failed", f"The image was not added to the conversation: {why}.")
    return Result(refusal.content, None, refusal.error, [], result.changes, result.checkpoint)
