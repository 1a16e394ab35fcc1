"""`Api`: all that a client can ask. Only data and streams of bytes cross it.

The client reads and writes the user's files. The service checks every rule, so a caller that goes
round the client gains nothing. Sandboxes and runs are named exactly here; `Api.resolve` turns what
a user typed into such a name.

Unless its docstring says otherwise, a method raises `InvalidInput` for a wrong request, and
`Failure` if it could not be carried out, as when Redis stays away for 30 s. Threads may share an
`Api`.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Literal, Protocol, TypeVar

from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice
from fumehood.orchestrator.api import accounts, replies, requests
from fumehood.orchestrator.api.events import CheckResult, Event, LiveEvent
from fumehood.orchestrator.api.replies import ImageInfo
from fumehood.sandbox.contract.filestream import Record
from fumehood.sandbox.contract.protocol import Changed, SyncAnswer
from fumehood.sandbox.contract.records import Checkpoint, Source, Verified
from fumehood.tools.result import Json, Result

T = TypeVar("T")
# Gets a line of progress for the user, such as why a call waits.
Report = Callable[[str], None]
# Gets STDOUT or STDERR, an offset in that output, and the bytes there. After a worker was lost,
# the offsets start at 0 again.
OnOutput = Callable[[int, int, bytes], None]
# Gives the records of a file stream. It is called again if the transfer starts over.
RecordSource = Callable[[], Iterable[Record]]
# Reads a stream of bytes to its end. It is called again if the transfer starts over.
StreamReader = Callable[[Iterable[bytes]], T]


class Attachment(Protocol):
    """A two-way stream to a program or a port in a live sandbox. See `attachments.py`.

    Its methods raise `Failure` once either end has hung up.
    """

    def __iter__(self) -> Iterator[bytes]:
        """Yield the sandbox's messages, until it has sent them all."""

    def send(self, message: bytes) -> None:
        """Send a message to the sandbox. This waits while the other end is far behind."""

    def end(self) -> None:
        """Close the input of the program or the connection, once all of it has arrived."""

    def kill(self) -> None:
        """Kill all that the attachment started. Its last message then says how that ended."""

    def close(self) -> None:
        """Hang up, which ends the program or the connection. Never raises."""


class MessageStream(Protocol):
    """The caller's end of a two-way stream to a worker. Its methods raise `Failure`."""

    def send(self, message: bytes) -> None:
        """Send a message. This waits while the other end is far behind."""

    def receive(self) -> bytes | None:
        """Wait for the next message and return it, or return None after the last."""

    def end(self) -> None:
        """Say that all has been sent."""


