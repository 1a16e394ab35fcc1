"""Makes empty ext4 file systems on loop devices. It is run as a script, in a helper container.

Each is a sparse file with no name, and its device clears itself once nobody has it open or
mounted. So no crash can leave one behind. It speaks the guest's frames.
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

SCRATCH = "/scratch"
_HEADER, _END = struct.Struct(">BII"), 14
_GET_FREE, _CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR, _DIRECT_IO = 4, 16
_LOOP_CONFIG = struct.Struct("II52xI240x")  # the file, the block size and the flags
_MKFS = "/sbin/mke2fs -qF -t ext4 -b 4096 -i 4096 -I 256 -m 0"
_FEATURES = "^has_journal,^resize_inode,sparse_super2"


def _make(size: int, uid: int) -> str:
    backing = os.open(path := f"{SCRATCH}/disk", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.ftruncate(backing, (size + size // 15 + (1 << 20)) >> 12 << 12)  # with room for the inodes
    extended = f"root_owner={uid}:{uid},lazy_itable_init=1,num_backup_sb=0,nodiscard"
    command = [*_MKFS.split(), "-O", _FEATURES, "-E", extended, path]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise OSError(f"mke2fs failed: {done.stderr}")
    os.unlink(path)
    control = os.open("/dev/loop-control", os.O_RDWR)
    while True:
        number = fcntl.ioctl(control, _GET_FREE)
        if not os.path.exists(device := f"/dev/loop{number}"):
            os.mknod(device, stat.S_IFBLK | 0o600, os.makedev(7, number << _partition_bits()))
        loop = os.open(device, os.O_RDWR)  # it stays open until this process ends
        try:
            fcntl.ioctl(loop, _CONFIGURE, _LOOP_CONFIG.pack(backing, 4096, _AUTOCLEAR | _DIRECT_IO))
            return device
        except OSError as error:
            os.close(loop)
            if error.errno != errno.EBUSY:  # another helper took it first
                raise


def _partition_bits() -> int:
    with open("/sys/module/loop/parameters/max_part") as file:
        return int(file.read()).bit_length()


def _answer(task: dict[str, Any]) -> dict[str, Any]:
    space = os.statvfs(SCRATCH)
    try:
        devices = [_make(size, task["uid"]) for size in task["sizes"]]
    except OSError as error:
        return {"error": str(error)}
    return {"facts": {"devices": devices, "free": space.f_bavail * space.f_frsize}}


def main() -> None:
    while header := sys.stdin.buffer.read(_HEADER.size):
        _, number, size = _HEADER.unpack(header)
        payload = json.dumps(_answer(json.loads(sys.stdin.buffer.read(size)))).encode()
        os.write(1, _HEADER.pack(_END, number, len(payload)) + payload)


if __name__ == "__main__":
    main()
