"""The local disk: how much room it has left, and how to make a write outlast a power cut."""

import errno
import fcntl
import os
import sys
from pathlib import Path

from fumehood.sandbox.config.options import MIB

# Checkpoints leave this much free. A Redis on the same disk exits when it cannot write its log.
HEADROOM = 8 * MIB


def free_bytes(folder: Path) -> int:
    """Return how much this user can still write there. Raises `OSError` for a missing folder."""
    disk = os.statvfs(folder)
    if disk.f_files and not disk.f_ffree:
        return 0
    free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    return free_blocks * disk.f_frsize


def flush_to_disk(fd: int) -> None:
    """Return once an open file or folder would survive a power cut. Raises `OSError`."""
    if sys.platform == "darwin":
        # On macOS, fsync leaves the data in the drive's cache. Network volumes offer only fsync.
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(fd)
