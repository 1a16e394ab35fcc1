"""Makes empty ext4 file systems on loop devices. It is run as a script, in a helper container.

Each file system is a sparse file with no name, and its device clears itself once nobody has it open
or mounted. So no crash can leave one behind. The script talks to the worker in the guest's frames.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import stat
import struct
import subprocess
import sys
from typing import Any

# The helper has a volume on the engine's disk here, for the sparse files.
SCRATCH = "/scratch"

# These two repeat `guest/wire.py`, which the script cannot import.
_FRAME_HEADER = struct.Struct(">BII")
_END_FRAME = 14

# These are Linux's own names and values, from <linux/loop.h> and <linux/major.h>.
_LOOP_CTL_GET_FREE = 0x4C82
_LOOP_CONFIGURE = 0x4C0A
_LO_FLAGS_AUTOCLEAR = 4
_LO_FLAGS_DIRECT_IO = 16
_LOOP_MAJOR = 7
# Of `struct loop_config`, only the file descriptor, the block size and the flags are set.
_LOOP_CONFIG = struct.Struct("II52xI240x")

_BLOCK_BYTES = 4096
# Each block gets an inode of 256 bytes, so there is a byte of inodes for every 15 of content.
_CONTENT_BYTES_PER_INODE_BYTE = 15
_SPARE_BYTES = 1024 * 1024
_MKFS = "/sbin/mke2fs -qF -t ext4 -b 4096 -i 4096 -I 256 -m 0"
_FEATURES = "^has_journal,^resize_inode,sparse_super2"


def _make_file_system(size: int, owner: str) -> int:
    """Make an ext4 file system in a nameless sparse file, and return the file's descriptor.

    It has room for `size` bytes of content, and `owner` is its root's UID:GID. Raises `OSError`.
    """
    path = f"{SCRATCH}/disk"
    backing_fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    total = size + size // _CONTENT_BYTES_PER_INODE_BYTE + _SPARE_BYTES
    blocks = total // _BLOCK_BYTES
    os.ftruncate(backing_fd, blocks * _BLOCK_BYTES)
    extended = f"root_owner={owner},lazy_itable_init=1,num_backup_sb=0,nodiscard"
    command = [*_MKFS.split(), "-O", _FEATURES, "-E", extended, path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"mke2fs failed: {done.stderr}")
    os.unlink(path)
    return backing_fd


def _bind_loop_device(backing_fd: int) -> str:
    """Bind a free loop device to an open file, and return the device's path. Raises `OSError`.

    The device stays open until this process ends, so that it does not clear itself before then.
    """
    config = _LOOP_CONFIG.pack(backing_fd, _BLOCK_BYTES, _LO_FLAGS_AUTOCLEAR | _LO_FLAGS_DIRECT_IO)
    control_fd = os.open("/dev/loop-control", os.O_RDWR)
    while True:
        number = fcntl.ioctl(control_fd, _LOOP_CTL_GET_FREE)
        device = f"/dev/loop{number}"
        if not os.path.exists(device):
            minor = number << _partition_bits()
            os.mknod(device, stat.S_IFBLK | 0o600, os.makedev(_LOOP_MAJOR, minor))
        device_fd = os.open(device, os.O_RDWR)
        try:
            fcntl.ioctl(device_fd, _LOOP_CONFIGURE, config)
            return device
        except OSError as error:
            os.close(device_fd)
            # EBUSY means that another helper took the device first, so the next one is tried.
            if error.errno != errno.EBUSY:
                raise


def _partition_bits() -> int:
    """Return how many low bits of a loop device's minor number Linux keeps for partitions."""
    with open("/sys/module/loop/parameters/max_part") as file:
        return int(file.read()).bit_length()


def _run_task(task: dict[str, Any]) -> dict[str, Any]:
    """Make a loop device for each size in a `MakeDisks` task, and return the task's end.

    The end has either an "error", or "facts" with the devices' paths and the bytes that were free
    on the engine's disk beforehand.
    """
    space = os.statvfs(SCRATCH)
    devices = []
    try:
        for size in task["sizes"]:
            backing_fd = _make_file_system(size, task["owner"])
            devices.append(_bind_loop_device(backing_fd))
    except OSError as error:
        return {"error": str(error)}
    return {"facts": {"devices": devices, "free": space.f_bavail * space.f_frsize}}


def main() -> None:
    """Answer each `MakeDisks` task on stdin with an END frame on stdout, until stdin ends."""
    while header := sys.stdin.buffer.read(_FRAME_HEADER.size):
        _, number, size = _FRAME_HEADER.unpack(header)
        task = json.loads(sys.stdin.buffer.read(size))
        payload = json.dumps(_run_task(task)).encode()
        os.write(
            sys.stdout.fileno(), _FRAME_HEADER.pack(_END_FRAME, number, len(payload)) + payload
        )


if __name__ == "__main__":
    main()
