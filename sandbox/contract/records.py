"""What the ledger says of sandboxes, checkpoints and workers."""

import dataclasses
import json
import re
import time
from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.policy import Ceiling, Policy
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, own_name
from fumehood.tools.result import Failure, InvalidInput, Json

# This is the format version of a sandbox's record and its list of checkpoints.
VERSION = 2
# This is the format version of a run's record and its events. Version 2 has no "redo", and never
# has its history in the store.
RUN_VERSION = 3

# A temporary sandbox keeps little history. A sandbox's other lanes each have a record and a lease
# of their own: "side" is the stateless lane, and "bare" the containerless one. An "image" record
# only keeps an image in the store.
Kind = Literal["named", "run", "temporary", "side", "bare", "image"]


class Pin(NamedTuple):
    """The image that a sandbox keeps to, whatever its name comes to mean."""

    # The image's name and the packages are as the policy gave them.
    name: str | None
    packages: tuple[str, ...]
    # This is the id of the image that the name meant, before any packages were added.
    id: str
    # Another engine can pull the image by this, if it came from a registry.
    digest: str
    # This is the id of the image with the packages added.
    final: str


class SandboxRecord(NamedTuple):
    """A sandbox as Redis has it, whether or not a worker holds it."""

    name: str
    version: int
    kind: Kind
    # This is the policy as it is stored, in the format of `version`.
    stored_policy: Json
    # This is the number of the current checkpoint, or 0 if the sandbox is empty.
    head: int
    # This is the highest number that a checkpoint has had.
    last: int
    # The sandbox was last opened or changed at this time.
    used: float
    # The store with this id has the checkpoints.
    store: str | None
    # This worker holds the sandbox's lease now, with this token.
    worker: str | None
    token: str | None
    # If true, processes were running at the last commit.
    had_processes: bool
    # For each reader of results, this lists what a new container would lack, as far as that
    # reader has not yet been told.
    news: dict[str, list[str]]
    # The sandbox uses about this many stored bytes, shared ones included.
    size: int
    # This tells the sandbox from an earlier one of the same name.
    identity: str
    # There have been `leases` leases, of which the last `opens` never got as far as a call.
    leases: int
    opens: int
    # This user made the sandbox. Releases before 0.3.0 did not record that.
    creator: str | None
    # This is the image of the first container. It counts until a checkpoint names one.
    first_image: Pin | None
    labels: dict[str, str]
    # The sandbox is removed once it has gone unused for this many seconds.
    ttl: float | None
    # A sandbox shares this with its forks, and theirs. It is empty if there has been no fork.
    family: str
    # Only the worker with this id is to take the sandbox.
    assignee: str | None
    # Before this Unix time, the sandbox is not parked for being idle.
    awake_until: float

    @property
    def idle_seconds(self) -> float:
        """Return how long ago the sandbox was last opened or changed."""
        return time.time() - self.used

    def check_version(self) -> None:
        """Raise `Failure` if a later release made the sandbox."""
        check_version(self.version, VERSION, f"The sandbox {self.name}")

    @property
    def policy(self) -> Policy:
        """Return the options that the sandbox was given. Raises `Failure` for a later format."""
        self.check_version()
        return Policy.parse(self.stored_policy)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A sandbox's state after a call. `rewind` and `fork` take its `number`."""

    number: int
    # This is the hash of the block that says what the checkpoint holds. For a checkpoint that
    # 0.1.0 stored, it is empty until that has been converted.
    state: str
    # The checkpoint added this many bytes to the store.
    size: int
    call: str
    label: str
    at: float


class Source(TypedDict):
    """The place on the user's machine that a sandbox's input files came from."""

    folder: str
    # If true, the whole folder went in, rather than single files from it.
    is_whole: bool
    # In a larger repository, these are the folder's place and the ignore files above the folder.
    prefix: str
    rules: dict[str, str]
    # The folder had this commit checked out.
    head: NotRequired[str]
    # This is True if all secret files were let in, or else has the paths of those that were.
    secrets: NotRequired[bool | list[str]]
    # These paths in the folder were kept from the model, as hidden tests are.
    hidden: NotRequired[list[str]]


