"""The calls of ptrace(2) with which the guest stops a thread, looks into it and lets it go."""

from __future__ import annotations

import ctypes
import signal
import struct
from typing import NamedTuple

_PEEK_TEXT = 1
_DETACH = 17
_RUN_TO_SYSTEM_CALL = 24
_GET_SIGNAL_INFO = 0x4202
_SET_SIGNAL_INFO = 0x4203
_GET_REGISTERS = 0x4204
_SET_REGISTERS = 0x4205
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_GET_SYSTEM_CALL_INFO = 0x420E
# With this option, a stop at a system call has a code of its own.
_MARK_SYSTEM_CALLS = 1
_SYSTEM_CALL_CODE = signal.SIGTRAP | 0x80
# An event is named in the second byte of a stop's code.
_STOP_EVENT = 128
_SECCOMP_EVENT = 7
_GENERAL_REGISTERS = 1
_MAX_REGISTERS = 64
_REGISTER_BYTES = 8
# Of a siginfo_t, this takes the signal and the code.
_SIGNAL_INFO = struct.Struct("i4xi116x")
# Of a ptrace_syscall_info, this takes the kind of stop and the call's first argument.
_SYSTEM_CALL_INFO = struct.Struct("B31xQ")

_libc = ctypes.CDLL(None)
_libc.ptrace.argtypes = (ctypes.c_long,) * 4
_libc.ptrace.restype = ctypes.c_long


class TraceStop(NamedTuple):
    """Why a traced thread stands still. Where nothing is set, the guest asked for it."""

    # The thread was about to get this signal, and must be given it when it goes on.
    pending_signal: int = 0
    # It is entering a system call, or leaving one.
    is_at_system_call: bool = False
    # Its process has been stopped by a signal.
    is_job_control: bool = False


def attach(thread: int) -> bool:
    """Start to trace a thread, which goes on running. Return whether that worked."""
    return not _libc.ptrace(_SEIZE, thread, 0, _MARK_SYSTEM_CALLS)


def interrupt(thread: int) -> bool:
    """Ask a thread to stop. Return False if the guest does not trace it."""
    return not _libc.ptrace(_INTERRUPT, thread, 0, 0)


def detach(thread: int, stop: TraceStop) -> None:
    """Let a stopped thread go on, and trace it no more."""
    _libc.ptrace(_DETACH, thread, 0, stop.pending_signal)


def run_to_system_call(thread: int, stop: TraceStop) -> None:
    """Let a stopped thread go on until it next enters or leaves a system call."""
    _libc.ptrace(_RUN_TO_SYSTEM_CALL, thread, 0, stop.pending_signal)


def stop_of(thread: int) -> TraceStop | None:
    """Return why a traced thread has stopped, or None if it runs or has ended."""
    info = ctypes.create_string_buffer(_SIGNAL_INFO.size)
    if _libc.ptrace(_GET_SIGNAL_INFO, thread, 0, ctypes.addressof(info)):
        return None
    number, code = _SIGNAL_INFO.unpack(info.raw)
    if code >> 8 == _STOP_EVENT:
        return TraceStop(is_job_control=number != signal.SIGTRAP)
    if code == _SYSTEM_CALL_CODE:
        return TraceStop(is_at_system_call=True)
    return TraceStop(pending_signal=number)


def read_registers(thread: int) -> list[int]:
    """Return the general registers of a stopped thread, in its processor's order, or []."""
    registers = (ctypes.c_int64 * _MAX_REGISTERS)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    if _libc.ptrace(_GET_REGISTERS, thread, _GENERAL_REGISTERS, ctypes.addressof(vector)):
        return []
    return registers[: vector[1] // _REGISTER_BYTES]


def write_registers(thread: int, values: list[int]) -> None:
    """Set the general registers of a stopped thread."""
    registers = (ctypes.c_int64 * len(values))(*values)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    _libc.ptrace(_SET_REGISTERS, thread, _GENERAL_REGISTERS, ctypes.addressof(vector))


def read_word(thread: int, address: int) -> int:
    """Return the eight bytes at an address in a stopped thread, or -1 if they cannot be read."""
    return int(_libc.ptrace(_PEEK_TEXT, thread, address, 0))


def first_argument(thread: int) -> int | None:
    """Return the first argument of the call that a stopped thread has just left, if Linux tells.

    On ARM the result has taken its register. Linux keeps a copy, but shows it only for a stop
    that seccomp made, so this stop passes for one meanwhile.
    """
    true_stop = ctypes.create_string_buffer(_SIGNAL_INFO.size)
    seccomp_code = signal.SIGTRAP | _SECCOMP_EVENT << 8
    seccomp_stop = ctypes.create_string_buffer(_SIGNAL_INFO.pack(signal.SIGTRAP, seccomp_code))
    info = ctypes.create_string_buffer(_SYSTEM_CALL_INFO.size)
    _libc.ptrace(_GET_SIGNAL_INFO, thread, 0, ctypes.addressof(true_stop))
    _libc.ptrace(_SET_SIGNAL_INFO, thread, 0, ctypes.addressof(seccomp_stop))
    _libc.ptrace(_GET_SYSTEM_CALL_INFO, thread, len(info), ctypes.addressof(info))
    _libc.ptrace(_SET_SIGNAL_INFO, thread, 0, ctypes.addressof(true_stop))
    kind, argument = _SYSTEM_CALL_INFO.unpack(info.raw)
    return int(argument) if kind else None
