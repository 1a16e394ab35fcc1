"""Implements `SandboxApi`."""

import contextlib
import io
import threading
from collections.abc import Iterable
from typing import IO

from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.captured_output import CapturedOutput
from fumehood.orchestrator.api.interface import OnOutput
from fumehood.orchestrator.api.replies import Completed, ImageInfo, OpenedSandbox, SandboxInfo
from fumehood.orchestrator.runs import tool_loading
from fumehood.orchestrator.service import first_content, setups, warming
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.open_attachment import OpenAttachment
from fumehood.orchestrator.service.backend.process_service import ProcessService
from fumehood.orchestrator.service.backend.sandbox_records import (
    check_is_not_a_lane,
    temporary_name,
)
from fumehood.orchestrator.service.backend.transfers import Piece, raise_file_error
from fumehood.orchestrator.service.leftovers import Leftovers
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import attachments, protocol
from fumehood.sandbox.contract.keeping import has_labels
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import Checkpoint, Kind
from fumehood.tools.result import Error, Failure, InvalidInput, NameTaken, Result

# `exec` captures this much of stdout, and of stderr.
_MAX_CAPTURED = 256 * MIB
_TOO_MUCH_OUTPUT = "The output is over exec's limit of 256 MiB. Write it to a file."
# The tag of a program that runs beside the calls is this, followed by its call's key.
_EXEC_TAG = "exec "


class _CountedOutput:
    """Passes a program's output on, each piece with its offset in its stream."""

    def __init__(self, on_output: OnOutput) -> None:
        self._on_output = on_output
        self.sizes = {protocol.STDOUT: 0, protocol.STDERR: 0}

    def add(self, kind: int, data: bytes) -> None:
        """Pass on the next piece of stdout or stderr."""
        self._on_output(kind, self.sizes[kind], data)
        self.sizes[kind] += len(data)

    def start_over(self) -> None:
        """Take back an earlier attempt's output, since the next one may print nothing at all."""
        for kind, size in self.sizes.items():
            self.sizes[kind] = 0
            if size:
                self.add(kind, b"")


def _label_of(request: requests.RunProgram) -> str:
    """Return the words by which the list of checkpoints names a program."""
    return f"exec {' '.join(request.argv)[:60]}"


