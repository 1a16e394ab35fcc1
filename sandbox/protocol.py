"""Every request that a caller can send to a worker, and the traits of each."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform, get_args

from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json
from fumehood.tools.spec import BUILTIN, MAX_OUTPUT, Spec

STDOUT, STDERR, CHUNK = wire.STDOUT, wire.STDERR, wire.CHUNK

# A sandbox has three queues of calls. "workspace" calls run in order, in its container.
# "stateless" calls run side by side in a second container, and "containerless" ones in the worker.
Lane = Literal["workspace", "stateless", "containerless"]

# A request's input: a few bytes as base64, or the number of chunks that wait in Redis.
Stdin = str | int

T = TypeVar("T")


@dataclass_transform(kw_only_default=True)
def _request(kind: type[T]) -> type[T]:
    return dataclass(kw_only=True, eq=False, repr=False)(kind)  # each method costs start-up time


@_request
class _Request:
    op: ClassVar[str]
    timeout: float = 600
    live: bool = False  # the caller watches the output as it comes
    label: str = ""  # names the checkpoint that follows it
    run: str = ""  # the run that it belongs to


@_request
class UseTool(_Request):
    """One tool_use. The worker checks `input` against the tool's schema."""

    op = "tool"
    name: str
    input: Any
    limit: int = MAX_OUTPUT  # characters of the result
    spec: Json | None = None  # of a user's tool
    once: bool = False  # it needed approval, so it never runs a second time
    search: str = ""  # the back end of web_search

    @property
    def tool(self) -> Spec:
        """The tool's description."""
        return Spec(**self.spec) if self.spec else BUILTIN[self.name]


@_request
class Exec(_Request):
    """A program, apart from the shell, with exact bytes in and out."""

    op = "exec"
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    stdin: Stdin = 0


@_request
class Check(_Request):
    """The user's own test of a run. It runs apart from the shell, which the model controls."""

    op = "check"
    command: str


@_request
class DescribeTools(_Request):
    """Load a user's file of tools, and list them."""

    op = "describe"
    source: str


@_request
class Survey(_Request):
    """Say which programs the image has, and which policy was granted."""

    op = "survey"


@_request
class WriteFile(_Request):
    """Write `size` bytes of input to a file."""

    op = "write_bytes"
    path: str
    size: int
    stdin: Stdin = 0


@_request
class ReadFile(_Request):
    """Send a file's bytes."""

    op = "read_bytes"
    path: str


@_request
class Unpack(_Request):
    """Extract the user's archive into the workspace."""

    op = "unpack"
    stdin: Stdin = 0


@_request
class Pack(_Request):
    """Send an archive of the paths that the input lists, relative to `root`."""

    op = "pack"
    root: str
    stdin: Stdin = 0


@_request
class Manifest(_Request):
    """Send the mode and the hash of every file in the workspace."""

    op = "manifest"


@_request
class Park(_Request):
    """Take a last checkpoint, end the container, and give up the lease."""

    op = "park"
    label: str = "background jobs"


@_request
class CollectGarbage(_Request):
    """Delete the stored objects that no sandbox refers to."""

    op = "gc"


Transfer = WriteFile | ReadFile | Unpack | Pack | Manifest
Request = UseTool | Exec | Check | DescribeTools | Survey | Transfer | Park | CollectGarbage


class Traits(NamedTuple):
    """How a request is handled. The defaults are the careful ones."""

    lane: Lane = "workspace"
    needs_container: bool = True
    saves: bool = True  # a checkpoint follows it
    # It has no effect outside the sandbox, so it may run again after its worker is lost. Any other
    # runs again only where the sandbox has no network, as the first try then left no trace.
    repeatable: bool = False


_READS = Traits(saves=False, repeatable=True)
_IN_THE_WORKER = Traits("containerless", needs_container=False, saves=False, repeatable=True)

# By kind of request, and for `UseTool` by the name of the built-in tool.
TRAITS: dict[type[Request] | str, Traits] = {
    "bash": Traits(),
    "write": Traits(),
    "edit": Traits(),
    "read": _READS,
    "glob": _READS,
    "grep": _READS,
    "think": _IN_THE_WORKER,
    "web_fetch": _IN_THE_WORKER,
    "web_search": _IN_THE_WORKER,
    UseTool: Traits(),  # a user's tool, unless it is marked stateless or repeatable
    Exec: Traits(),
    Check: Traits(),
    DescribeTools: Traits("stateless", saves=False, repeatable=True),
    Survey: _READS,
    WriteFile: Traits(repeatable=True),
    Unpack: Traits(repeatable=True),
    ReadFile: _READS,
    Pack: _READS,
    Manifest: _READS,
    Park: Traits(needs_container=False, repeatable=True),
    CollectGarbage: _IN_THE_WORKER,
}
_KINDS: dict[str, type[Request]] = {kind.op: kind for kind in get_args(Request)}


def traits(request: Request) -> Traits:
    """The row of `TRAITS` for a request, with what a user's tool says of itself."""
    if not isinstance(request, UseTool):
        return TRAITS[type(request)]
    if not request.spec:
        return TRAITS[request.name]
    found = TRAITS[UseTool]._replace(repeatable=request.tool.repeatable)
    return found._replace(lane="stateless", saves=False) if request.tool.stateless else found


def name_of(request: Request) -> str:
    """What logs and RQ show of a request. It holds nothing of the input, so no secret."""
    return request.name if isinstance(request, UseTool) else request.op


def encode(request: Request) -> Json:
    """A request as it travels."""
    return {"op": request.op, **vars(request)}


def decode(fields: Json) -> Request:
    """The request that `encode` gave. Raises `Failure` for one that this release does not know."""
    try:
        found = _KINDS[fields["op"]](**{k: v for k, v in fields.items() if k != "op"})
        traits(found)
    except (KeyError, TypeError):
        raise Failure(
            "This call was sent by another release of fumehood, so it did not run. Send it again, "
            "with the same release as the worker."
        ) from None
    return found


@dataclass(eq=False, repr=False)
class Call:
    """A request with the id under which it gets its one result."""

    request: Request
    id: str = field(default_factory=lambda: f"call-{secrets.token_hex(8)}")
    lane: Lane | None = None  # in place of the one that its traits name
    made: float = field(default_factory=time.monotonic)