class StoredInput(TypedDict):
    """An input whose files have been uploaded."""

    # The tree with this ref holds the files.
    tree: str
    source: Source


class DamagedFile(TypedDict):
    """A file or a folder of a sandbox that needs a missing or corrupt block."""

    # This is empty if what is damaged is the checkpoint's own record, or its shell.
    path: str
    # This checkpoint has the damaged version, and others may too.
    checkpoint: int
    is_current: bool


class Verified(TypedDict):
    """What a check of the whole store has found."""

    # The sandboxes need this many blocks, and this many of those are missing or corrupt.
    blocks: int
    bad_blocks: int
    # This has the damaged files of each sandbox that has any, by its name.
    damaged: dict[str, list[DamagedFile]]


class EngineItem(TypedDict):
    """An image or a volume that fumehood has made on a Docker engine."""

    name: str
    # This is "system" for a set-up's image, "packages" for one of `--with`, "default", "runtime",
    # or "base" for files that forks share.
    kind: str
    # An image's bytes leave out those of the image that it is built on.
    bytes: int
    in_use: bool


class EngineRoom(TypedDict):
    """What takes room in the store, and on the engine of one worker."""

    host: str
    store_bytes: int
    # The worker keeps this many bytes of images, and as many of cached set-ups.
    cache_size: int
    items: list[EngineItem]


class WorkerState(TypedDict):
    """What a worker says of itself with each heartbeat."""

    id: str
    host: str
    pid: int
    sandboxes: int
    # This many of the worker's sandboxes have a call in progress.
    busy: int
    capacity: int
    # This many spare containers are ready.
    warm: int
    memory: int
    engine_memory: int
    # If true, the worker takes no more sandboxes.
    draining: bool
    # This says why the worker cannot work. It is empty if the worker can.
    problem: str
    accepts_data_loss: bool
    # These are the fields of the worker's `Ceiling`, or None if it has none.
    policy: Json | None
    stores: list[str]
    # This is the `problem` if that lies with the store, and otherwise empty.
    store_problem: NotRequired[str]
    # These name the families and the images that the worker could open at little cost.
    has_ready: NotRequired[list[str]]
    # The worker serves only these tenants, or all if there are none.
    tenants: NotRequired[list[str]]


def serves(worker: WorkerState, tenant: str) -> bool:
    """Return whether a worker takes a tenant's sandboxes. One of an earlier release knows none."""
    return tenant in (worker.get("tenants", [DEFAULT_TENANT]) or [tenant])


def would_grant(worker: WorkerState, tenant: str, policy: Policy) -> bool:
    """Return whether a worker is fit for work, and would grant a tenant's sandbox a policy."""
    if not serves(worker, tenant):
        return False
    try:
        Ceiling.parse(worker["policy"] or {}).grant(policy, unlimited=worker["policy"] is None)
    except Failure:
        return False
    return not worker["draining"] and not worker.get("problem")


def check_version(found: Any, known: int, what: str) -> None:
    """Raise `Failure` if the format version that was `found` is later than the `known` one.

    `what` names the stored thing, and starts the message.
    """
    if int(found) > known:
        raise Failure(f"{what} has format version {int(found)}. Upgrade fumehood to open it.")


def child_named_by(event: bytes) -> str | None:
    """Return the id of the child that a stored event of a journal starts, or None for any other."""
    return str(json.loads(event)["run"]) if event.startswith(b'{"type": "child"') else None


def is_setup_cache(record: SandboxRecord) -> bool:
    """Return whether a sandbox is the cached result of a set-up's step."""
    has_such_name = re.fullmatch(r"setup-[0-9a-f]{12}", own_name(record.name))
    return record.kind == "named" and bool(has_such_name)


def check_name(name: Any) -> str:
    """Return a name that a user may give to a sandbox. Raises `InvalidInput` for any other."""
    if not isinstance(name, str) or name == "last" or not re.fullmatch(r"(?a)\w[\w.-]{0,63}", name):
        raise InvalidInput(
            f"{quoted(name)} cannot name a sandbox: use up to 64 letters, digits, '_', '.' and "
            "'-', other than 'last'"
        )
    return name
