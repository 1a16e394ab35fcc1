"""Keeps a conversation's images within what one request to the Messages API may contain."""

import base64
from collections.abc import Iterable, Iterator

from fumehood.tools.in_sandbox import image_files
from fumehood.tools.result import Json, Result

_MAX_IMAGES = 100
# A request may have fewer images if any has a side that is longer than `_LARGE_SIDE_PIXELS`.
_MAX_IMAGES_IF_LARGE = 20
_LARGE_SIDE_PIXELS = 2000
# Images may take this many bytes, as base64, of the 32 MB that a request may have.
_MAX_IMAGE_BYTES = 26_000_000


def _encoded_images(content: Iterable[Json] | str) -> Iterator[str]:
    """Yield the base64 data of every image, however deeply nested, in messages or content blocks.

    Content that is a plain string has no images.
    """
    if isinstance(content, str):
        return
    for block in content:
        if block.get("type") == "image":
            yield block["source"]["data"]
        else:
            yield from _encoded_images(block.get("content") or "")


def _is_large(encoded_image: str) -> bool:
    """Return whether a base64 image has a side so long that a request may have fewer images."""
    return image_files.longest_side(base64.b64decode(encoded_image)) > _LARGE_SIDE_PIXELS


def _refusal_reason(encoded_images: list[str]) -> str:
    """Return a clause that says why one request cannot have all these images, or "" if it can.

    The images are in base64, and the last is the one that is about to join the conversation.
    """
    count = len(encoded_images)
    if count > _MAX_IMAGES or sum(map(len, encoded_images)) > _MAX_IMAGE_BYTES:
        return f"its {count - 1} images leave no room for one of this size"
    if count > _MAX_IMAGES_IF_LARGE and any(map(_is_large, encoded_images)):
        return (
            f"it may have over {_MAX_IMAGES_IF_LARGE} images only if none is past "
            f"{_LARGE_SIDE_PIXELS:,} pixels"
        )
    return ""


def enforce_image_limits(result: Result, earlier: Iterable[Json]) -> Result:
    """Return a tool's `result`, or a failed one if its image does not fit the conversation.

    Such an image would make the API refuse the whole conversation. `earlier` are the messages and
    results so far. The failed result keeps the call's changes and checkpoint.
    """
    new_images = list(_encoded_images(result.content))
    if not new_images:
        return result
    why = _refusal_reason([*_encoded_images(earlier), *new_images])
    if not why:
        return result
    refusal = Result.failed("tool_failed", f"The image was not added to the conversation: {why}.")
    return Result(
        refusal.content, error=refusal.error, changes=result.changes, checkpoint=result.checkpoint
    )
