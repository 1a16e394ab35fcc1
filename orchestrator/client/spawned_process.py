"""A program that runs in a sandbox beside its calls, with streamed input and output."""

import contextlib
import io
import json
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import Api
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import attachments, protocol
from fumehood.sandbox.contract.pieces import in_pieces
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

# The program has to wait while this much of its stdout, or of its stderr, is unread.
_MAX_UNREAD_BYTES = 16 * MIB
# Leaving a process's block waits this long for the killed program to end.
_KILL_WAIT_SECONDS = 10
_KILLED_EXIT_CODE = 137
_MAX_REASON_LENGTH = 300


class _OutputBuffer(io.RawIOBase):
    """A spawned program's stdout or stderr, which one thread fills while another reads it."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._changed = threading.Condition()
        self._has_ended = False
        self._drops_when_full = False

    def add(self, data: bytes) -> None:
        """Append output for the reader. If the buffer is full, first wait until it has room.

        After `drop_when_full`, output that finds the buffer full is thrown away instead.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._data) < _MAX_UNREAD_BYTES or self._drops_when_full
            )
            if len(self._data) < _MAX_UNREAD_BYTES:
                self._data += data
            self._changed.notify_all()

    def drop_when_full(self) -> None:
        """Make `add` drop output in place of waiting, so that unread output holds up no kill."""
        with self._changed:
            self._drops_when_full = True
            self._changed.notify_all()

    def mark_ended(self) -> None:
        """Record that no more output will come, so that a reader gets the end of the file."""
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def readable(self) -> bool:
        """Return True, which tells `io` that this file can be read."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Wait for output, and move what fits into `buffer`. Return its size, or 0 at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._data or self._has_ended)
            size = min(len(buffer), len(self._data))
            buffer[:size] = self._data[:size]
            del self._data[:size]
            self._changed.notify_all()
        return size


class _StdinWriter(io.RawIOBase):
    """A spawned program's stdin, as a binary file without a buffer."""

    def __init__(self, send: Callable[[bytes], None], end: Callable[[], None]) -> None:
        """Take an attachment's methods: `send` sends a message, and `end` closes the input."""
        self._send = send
        self._end = end

    def writable(self) -> bool:
        """Return True, which tells `io` that this file can be written."""
        return True

    def write(self, data: Any) -> int:
        """Send all of a bytes-like value to the program, and return the number of bytes.

        Raises `ValueError` if stdin is closed, and `BrokenPipeError` if the program has ended.
        """
        if self.closed:
            raise ValueError("stdin is closed")
        data = bytes(memoryview(data))
        try:
            for piece in in_pieces(data):
                self._send(attachments.INPUT + piece)
        except Failure:
            raise BrokenPipeError("the process has ended") from None
        return len(data)

    def close(self) -> None:
        """Close the program's input. This is harmless if the program has ended."""
        if not self.closed:
            super().close()
            with contextlib.suppress(Failure):
                self._end()


class Process:
    """A program that `Sandbox.spawn` has started in a sandbox.

    It is killed when its `with` block is left, or when the program that spawned it ends.

    `stdin`, `stdout` and `stderr` are binary files. With a terminal all output is in `stdout`, and
    `read1` gives what has come so far. The program waits while 16 MiB of either is unread.
    """

    def __init__(
        self, api: Api, sandbox: str, program: requests.StartProgram | requests.JoinAgent
    ) -> None:
        """Start or join `program` in the named sandbox, and a thread that receives its output."""
        self._api = api
        self._sandbox = sandbox
        self._pid = os.getpid()
        self._attachment = api.sandboxes.attach(sandbox, program)
        self._outputs = {protocol.STDOUT: _OutputBuffer(), protocol.STDERR: _OutputBuffer()}
        self.stdout = io.BufferedReader(self._outputs[protocol.STDOUT])
        self.stderr = io.BufferedReader(self._outputs[protocol.STDERR])
        self.stdin = _StdinWriter(self._attachment.send, self._attachment.end)
        # This ending stands unless the worker's last message says how the program ended.
        self._ending = attachments.Ended(
            exit_code=_KILLED_EXIT_CODE, lost="its sandbox was parked, or its worker lost"
        )
        self._is_over = threading.Event()
        threading.Thread(target=self._receive_messages, name="process", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Kill the program, unless this is a forked child of the process that spawned it."""
        if self._pid != os.getpid():
            return
        with contextlib.suppress(Failure, TimeoutError):
            self.kill()
            self.wait(_KILL_WAIT_SECONDS)
        self._attachment.close()

    def _receive_messages(self) -> None:
        """Store the program's output and its ending as they come. Then mark the program as over."""
        with contextlib.closing(self._attachment) as stream, contextlib.suppress(Failure):
            for message in stream:
                if message.startswith(attachments.ENDED):
                    self._ending = attachments.Ended.parse(json.loads(message[1:]))
                else:
                    self._outputs[message[0]].add(message[1:])
        self._is_over.set()
        for output in self._outputs.values():
            output.mark_ended()

    def resize(self, rows: int, columns: int) -> None:
        """Resize the program's terminal. Do nothing if the program has none, or has ended."""
        terminal = requests.TerminalSize.parse({"rows": rows, "columns": columns})
        size = attachments.ROWS_AND_COLUMNS.pack(terminal.rows, terminal.columns)
        with contextlib.suppress(Failure):
            self._attachment.send(attachments.SIZE + size)

    def poll(self) -> int | None:
        """Return None if the program still runs, and otherwise its exit code, as `wait` does."""
        return self.wait() if self._is_over.is_set() else None

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the program to end, save its files, and return its exit code.

        Signal n gives the code 128 + n.
        Raises `TimeoutError` after `timeout` seconds, and `Failure` if its container was lost.
        """
        if not self._is_over.wait(timeout):
            raise TimeoutError("the process is still running")
        if lost := self._ending.lost:
            raise Failure(f"The process was lost: {one_line(lost, _MAX_REASON_LENGTH)}.")
        self._api.files.save(self._sandbox)
        return self._ending.exit_code

    def kill(self) -> None:
        """Kill the program, and all that it started. Do nothing if it has ended."""
        if not self._is_over.is_set():
            for output in self._outputs.values():
                output.drop_when_full()
            self._attachment.kill()
