"""Keeps the local stack usable when its disk fills up.

Redis exits when it cannot write its log, and then nothing could be removed to make room. So a file
holds some space in reserve, and is given up when the disk is full.
"""

import contextlib
from pathlib import Path

from fumehood.sandbox.config.disk import HEADROOM, free_bytes
from fumehood.sandbox.config.options import MIB, show_size
from fumehood.tools.result import Failure

_RESERVE = HEADROOM // 2


def tend_reserve(folder: Path) -> None:
    """Give the reserve up if the disk is full, and make it again once there is room."""
    reserve = folder / "reserve"
    with contextlib.suppress(OSError):
        if (free := free_bytes(folder)) < MIB:
            reserve.unlink(missing_ok=True)
        elif free > HEADROOM + _RESERVE and not reserve.exists():
            reserve.write_bytes(bytes(_RESERVE))


def require(home: Path, least: int = HEADROOM) -> None:
    """Raises `Failure` if the disk has less room than new work needs."""
    if (free := free_bytes(home)) < least:
        cure = "Free some, for instance with `fumehood rm` and `fumehood gc`."
        raise Failure(
            f"There is no space left on the disk of {home} ({show_size(free)} free). "
            + (cure if least == HEADROOM else "Delete a few megabytes of other files first.")
        )
