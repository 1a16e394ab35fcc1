"""Keeps the guest out of its commands' reach under gVisor, where PID 1 has no protection.

The guest starts as root, and then takes the commands' user as its effective one and another as its
real one. So it can signal them and owns their files, while they can neither signal nor inspect it.
"""

from __future__ import annotations

import ctypes
import os
import resource
import struct

# This is the guest's real uid, unless the commands happen to have it.
_GUEST_UID = 65533
_PR_SET_KEEPCAPS = 8
_PR_CAPBSET_DROP = 24
_CAPABILITY_BITS = 64
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
# The guest keeps this capability, to see which files its commands have open.
_CAP_SYS_PTRACE_MASK = 1 << 19

_libc = ctypes.CDLL(None)
# This is the policy's limit on processes. It stays 0 unless the guest runs under gVisor.
_pids_limit = 0


def separate_from_commands(uid: int, groups: list[int], pids_limit: int) -> None:
    """Give up root for the commands' `uid` and `groups`, with a real uid that they cannot signal.

    Every capability but CAP_SYS_PTRACE is dropped. `pids_limit` is kept for the guest's children.
    """
    global _pids_limit
    _libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    for capability in range(_CAPABILITY_BITS):
        _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    gid, *other_groups = groups
    os.setgroups(other_groups)
    os.setresgid(gid, gid, gid)
    real_uid = _GUEST_UID - 1 if uid == _GUEST_UID else _GUEST_UID
    os.setresuid(real_uid, uid, real_uid)
    _set_capabilities(_CAP_SYS_PTRACE_MASK)
    _pids_limit = pids_limit


def is_under_gvisor() -> bool:
    """Return whether the guest has set itself apart from the commands, as only gVisor needs."""
    return bool(_pids_limit)


def become_command_user() -> None:
    """Make a forked child wholly the commands' user, with no capabilities, if under gVisor.

    The limit on processes is set here too, because the cgroup counts gVisor's own threads.
    """
    if is_under_gvisor():
        uid = os.geteuid()
        os.setresuid(uid, uid, uid)
        max_processes = _pids_limit - 2
        resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))
        _set_capabilities(0)


def _set_capabilities(mask: int) -> None:
    """Leave this process only the capabilities in the bit `mask`. Raises `OSError`."""
    header = ctypes.create_string_buffer(struct.pack("II", _LINUX_CAPABILITY_VERSION_3, 0))
    # These are the effective, permitted and inheritable sets: the low 32 bits, then the high 32.
    sets = struct.pack("6I", mask, mask, 0, 0, 0, 0)
    if _libc.capset(header, sets):
        raise OSError("capset failed")
