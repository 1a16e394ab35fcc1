"""Every request that a caller can send to a worker, and the traits of each."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform, get_args

from fumehood.sandbox.contract.records import Source
from fumehood.sandbox.guest import wire
from fumehood.sandbox.telemetry import tracing
from fumehood.tools.result import Failure, Json
from fumehood.tools.spec import BUILTIN, MAX_OUTPUT, Spec

STDOUT, STDERR, WORKSPACE = wire.STDOUT, wire.STDERR, wire.WORKSPACE

# A sandbox has three queues of calls. "workspace" calls run in order, in its container.
# "stateless" calls run side by side in a second container, and "containerless" ones in the worker.
Lane = Literal["workspace", "stateless", "containerless"]

# A request's input: a few bytes as base64, or True if the caller streams it.
Stdin = str | Literal[True]
INLINE = 64 * 1024  # more bytes than this do not travel inside a request or a result
TRANSFER_SECONDS = 6 * 3600.0  # a transfer that stalls is ended long before, by its stream

# The first byte of a streamed message or path, where a request says so.
OFFER, FILES, NOW, BASE = b"o", b"f", b"n", b"b"
# In place of a state's name: before a tree's ref, or before the JSON of a name and a `Source`
TREE, INPUT = "tree:", "input:"
LINK, EXECUTABLE, PLAIN, FOLDER = "120000", "100755", "100644", "040000"  # git's modes

T = TypeVar("T")


@dataclass_transform(kw_only_default=True)
def _request(kind: type[T]) -> type[T]:
    """What `dataclass` would do, without the 4 ms that it would add to every command."""
    names = [n for base in kind.__mro__[-2::-1] for n in base.__annotations__ if n != "op"]
    defaults = {name: getattr(kind, name) for name in names if hasattr(kind, name)}
    known = frozenset(names)

    def init(self: T, **given: Any) -> None:
        if (fields := defaults | given).keys() != known:
            raise TypeError(f"{kind.__name__} lacks or has no {', '.join(fields.keys() ^ known)}")
        vars(self).update(fields)

    kind.__init__ = init  # type: ignore[assignment]
    return kind


@_request
class _Request:
    op: ClassVar[str]
    timeout: float = 600
    live: bool = False  # the caller watches the output as it comes
    label: str = ""  # names the checkpoint that follows it
    run: str = ""  # the run that it belongs to
    trace: str = ""  # the caller's span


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
    """A program, apart from the shell, with exact bytes in and out.

    Output that is watched or long is streamed, and each message starts with STDOUT or STDERR.
    """

    op = "exec"
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    stdin: Stdin = ""
    limit: int | None = None  # bytes of each output
    user: str | None = None  # in a root sandbox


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
class DescribeServer(_Request):
    """Start or reach an MCP server, and list its tools."""

    op = "describe_server"
    server: Json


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
    stdin: Stdin = ""
    user: str | None = None


@_request
class ReadFile(_Request):
    """Send a file's bytes, as `Exec` sends stdout."""

    op = "read_bytes"
    path: str
    user: str | None = None
    limit: int | None = None  # a larger file is refused


@_request
class ReadTree(_Request):
    """Stream a path and all below it from the container, as a `filestream`. Git's folders stay."""

    op = "read_tree"
    path: str


@_request
class StoreInput(_Request):
    """Store the files that the caller streams, and say what their tree is called.

    Before it sends blocks, the caller sends OFFER and their hashes. The answer has a byte for
    each, which is 1 if it is wanted. Then come FILES and a part of a `filestream`, in which a block
    is either compressed or only named.
    """

    op = "store_input"
    folder: str  # uploads of the same one take turns, so that only the first sends its blocks
    timeout: float = TRANSFER_SECONDS


@_request
class FillWorkspace(_Request):
    """`StoreInput` and `LayInput` in one. An empty workspace gets the files as they arrive."""

    op = "fill"
    source: Source
    timeout: float = TRANSFER_SECONDS
    label: str = "copy_in"


@_request
class LayInput(_Request):
    """Lay a stored tree over the workspace."""

    op = "copy_in"
    tree: str = ""
    source: Source | None = None
    fresh: list[Json] | None = None  # several of both, which replace the inputs that a set-up saw
    archive: int = 0  # or else 0.1.0 left a tar in Redis, in so many chunks


@_request
class SyncInput(_Request):
    """Bring in what differs between a stored tree and the last one from its source.

    The caller has merged `paths` as they were in `state`. The tree `merged` has each one's new base
    and file, as b and v with its place in the list. The answer has the `changes` and the `news` for
    a model, or else, with nothing changed, the `contested` paths that must be merged too.
    """

    op = "sync"
    tree: str
    source: Source
    state: str
    paths: list[str]
    merged: str
    spared: list[str]  # paths that were left out of the tree, and so are not deleted
    tells: bool  # the next result of a tool carries the news


