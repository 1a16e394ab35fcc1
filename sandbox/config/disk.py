"""The local disk: how much room it has left, and how to make a write outlast a power cut."""

import errno
import fcntl
import os
import sys
from pathlib import Path

from fumehood.sandbox.config.values import MIB

# Checkpoints leave this much free. A Redis on the same disk exits when it cannot write its log.
HEADROOM = 8 * MIB


def free_bytes(folder: Path) -> int:
    """Return how many bytes this user can still write to a folder's disk.

    Raises `OSError` for a missing folder.
    """
    disk = os.statvfs(folder)
    is_out_of_inodes = disk.f_files and not disk.f_ffree
    if is_out_of_inodes:
        return 0
    # Root may also use the blocks that are reserved.
    free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    return free_blocks * disk.f_frsize


def flush_to_disk(fd: int) -> None:
    """Flush an open file or folder, so that it would survive a power cut. Raises `OSError`."""
    if sys.platform == "darwin":
        # On macOS, fsync leaves the data in the drive's cache. Network volumes offer only fsync.
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(fd)
