"""A program's output as it comes: exact bytes for a pipe or a file, and plain lines otherwise."""

import hashlib
import tempfile
from typing import IO, Any

from fumehood.orchestrator.cli.render import terminal
from fumehood.tools.text import readable

_LONGEST_LINE = 64 * 1024  # that is held back until it ends


class Printer:
    """When a command runs again after a worker was lost, what is the same is not printed twice."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        self._shown, self._digest = 0, hashlib.sha256()
        self._again: IO[bytes] | None = None  # the start of a later attempt
        self._line = b""

    def add(self, offset: int, data: bytes) -> None:
        if self._shown and not offset:
            self._again = tempfile.TemporaryFile()  # noqa: SIM115
        if again := self._again:
            room = self._shown - again.tell()
            again.write(data[:room])
            if len(data) < room:
                return
            self._compare(again)
            data = data[room:]
        self._write(data)

    def finish(self) -> None:
        if self._again:
            self._compare(self._again)
        self._print(self._line)

    def _compare(self, again: Any) -> None:
        self._again = None
        with again:
            again.seek(0)
            if hashlib.file_digest(again, "sha256").digest() != self._digest.digest():
                terminal.note(
                    "fumehood: a worker was lost, and the command ran again; its output follows"
                )
                self._shown, self._digest = 0, hashlib.sha256()
                again.seek(0)
                while data := again.read(_LONGEST_LINE):
                    self._write(data)

    def _write(self, data: bytes) -> None:
        self._shown += len(data)
        self._digest.update(data)
        if self._is_terminal:
            data = self._line + data
            end = (
                len(data)
                if len(data) > _LONGEST_LINE and b"\n" not in data
                else data.rfind(b"\n") + 1
            )
            data, self._line = data[:end], data[end:]
        self._print(data)

    def _print(self, data: bytes) -> None:
        if self._is_terminal:
            data = readable(data.decode(errors="replace")).encode()
        self._stream.buffer.write(data)
        self._stream.buffer.flush()
