"""A program that runs in a sandbox beside its calls, with streamed input and output."""

import contextlib
import io
import json
import threading
from collections.abc import Callable
from typing import Any, Self

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.open_attachment import StreamBroken
from fumehood.sandbox.config.options import MIB, number
from fumehood.sandbox.contract import attachments, protocol
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_UNREAD, _MESSAGE = 16 * MIB, 256 * 1024


class _Output(io.RawIOBase):
    def __init__(self) -> None:
        self._data, self._changed = bytearray(), threading.Condition()
        self._has_ended = self._drops = False

    def add(self, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._data) < _UNREAD or self._drops)
            self._data += data * (len(self._data) < _UNREAD)
            self._changed.notify_all()

    def finish(self, has_ended: bool) -> None:
        with self._changed:
            self._drops, self._has_ended = True, self._has_ended or has_ended
            self._changed.notify_all()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._data or self._has_ended)
            size = min(len(buffer), len(self._data))
            buffer[:size] = self._data[:size]
            del self._data[:size]
            self._changed.notify_all()
        return size


class _Input(io.RawIOBase):
    def __init__(self, send: Callable[[bytes], None], end: Callable[[], None]) -> None:
        self._send, self._end = send, end

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError("stdin is closed")
        data = bytes(memoryview(data))
        try:
            for start in range(0, len(data), _MESSAGE):
                self._send(attachments.INPUT + data[start : start + _MESSAGE])
        except StreamBroken:
            raise BrokenPipeError("the process has ended") from None
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with contextlib.suppress(StreamBroken):
                self._end()


def terminal_size(rows: int, columns: int) -> tuple[int, int]:
    """Raises `InvalidInput`."""
    parse = number(1, 10_000, whole=True)
    return parse(rows, "rows"), parse(columns, "columns")


class Process:
    """From `Sandbox.spawn`. Leaving its block, or the end of this program, kills it.

    `stdin`, `stdout` and `stderr` are binary files. With a terminal all output is in `stdout`, and
    `read1` gives what has come so far. The program waits while 16 MiB of either is unread.
    """

    def __init__(self, backend: Backend, sandbox: str, visit: attachments.Spawn) -> None:
        self._backend, self._sandbox = backend, sandbox
        self._visiting = backend.visits.begin(sandbox, visit)
        self._outputs = {protocol.STDOUT: _Output(), protocol.STDERR: _Output()}
        self.stdout, self.stderr = map(io.BufferedReader, self._outputs.values())
        self.stdin = _Input(self._visiting.stream.send, self._visiting.stream.end)
        self._ended = attachments.Ended(
            exit_code=137, lost="its sandbox was parked, or its worker lost"
        )
        self._over = threading.Event()
        threading.Thread(target=self._listen, name="process", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Failure, TimeoutError):
            self.kill()
            self.wait(10)
        self._visiting.stream.close()

    def _listen(self) -> None:
        with self._visiting.stream as stream, contextlib.suppress(Failure):
            for message in stream:
                if message.startswith(attachments.ENDED):
                    self._ended = json.loads(message[1:])
                else:
                    self._outputs[message[0]].add(message[1:])
        self._over.set()
        for output in self._outputs.values():
            output.finish(has_ended=True)

    def resize(self, rows: int, columns: int) -> None:
        """Give its terminal another size. Does nothing if it has none, or has ended."""
        size = attachments.ROWS_AND_COLUMNS.pack(*terminal_size(rows, columns))
        with contextlib.suppress(StreamBroken):
            self._visiting.stream.send(attachments.SIZE + size)

    def poll(self) -> int | None:
        """As `wait`, but None at once if it still runs."""
        return self.wait() if self._over.is_set() else None

    def wait(self, timeout: float | None = None) -> int:
        """Its exit code, once its files are saved. Signal n gives 128 + n.

        Raises `TimeoutError` after `timeout` seconds, and `Failure` if its container was lost.
        """
        if not self._over.wait(timeout):
            raise TimeoutError("the process is still running")
        if lost := self._ended["lost"]:
            raise Failure(f"The process was lost: {one_line(lost, 300)}.")
        self._backend.sandboxes.settled(self._sandbox)
        return self._ended["exit_code"]

    def kill(self) -> None:
        """Kill it, and all that it started. Does nothing if it has ended."""
        if not self._over.is_set():
            for output in self._outputs.values():
                output.finish(has_ended=False)
            self._backend.visits.kill(self._sandbox, self._visiting)
