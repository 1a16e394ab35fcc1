"""What the ledger says of sandboxes, checkpoints and workers."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from fumehood.sandbox.config.options import quoted
from fumehood.tools.result import Failure, InvalidInput, Json

VERSION = 2  # of a sandbox's record and its list of checkpoints

# A temporary sandbox keeps little history. The last two are a sandbox's other lanes, each with a
# record and a lease of its own: "side" is the stateless lane, and "bare" the containerless one.
Kind = Literal["named", "run", "temporary", "side", "bare"]


class SandboxRecord(NamedTuple):
    """A sandbox, whether or not a worker holds it."""

    name: str
    version: int
    kind: Kind
    policy: Json  # the keys that were asked for
    head: int  # its current checkpoint, or 0 if it is empty
    last: int  # the highest number that a checkpoint has had
    used: float  # when it was last opened or changed
    store: str | None  # the id of the store that has its checkpoints
    worker: str | None  # that holds it now
    token: str | None  # of that worker's lease
    had_processes: bool  # at the last commit
    news: dict[str, list[str]]  # by reader: what a new container would lack, and was not yet told
    size: int  # about how many stored bytes it uses, shared ones included
    identity: str  # tells it from an earlier sandbox of the same name
    leases: int  # how many it has had
    opens: int  # leases in a row that never got as far as a call


@dataclass(frozen=True)
class Checkpoint:
    """A sandbox's state after a call. `rewind` and `fork` take its `number`."""

    number: int
    state: str  # the hash of the block that says what it holds; empty until 0.1.0's is converted
    size: int  # bytes that it added to the store
    call: str
    label: str
    at: float


class Source(TypedDict):
    """Where an input came from."""

    folder: str
    is_whole: bool  # rather than single files from it
    prefix: str  # its place in a larger repository
    rules: dict[str, str]  # that repository's ignore files above it
    head: NotRequired[str]  # the commit that it had checked out
    secrets: NotRequired[bool | list[str]]  # all were let in, or those at these paths


class Pin(NamedTuple):
    """The image that a sandbox keeps to, whatever its name comes to mean."""

    name: str | None  # as in the policy
    packages: tuple[str, ...]
    id: str
    digest: str  # by which another engine can pull it, if it came from a registry
    final: str  # the id with the packages added


class WorkerState(TypedDict):
    """What a worker says of itself with each heartbeat."""

    id: str
    host: str
    pid: int
    sandboxes: int
    busy: int
    capacity: int
    warm: int
    memory: int
    engine_memory: int
    draining: bool  # it takes no more sandboxes
    problem: str  # why it cannot work, or empty
    accepts_data_loss: bool
    policy: Json | None  # its ceiling
    stores: list[str]


def check_version(found: Any, known: int, what: str) -> None:
    """Raises `Failure` if something was stored by a later release."""
    if int(found) > known:
        raise Failure(f"{what} has format version {int(found)}. Upgrade fumehood to open it.")


def check_name(name: Any) -> str:
    """A name that a user may give to a sandbox. Raises `InvalidInput`."""
    if not isinstance(name, str) or name == "last" or not re.fullmatch(r"(?a)\w[\w.-]{0,63}", name):
        raise InvalidInput(
            f"{quoted(name)} cannot name a sandbox: use up to 64 letters, digits, '_', '.' and "
            "'-', other than 'last'"
        )
    return name
