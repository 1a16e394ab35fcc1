"""Has a thread finish a write that was cut short when a save held it still.

Linux ends a write early when it stops a thread that waits for room in a pipe, a socket or a
terminal. Some programs then drop the rest, as Python does when it runs unbuffered. So the thread is
sent back to its system call with the bytes that are left, and is then told of one whole write.
"""

from __future__ import annotations

import errno
import re
from typing import NamedTuple

from fumehood.sandbox.guest.confinement import procs, ptrace


class _Processor(NamedTuple):
    """How a kind of processor calls write(2). Registers are given by their places in the list."""

    write_number: int
    # This matches the end of the code that makes a call.
    call_code: re.Pattern[bytes]
    # A thread that goes back this many bytes makes its call again.
    call_bytes: int
    # The call's number is put here before the call.
    number: int
    # The call's number can be read here after the call.
    number_afterwards: int
    descriptor: int
    address: int
    size: int
    result: int
    program_counter: int


_X86_64 = _Processor(
    write_number=1,
    # gVisor puts a jump in the place of the instruction, and still takes two bytes back as a call.
    call_code=re.compile(rb"(\x0f\x05|\xff\x24\x25..\x06\x00)\Z", re.DOTALL),
    call_bytes=2,
    number=10,
    number_afterwards=15,
    descriptor=14,
    address=13,
    size=12,
    result=10,
    program_counter=16,
)
_ARM64 = _Processor(
    write_number=64,
    call_code=re.compile(rb"\x01\x00\x00\xd4\Z"),
    call_bytes=4,
    number=8,
    number_afterwards=8,
    descriptor=0,
    address=1,
    size=2,
    result=0,
    program_counter=32,
)
# The number of registers tells the true processor, also for a program that runs under emulation.
_PROCESSORS_BY_REGISTER_COUNT = {27: _X86_64, 34: _ARM64}
# These are the results of a call that was interrupted. Only a debugger sees the second one.
_INTERRUPTED = (-errno.EINTR, -512)


class CutWrite:
    """A write that has returned early, in a traced thread that has not seen the result yet."""

    def __init__(self, thread: int, registers: list[int], descriptor: int) -> None:
        self._thread = thread
        self._registers = registers
        self._processor = _PROCESSORS_BY_REGISTER_COUNT[len(registers)]
        self._descriptor = descriptor
        self._written = registers[self._processor.result]
        self._is_in_call = False

    @classmethod
    def find(cls, thread: int) -> CutWrite | None:
        """Return the write that a stopped thread has just left, if it wrote only a part."""
        registers = ptrace.read_registers(thread)
        processor = _PROCESSORS_BY_REGISTER_COUNT.get(len(registers))
        if not processor or registers[processor.number_afterwards] != processor.write_number:
            return None
        if not 0 < registers[processor.result] < registers[processor.size]:
            return None
        code = ptrace.code_before(thread, registers[processor.program_counter])
        if not processor.call_code.search(code):
            return None
        if processor.descriptor != processor.result:
            return cls(thread, registers, registers[processor.descriptor])
        descriptor = ptrace.first_argument(thread)
        return None if descriptor is None else cls(thread, registers, descriptor)

    def goes_on_after(self, stop: ptrace.TraceStop) -> bool:
        """Set the stopped thread up to write the rest, or to see the result. Return which."""
        if stop.is_at_system_call:
            self._is_in_call = not self._is_in_call
            if self._is_in_call:
                return True
            goes_on = self._count_result()
        else:
            # These two would have ended the write without any save.
            goes_on = not stop.is_job_control and not self._may_catch(stop.pending_signal)
        registers = self._to_write_the_rest() if goes_on else self._to_see_the_result()
        ptrace.write_registers(self._thread, registers)
        return goes_on

    def _count_result(self) -> bool:
        """Add what the call that has just ended wrote. Return whether another is needed."""
        registers = ptrace.read_registers(self._thread)
        result = registers[self._processor.result] if registers else 0
        if result <= 0:
            return result in _INTERRUPTED
        self._written += result
        return self._written < self._registers[self._processor.size]

    def _may_catch(self, signal_number: int) -> bool:
        """Return whether the thread's process may have a handler for a signal. 0 is no signal."""
        if not signal_number:
            return False
        status = procs.read_proc_file(self._thread, "status")
        mask = re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE)
        if not mask:  # gVisor does not say.
            return True
        return bool(int(mask[1], 16) & 1 << (signal_number - 1))

    def _to_write_the_rest(self) -> list[int]:
        """Return the registers of the thread just before a call that writes what is left."""
        processor = self._processor
        registers = self._registers.copy()
        registers[processor.number] = processor.write_number
        registers[processor.descriptor] = self._descriptor
        registers[processor.address] += self._written
        registers[processor.size] -= self._written
        registers[processor.program_counter] -= processor.call_bytes
        return registers

    def _to_see_the_result(self) -> list[int]:
        """Return the registers of the thread just after its own call, with all that was written."""
        registers = self._registers.copy()
        registers[self._processor.result] = self._written
        return registers
