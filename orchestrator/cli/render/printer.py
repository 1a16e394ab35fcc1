"""Prints a sandboxed command's output as it arrives.

A pipe or a file gets the exact bytes. A terminal gets plain lines, with no escape sequences.
"""

import hashlib
import tempfile
from typing import IO, Any

from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.result import Failure
from fumehood.tools.text import readable

# On a terminal, a line is not printed until it ends or grows longer than this.
_MAX_UNFINISHED_LINE_BYTES = 64 * 1024
_READ_BYTES = 64 * 1024


class Printer:
    """Prints one output stream of a command, without repeating itself if the command runs again.

    After a worker is lost, the next attempt sends its output from the start. The part that overlaps
    what was already shown is collected in a temporary file, the "replay", and compared by its hash.
    If it is the same, it is skipped. If not, it is printed in full after a note, unless a program
    would read the two as one.
    """

    def __init__(self, stream: Any, is_data: bool = False) -> None:
        """Print to `stream`, which is a text stream with a `buffer`, such as `sys.stdout`.

        If the output `is_data` and goes to a pipe or a file, it never has parts of two attempts.
        """
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._takes_one_attempt = is_data and not self._is_terminal
        self._is_cut_off = False
        self._shown_bytes = 0
        self._shown_hash = hashlib.sha256()
        # This file has the start of a later attempt's output, until that can be compared.
        self._replay: IO[bytes] | None = None
        self._unfinished_line = b""

    def add(self, offset: int, data: bytes) -> None:
        """Print the next piece of output, except for what an earlier attempt has already shown.

        `offset` is where `data` starts in its attempt's output, so 0 begins a new attempt.
        """
        if self._is_cut_off:
            return
        if self._shown_bytes and offset == 0:
            self._replay = tempfile.TemporaryFile()  # noqa: SIM115
        if replay := self._replay:
            overlap_left = self._shown_bytes - replay.tell()
            replay.write(data[:overlap_left])
            if len(data) < overlap_left:
                return
            self._finish_replay(replay)
            data = data[overlap_left:]
        if not self._is_cut_off:
            self._show(data)

    def finish(self) -> None:
        """Print whatever output is still waiting, once the command has ended.

        Raises `Failure` if what was printed is only the start of an attempt that was lost.
        """
        if self._replay:
            self._finish_replay(self._replay)
        self._write_to_stream(self._unfinished_line)
        if self._is_cut_off:
            raise Failure(
                "A worker was lost, and the command ran again to its end, with other output. What "
                "stdout got is only the start of the first try, so discard it.",
                "outcome_unknown",
            )

    def _finish_replay(self, replay: Any) -> None:
        """Compare the file `replay`, the start of a later attempt's output, with what was shown.

        If they differ, print a note and then the whole file. The file is closed in either case.
        """
        self._replay = None
        with replay:
            replay.seek(0)
            if hashlib.file_digest(replay, "sha256").digest() == self._shown_hash.digest():
                return
            if self._takes_one_attempt:
                self._is_cut_off = True
                return
            terminal.note(
                "fumehood: a worker was lost, and the command ran again; its output follows"
            )
            self._shown_bytes = 0
            self._shown_hash = hashlib.sha256()
            replay.seek(0)
            while data := replay.read(_READ_BYTES):
                self._show(data)

    def _show(self, data: bytes) -> None:
        """Count and hash `data` as shown, and print it. A terminal is given only whole lines."""
        self._shown_bytes += len(data)
        self._shown_hash.update(data)
        if self._is_terminal:
            data = self._take_whole_lines(data)
        self._write_to_stream(data)

    def _take_whole_lines(self, data: bytes) -> bytes:
        """Add `data` to the unfinished line, return the lines that have ended, and keep the rest.

        A line that has grown too long to keep is returned although it has not ended.
        """
        pending = self._unfinished_line + data
        if len(pending) > _MAX_UNFINISHED_LINE_BYTES and b"\n" not in pending:
            end = len(pending)
        else:
            end = pending.rfind(b"\n") + 1
        self._unfinished_line = pending[end:]
        return pending[:end]

    def _write_to_stream(self, data: bytes) -> None:
        """Write `data` to the stream and flush it. For a terminal, make it plain text first."""
        if self._is_terminal:
            data = readable(data.decode(errors="replace")).encode()
        self._stream.buffer.write(data)
        self._stream.buffer.flush()
