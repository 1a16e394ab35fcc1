"""A filter of system calls, on top of the engine's, for the guest and all that it starts.

It does two things. It refuses to change the guest's own resource limits, which any command could
otherwise do, as it has the same user. And it lets the guest know whenever a hard link is made. No
inotify event tells which file a new name belongs to, so without this every temporary file and new
folder would call for a look at all files. See snapshot/tracker.py.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
from typing import NamedTuple

from fumehood.sandbox.guest import event_loop


class _Calls(NamedTuple):
    """The numbers of some system calls for one kind of processor."""

    # The kernel knows the kind of processor by this number.
    architecture: int
    seccomp: int
    prlimit: int
    linkat: int
    # Where there is no such call, this is the number of linkat.
    link: int


# Each machine's own calls come first, and then those of the 32-bit programs that it can run.
_CALLS_BY_MACHINE = {
    "x86_64": (_Calls(0xC000003E, 317, 302, 265, 86), _Calls(0x40000003, 354, 340, 303, 9)),
    "aarch64": (_Calls(0xC00000B7, 277, 261, 37, 37), _Calls(0x40000028, 383, 369, 330, 9)),
}
# A ring of io_uring can make links without any system call. This number is the same everywhere.
_IO_URING_SETUP = 425
# x32 programs use the calls of x86_64, with one more bit set in their numbers.
_WITHOUT_X32_BIT = 0xBFFFFFFF
# From this release on, Linux can let a call go on after telling the guest of it.
_FIRST_LINUX_THAT_CONTINUES = (5, 5)

# These are the instructions of classic BPF that the filter needs.
_INSTRUCTION = struct.Struct("HBBI")
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
# These are offsets in the description of a call that the filter is given.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_THIRD_ARGUMENT = 32
_SIXTH_ARGUMENT = 56
# These are the verdicts and the flags of seccomp(2) and seccomp_unotify(2).
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_REFUSE = 0x00050000 | errno.EPERM
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4
_FLAG_NEW_LISTENER = 8
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1
_NOTICE = struct.Struct("=QIIi60x")
_ANSWER = struct.Struct("=QqiI")
_AT_FDCWD = -100
# The guest cannot wait for its own answer, so its links have this as an unused sixth argument.
_OWN_LINK = 0x6C696E6B

_libc = ctypes.CDLL(None, use_errno=True)
_listener = -1
# This is true for good once links can be made unseen.
_is_blind = True
_has_seen_link = False


def install() -> None:
    """Put the filter on this process, as far as the kernel and the processor allow that."""
    global _listener, _is_blind
    system = os.uname()
    kinds = _CALLS_BY_MACHINE.get(system.machine)
    if not kinds:
        return
    release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if release >= _FIRST_LINUX_THAT_CONTINUES:
        _listener = _load(kinds, _NOTIFY, _FLAG_SPEC_ALLOW | _FLAG_NEW_LISTENER)
    if _listener >= 0:
        _is_blind = False
        event_loop.readers[_listener] = _note_call
    else:
        _load(kinds, _ALLOW, _FLAG_SPEC_ALLOW)


def _load(kinds: tuple[_Calls, ...], link_verdict: int, flags: int) -> int:
    """Give the kernel the filter. Return the descriptor that `flags` ask for, or -1 on failure."""
    program = b""
    for calls in kinds:
        rules = _rules_for(calls, link_verdict)
        program += _instruction(_LOAD, _ARCHITECTURE)
        program += _only_if(calls.architecture, rules)
    program += _instruction(_RETURN, _ALLOW)
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION.size, ctypes.addressof(code))
    return int(_libc.syscall(kinds[0].seccomp, _SET_MODE_FILTER, flags, header))


def _rules_for(calls: _Calls, link_verdict: int) -> bytes:
    """Return the instructions that judge any call of one kind of processor."""
    allow = _instruction(_RETURN, _ALLOW)
    report = _instruction(_RETURN, link_verdict)
    on_linkat = _instruction(_LOAD, _SIXTH_ARGUMENT) + _only_if(_OWN_LINK, allow) + report
    # The third argument of prlimit points to the new limits, and is 0 if they are only read.
    on_guests_limits = _instruction(_LOAD, _THIRD_ARGUMENT) + _only_if(0, allow)
    on_guests_limits += _instruction(_RETURN, _REFUSE)
    on_prlimit = _instruction(_LOAD, _FIRST_ARGUMENT) + _only_if(1, on_guests_limits) + allow
    rules = [
        _instruction(_LOAD, _NUMBER),
        _instruction(_AND, _WITHOUT_X32_BIT),
        _only_if(calls.linkat, on_linkat),
        _only_if(calls.link, report),
        _only_if(_IO_URING_SETUP, report),
        _only_if(calls.prlimit, on_prlimit),
        allow,
    ]
    return b"".join(rules)


def _instruction(code: int, operand: int) -> bytes:
    """Return one BPF instruction that does not jump."""
    return _INSTRUCTION.pack(code, 0, 0, operand)


def _only_if(value: int, instructions: bytes) -> bytes:
    """Return `instructions`, after a jump that skips them unless `value` was loaded last."""
    skipped = len(instructions) // _INSTRUCTION.size
    return _INSTRUCTION.pack(_JUMP_IF_EQUAL, 0, skipped, value) + instructions


def _note_call() -> None:
    """Note the call that the filter has reported, and let it go on unchanged."""
    global _is_blind, _has_seen_link
    notice = bytearray(_NOTICE.size)
    # Each step fails if the caller has been interrupted. It then makes its call again.
    with contextlib.suppress(FileNotFoundError):
        fcntl.ioctl(_listener, _RECEIVE, notice)
        call_id, _, _, number = _NOTICE.unpack(notice)
        _has_seen_link = True
        if number & _WITHOUT_X32_BIT == _IO_URING_SETUP:
            _is_blind = True
        fcntl.ioctl(_listener, _SEND, _ANSWER.pack(call_id, 0, 0, _CONTINUE))


def take_link_doubt() -> bool:
    """Return whether a hard link may have been made since this was last called."""
    global _has_seen_link
    may_have_linked = _has_seen_link or _is_blind
    _has_seen_link = False
    return may_have_linked


def link(existing: bytes, new: bytes) -> None:
    """Make a hard link from within the guest, following no symlink. Raises `OSError`."""
    if _listener < 0:
        os.link(existing, new, follow_symlinks=False)
        return
    linkat = _CALLS_BY_MACHINE[os.uname().machine][0].linkat
    if _libc.syscall(linkat, _AT_FDCWD, existing, _AT_FDCWD, new, 0, _OWN_LINK):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), new)
