"""Keeps the guest out of its commands' reach under gVisor, where PID 1 has no protection.

The guest starts as root, and then takes the commands' user as its effective one and another as its
real one. So it can signal them and owns their files, while they can neither signal nor inspect it.
"""

from __future__ import annotations

import ctypes
import os
import resource
import struct

_OTHER = 65533
_PR_SET_KEEPCAPS, _PR_CAPBSET_DROP = 8, 24
_SYS_PTRACE = 1 << 19  # to see which files its commands hold

_libc = ctypes.CDLL(None)
_pids = 0  # the limit, once the guest stands apart


def stand_apart(uid: int, pids: int) -> None:
    global _pids
    _libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    for capability in range(64):
        _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    other = _OTHER - (uid == _OTHER)
    os.setresuid(other, uid, other)
    _keep_only(_SYS_PTRACE)
    _pids = pids


def join_commands() -> None:
    """In a child of the guest. The cgroup counts gVisor's own threads, so the limit is set here."""
    if _pids:
        os.setresuid(*[os.geteuid()] * 3)
        resource.setrlimit(resource.RLIMIT_NPROC, (_pids - 2, _pids - 2))
        _keep_only(0)


def _keep_only(capabilities: int) -> None:
    header = ctypes.create_string_buffer(struct.pack("II", 0x20080522, 0))
    if _libc.capset(header, struct.pack("6I", capabilities, capabilities, 0, 0, 0, 0)):
        raise OSError("capset failed")
