"""Starts and reaches kept processes, and manages the entries of folders. See `processes.py`."""

import contextlib
import json
import signal
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.transfers import raise_file_error
from fumehood.sandbox.config.models import validate
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import UseProcess
from fumehood.sandbox.contract.processes import FileEntry, ProcessNews
from fumehood.tools.result import Failure, InvalidInput, Missing
from fumehood.tools.text import one_line

T = TypeVar("T")
_STOP_POLL_SECONDS = 0.2
_MAX_COMPLAINT_BYTES = 4000
_MAX_LINE_BYTES = 32 * MIB


def from_sandbox(kind: type[T], answer: Any) -> T:
    """Return a sandbox's answer, as JSON or parsed, as a `kind`. Raises `Failure` if it is not."""
    try:
        return validate(kind, json.loads(answer) if isinstance(answer, bytes) else answer)
    except (ValueError, RecursionError):
        raise Failure("The sandbox sent a malformed answer.", "tool_failed") from None


def _accepted(news: ProcessNews) -> ProcessNews:
    """Return an answer about a process. Raises `InvalidInput` or `Missing` if it is a refusal."""
    if news.refusal == "missing":
        raise Missing("there is no such process")
    if news.refusal == "failed":
        raise InvalidInput(f"the process cannot be used so: {one_line(news.problem, 300)}")
    return news


class ProcessService:
    """Serves one sandbox. Its methods raise `Failure`."""

    def __init__(self, backend: Backend, sandbox: str) -> None:
        self._backend = backend
        self._sandbox = sandbox

    def start(
        self, request: protocol.StartProcess, stop: threading.Event, key: str = ""
    ) -> ProcessNews:
        """Start a process in a call, and return its first news. Setting `stop` ends the wait.

        Of the starts that have the same `key`, only the first runs.
        """
        call = protocol.Call.with_key(request, key)
        result = self._backend.calls.call(self._sandbox, call, stop=stop)
        return _accepted(from_sandbox(ProcessNews, result.checked().data))

    def run_to_end(
        self, request: protocol.StartProcess, stop: threading.Event, key: str
    ) -> Generator[ProcessNews]:
        """Start a process, and yield its news. Its files are saved before the last.

        It is killed if `stop` is set, or if the caller gives up.
        """
        news = self.start(request, stop, key)
        if news.exit_code is None:
            rest = UseProcess(pid=news.pid, follows=True, offset=news.offset)
            try:
                with self.using(rest, stop) as answers:
                    yield news
                    for news in answers:
                        if news.exit_code is None:
                            yield news
            except BaseException:
                self.kill(rest.pid)
                raise
            self._backend.sandboxes.save(self._sandbox)
        yield news

    def kill(self, pid: int) -> None:
        """Kill a process and its group, if it can still be reached. Never raises."""
        with contextlib.suppress(Failure):
            self.ask(UseProcess(pid=pid, signal=signal.SIGKILL), threading.Event())

    def kill_tagged(self, tag_start: str) -> int:
        """Kill the processes whose tag has a start, and return how many there were."""
        if not self._backend.sandboxes.get(self._sandbox).token:
            return 0
        running = self.ask(UseProcess(lists=True), threading.Event()).running
        pids = [pid for pid, tag, _ in running if tag.startswith(tag_start)]
        for pid in pids:
            self.kill(pid)
        return len(pids)

    def ask(self, request: UseProcess, stop: threading.Event) -> ProcessNews:
        """Act on a process, or list them, and return the one answer."""
        with self.using(request, stop) as answers:
            return next(answers)

    @contextlib.contextmanager
    def using(self, request: UseProcess, stop: threading.Event) -> Iterator[Iterator[ProcessNews]]:
        """Yield the answers to a request beside the calls. Setting `stop` breaks them off."""
        is_over = threading.Event()

        def hang_up_when_stopped() -> None:
            """Close the attachment once `stop` is set, unless the block is over first."""
            while not is_over.wait(_STOP_POLL_SECONDS):
                if stop.is_set():
                    attachment.close()
                    return

        def answers() -> Iterator[ProcessNews]:
            """Yield each answer, up to the one that says that the process has ended."""
            for message in attachment:
                news = _accepted(from_sandbox(ProcessNews, message))
                yield news
                if news.exit_code is not None:
                    return
            raise Failure("The sandbox's container ended.")

        with self._backend.attachments.open(self._sandbox, request) as attachment:
            threading.Thread(target=hang_up_when_stopped, daemon=True).start()
            try:
                yield answers()
            finally:
                is_over.set()

    def manage_files(self, request: protocol.ManageFiles) -> list[FileEntry]:
        """Look at or change an entry of a folder, in a call. Also raises `OSError`."""
        result = self._backend.calls.call(self._sandbox, protocol.Call(request))
        raise_file_error(result)
        return from_sandbox(list[FileEntry], result.data)


def printed_lines(answers: Iterator[ProcessNews], complaints: bytearray) -> Iterator[bytes]:
    """Yield each whole line of a process's stdout. The start of its stderr goes to `complaints`."""
    unfinished = bytearray()
    for news in answers:
        for stream, data in news.decoded_output():
            if stream == "stderr":
                complaints += data[: max(_MAX_COMPLAINT_BYTES - len(complaints), 0)]
                continue
            *ends, start = data.split(b"\n")
            for end in ends:
                yield bytes(unfinished + end)
                unfinished.clear()
            unfinished += start
            if len(unfinished) > _MAX_LINE_BYTES:
                raise Failure("One result is over the limit of 32 MiB.", "tool_failed")