@_request
class PutFiles(_Request):
    """Replace or delete files, unless one of them has changed since `state`.

    `tree` has each new version, as v and the path's place in the list.
    """

    op = "put_files"
    state: str
    paths: list[str]
    tree: str
    marked: list[str]  # those with conflict markers


@_request
class ListChanges(_Request):
    """Stream lists of `Changed` as JSON. Like the next two, it gives the `Source` of each input.

    The caller streams paths of new folders, parted by NULs, to hear of all that is in them. With
    none, it hears how the workspace differs from what went in, without what is in new folders.
    """

    op = "list_changes"
    state: str


@_request
class ReadFiles(_Request):
    """Stream stored files as a `filestream`. Those that are missing are left out.

    The caller streams their paths, parted by NULs. Each starts with NOW or BASE.
    """

    op = "read_files"
    state: str
    content: bool = True
    timeout: float = TRANSFER_SECONDS


@_request
class ExportFiles(_Request):
    """As `ReadTree`, from the store, for the path that the caller streams.

    Nothing comes back if only a container can find that path.
    """

    op = "export"
    state: str
    timeout: float = TRANSFER_SECONDS


@_request
class Save(_Request):
    """Take a checkpoint of what background jobs have written."""

    op = "save"
    label: str = "background jobs"


@_request
class Rebase(_Request):
    """Make the workspace of a parked sandbox what `diff` compares with."""

    op = "rebase"
    label: str = "the start"
    forgets_shell: bool = False


@_request
class FindImage(_Request):
    """Give the `id` of the policy's image, and the `workdir` that it has with root."""

    op = "find_image"
    timeout: float = 3600


@_request
class Rewind(_Request):
    """Take such a checkpoint, then make another the current one."""

    op = "rewind"
    checkpoint: int


@_request
class Park(_Request):
    """Take a last checkpoint, end the container, and give up the lease."""

    op = "park"
    spares_visits: bool = False  # with one open, it only saves
    label: str = "background jobs"


@_request
class CollectGarbage(_Request):
    """Delete the stored blocks that no sandbox needs."""

    op = "gc"


class Changed(NamedTuple):
    """A path of the workspace, with what it was and is: one of git's modes, FOLDER or nothing."""

    path: str
    old: str
    new: str
    input: int  # the one that it came with or belongs in, or -1 if that could be several
    size: int  # of the new one


_InContainer = UseTool | Exec | Check | DescribeTools | Survey | WriteFile | ReadFile | ReadTree
OnStore = StoreInput | ListChanges | ReadFiles | ExportFiles | CollectGarbage
OnHistory = FillWorkspace | LayInput | SyncInput | PutFiles | Save | Rebase | Rewind | Park
Request = _InContainer | OnStore | OnHistory | FindImage | DescribeServer


class Traits(NamedTuple):
    """How a request is handled. The defaults are the careful ones."""

    lane: Lane = "workspace"
    needs_container: bool = True
    # It has no effect outside the sandbox, so it may run again after its worker is lost. Any other
    # runs again only where the sandbox has no network, as the first try then left no trace.
    repeatable: bool = False


_READS = Traits(repeatable=True)
_IN_THE_WORKER = Traits("containerless", needs_container=False, repeatable=True)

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
    DescribeTools: Traits("stateless", repeatable=True),
    Survey: _READS,
    WriteFile: Traits(repeatable=True),
    ReadFile: _READS,
    ReadTree: _READS,
    FillWorkspace: Traits(repeatable=True),
    LayInput: Traits(repeatable=True),
    SyncInput: Traits(repeatable=True),
    PutFiles: Traits(repeatable=True),
    DescribeServer: _READS,
    **dict.fromkeys((Save, Rebase, Rewind, Park), Traits(needs_container=False, repeatable=True)),
    **dict.fromkeys((*get_args(OnStore), FindImage), _IN_THE_WORKER),
}
_KINDS: dict[str, type[Request]] = {kind.op: kind for kind in get_args(Request)}


def traits(request: Request) -> Traits:
    """The row of `TRAITS` for a request, with what a user's tool says of itself."""
    if isinstance(request, DescribeServer):
        return TRAITS[DescribeServer]._replace(needs_container="argv" in request.server)
    if not isinstance(request, UseTool):
        return TRAITS[type(request)]
    if not request.spec:
        return TRAITS[request.name]
    if server := request.spec.get("server"):  # a remote one too keeps its place in the line
        return TRAITS[UseTool]._replace(needs_container="argv" in server)
    found = TRAITS[UseTool]._replace(repeatable=request.tool.repeatable)
    return found._replace(lane="stateless") if request.tool.stateless else found


def name_of(request: Request) -> str:
    """What logs and RQ show of a request. It holds nothing of the input, so no secret."""
    return request.name if isinstance(request, UseTool) else request.op


def encode(request: Request) -> Json:
    """A request as it travels."""
    return {"op": request.op, **vars(request), "trace": request.trace or tracing.current()}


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
