"""Makes, finds, forks, rewinds and parks sandboxes, as the ledger records them."""

import contextlib
import secrets
import threading
from collections.abc import Iterator

from fumehood.orchestrator.api.replies import ImageInfo, SandboxInfo
from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.orchestrator.service.backend.open_attachment import Attachments
from fumehood.sandbox.contract import protocol, records
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import Kind, SandboxRecord
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.ledger import LANE_SUFFIXES
from fumehood.tools.result import InvalidInput, Missing, NameTaken, Result, SandboxRemoved

_LANES_WITH_CONTAINERS: tuple[protocol.Lane, ...] = ("workspace", "stateless")


def temporary_name() -> str:
    """Return a random name for a sandbox that the user gave none."""
    return f"tmp-{secrets.token_hex(6)}"


def check_is_not_a_lane(name: str) -> str:
    """Return `name`. Raises `InvalidInput` if it has a slash, as only a lane's name does."""
    if "/" in name:
        raise Missing(f"there is no sandbox {name!r}; `fumehood ps -s` lists them")
    return name


class Sandboxes:
    """Manages the sandboxes in the ledger, and calls on a worker where a change needs one."""

    def __init__(self, ledger: CallerLedger, calls: Calls, attachments: Attachments) -> None:
        self._attachments = attachments
        self._ledger = ledger
        self._calls = calls

    def create(self, name: str, kind: Kind, policy: Policy, creator: str) -> SandboxRecord:
        """Make a sandbox unless it exists, and return its record.

        Raises `Failure` if a later release made it.
        """
        record = self._ledger.create(name, kind=kind, policy=policy, creator=creator)
        record.check_version()
        return record

    @contextlib.contextmanager
    def temporary(self, policy: Policy, creator: str) -> Iterator[str]:
        """Make an empty sandbox and yield its name. The sandbox is removed when the block ends.

        It does not count for the tenant's quota, so that a tenant at its limit can still clean up.
        """
        name = temporary_name()
        try:
            self._ledger.create(
                name, kind="temporary", policy=policy, creator=creator, is_exempt=True
            )
            yield name
        finally:
            self._ledger.remove(name)

    @contextlib.contextmanager
    def removed_on_failure(self, name: str) -> Iterator[None]:
        """Remove a sandbox if the block that finishes making it raises."""
        try:
            yield
        except BaseException:
            self._ledger.remove(name)
            raise

    def find(self, name: str) -> SandboxRecord | None:
        """Return a sandbox's record, or None if there is none of that name."""
        record = None if "/" in name else self._ledger.record(name)
        if record and record.ttl and name in self._ledger.expire():
            return None
        return record if record and record.kind != "image" else None

    def get(self, name: str) -> SandboxRecord:
        """Return a sandbox's record. Raises `Failure` if it was removed."""
        record = self.find(name)
        if not record:
            raise SandboxRemoved.named(name)
        return record

    def all(self) -> list[SandboxRecord]:
        """Return the record of every sandbox, sorted by name."""
        self._ledger.expire()
        return [record for record in self._ledger.records() if "/" not in record.name]

    def info(self, record: SandboxRecord) -> SandboxInfo:
        """Return what a client may know of a sandbox."""
        size = record.size
        if record.version < records.VERSION:
            size = sum(point.size for point in self._ledger.checkpoints(record.name).values())
        is_readable = record.version <= records.VERSION
        return SandboxInfo(
            name=record.name,
            kind=record.kind,
            identity=record.identity,
            creator=record.creator,
            worker=record.worker,
            checkpoint=record.head,
            # A later release's sandbox can still be listed and removed.
            policy=record.policy if is_readable else Policy(),
            used=record.used,
            bytes=size,
            labels=record.labels,
            ttl=record.ttl,
        )

    def change_keeping(self, record: SandboxRecord, changes: Keeping) -> None:
        """Add labels to those of a sandbox, and give it another time to live if one is given."""
        if changes.given():
            old = Keeping.parse({"labels": record.labels, "ttl": record.ttl})
            self._ledger.set_keeping(record.name, keeping=old.layered_with(changes))

    def change_policy(self, record: SandboxRecord, changes: Policy) -> None:
        """Give a sandbox other options. If it cannot open with them, it keeps its old ones.

        A list in `changes` adds to the old list, but an empty one clears its option.
        """
        old = record.policy
        if changes.setup not in ((), old.setup):
            raise InvalidInput(
                f"{record.name} exists, and a set-up can only start a sandbox. To have these "
                "steps, use another name. To go on without them, leave them out of the flags, or "
                "work from a folder whose fumehood.toml lacks them"
            )
        cleared = {name: value for name, value in changes.given().items() if value == ()}
        new = old.layered_with(changes).replace(**cleared)
        if new.given() != old.given():
            self.replace_policy(record.name, old, new)

    def replace_policy(self, name: str, old: Policy, new: Policy) -> None:
        """Open a sandbox with a `new` policy. If that fails, put the `old` one back, and raise."""
        self.set_policy(name, new)
        trial = self._calls.call(name, Call(protocol.Survey()))
        if trial.error:
            self.set_policy(name, old)
            trial.checked()

    def set_policy(self, name: str, policy: Policy) -> None:
        """Park a sandbox, and replace its whole policy."""
        self.park(name)
        self._ledger.set_policy(name, policy=policy)

    def park(
        self, name: str, stop: threading.Event | None = None, unless_attached: bool = False
    ) -> Result:
        """Take a last checkpoint, and return once the sandbox has no container.

        The result says whether that worked. Its data lists what the next container will lack.
        With `unless_attached`, a sandbox that somebody is attached to is only saved.
        """
        results = []
        for lane in _LANES_WITH_CONTAINERS:
            record = self._ledger.record(name + LANE_SUFFIXES[lane])
            if record and record.token:
                request = protocol.Park(timeout=0, spares_attachments=unless_attached)
                results.append(self._calls.call(name, Call(request, lane=lane), stop=stop))
        return results[0] if results else Result("Parked.", [])

    def image(self, name: str) -> ImageInfo:
        """Have a sandbox's worker describe the image that it runs on. Raises `Failure`."""
        result = self._calls.call(name, Call(protocol.DescribeImage()))
        return ImageInfo.parse(result.checked().data)

    def save(self, name: str) -> SandboxRecord:
        """Bring a sandbox's checkpoint up to date, and return its record. Raises `Failure`.

        What terminals and background jobs have written is saved, without waiting for a call that
        runs. A checkpoint in an older format is converted.
        """
        record = self.get(name)
        record.check_version()
        may_be_unsaved = record.token and record.had_processes
        is_converted = record.version == records.VERSION
        if is_converted and not may_be_unsaved:
            return record
        if is_converted and self._ledger.is_busy(name):
            self._attachments.save_beside_call(name)
        else:
            self._calls.call(name, Call(protocol.Save())).checked()
        return self.get(name)

    def state_of(self, name: str, checkpoint: int) -> str:
        """Return the name of a checkpoint's state, or "" for the empty sandbox's.

        Raises `InvalidInput` if the sandbox has no such checkpoint.
        """
        if not checkpoint:
            return ""
        found = self._ledger.checkpoint(name, number=checkpoint)
        if not found:
            self.get(name)  # A removed sandbox gets an error of its own.
            raise _no_such_checkpoint(name, checkpoint)
        return found.state

    def call_with_blocks_of(self, source: str, name: str, request: protocol.Request) -> Result:
        """Run a request that gives the sandbox `name` stored data of `source`. Raises `Failure`."""
        self._ledger.share_packs(name, source=source)
        result = self._calls.call(name, Call(request)).checked()
        # A gc that looked at the sandbox before that commit must leave those packs alone.
        self._ledger.share_packs(name, source=source)
        return result

    def rewind(self, name: str, checkpoint: int) -> None:
        """Take a sandbox back to a checkpoint, where 0 is the empty sandbox.

        Raises `InvalidInput` if there is no such checkpoint.
        """
        self.get(name)
        self.state_of(name, checkpoint)
        if not self._ledger.set_head(name, checkpoint=checkpoint):
            self._calls.call(name, Call(protocol.Rewind(checkpoint=checkpoint))).checked()

    def fork(
        self,
        source: str,
        name: str,
        kind: Kind,
        creator: str,
        checkpoint: int | None = None,
        policy: Policy | None = None,
        head_only: bool = False,
        is_exempt: bool = False,
    ) -> None:
        """Make the sandbox `name` as a copy of `source`, with which it shares stored data.

        By default the copy has the source's current checkpoint and its policy. With `head_only` it
        has no earlier checkpoint. One that `is_exempt` does not count for the tenant's quota.
        Raises `NameTaken` if the name is in use, `InvalidInput` if there is no such checkpoint, and
        `Failure` if the source was removed.
        """
        if checkpoint is None and self.get(source).token:
            self.save(source)
        outcome = self._ledger.fork(
            name,
            source=source,
            kind=kind,
            checkpoint=checkpoint,
            creator=creator,
            policy=policy,
            head_only=head_only,
            is_exempt=is_exempt,
        )
        if outcome == "removed":
            raise SandboxRemoved.named(source)
        if outcome == "unknown":
            raise _no_such_checkpoint(source, checkpoint)
        if outcome == "taken":
            raise NameTaken.named(name)


def _no_such_checkpoint(name: str, checkpoint: int | None) -> InvalidInput:
    """Return the error for a checkpoint that a sandbox does not keep."""
    return InvalidInput(f"there is no checkpoint {checkpoint}; `fumehood rewind {name}` lists them")
