"""Keeps the local stack usable when its disk fills up.

Redis exits when it cannot write its log, and then nothing could be removed to make room. So a file
holds some space in reserve, and is given up when the disk is full.
"""

import contextlib
from pathlib import Path

from fumehood.sandbox.config.disk import HEADROOM, free_bytes
from fumehood.sandbox.config.values import MIB, show_size
from fumehood.tools.result import Failure

_RESERVE_BYTES = HEADROOM // 2


def tend_reserve(folder: Path) -> None:
    """Delete a folder's reserve file if the disk is full, and make it again once there is room."""
    reserve = folder / "reserve"
    with contextlib.suppress(OSError):
        free = free_bytes(folder)
        if free < MIB:
            reserve.unlink(missing_ok=True)
        elif free > HEADROOM + _RESERVE_BYTES and not reserve.exists():
            reserve.write_bytes(bytes(_RESERVE_BYTES))


def require_free_space(home: Path, least_bytes: int = HEADROOM) -> None:
    """Raise `Failure` if the disk of `home` has less than `least_bytes` free.

    The default is what new work needs.
    """
    free = free_bytes(home)
    if free >= least_bytes:
        return
    if least_bytes == HEADROOM:
        cure = "Free some, for instance with `fumehood rm` and `fumehood gc`."
    else:
        cure = "Delete a few megabytes of other files first."
    raise Failure(f"There is no space left on the disk of {home} ({show_size(free)} free). {cure}")