class SandboxService:
    """Opens, uses and removes sandboxes for one user, as `SandboxApi` describes.

    `leftovers` has the sandboxes that end with the client. Of the calls and programs that have the
    same `call_key`, only the first runs, and the others get its result.
    """

    def __init__(self, backend: Backend, user: str, leftovers: Leftovers, call_key: str) -> None:
        self._call_key = call_key
        self._backend = backend
        self._sandboxes = backend.sandboxes
        self._user = user
        self._leftovers = leftovers

    def open(self, request: requests.OpenSandbox) -> OpenedSandbox:
        """Make a sandbox, or give an existing one the request's options."""
        self._backend.ensure_ready_for_work()
        existing = self._sandboxes.find(request.name) if request.name else None
        if existing:
            if request.first_content.start_from:
                raise NameTaken.named(existing.name)
            self._sandboxes.change_policy(existing, request.policy)
            self._sandboxes.change_keeping(existing, request.keeping)
            return OpenedSandbox(existing.name, is_new=False)
        name, kind = self._name_and_kind(request.name)
        record = first_content.create(
            self._backend,
            name,
            kind,
            self._user,
            request.policy,
            request.first_content,
            request.keeping,
        )
        # Another client may just have made a sandbox of this name, with other options.
        if kind == "named" and request.first_content == requests.FirstContent():
            self._sandboxes.change_policy(record, request.policy)
        return OpenedSandbox(name, is_new=True)

    def _name_and_kind(self, chosen: str | None) -> tuple[str, Kind]:
        """Return the name and the kind of a new sandbox. One with no chosen name is temporary."""
        if chosen:
            return chosen, "named"
        name = temporary_name()
        self._leftovers.add(name)
        return name, "temporary"

    def set_up(self, request: requests.SetUp, stop: threading.Event | None = None) -> str:
        """Return a temporary sandbox with a set-up's result. Only the stale steps are run."""
        return setups.SetupRunner(self._backend, self._user, self._leftovers, request, stop).run()

    def take_setup(self, name: str, source: str) -> list[str]:
        """Give a sandbox the newer set-up of `source`. Return the paths that keep its own work."""
        record = self._sandboxes.get(self._usable(source))
        request = protocol.TakeSetup(state=self._sandboxes.state_of(source, record.head))
        kept: list[str] = self._sandboxes.call_with_blocks_of(
            source, self._usable(name), request
        ).data
        if self._backend.runs.exists(name):
            note = "The set-up was run again. Your work was kept, but background processes ended."
            self._backend.runs.post(name, note, is_note=True)
        return kept

    def find(self, name: str) -> SandboxInfo | None:
        """Return a sandbox of any kind, or None if there is none of that name."""
        record = self._sandboxes.find(name)
        return self._sandboxes.info(record) if record else None

    def list_named(self, request: requests.SandboxQuery) -> list[SandboxInfo]:
        """Return the sandboxes that users have named, sorted by name."""
        matching = [
            record
            for record in self._sandboxes.all()
            if record.kind == "named" and record.name > (request.after or "")
            if has_labels(record.labels, request.labels)
        ]
        return [self._sandboxes.info(record) for record in matching[: request.limit or None]]

    def fork_many(self, name: str, request: requests.ForkMany) -> list[str]:
        """Make several temporary copies of one checkpoint, and return their names."""
        source = self._usable(name)
        checkpoint = request.checkpoint
        if checkpoint is None:
            checkpoint = self._sandboxes.save(source).head
        one = requests.ForkSandbox(checkpoint=checkpoint)
        return [self.fork(source, one) for _ in range(request.count)]

    def warm(self, name: str, request: requests.WarmContainers) -> None:
        """Return once so many containers are ready for the sandbox's forks, or for ones like it."""
        if request.count:
            warming.warm(self._backend, self._user, self._usable(name), request.count)

    def fork(self, name: str, request: requests.ForkSandbox) -> str:
        """Make a copy that shares the sandbox's stored data, and return its name."""
        source = self._usable(name)
        copy, kind = self._name_and_kind(request.name)
        self._sandboxes.fork(source, copy, kind, self._user, request.checkpoint)
        if request.keeping.given():
            self._sandboxes.change_keeping(self._sandboxes.get(copy), request.keeping)
        return copy

    def image(self, name: str) -> ImageInfo:
        """Describe the image that a sandbox runs on."""
        return self._sandboxes.image(self._usable(name))

    def checkpoints(self, name: str) -> list[Checkpoint]:
        """Return the checkpoints that a sandbox keeps, oldest first."""
        return list(self._backend.ledger.checkpoints(check_is_not_a_lane(name)).values())

    def rewind(self, name: str, request: requests.RewindSandbox) -> None:
        """Take a sandbox back to a checkpoint. A run's is refused, as its model would not know."""
        if self._backend.runs.exists(name):
            raise InvalidInput(f"{name} is a run, whose model would not know; use `fumehood fork`")
        self._sandboxes.rewind(self._usable(name), request.checkpoint)

    def park(
        self, name: str, unless_attached: bool = False, stop: threading.Event | None = None
    ) -> list[str]:
        """Take a last checkpoint and end the container. Return notes on what the next will lack."""
        result = self._sandboxes.park(self._usable(name), stop, unless_attached)
        if stop and stop.is_set():
            return []
        return list(result.checked().data or ())

    def remove(self, name: str) -> None:
        """Delete a sandbox and its files. A missing one is fine, and a run's is refused."""
        is_temporary = name in self._leftovers
        if self._backend.runs.exists(check_is_not_a_lane(name)):
            self._leftovers.forget(name)
            raise InvalidInput(f"{name} is the sandbox of a run, and goes when that run is removed")
        record = self._sandboxes.find(name)
        calls = (
            self._backend.ledger.pending(name)
            if record and record.stored_policy.get("allow")
            else []
        )
        if calls:  # Removal would answer them at once, though their worker may not hear of it.
            self._backend.calls.cancel(calls)
        self._backend.ledger.remove(name)
        self._leftovers.forget(name)
        if not is_temporary:
            self._backend.wake_worker_to_free_files()

    def load_tools(self, name: str, choice: ToolChoice) -> Toolbox:
        """Have a sandbox describe the tools in a user's files and MCP servers."""
        return tool_loading.load(self._backend, self._usable(name), choice, self._backend.report)

    def call_tool(
        self,
        name: str,
        request: requests.ToolCall,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        """Run a tool. Every outcome is a result, never an exception. Setting `stop` kills it."""
        try:
            return self.run_tool(name, request, on_output, stop)
        except Failure as failure:
            return failure.result()

    def run_tool(
        self,
        name: str,
        request: requests.ToolCall,
        on_output: OnOutput | None,
        stop: threading.Event | None,
    ) -> Result:
        """Run a tool as `call_tool` does, but raise `Failure` if no worker gives the result."""
        use = request.toolbox.request(request.tool, request.input, request.timeout)
        if use.once and not request.approved:
            raise Failure(
                f"{request.tool} needs approval, and none was given. It did not run.", "denied"
            )
        call = Call.with_key(use, self._call_key)
        return self._backend.calls.call(self._usable(name), call, on_output, stop)

    def exec(
        self,
        name: str,
        request: requests.RunProgram,
        stdin: bytes | IO[bytes] = b"",
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> Completed:
        """Run a program to its end, with exact bytes in and out. Setting `stop` kills it."""
        output = CapturedOutput(request.capture, on_output)
        ending = self.run_program(name, request, stdin, output.add, stop, is_live=bool(on_output))
        return output.complete(ending)

    def run_program(
        self,
        name: str,
        request: requests.RunProgram,
        stdin: bytes | IO[bytes],
        on_output: OnOutput,
        stop: threading.Event | None,
        is_live: bool,
    ) -> Completed:
        """Run a program as `exec` does, but give its output only to `on_output`.

        Unless that `is_live`, a short output comes only once the program has ended.
        """
        self._check_may_act_as(name, request.user)
        if request.beside:
            if stdin != b"":
                raise InvalidInput("a program that runs beside the calls takes no stdin")
            return self._run_beside(name, request, on_output, stop or threading.Event())
        program = protocol.Exec(
            argv=list(request.argv),
            env=request.env,
            cwd=request.cwd,
            timeout=request.timeout,
            user=request.user,
            live=is_live,
            limit=_MAX_CAPTURED if request.capture else None,
            label=_label_of(request),
        )
        output = _CountedOutput(on_output)

        def pass_output(pieces: Iterable[Piece]) -> bool:
            """Pass one attempt's output to the caller, and return True."""
            output.start_over()
            for kind, data in pieces:
                output.add(kind, data)
            return True

        result, has_run = self._backend.transfers.pipe(
            self._usable(name), program, pass_output, stdin, stop, self._call_key
        )
        if not has_run:  # The result says why.
            result.checked()
        timed_out = bool(result.error and result.error.code == "timeout")
        if result.data["cut"] and not timed_out:
            raise Failure(_TOO_MUCH_OUTPUT, "tool_failed")
        return Completed(
            exit_code=result.data["exit_code"],
            stdout=b"",
            stderr=b"",
            timed_out=timed_out,
            error=result.error,
            network=result.network,
            notes=result.notes,
        )

    def _run_beside(
        self, name: str, request: requests.RunProgram, on_output: OnOutput, stop: threading.Event
    ) -> Completed:
        """Run a program as a kept process, and give its output to `on_output` as it comes."""
        start = protocol.StartProcess(
            argv=list(request.argv),
            env=request.env,
            cwd=request.cwd,
            user=request.user,
            lifetime=request.timeout,
            tag=f"{_EXEC_TAG}{self._call_key}" if self._call_key else "",
            label=_label_of(request),
        )
        processes = ProcessService(self._backend, self._usable(name))
        output = _CountedOutput(on_output)
        with contextlib.closing(processes.run_to_end(start, stop, self._call_key)) as all_news:
            for news in all_news:
                if news.has_gap:
                    raise Failure("Some of the output was dropped on its way.", "outcome_unknown")
                for stream, data in news.decoded_output():
                    output.add(protocol.STDERR if stream == "stderr" else protocol.STDOUT, data)
                if request.capture and max(output.sizes.values()) > _MAX_CAPTURED:
                    raise Failure(_TOO_MUCH_OUTPUT, "tool_failed")
        error = Error("exit_status", f"Exit status {news.exit_code}.") if news.exit_code else None
        if news.timed_out:
            error = Error("timeout", f"Timed out after {request.timeout:g} s.")
        return Completed(news.exit_code or 0, b"", b"", news.timed_out, error, network=[])

    def cancel_keyed(self, name: str, key_start: str) -> int:
        """Cancel a sandbox's unanswered calls whose key has this start, and return how many."""
        pending = self._backend.ledger.pending(check_is_not_a_lane(name))
        calls = [call for call in pending if call.startswith(f"call-{key_start}")]
        cancelled = len(self._backend.calls.cancel(calls))
        return cancelled or ProcessService(self._backend, name).kill_tagged(_EXEC_TAG + key_start)

    def write_file(self, name: str, file: requests.SandboxFile, data: bytes | IO[bytes]) -> None:
        """Write a file in a sandbox, and make its folders. A file object must be seekable.

        Raises `OSError` if the write fails in the sandbox.
        """
        self._check_may_act_as(name, file.user)
        result = self._backend.transfers.write_file(self._usable(name), file.path, data, file.user)
        raise_file_error(result)

    def read_file(self, name: str, file: requests.SandboxFile) -> bytes:
        """Return the content of a sandbox's regular file. Raises `OSError` if it is unreadable."""
        content = io.BytesIO()
        self.read_file_into(name, file, content)
        return content.getvalue()

    def read_file_into(self, name: str, file: requests.SandboxFile, target: IO[bytes]) -> None:
        """Fill an empty, seekable `target` with a sandbox's file. Raises as `read_file` does."""

        def copy(pieces: Iterable[Piece]) -> None:
            """Write one attempt's bytes, in place of those of any earlier attempt."""
            target.seek(0)
            target.truncate()
            for _, data in pieces:
                target.write(data)

        self._check_may_act_as(name, file.user)
        request = protocol.ReadFile(path=file.path, user=file.user, limit=file.limit)
        result, _ = self._backend.transfers.pipe(self._usable(name), request, copy)
        raise_file_error(result)
        if result.data["cut"]:
            raise Failure("The sandbox sent more bytes than it can hold.", "tool_failed")

    def kill_attachment(self, name: str, attachment: str) -> None:
        """Kill all that an attachment has started, whichever process has its stream."""
        self._backend.ledger.notify_attachment(
            check_is_not_a_lane(name), what="cancel", attachment=attachment, writes=False
        )

    def attach(self, name: str, request: requests.AttachTarget) -> OpenAttachment:
        """Start a program or connect to a port beside a sandbox's calls. Return the attachment."""
        sandbox = self._usable(name)
        if isinstance(request, requests.ConnectToPort):
            return self._backend.attachments.open(sandbox, attachments.DialPort(port=request.port))
        if isinstance(request, requests.JoinAgent):
            size = request.agent_terminal
            joining = attachments.JoinTerminal(terminal=(size.rows, size.columns))
            if attachment := self._backend.attachments.open_if_live(sandbox, joining):
                return attachment
            raise Failure(attachments.NO_AGENT, "tool_failed")
        self._check_may_act_as(name, request.user)
        terminal = request.terminal
        program = attachments.SpawnProgram(
            argv=list(request.argv or ()),
            env=request.env,
            cwd=request.cwd,
            user=request.user,
            terminal=(terminal.rows, terminal.columns) if terminal else None,
        )
        return self._backend.attachments.open(sandbox, program)

    def keep_open(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Mark a sandbox as in use for a block, and keep it from being parked when it is idle."""
        return self._backend.attachments.keep_open(check_is_not_a_lane(name))

    def _usable(self, name: str) -> str:
        """Start the local worker if need be, and return `name`, after refusing a lane's name."""
        self._backend.ensure_worker()
        return check_is_not_a_lane(name)

    def _check_may_act_as(self, name: str, user: str | None) -> None:
        """Raise `NeedsRoot` if a request names a user, and the sandbox has no root."""
        if user is not None:  # Most requests name none, and are spared the round trip.
            self._sandboxes.get(name).policy.check_may_act_as(user)