class SandboxApi(Protocol):
    """Sandboxes, and the calls that run in them."""

    def open(self, request: requests.OpenSandbox) -> replies.OpenedSandbox:
        """Make a sandbox, or give an existing one the request's options.

        Lists add up, but an empty one clears its option. A sandbox that cannot open with the new
        options keeps its old ones.
        """

    def set_up(self, request: requests.SetUp) -> str:
        """Return the name of a temporary sandbox that has the inputs and the set-up's result.

        A step whose cache is missing or stale is run first, once among all clients.
        """

    def take_setup(self, name: str, source: str) -> list[str]:
        """Give a sandbox the newer set-up of `source`, in place of what its own set-up made.

        Returns the paths that stay as they are, because the sandbox has changed them itself.
        """

    def find(self, name: str) -> replies.SandboxInfo | None:
        """Return a sandbox of any kind, or None if there is none of that name."""

    def list_named(self, request: requests.SandboxQuery) -> list[replies.SandboxInfo]:
        """Return the sandboxes that users have named, by name."""

    def fork(self, name: str, request: requests.ForkSandbox) -> str:
        """Make a copy that shares the sandbox's stored data, and return its name."""

    def fork_many(self, name: str, request: requests.ForkMany) -> list[str]:
        """Make several temporary copies of one checkpoint, and return their names."""

    def warm(self, name: str, request: requests.WarmContainers) -> None:
        """Return once so many containers are ready for the sandbox's forks, or for ones like it."""

    def image(self, name: str) -> ImageInfo:
        """Describe the image that a sandbox runs on."""

    def checkpoints(self, name: str) -> list[Checkpoint]:
        """Return the checkpoints that a sandbox keeps, oldest first."""

    def rewind(self, name: str, request: requests.RewindSandbox) -> None:
        """Take a sandbox back to a checkpoint. A run's is refused, as its model would not know."""

    def park(
        self, name: str, unless_attached: bool = False, stop: threading.Event | None = None
    ) -> list[str]:
        """Take a last checkpoint and end the container. Return notes on what the next will lack.

        With `unless_attached`, a sandbox that somebody is attached to is only saved. Setting `stop`
        ends the wait.
        """

    def remove(self, name: str) -> None:
        """Delete a sandbox and its files. A missing one is fine, and a run's is refused."""

    def load_tools(self, name: str, choice: ToolChoice) -> Toolbox:
        """Have a sandbox describe the tools in a user's files and MCP servers."""

    def call_tool(
        self,
        name: str,
        request: requests.ToolCall,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        """Run a tool. Every outcome is a result, never an exception. Setting `stop` kills it."""

    def exec(
        self,
        name: str,
        request: requests.RunProgram,
        stdin: bytes | IO[bytes] = b"",
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> replies.Completed:
        """Run a program to its end, with exact bytes in and out. Setting `stop` kills it."""

    def write_file(self, name: str, file: requests.SandboxFile, data: bytes | IO[bytes]) -> None:
        """Write a file, and make its folders. Also raises `OSError`. `data` must be seekable."""

    def read_file(self, name: str, file: requests.SandboxFile) -> bytes:
        """Return the content of a regular file. Also raises `OSError`."""

    def attach(self, name: str, request: requests.AttachTarget) -> Attachment:
        """Start a program or open a connection, beside the line of calls."""

    def keep_open(self, name: str) -> AbstractContextManager[None]:
        """Mark a sandbox as in use for a block, and keep it from being parked when it is idle."""


class FileApi(Protocol):
    """A sandbox's stored files. Reading them needs no container, and holds up no call."""

    def save(self, sandbox: str) -> replies.SandboxInfo:
        """Take a checkpoint of what terminals and background jobs have written.

        Returns the sandbox's state afterwards.
        """

    def upload(self, sandbox: str, request: requests.Upload, records: RecordSource) -> str | None:
        """Store files, and return the ref of their tree, or None if they filled the workspace."""

    def add_inputs(self, sandbox: str, request: requests.AddInputs) -> None:
        """Lay uploaded inputs over the workspace, as what `diff` compares with."""

    def sync(self, sandbox: str, request: requests.SyncFiles) -> SyncAnswer:
        """Bring in the user's later edits to an input, and tell the model of them."""

    def take(self, sandbox: str, request: requests.TakeFiles) -> list[replies.FileChange]:
        """Replace or delete files of the workspace: all of them, or none."""

    def list_changes(
        self, sandbox: str, view: requests.FileView, folders: Sequence[bytes] = ()
    ) -> tuple[list[Changed], list[Source]]:
        """Return how the workspace differs from what went in, and where the inputs came from.

        The content of new folders is left out. With `folders`, only what is in those is listed.
        """

    def read(
        self,
        sandbox: str,
        view: requests.FileView,
        paths: Sequence[bytes],
        reader: StreamReader[T],
        with_content: bool = True,
    ) -> tuple[T, list[Source]]:
        """Stream files to `reader` as a file stream. Return its value, and the inputs' sources.

        Each path starts with NOW or BASE. Files that are missing are left out.
        """

    def export(
        self, sandbox: str, checkpoint: int, path: str, reader: StreamReader[list[T]]
    ) -> tuple[list[T], list[Source]]:
        """Stream a path and all below it to `reader`. Return its value, and the inputs' sources."""

    def applied(self, sandbox: str, target: str) -> Json | None:
        """Return the client's record of what a folder or a branch has been given, if it has one."""

    def set_applied(self, sandbox: str, target: str, record: Json) -> None:
        """Replace the client's record of what a folder or a branch has been given."""


class RunApi(Protocol):
    """Runs: starting them, following them, and answering them."""

    def check(self, request: requests.NewRun) -> bool:
        """Raise if a run could not start. Return whether an orchestrator would drive it."""

    def reserve(self, request: requests.NewRun) -> str | None:
        """Make a new run's sandbox, to upload inputs to. Return the id, or None if the run exists.

        Follow it with `start`, or with `SandboxApi.remove` to give the run up.
        """

    def start(self, run: str, request: requests.RunInputs) -> replies.Started:
        """Begin a run that `reserve` has made, with the inputs that were uploaded for it."""

    def resume(self, run: str, request: requests.ResumeRun) -> replies.Started:
        """Go on with a run. One that is going on gets the message, and refuses any other change."""

    def fork(self, run: str, request: requests.ForkRun) -> replies.Started:
        """Start a new run from the conversation and the files after one of a run's turns."""

    def find(self, run: str) -> replies.RunInfo | None:
        """Return a run's row in `fumehood ps`, or None if there is no run of that id."""

    def query(self, request: requests.RunQuery) -> list[replies.RunInfo]:
        """Return the rows of runs, the newest first."""

    def describe(self, run: str, turn: int | None = None) -> replies.RunDetails:
        """Return what a run's journal adds up to, now or after one of its turns."""

    def transcript(self, run: str) -> replies.Transcript:
        """Return a run's conversation as plain messages."""

    def grade(self, run: str, request: requests.GradeRun) -> CheckResult:
        """Run the check of a run that is at rest again, and return its result."""

    def events(
        self, run: str, follow: bool, stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Event | LiveEvent]:
        """Yield a run's journal. With `follow`, go on until the run ends or `stop` returns true."""

    def send(self, run: str, request: requests.NewMessage) -> bool:
        """Leave a message for an active run. Return False, and leave none, for any other run."""

    def undo(self, run: str) -> str:
        """Take back the last message, with all that followed it. Return that message."""

    def redo(self, run: str) -> str:
        """Take back the last undo. Return the message that it had taken back."""

    def add_note(self, run: str, request: requests.NewMessage) -> None:
        """Leave text that the model gets with its next results or message. It prompts no turn."""

    def allow(self, run: str, request: requests.AllowHosts) -> None:
        """Let a run that is at rest reach more hosts, and leave its model a note of that."""

    def decide(self, run: str, request: requests.Decide) -> replies.DecidedCall:
        """Approve or deny the call that waits. The first answer counts."""

    def stop(self, run: str, how: Literal["interrupt", "cancel"]) -> None:
        """End a run and its calls, and wait for that. Only one's own run can be interrupted."""

    def remove(self, run: str) -> None:
        """Delete a run, its sandbox and its children. One that is active is cancelled first."""


class AccountApi(Protocol):
    """Tokens, tenants and audit logs. An operator, who is of the default tenant, manages all."""

    def add_token(self, request: accounts.NewToken) -> accounts.MadeToken:
        """Make a token. A tenant that is new gets the default settings."""

    def tokens(self) -> list[accounts.TokenInfo]:
        """Return the tokens that the caller may manage, the oldest first."""

    def revoke_token(self, token: str) -> None:
        """Revoke the token with an id, which also ends its open streams."""

    def tenants(self) -> list[accounts.TenantInfo]:
        """Return the tenants that the caller may see, with what each uses."""

    def set_tenant(self, tenant: str, request: accounts.TenantChanges) -> accounts.TenantInfo:
        """Change a tenant's settings, or make the tenant. Only an operator may."""

    def audit(self, request: accounts.AuditQuery) -> list[accounts.AuditEntry]:
        """Return entries of a tenant's audit log, the newest first."""


class Api(Protocol):
    """The service, for one user of one tenant."""

    @property
    def accounts(self) -> AccountApi:
        """Return the methods for tokens, tenants and audit logs."""

    @property
    def sandboxes(self) -> SandboxApi:
        """Return the methods for sandboxes and their calls."""

    @property
    def files(self) -> FileApi:
        """Return the methods for stored files."""

    @property
    def runs(self) -> RunApi:
        """Return the methods for runs."""

    def resolve(self, request: requests.Lookup) -> str:
        """Return the exact name of the run or the sandbox that a user means."""

    def remove_unused(self, request: requests.RemovalFilter) -> replies.Removed:
        """Delete the runs or the named sandboxes that match a filter and are not in use."""

    def memory_names(self) -> list[str]:
        """Return the names of the memories that hold something."""

    def memory_notes(self, name: str) -> list[replies.MemoryNote]:
        """Return a memory's notes, oldest first."""

    def clear_memory(self, name: str) -> None:
        """Forget all that a memory holds."""

    def status(self, examine_redis: bool = False) -> replies.Status:
        """Return the workers, the orchestrators and the queue."""

    def collect_garbage(self) -> Json:
        """Have a worker delete the blocks and images that nothing needs, and return its counts."""

    def verify(self) -> Verified:
        """Have a worker read every block that a sandbox needs, and return what is damaged."""

    def disk_usage(self) -> replies.DiskUsage:
        """Return what takes room in the store, and on the engine of one worker."""

    def close(self) -> None:
        """Interrupt the runs that are driven here, and delete temporary sandboxes. Never raises."""
