"""A sandbox, as a program sees it."""

import contextlib
import io
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self, Unpack

from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import Api, OnOutput, Report
from fumehood.orchestrator.api.replies import (
    Completed,
    FileChange,
    ImageInfo,
    RunPlace,
    SandboxInfo,
    Undone,
)
from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.changes import Changes
from fumehood.orchestrator.client.forward import Forward
from fumehood.orchestrator.client.keywords import KeepingKeywords
from fumehood.orchestrator.client.spawned_process import Process
from fumehood.orchestrator.project import user_folders
from fumehood.orchestrator.project.copy_in import setup_cache, sync
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.orchestrator.project.copy_in.sync_merge import SyncChoices
from fumehood.orchestrator.project.diff import comparison, merge_sandboxes
from fumehood.orchestrator.project.diff.merging import name_some
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.write_back import export, undo
from fumehood.sandbox.config import values
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.records import Checkpoint
from fumehood.tools.result import Failure, InvalidInput, Result, SandboxRemoved
from fumehood.tools.spec import Spec

StrPath = str | os.PathLike[str]
_DEFAULT_ROWS_AND_COLUMNS = (24, 80)
_MAX_PORT = 65535


class Sandbox:
    """A workspace with a policy, from `Client.sandbox`. Threads may share it.

    Its calls run in order. Other than `call` and `acall`, methods raise `InvalidInput` for a wrong
    argument, and `Failure` when the request could not be carried out.
    """

    def __init__(
        self,
        api: Api,
        report: Report,
        name: str,
        toolbox: Toolbox | None = None,
        is_temporary: bool = False,
        was_last: bool = False,
    ) -> None:
        """Make a handle for a sandbox that exists. Programs get theirs from a `Client`.

        Without a `toolbox` it has the built-in tools. If it `is_temporary`, `close` removes it.
        `was_last` says that the sandbox was asked for as "last".
        """
        self._api = api
        self._report = report
        self.name = name
        self._toolbox = toolbox or Toolbox.of_builtin(ToolChoice())
        self._is_temporary = is_temporary
        self._was_last = was_last
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        """Close the sandbox. After Ctrl-C, first wait until its container has ended."""
        if exception_type is KeyboardInterrupt and self._pid == os.getpid():
            with contextlib.suppress(Failure):
                self.park()
        self.close()

    def close(self) -> None:
        """Remove the sandbox, unless it has a name. In a forked child, this does nothing."""
        if self._is_temporary and self._pid == os.getpid():
            self.remove()

    def remove(self) -> None:
        """Delete the sandbox and its files. Calls that still run end as `cancelled`.

        A run's sandbox is refused, as it goes with its run.
        """
        self._api.sandboxes.remove(self.name)
        self._is_temporary = False

    def info(self) -> SandboxInfo:
        """Return the sandbox's policy, its current checkpoint, its worker and who made it."""
        info = self._api.sandboxes.find(self.name)
        if not info:
            raise SandboxRemoved.named(self.name)
        return info

    def image(self) -> ImageInfo:
        """Describe the image that the sandbox runs on. This starts its container if need be."""
        return self._api.sandboxes.image(self.name)

    @property
    def tools(self) -> Mapping[str, Spec]:
        """Return the tools that `call` takes, by name."""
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
        fields = {
            "choice": self._toolbox.choice,
            "specs": self._toolbox.specs if self._toolbox.choice.needs_a_sandbox else None,
            "tool": str(tool),
            "input": input,
            "timeout": timeout,
            "approved": approved,
        }
        try:
            request = requests.ToolCall.parse(fields)
        except InvalidInput as error:
            return error.result()
        show = (lambda _stream, _offset, data: on_output(data)) if on_output else None
        return self._api.sandboxes.call_tool(self.name, request, show, stop)

    async def acall(
        self, tool: str, input: Any, timeout: float | None = None, *, approved: bool = False
    ) -> Result:
        """Run a tool as `call` does, for asyncio. Cancelling the task kills the call."""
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
        beside: bool = False,
        stop: threading.Event | None = None,
    ) -> Completed:
        """Run a program in the workspace, apart from the shell, with exact bytes in and out.

        However the program ends, that is in the `Completed`. This raises `Failure` if the sandbox
        was lost or could not open, or if stdout or stderr passes 256 MiB. `on_output` gets the
        stream, the offset and the bytes of output as it comes. Without `capture` it alone gets
        them, and there is no limit. `stdin` may be a binary file, which is read as it is needed.
        `user` is a name or a number, in a sandbox with root. Setting `stop` kills the program.
        With `beside`, later calls do not wait for the program. It then takes no `stdin`, and its
        connections are not listed in `network`.
        """
        fields = _without_none(env=env, cwd=cwd, timeout=timeout, user=user)
        request = requests.RunProgram.parse(
            {"argv": argv, "capture": capture, "beside": beside, **fields}
        )
        if not isinstance(stdin, io.IOBase):
            stdin = _as_bytes(b"" if stdin is None else stdin, "stdin")
        return self._api.sandboxes.exec(self.name, request, stdin, on_output, stop)

    async def aexec(self, argv: Sequence[StrPath], **keywords: Any) -> Completed:
        """Run a program as `exec` does, for asyncio. Cancelling the task kills the program."""
        return await in_thread(lambda stop: self.exec(argv, stop=stop, **keywords))

    def spawn(
        self,
        argv: Sequence[StrPath] | None,
        pty: bool | tuple[int, int] = False,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
    ) -> Process:
        """Start a program beside the sandbox's calls. It has no time limit, and holds up none.

        With `pty` it has a terminal, of 24 rows and 80 columns or of the pair that is given. An
        `argv` of None is then a shell with the folder and the exports of the sandbox's own shell.
        What the program writes is saved every few seconds, and when it ends.
        """
        fields = _without_none(env=env, cwd=cwd, user=user)
        if pty:
            rows, columns = pty if isinstance(pty, tuple | list) else _DEFAULT_ROWS_AND_COLUMNS
            fields["terminal"] = {"rows": rows, "columns": columns}
        return Process(self._api, self.name, requests.StartProgram.parse({"argv": argv, **fields}))

    def forward(self, port: int, local: int | None = None) -> Forward:
        """Show a port of the sandbox on this machine's loopback, until the `Forward` is closed.

        Its own port is `local`, where 0 means any. By default it is the same one, if that is free.
        """
        connection = requests.ConnectToPort.parse({"port": port})
        if local is not None:
            local = values.number(0, _MAX_PORT, whole=True)(local, "local")
        return Forward(self._api, self._report, self.name, connection, local)

    def keep_open(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that keeps the sandbox from being parked when it is idle.

        Within its block, the filters of `rm` also pass the sandbox over.
        """
        return self._api.sandboxes.keep_open(self.name)

    def write_bytes(
        self, path: StrPath, data: bytes | IO[bytes], *, user: str | None = None
    ) -> None:
        """Write a file, relative to the workspace, and make its folders. Also raises `OSError`.

        `data` may be a file that is open for reading and can seek.
        """
        if not isinstance(data, io.IOBase) or not data.seekable():
            data = _as_bytes(data, "data")
        file = requests.SandboxFile.parse({"path": path, "user": user})
        self._api.sandboxes.write_file(self.name, file, data)

    def read_bytes(
        self, path: StrPath, *, user: str | None = None, limit: int | None = None
    ) -> bytes:
        """Return a regular file, relative to the workspace. Also raises the built-in `OSError`s.

        One of more than `limit` bytes is refused, with EFBIG.
        """
        file = requests.SandboxFile.parse({"path": path, "user": user, "limit": limit})
        return self._api.sandboxes.read_file(self.name, file)

    def save(self) -> None:
        """Take a checkpoint of what terminals and background jobs have written."""
        self._api.files.save(self.name)

    def park(
        self, stop: threading.Event | None = None, *, unless_attached: bool = False
    ) -> list[str]:
        """Take a last checkpoint and end the container. The next call starts a new one.

        Returns notes on what that one will lack, such as background processes. With
        `unless_attached`, a sandbox in which somebody has a terminal or a port is only saved.
        """
        return self._api.sandboxes.park(self.name, unless_attached, stop)

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first. An unnamed sandbox keeps only its last 32."""
        return self._api.sandboxes.checkpoints(self.name)

    def rewind(self, checkpoint: int) -> None:
        """Go back to a checkpoint; 0 is the empty sandbox. Later ones stay, so it can be undone.

        A run's sandbox is refused, as its model would not know. Use `Run.fork` or `Run.undo`.
        """
        request = requests.RewindSandbox.parse({"checkpoint": checkpoint})
        self._api.sandboxes.rewind(self.name, request)

    def fork(
        self,
        checkpoint: int | None = None,
        name: str | None = None,
        **keeping: Unpack[KeepingKeywords],
    ) -> "Sandbox":
        """Return a copy with the same policy, tools and labels, which shares stored data.

        It lasts until it is closed, or with a `name`, until it is removed. A name that is taken
        raises `InvalidInput`. `labels` are added, and a `ttl` ends the copy sooner.
        """
        fields = {"checkpoint": checkpoint, "name": name, "keeping": Keeping.load(keeping)}
        request = requests.ForkSandbox.parse(fields)
        copy = self._api.sandboxes.fork(self.name, request)
        return Sandbox(self._api, self._report, copy, self._toolbox, is_temporary=name is None)

    def forks(self, n: int, checkpoint: int | None = None) -> list["Sandbox"]:
        """Return `n` copies of one checkpoint, as `fork` makes them. Each lasts until closed."""
        request = requests.ForkMany.parse({"count": n, "checkpoint": checkpoint})
        return [
            Sandbox(self._api, self._report, copy, self._toolbox, is_temporary=True)
            for copy in self._api.sandboxes.fork_many(self.name, request)
        ]

    def warm(self, n: int) -> None:
        """Return once `n` containers are ready for forks of this sandbox as it is now.

        They are kept for five minutes. Raises `Failure` if the workers lack the room.
        """
        self._api.sandboxes.warm(self.name, requests.WarmContainers.parse({"count": n}))

    def copy_in(self, *paths: StrPath, secrets: bool | Sequence[str] = False) -> None:
        """Copy folders or files into the workspace, as the state that `changes` compares with.

        Ignored files stay out, and so do secrets unless `secrets` is True or names their paths. A
        path that went in before is brought up to date, as by `sync`.
        """
        let_in = secrets if isinstance(secrets, bool) else values.strings(secrets, "secrets")
        inputs = Inputs(values.strings(paths, "paths"), let_in)
        outcome = sync.copy_in(self._api.files, self.name, inputs, self._report, SyncChoices())
        self._report_stale_setup(outcome.stale_setup)

    def sync(
        self, *, markers: bool = False, drop: bool = False, redo_setup: bool = False
    ) -> list[FileChange]:
        """Bring in the user's edits and commits since the inputs went in, and tell the model.

        Returns each file's `path` and `status`. A conflict raises `Failure` and changes nothing,
        unless it is in text and `markers` is set. Then the file gets git's conflict markers.
        Applied work that the folder has lost stays in the sandbox, unless `drop` is set. With
        `redo_setup`, the sandbox then gets the set-up's result for the inputs as they are now.
        """
        if redo_setup and not self.info().policy.setup:
            raise InvalidInput(f"{self.name} has no set-up to redo")
        outcome = sync.sync(self._api.files, self.name, SyncChoices(markers, drop), self._report)
        if redo_setup:
            self._redo_setup()
        else:
            self._report_stale_setup(outcome.stale_setup)
        return outcome.changes

    def _report_stale_setup(self, why: str) -> None:
        """Tell the user that the set-up is stale and how to redo it, if a clause says `why`."""
        if why:
            redo = f"`fumehood sync {self.name} --redo-setup`"
            self._report(f"the set-up is stale, because {why}; {redo} renews it and keeps the work")

    def _redo_setup(self) -> None:
        """Run the stale steps of the set-up over the inputs, and give this sandbox the result."""
        inputs = sync.inputs_of(Snapshot(self._api.files, self.name, self._report))
        quiet = [each._replace(is_announced=False) for each in inputs]
        with setup_cache.prepared(self._api, self.info().policy, quiet, self._report) as ready:
            kept = self._api.sandboxes.take_setup(self.name, ready)
        self._report(f"{self.name} now has the set-up's result for these files")
        if kept:
            self._report(
                f"the sandbox has changed these itself, so they stay: {name_some(kept)}; "
                "to renew one, delete it there and redo the set-up"
            )

    def changed_since(self, checkpoint: int) -> list[FileChange]:
        """Return the paths that differ from those of a checkpoint. A new folder counts once."""
        rows = Snapshot(self._api.files, self.name).since_checkpoint(checkpoint).changed()
        return comparison.summary_of_rows(rows)

    def undo_apply(self, folder: StrPath | None = None, *, accept: Sequence[str] = ()) -> Undone:
        """Take back this sandbox's last apply on this machine, or its last one to `folder`.

        Edits that were made since are kept. One that is in the way raises `Failure`, unless
        `accept` names its file.
        """
        place = None if folder is None else Path(folder).resolve()
        return undo.undo_last(self._api, self.name, place, values.strings(accept, "accept"))

    def take(self, other: "Sandbox", *, markers: bool = False) -> list[FileChange]:
        """Merge another sandbox's `changes` into this one: all of them, or none.

        It returns and raises as `sync` does. Taking the same changes again does nothing.
        """
        merged = merge_sandboxes.request(self._api.files, other.name, self.name, markers)
        return self._api.files.take(self.name, merged)

    def export(self, target: StrPath, path: str = ".", *, accept: Sequence[str] = ()) -> list[str]:
        """Copy a file, or a folder's content, out: all of it or none.

        Returns notes on what was left out as unsafe. That includes new or changed files that
        tools run by themselves, unless `accept` names them. `Client.undo_export` brings back the
        files that it has replaced.
        """
        path = requests.parse_path(path, "path")
        destination = requests.parse_path(target, "target")
        accepted = values.strings(accept, "accept")
        snapshot = Snapshot(self._api.files, self.name, self._report)
        return export.export(snapshot, path, destination, accepted, self._report)

    @contextlib.contextmanager
    def changes(self, *, unapplied: bool = False) -> Iterator[Changes]:
        """Compare the workspace with what went in, or with `unapplied` with what was last applied.

        The `Changes` can be used only within the `with` block.
        """
        with comparison.compare(self._api.files, self.name, self._report) as found:
            yield Changes(self._api, self._report, found, unapplied, self._check_is_meant)

    def _check_is_meant(self, folder: Path) -> None:
        """Raise `InvalidInput` if "last" has led to a folder of another project than the user's."""
        if not self._was_last:
            return
        recorded = self._api.runs.describe(self.name).place
        target = (recorded or RunPlace(started_in="", folders=[])).replace(folders=[str(folder)])
        if not target.is_project_of(user_folders.current_folder()):
            raise InvalidInput(
                f"this folder has no run of yours, and your last one, {self.name}, "
                f"is for {folder}; to write there, name it with --to, or name the run by its id"
            )


def _without_none(**keywords: Any) -> dict[str, Any]:
    """Return the keywords that are not None, so that a request's defaults stand for the others."""
    return {name: value for name, value in keywords.items() if value is not None}


def _as_bytes(value: Any, name: str) -> bytes:
    """Return a bytes-like value as bytes. Raises `InvalidInput` that calls it `name`."""
    if not isinstance(value, bytes | bytearray | memoryview):
        hint = "; use its .encode()" if isinstance(value, str) else ""
        raise InvalidInput(f"{name} must be bytes, not {type(value).__name__}{hint}")
    return bytes(value)
