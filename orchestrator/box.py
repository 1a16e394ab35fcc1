"""A sandbox, as a program sees it. Safe to share between threads; its calls run in order."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from fumehood.orchestrator.aio import in_thread
from fumehood.orchestrator.dispatch import Dispatcher, Output, Ticket, Upload
from fumehood.orchestrator.toolbox import Toolbox, ToolChoice, parse_timeout
from fumehood.sandbox.ledger import SIDE, Kind, Point
from fumehood.tools.result import Error, Failure, InvalidInput, Json, Result
from fumehood.tools.spec import DEFAULT_TIMEOUT, Spec

if TYPE_CHECKING:
    from fumehood.orchestrator.project.changes import Changes

StrPath = str | os.PathLike[str]
TRANSFER_SECONDS = 600


@dataclass(frozen=True)
class Completed:
    exit_code: int  # 128 + n after signal n; 127 for a missing program, 126 for one that cannot run
    stdout: bytes
    stderr: bytes
    timed_out: bool
    error: Error | None
    network: list[Json]


def transfer(function: str, **arguments: Any) -> Ticket:
    request = {"op": "transfer", "function": function, "arguments": arguments, "label": function}
    return Ticket({**request, "timeout": TRANSFER_SECONDS})


class Sandbox:
    def __init__(self, dispatcher: Dispatcher, name: str, temporary: bool = False) -> None:
        self.dispatcher, self.name = dispatcher, name
        if temporary:
            dispatcher.temporary.add(name)
        self._ledger = dispatcher.ledger
        self.toolbox = Toolbox(ToolChoice(), ToolChoice().specs([]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.park()  # unlike a removal, this waits until the container is gone
        self.close()

    def close(self) -> None:
        """Remove the sandbox, unless it has a name."""
        if self.name in self.dispatcher.temporary:
            self.remove()

    def remove(self) -> None:
        self._ledger.remove(self.name)
        self.dispatcher.temporary.discard(self.name)

    @property
    def tools(self) -> Mapping[str, Spec]:
        return self.toolbox.specs

    def equip(self, choice: ToolChoice, stop: threading.Event | None = None) -> None:
        """Choose the tools. Users' files are loaded beside the sandbox, never on this machine."""
        found = []
        for file, source in choice.sources.items():
            ticket = Ticket({"op": "describe", "source": source, "timeout": 60}, side=True)
            try:
                described = self.send(ticket, stop=stop).checked().data
            except InvalidInput as error:
                raise InvalidInput(f"Cannot load {file}: {error}") from None
            found += [Spec(**{**fields, "source": source}) for fields in described]
        self.toolbox = Toolbox(choice, choice.specs(found))

    def send(
        self,
        ticket: Ticket,
        stdin: bytes = b"",
        on_output: Output | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        if stdin:
            upload = Upload(self._ledger, ticket.id)
            upload.write(stdin)
            ticket.request["stdin"] = upload.close()
        if on_output:
            ticket.request["live"] = True
        return self.dispatcher.call(self.name, ticket, on_output, stop)

    def call(
        self,
        tool: str,
        input: Any,
        timeout: float | None = None,
        *,
        approved: bool = False,
        on_output: Callable[[bytes], None] | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        """Run a tool. Every outcome is a result, never an exception."""
        try:
            ticket = self.toolbox.ticket(tool, input, timeout)
            if self.tools[tool].irreversible and not approved:
                raise Failure(
                    f"{tool} needs approval, and none was given. It did not run.", "denied"
                )
        except Failure as refusal:
            return refusal.result()
        try:
            return self.send(ticket, b"", on_output and (lambda _, __, data: on_output(data)), stop)
        except Failure as failure:
            return failure.result()

    async def acall(
        self, tool: str, input: Any, timeout: float | None = None, *, approved: bool = False
    ) -> Result:
        """`call` for asyncio. Cancelling the task kills the call."""
        return await in_thread(
            lambda stop: self.call(tool, input, timeout, approved=approved, stop=stop)
        )

    def exec(
        self,
        argv: Sequence[StrPath],
        stdin: bytes | None = b"",
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        *,
        on_output: Output | None = None,
    ) -> Completed:
        """Run a program in /workspace, apart from the shell. Raises `Failure` if not tried."""
        words, env = [os.fspath(word) for word in argv], dict(env or {})
        if isinstance(argv, str) or not words or not words[0]:
            raise InvalidInput(
                'argv must be a list that starts with a program, such as ["ls", "-l"]'
            )
        if not all(isinstance(t, str) and "\0" not in t for t in (*words, *env, *env.values())):
            raise InvalidInput("argv and env must be strings without NUL characters")
        if any(not name or "=" in name for name in env):
            raise InvalidInput("a variable's name cannot be empty or hold '='")
        request = {
            "op": "exec",
            "process": {"argv": words, "env": env, "cwd": cwd and os.fspath(cwd)},
            "timeout": DEFAULT_TIMEOUT if timeout is None else parse_timeout(timeout),
            "label": f"exec {' '.join(words)[:60]}",
        }
        result = self.send(Ticket(request), stdin or b"", on_output)
        data = (result if result.data else result.checked()).data
        stdout, stderr = (b"".join(self.dispatcher.download(data[s])) for s in ("stdout", "stderr"))
        timed_out = bool(result.error and result.error.code == "timeout")
        if (data["stdout"]["cut"] or data["stderr"]["cut"]) and not timed_out:
            raise Failure(
                "The output is over exec's limit of 256 MiB. Write it to a file.", "tool_failed"
            )
        return Completed(data["exit_code"], stdout, stderr, timed_out, result.error, result.network)

    def write_bytes(self, path: StrPath, data: bytes) -> None:
        """Write a file, relative to /workspace. Raises the built-in OSErrors."""
        self.pull(transfer("write_bytes", path=os.fspath(path), size=len(data)), data)

    def read_bytes(self, path: StrPath) -> bytes:
        return b"".join(self.pull(transfer("read_bytes", path=os.fspath(path))))

    def pull(self, ticket: Ticket, stdin: bytes = b"") -> Iterator[bytes]:
        """Do a transfer, and return what it wrote."""
        result = self.send(ticket, stdin)
        if result.error and result.data and result.data["errno"]:
            code = getattr(errno, result.data["errno"], errno.EIO)
            raise OSError(code, result.error.message)
        if result.checked().data["stdout"]["cut"]:
            raise Failure("The sandbox sent more bytes than it can hold.", "tool_failed")
        return self.dispatcher.download(result.data["stdout"])

    def park(self, stop: threading.Event | None = None) -> None:
        """Take a last checkpoint and end the container. The next call starts a new one."""
        for side in (False, True):
            if "token" in self._ledger.box(self.name + SIDE * side):
                self.send(Ticket({"op": "park", "label": "background jobs"}, side=side), stop=stop)

    def checkpoints(self) -> list[Point]:
        return list(self._ledger.points(self.name).values())

    def rewind(self, checkpoint: int) -> None:
        """Go back to a checkpoint; 0 is the empty sandbox. Later ones stay, so it can be undone."""
        self._check_exists(checkpoint)
        self.park()
        self._ledger.op("reset", self.name, "head", checkpoint)

    def fork(
        self, checkpoint: int | None = None, name: str | None = None, kind: Kind = "temporary"
    ) -> Sandbox:
        """A copy that shares stored data. It lasts until it is closed."""
        self._check_exists(checkpoint)
        name = name or temporary_name()
        if not self._ledger.op(
            "fork", self.name, name, kind, "" if checkpoint is None else checkpoint
        ):
            raise Failure(f"The sandbox {self.name} was removed.")
        return Sandbox(self.dispatcher, name, kind == "temporary")

    def _check_exists(self, checkpoint: int | None) -> None:
        if checkpoint and checkpoint not in self._ledger.points(self.name):
            raise InvalidInput(
                f"there is no checkpoint {checkpoint}; `fumehood rewind {self.name}` lists them"
            )

    def copy_in(self, *paths: StrPath, secrets: bool = False) -> None:
        """Copy folders or files into the workspace, as the state that `changes` compares with."""
        from fumehood.orchestrator.project import intake

        for ticket in intake.upload(self, paths, secrets):
            self.send(ticket).checked()

    def export(self, target: StrPath, path: str = ".") -> list[str]:
        """Copy a file, or a folder's content, out. Returns notes on what was left out."""
        from fumehood.orchestrator.project import export

        return export.export(self, path, target)

    @contextlib.contextmanager
    def changes(self) -> Iterator[Changes]:
        """How the workspace differs from what went in."""
        from fumehood.orchestrator.project import changes

        with changes.compare(self) as found:
            yield found


def temporary_name() -> str:
    return f"tmp-{secrets.token_hex(6)}"
