"""Has a thread finish a write that was cut short when a save held it still.

Linux ends a write early when it stops a thread that waits for room in a pipe, a socket or a
terminal. Some programs then drop the rest, as Python does when it runs unbuffered. So the thread is
sent back to its system call with the bytes that are left, and is then told of one whole write.
"""

from __future__ import annotations

import os
import re
import struct
from typing import NamedTuple

from fumehood.sandbox.guest.confinement import identity, procs, ptrace, system


class _Processor(NamedTuple):
    """How a kind of processor calls Linux. Registers are given by their places in the list."""

    # These are the numbers of three calls. Each takes a descriptor, an address and a count first.
    write: int
    writev: int
    sendto: int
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


class _Piece(NamedTuple):
    """Some bytes in a thread's memory."""

    address: int
    size: int


_X86_64 = _Processor(
    write=1,
    writev=20,
    sendto=44,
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
    write=64,
    writev=66,
    sendto=206,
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
_WORD = struct.Struct("q")
_MAX_PIECES = 1024
# Only a debugger sees this result, of a call that was interrupted and may start again. A socket
# with a timeout gives EINTR instead. That ends the write, or each save would renew the timeout.
_MAY_RESTART = -512


class CutWrite:
    """A write that has returned early, in a traced thread that has not seen the result yet."""

    def __init__(
        self, thread: int, registers: list[int], descriptor: int, pieces: list[_Piece]
    ) -> None:
        self._thread = thread
        self._registers = registers
        self._processor = _PROCESSORS_BY_REGISTER_COUNT[len(registers)]
        self._descriptor = descriptor
        self._file = self._file_now()
        self._pieces = pieces
        self._written = registers[self._processor.result]
        self._is_in_call = False

    @classmethod
    def find(cls, thread: int) -> CutWrite | None:
        """Return the write that a stopped thread has just left, if it wrote only a part."""
        registers = ptrace.read_registers(thread)
        processor = _PROCESSORS_BY_REGISTER_COUNT.get(len(registers))
        if not processor or registers[processor.result] <= 0:
            return None
        pieces = _pieces_of_write(thread, registers, processor)
        if not _first_unwritten(pieces, registers[processor.result]):
            return None
        code = ptrace.read_word(thread, registers[processor.program_counter] - _WORD.size)
        if not processor.call_code.search(_WORD.pack(code)):
            return None
        if processor.descriptor != processor.result:
            return cls(thread, registers, registers[processor.descriptor], pieces)
        descriptor = ptrace.first_argument(thread)
        return None if descriptor is None else cls(thread, registers, descriptor, pieces)

    def goes_on_after(self, stop: ptrace.TraceStop) -> bool:
        """Set the stopped thread up to write the rest, or to see the result. Return which."""
        registers = ptrace.read_registers(self._thread)
        if not self._stands_at_the_call(registers):
            return False
        if stop.is_at_system_call:
            self._is_in_call = not self._is_in_call
            if self._is_in_call:
                return True
            may_go_on = self._count_result(registers[self._processor.result])
        else:
            # These two would have ended the write without any save.
            may_go_on = not stop.is_job_control and not self._may_catch(stop.pending_signal)
        rest = _first_unwritten(self._pieces, self._written)
        # Another thread may have given the descriptor's number to another file.
        if may_go_on and rest and self._file and self._file == self._file_now():
            ptrace.write_registers(self._thread, self._to_write(rest))
            return True
        ptrace.write_registers(self._thread, self._to_see_the_result())
        return False

    def _stands_at_the_call(self, registers: list[int]) -> bool:
        """Return whether these registers are the writer's. A new program may have taken its id."""
        if len(registers) != len(self._registers):
            return False
        place = self._processor.program_counter
        return self._registers[place] - registers[place] in (0, self._processor.call_bytes)

    def _file_now(self) -> tuple[int, int] | None:
        """Return the device and the inode that the descriptor stands for, or None if it is shut."""
        try:
            with system.as_owner_of(self._thread):
                status = os.stat(f"/proc/{self._thread}/fd/{self._descriptor}")
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def _count_result(self, result: int) -> bool:
        """Add what the call that has just ended wrote. Return False if it has failed."""
        self._written += max(result, 0)
        return result > 0 or result == _MAY_RESTART

    def _may_catch(self, signal_number: int) -> bool:
        """Return whether the thread's process may have a handler for a signal. 0 is no signal."""
        if not signal_number:
            return False
        status = procs.read_proc_file(self._thread, "status")
        mask = re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE)
        if not mask:  # gVisor does not say.
            return True
        return bool(int(mask[1], 16) & 1 << (signal_number - 1))

    def _to_write(self, piece: _Piece) -> list[int]:
        """Return the registers of the thread just before a call that writes one piece."""
        processor = self._processor
        registers = self._registers.copy()
        number = registers[processor.number_afterwards]
        registers[processor.number] = processor.write if number == processor.writev else number
        registers[processor.descriptor] = self._descriptor
        registers[processor.address] = piece.address
        registers[processor.size] = piece.size
        registers[processor.program_counter] -= processor.call_bytes
        return registers

    def _to_see_the_result(self) -> list[int]:
        """Return the registers of the thread just after its own call, with all that was written."""
        registers = self._registers.copy()
        registers[self._processor.result] = self._written
        return registers


def _pieces_of_write(thread: int, registers: list[int], processor: _Processor) -> list[_Piece]:
    """Return what a stopped thread's last call was to write, or [] if that was no write."""
    number = registers[processor.number_afterwards]
    address = registers[processor.address]
    count = registers[processor.size]
    if number in (processor.write, processor.sendto):
        return [_Piece(address, count)]
    # A writev is finished by plain writes, but gVisor would repeat the call by its old number.
    if number != processor.writev or not 0 < count <= _MAX_PIECES or identity.is_under_gvisor():
        return []
    # The address is that of a list, in which each piece has two words.
    words = [ptrace.read_word(thread, address + index * _WORD.size) for index in range(2 * count)]
    return list(map(_Piece, words[::2], words[1::2]))


def _first_unwritten(pieces: list[_Piece], written: int) -> _Piece | None:
    """Return what is left of the first piece that lies beyond so many bytes, or None if none."""
    for piece in pieces:
        if written < piece.size:
            return _Piece(piece.address + written, piece.size - written)
        written -= piece.size
    return None
