"""The room that is left on a disk."""

import os
from pathlib import Path

from fumehood.sandbox.options import MIB

# Checkpoints leave this much free. A Redis on the same disk exits when it cannot write its log.
HEADROOM = 8 * MIB


def free_bytes(folder: Path) -> int:
    """What this user can still write there. Raises `OSError` if the folder is missing."""
    disk = os.statvfs(folder)
    if disk.f_files and not disk.f_ffree:
        return 0
    return (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
