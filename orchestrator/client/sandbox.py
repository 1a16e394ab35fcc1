"""A sandbox, as a program sees it."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Self

from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice, parse_timeout
from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.calls import OnOutput
from fumehood.orchestrator.service.backend.sandbox_records import temporary_name
from fumehood.orchestrator.service.backend.transfers import Piece
from fumehood.sandbox.config import options
from fumehood.sandbox.config.options import quoted
from fumehood.sandbox.contract import attachments, protocol, records
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import Checkpoint
from fumehood.tools.result import Error, Failure, InvalidInput, Json, Result
from fumehood.tools.spec import DEFAULT_TIMEOUT, Spec

if TYPE_CHECKING:
    from fumehood.orchestrator.client.changes import Changes
    from fumehood.orchestrator.client.forward import Forward
    from fumehood.orchestrator.client.spawned_process import Process

StrPath = str | os.PathLike[str]
_MAX_OUTPUT = 256 * options.MIB  # of exec's stdout and stderr, each


@dataclass(frozen=True)
class Completed:
    """How a program of `Sandbox.exec` ended."""

    exit_code: int  # 128 + n after signal n; 127 for a missing program, 126 for one that cannot run
    stdout: bytes
    stderr: bytes
    timed_out: bool
    error: Error | None
    network: list[Json]
    notes: list[str] = field(default_factory=list)  # such as what a new container lacks


class Sandbox:
    """A workspace with a policy, from `Client.sandbox`. Threads may share it.

    Its calls run in order. Other than `call` and `acall`, methods raise `InvalidInput` for a wrong
    argument, and `Failure` when the request could not be carried out.
    """

    def __init__(self, backend: Backend, name: str, toolbox: Toolbox | None = None) -> None:
        self._backend, self.name = backend, name
        self._toolbox = toolbox or Toolbox(ToolChoice(), ToolChoice().specs())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._backend.sandboxes.park(self.name)  # unlike a removal, it waits for the container
        self.close()

    def close(self) -> None:
        """Remove the sandbox, unless it has a name."""
        self._backend.sandboxes.remove_temporary(self.name)

    def remove(self) -> None:
        """Delete the sandbox and its files. Calls that still run end as `cancelled`."""
        self._backend.sandboxes.remove(self.name)

    @property
    def tools(self) -> Mapping[str, Spec]:
        """The tools that `call` takes, by name."""
        return self._toolbox.specs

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
        """Run a tool. Every outcome is a result, never an exception.

        An irreversible tool is `denied` unless it is `approved`. `on_output` gets samples of a
        command's output as it comes. Setting `stop`, like Ctrl-C, kills the call.
        """
        try:
            request = self._toolbox.request(tool, input, timeout)
            if request.once and not approved:
                raise Failure(
                    f"{tool} needs approval, and none was given. It did not run.", "denied"
                )
            show = (lambda _, __, data: on_output(data)) if on_output else None
            return self._backend.calls.call(self.name, Call(request), show, stop)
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
        stdin: bytes | IO[bytes] | None = b"",
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        *,
        on_output: OnOutput | None = None,
        capture: bool = True,
        user: str | None = None,
        stop: threading.Event | None = None,
    ) -> Completed:
        """Run a program in the workspace, apart from the shell, with exact bytes in and out.

        However the program ends, that is in the `Completed`. This raises `Failure` if the sandbox
        was lost or could not open, or if stdout or stderr passes 256 MiB. `on_output` gets the
        stream, the offset and the bytes of output as it comes. Without `capture` it alone gets
        them, and there is no limit. `stdin` may be a binary file, which is read as it is needed.
        `user` is a name or a number, in a sandbox with root. Setting `stop` kills the program.
        """
        words = _argv(argv)
        request = protocol.Exec(
            argv=words,
            env=_variables({} if env is None else env),
            cwd=None if cwd is None else _path(cwd, "cwd"),
            timeout=DEFAULT_TIMEOUT if timeout is None else parse_timeout(timeout),
            user=_user(user),
            live=bool(on_output),
            limit=_MAX_OUTPUT if capture else None,
            label=f"exec {' '.join(words)[:60]}",
        )
        if not isinstance(stdin, io.IOBase):
            stdin = _bytes(b"" if stdin is None else stdin, "stdin")

        def take(pieces: Iterable[Piece]) -> dict[int, io.BytesIO]:
            kept = {protocol.STDOUT: io.BytesIO(), protocol.STDERR: io.BytesIO()}
            offsets = dict.fromkeys(kept, 0)
            for kind, data in pieces:
                if on_output:
                    on_output(kind, offsets[kind], data)
                offsets[kind] += len(data)
                kept[kind].write(data if capture else b"")
            return kept

        result, kept = self._backend.transfers.pipe(self.name, request, take, stdin, stop)
        data = (result if kept else result.checked()).data
        stdout, stderr = (output.getvalue() for output in (kept or {}).values())
        timed_out = bool(result.error and result.error.code == "timeout")
        if data["cut"] and not timed_out:
            raise Failure(
                "The output is over exec's limit of 256 MiB. Write it to a file.", "tool_failed"
            )
        return Completed(
            data["exit_code"], stdout, stderr, timed_out, result.error, result.network, result.notes
        )

    async def aexec(self, argv: Sequence[StrPath], **given: Any) -> Completed:
        """`exec` for asyncio. Cancelling the task kills the program."""
        return await in_thread(lambda stop: self.exec(argv, stop=stop, **given))

    def spawn(
        self,
        argv: Sequence[StrPath] | None,
        pty: bool | tuple[int, int] = False,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
    ) -> Process:
        """Start a program beside the line of calls. It has no time limit, and holds up no call.

        With `pty` it has a terminal, of 24 rows and 80 columns or of the pair that is given. An
        `argv` of None is then a shell in the lasting one's folder, with its exports. What the
        program writes is saved every few seconds, and when it ends.
        """
        from fumehood.orchestrator.client.spawned_process import Process, terminal_size

        visit = attachments.Spawn(
            op="spawn",
            argv=[] if pty and argv is None else _argv(argv),
            env=_variables({} if env is None else env),
            cwd=None if cwd is None else _path(cwd, "cwd"),
            user=_user(user),
            terminal=terminal_size(*((24, 80) if pty is True else pty)) if pty else None,
        )
        return Process(self._backend, self.name, visit)

    def forward(self, port: int, local: int | None = None) -> Forward:
        """Show a port of the sandbox on this machine's loopback, until the `Forward` is closed.

        Its own port is `local`, where 0 means any. By default it is the same one, if that is free.
        """
        from fumehood.orchestrator.client.forward import Forward

        port = options.number(1, 65535, whole=True)(port, "port")
        local = None if local is None else options.number(0, 65535, whole=True)(local, "local")
        return Forward(self._backend, self.name, port, local)

    def write_bytes(
        self, path: StrPath, data: bytes | IO[bytes], *, user: str | None = None
    ) -> None:
        """Write a file, relative to the workspace, and make its folders. Also raises `OSError`.

        `data` may be a file that is open for reading and can seek.
        """
        if not isinstance(data, io.IOBase) or not data.seekable():
            data = _bytes(data, "data")
        _check_file_result(
            self._backend.transfers.write_file(self.name, _path(path, "path"), data, _user(user))
        )

    def read_bytes(
        self, path: StrPath, *, user: str | None = None, limit: int | None = None
    ) -> bytes:
        """A regular file, relative to the workspace. Also raises the built-in `OSError`s.

        One of more than `limit` bytes is refused, with EFBIG.
        """

        def take(pieces: Iterable[Piece]) -> bytes:
            content = io.BytesIO()  # unlike a join, it never holds the bytes twice
            content.writelines(data for _, data in pieces)
            return content.getvalue()

        request = protocol.ReadFile(path=_path(path, "path"), user=_user(user), limit=limit)
        result, content = self._backend.transfers.pipe(self.name, request, take)
        _check_file_result(result)
        if result.data["cut"]:
            raise Failure("The sandbox sent more bytes than it can hold.", "tool_failed")
        return content or b""

    def park(self, stop: threading.Event | None = None) -> list[str]:
        """Take a last checkpoint and end the container. The next call starts a new one.

        Returns notes on what that one will lack, such as background processes.
        """
        result = self._backend.sandboxes.park(self.name, stop)
        return [] if stop and stop.is_set() else list(result.checked().data)

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first. A named sandbox or a run keeps them all, and any other its last 32."""
        return list(self._backend.sandboxes.checkpoints(self.name).values())

    def rewind(self, checkpoint: int) -> None:
        """Go back to a checkpoint; 0 is the empty sandbox. Later ones stay, so it can be undone."""
        self._backend.sandboxes.rewind(self.name, checkpoint)

    def fork(self, checkpoint: int | None = None, name: str | None = None) -> Sandbox:
        """A copy with the same policy and tools, which shares stored data.

        It lasts until it is closed, or with a `name`, until it is removed. A name that is taken
        raises `InvalidInput`.
        """
        kind: records.Kind = "temporary" if name is None else "named"
        name = temporary_name() if name is None else records.check_name(name)
        self._backend.sandboxes.fork(self.name, name, kind, checkpoint)
        return Sandbox(self._backend, name, self._toolbox)

    def copy_in(self, *paths: StrPath, secrets: bool | Sequence[str] = False) -> None:
        """Copy folders or files into the workspace, as the state that `changes` compares with.

        Ignored files stay out, and so do secrets unless `secrets` is True or names their paths. A
        path that went in before is brought up to date, as by `sync`.
        """
        from fumehood.orchestrator.project.copy_in import sync

        allowed = secrets if isinstance(secrets, bool) else options.strings(secrets, "secrets")
        sync.copy_in(self._backend, self.name, options.strings(paths, "paths"), allowed)

    def sync(self, *, markers: bool = False) -> list[Json]:
        """Bring in the user's edits and deletions since the inputs went in, and tell the model.

        Returns each file's `path` and `status`. A conflict raises `Failure` and changes nothing,
        unless it is in text and `markers` is set. Then the file gets git's conflict markers.
        """
        from fumehood.orchestrator.project.copy_in import sync

        return sync.sync(self._backend, self.name, markers)

    def take(self, other: Sandbox, *, markers: bool = False) -> list[Json]:
        """Merge another sandbox's `changes` into this one: all of them, or none.

        It returns and raises as `sync` does. Taking the same changes again does nothing.
        """
        from fumehood.orchestrator.project.diff import merge_sandboxes

        request = merge_sandboxes.request(
            self._backend, other.name, self.name, markers, label="take"
        )
        return list(self._backend.calls.call(self.name, Call(request)).checked().data)

    def export(self, target: StrPath, path: str = ".", *, accept: Sequence[str] = ()) -> list[str]:
        """Copy a file, or a folder's content, out: all of it or none.

        Returns notes on what was left out as unsafe. That includes new or changed files that
        tools run by themselves, unless `accept` names them.
        """
        from fumehood.orchestrator.project.write_back import export

        path, accepted = _path(path, "path"), options.strings(accept, "accept")
        return export.export(self._backend, self.name, path, _path(target, "target"), accepted)

    @contextlib.contextmanager
    def changes(self, *, unapplied: bool = False) -> Iterator[Changes]:
        """How the workspace differs from what went in, or from what was last applied.

        Use it within the block.
        """
        from fumehood.orchestrator.client.changes import Changes
        from fumehood.orchestrator.project.diff import comparison

        with comparison.compare(self._backend, self.name) as found:
            yield Changes(found, unapplied)


def _check_file_result(result: Result) -> None:
    if result.error and result.data:
        raise OSError(getattr(errno, result.data["errno"], errno.EIO), result.error.message)
    result.checked()


def _argv(argv: Any) -> list[str]:
    is_list = isinstance(argv, Sequence) and not isinstance(argv, str | bytes)
    if not is_list or not (words := options.strings(list(argv), "argv")) or not words[0]:
        raise InvalidInput('argv must be a list that starts with a program, such as ["ls", "-l"]')
    return list(words)


def _user(value: Any) -> str | None:
    return None if value is None else options.text(value, "user")


def _path(value: Any, name: str) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        raise InvalidInput(f"{name} must be a path, not {quoted(value)}")
    return path


def _bytes(value: Any, name: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        hint = "; use its .encode()" * isinstance(value, str)
        raise InvalidInput(f"{name} must be bytes, not {type(value).__name__}{hint}")
    return bytes(value)


def _variables(env: Any) -> dict[str, str]:
    texts = (*env, *env.values()) if isinstance(env, Mapping) else (None,)
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise InvalidInput("env must map strings to strings, without NUL characters")
    if any(not name or "=" in name for name in env):
        raise InvalidInput("a variable's name cannot be empty or hold '='")
    return dict(env)
