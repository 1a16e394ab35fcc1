"""Sandboxes, as records: made, listed, forked, rewound, parked and removed."""

import contextlib
import json
import secrets
import threading
from collections.abc import Iterator

from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.sandbox.config import options
from fumehood.sandbox.contract import protocol, records
from fumehood.sandbox.contract.policy import OPTIONS as POLICY_OPTIONS
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import Checkpoint, Kind, SandboxRecord
from fumehood.sandbox.queue.ledger import LANE_SUFFIXES, Ledger
from fumehood.tools.result import Failure, InvalidInput, Json, Result

_APPLIED_VERSION = 1
_WITH_CONTAINERS: tuple[protocol.Lane, ...] = ("workspace", "stateless")


def temporary_name() -> str:
    """A name for a sandbox that the user gave none."""
    return f"tmp-{secrets.token_hex(6)}"


class Sandboxes:
    """The `sandboxes` of a `Backend`. Those of the kind "temporary" end when that is closed."""

    def __init__(self, ledger: Ledger, calls: Calls) -> None:
        self._ledger, self._calls = ledger, calls
        self._temporary: set[str] = set()

    def open(self, name: str, kind: Kind, policy: Json) -> SandboxRecord:
        """Make a sandbox unless it exists. Raises `Failure` if a later release made it."""
        if kind == "temporary":
            self._temporary.add(name)
        record = self._ledger.create(name, kind=kind, policy=policy)
        records.check_version(record.version, records.VERSION, f"The sandbox {name}")
        return record

    @contextlib.contextmanager
    def temporary(self, policy: Json, copy_of: tuple[str, int] | None = None) -> Iterator[str]:
        """A sandbox for the block: a new one, or a copy of a checkpoint with that one's policy."""
        name = temporary_name()
        if copy_of:
            self.fork(copy_of[0], name, "temporary", copy_of[1])
        else:
            self.open(name, "temporary", policy)
        try:
            yield name
        finally:
            self.remove(name)

    def applied(self, name: str, target: str) -> Json | None:
        """The record of what a folder or a branch has been given of a sandbox's changes."""
        if record := self._ledger.applied(name, target=target):
            records.check_version(record.pop("version"), _APPLIED_VERSION, "The record of an apply")
        return record

    def set_applied(self, name: str, target: str, record: Json) -> None:
        """Replace that record. A fork of the sandbox starts with the same."""
        self._ledger.set_applied(name, target=target, record=record | {"version": _APPLIED_VERSION})

    def find(self, name: str) -> SandboxRecord | None:
        """A sandbox's record, if it exists."""
        return self._ledger.record(name)

    def get(self, name: str) -> SandboxRecord:
        """A sandbox's record. Raises `Failure` if it was removed."""
        if not (record := self.find(name)):
            raise Failure(f"The sandbox {name} was removed.")
        return record

    def all(self) -> list[SandboxRecord]:
        """Every sandbox, by name."""
        return [record for record in self._ledger.records() if "/" not in record.name]

    def change_policy(self, record: SandboxRecord, changes: Json) -> None:
        """Give a sandbox other policy keys. If it cannot open with them, it keeps its old ones.

        Lists add up, but an empty one clears its key.
        """
        if changes.get("setup", setup := record.policy.get("setup")) != setup:
            raise InvalidInput(f"{record.name} exists, and a set-up can only start a sandbox")
        cleared = {key: value for key, value in changes.items() if value == ()}
        merged = options.layered(POLICY_OPTIONS, record.policy, changes) | cleared
        policy = json.loads(json.dumps(merged))  # as it would be stored
        if policy != record.policy:
            self.set_policy(record.name, policy)
            if (trial := self._calls.call(record.name, Call(protocol.Survey()))).error:
                self.set_policy(record.name, record.policy)
                trial.checked()

    def set_policy(self, name: str, policy: Json) -> None:
        """Park a sandbox, and replace its whole policy."""
        self.park(name)
        self._ledger.set_policy(name, policy=policy)

    def park(
        self, name: str, stop: threading.Event | None = None, spares_visits: bool = False
    ) -> Result:
        """Take a last checkpoint, and return once the sandbox has no container.

        The result says whether that worked. Its data lists what the next container will lack.
        With `spares_visits`, one that somebody is attached to is only saved.
        """
        results = []
        for lane in _WITH_CONTAINERS:
            if (record := self.find(name + LANE_SUFFIXES[lane])) and record.token:
                call = Call(protocol.Park(timeout=0, spares_visits=spares_visits), lane=lane)
                results.append(self._calls.call(name, call, stop=stop))
        return results[0] if results else Result("Parked.", [])

    def settled(self, name: str) -> SandboxRecord:
        """A sandbox's record, once its checkpoint is fit to be read. Raises `Failure`.

        Background jobs' files are saved first, unless that would mean waiting for a call.
        """
        record = self.get(name)
        is_unsaved = record.token and record.had_processes and not self._ledger.is_busy(name)
        if not is_unsaved and record.version >= records.VERSION:
            return record
        self._calls.call(name, Call(protocol.Save())).checked()
        return self.get(name)

    def state_of(self, record: SandboxRecord) -> str:
        """The name of what a `settled` record's checkpoint holds."""
        records.check_version(record.version, records.VERSION, f"The sandbox {record.name}")
        checkpoint = self._ledger.checkpoint(record.name, number=record.head)
        return checkpoint.state if checkpoint else ""

    def size(self, record: SandboxRecord) -> int:
        """The bytes that a sandbox uses in the store. Shared ones count for each that uses them."""
        if record.version < records.VERSION:
            return sum(checkpoint.size for checkpoint in self.checkpoints(record.name).values())
        return record.size

    def checkpoints(self, name: str) -> dict[int, Checkpoint]:
        """All that a sandbox keeps, by number and in that order."""
        return self._ledger.checkpoints(name)

    def rewind(self, name: str, checkpoint: int) -> None:
        """Go back to a checkpoint, or to 0. Raises `InvalidInput` if there is no such one."""
        self._check_exists(name, checkpoint)
        if not self._ledger.set_head(name, checkpoint=checkpoint):
            self._calls.call(name, Call(protocol.Rewind(checkpoint=checkpoint))).checked()

    def fork(
        self,
        source: str,
        name: str,
        kind: Kind,
        checkpoint: int | None = None,
        policy: Json | None = None,
    ) -> None:
        """Make a copy that shares stored data. Raises `InvalidInput` if the name is taken."""
        if checkpoint is not None:
            self._check_exists(source, checkpoint)
        elif self.get(source).token:
            self.settled(source)
        match self._ledger.fork(
            name, source=source, kind=kind, checkpoint=checkpoint, policy=policy
        ):
            case "removed":
                raise Failure(f"The sandbox {source} was removed.")
            case "unknown":
                raise _no_checkpoint(source, checkpoint)
            case "taken":
                raise InvalidInput(f"{name} exists already; remove it, or choose another name")
            case "forked" if kind == "temporary":
                self._temporary.add(name)

    def _check_exists(self, name: str, checkpoint: int) -> None:
        if type(checkpoint) is not int or (
            checkpoint and not self._ledger.checkpoint(name, number=checkpoint)
        ):
            raise _no_checkpoint(name, checkpoint)

    def remove(self, name: str) -> None:
        """Delete a sandbox and its files. Its calls end as `cancelled`. A missing one is fine."""
        self._ledger.remove(name)
        self._temporary.discard(name)

    def remove_temporary(self, name: str | None = None) -> None:
        """Remove a sandbox if this client made it as a temporary one, or with None all such."""
        for temporary in list(self._temporary):
            if name in (None, temporary):
                self.remove(temporary)


def _no_checkpoint(name: str, checkpoint: object) -> InvalidInput:
    return InvalidInput(
        f"there is no checkpoint {checkpoint!r}; `fumehood rewind {name}` lists them"
    )
