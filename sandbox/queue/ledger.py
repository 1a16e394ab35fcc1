"""The ledger: what Redis holds about sandboxes, calls and workers.

`ledger.lua` opens with its states and invariants, and each change is one atomic step there. This
module has what callers and workers share; `CallerLedger` and `WorkerLedger` add each side's steps.
Unless its docstring says otherwise, a method waits out an outage for the database's retry timeout,
then raises `Outage`, and raises `Failure` if Redis refuses it.
"""

import base64
import json
import secrets
import zlib
from collections.abc import Iterable, Sequence

from fumehood.sandbox.contract.protocol import Lane
from fumehood.sandbox.contract.records import Checkpoint, SandboxRecord, WorkerState
from fumehood.sandbox.contract.tenant_names import names_of, qualify
from fumehood.sandbox.queue import keys, ledger_replies
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.scripts import Script
from fumehood.tools.result import Result

LANE_SUFFIXES: dict[Lane, str] = {"workspace": "", "stateless": "/side", "containerless": "/bare"}
# The unanswered calls of a sandbox get this result when it is removed.
REMOVED = Result.failed("cancelled", "The sandbox was removed.")


class LeaseLost(Exception):
    """Raised when a token no longer holds its sandbox."""


class Ledger:
    """Reads the ledger, and removes sandboxes. Threads may share it."""

    def __init__(self, db: Database, tenant: str | None = None) -> None:
        """Know sandboxes by their stored names, or with a `tenant` only its own, by its names."""
        self._db = db
        self._tenant = tenant
        shared = ("tenants.lua", "leases.lua", "rq.lua", "pins.lua", "line.lua", "ledger.lua")
        self._op = Script(db, *shared, "ledger_callers.lua", "ledger_workers.lua", tenant=tenant)

    def _stored(self, name: str) -> str:
        """Return the name under which a sandbox or a lane is stored."""
        return qualify(self._tenant, name) if self._tenant else name

    def _known(self, stored_names: Iterable[bytes]) -> list[str]:
        """Return those of the stored names that this ledger knows of, as it knows them."""
        names = map(bytes.decode, stored_names)
        return names_of(self._tenant, names) if self._tenant else list(names)

    def lease_seconds(self) -> float:
        """Return how long a silent process keeps its leases."""
        return int(self._op("lease_length")) / 1000

    def set_lease_seconds(self, seconds: float) -> None:
        """Change how long a silent process keeps its leases, for the whole stack."""
        self._db("HSET", keys.STACK, "lease", round(seconds * 1000))

    def stack_id(self) -> str:
        """Return the id of this Redis's data, made on first use. It names a folder in the store."""
        self._db("HSETNX", keys.STACK, "id", secrets.token_hex(6))
        return str(self._db("HGET", keys.STACK, "id").decode())

    def record(self, sandbox: str) -> SandboxRecord | None:
        """Return a sandbox's record, or None if there is no such sandbox.

        A name with a lane's suffix gives that lane's record.
        """
        fields = self._db("HGETALL", keys.SANDBOX + self._stored(sandbox))
        return ledger_replies.record(sandbox, fields) if fields else None

    def records(self) -> list[SandboxRecord]:
        """Return the record of every sandbox and lane, sorted by name."""
        names = sorted(self._known(self._db("SMEMBERS", keys.SANDBOXES)))
        found = self._db.pipeline(("HGETALL", keys.SANDBOX + self._stored(name)) for name in names)
        return [
            ledger_replies.record(name, fields)
            for name, fields in zip(names, found, strict=True)
            if fields
        ]

    def checkpoints(self, sandbox: str) -> dict[int, Checkpoint]:
        """Return all the checkpoints that a sandbox keeps, by number and in that order."""
        texts = self._db("HVALS", keys.CHECKPOINTS + self._stored(sandbox))
        stored = [json.loads(text) for text in texts]
        stored.sort(key=lambda fields: fields["number"])
        return {fields["number"]: ledger_replies.checkpoint(fields) for fields in stored}

    def checkpoint(self, sandbox: str, *, number: int) -> Checkpoint | None:
        """Return a sandbox's checkpoint of this number, or None if it keeps no such one."""
        stored = self._db("HGET", keys.CHECKPOINTS + self._stored(sandbox), number)
        return ledger_replies.checkpoint(json.loads(stored)) if stored else None

    def forks(self) -> int:
        """Return a count that rises with every fork of any sandbox."""
        return int(self._db("HGET", keys.STACK, "forks") or 0)

    def remove(self, sandbox: str) -> None:
        """Delete a sandbox, and the run of that name. Its unanswered calls end as `cancelled`."""
        self._op("remove", sandbox=sandbox, **ending_arguments(REMOVED))

    def remove_unused(self, family: Sequence[str], dry_run: bool = False) -> bool:
        """Delete a sandbox or a run and return True, or return False if it is in use.

        `family` has its name, and then those of the children that go with it. A `dry_run` gives the
        same answer, and deletes nothing.
        """
        names = json.dumps(list(map(self._stored, family)))
        ending = ending_arguments(REMOVED)
        return bool(self._op("remove_unused", family=names, dry_run=dry_run, **ending))

    def expire(self) -> list[str]:
        """Delete the sandboxes and runs that have gone unused for their `ttl`. Return the names."""
        removed: list[str] = []
        while names := self._op("expire", **ending_arguments(REMOVED)):
            removed += self._known(names)
        return removed

    def worker_ids(self) -> set[str]:
        """Return the ids of the workers that are alive, or have not yet been found dead."""
        return {worker.decode() for worker in self._db("SMEMBERS", keys.WORKERS)}

    def workers(self) -> list[WorkerState]:
        """Return the last heartbeat of each worker that is alive."""
        states = self._db.pipeline(
            ("GET", keys.WORKER + name) for name in sorted(self.worker_ids())
        )
        return [json.loads(state) for state in states if state]

    def waiting(self) -> tuple[int, float]:
        """Return how many sandboxes wait for a container, and the longest wait in seconds."""
        count, milliseconds = self._op("waiting")
        return count, milliseconds / 1000


def ending_arguments(result: Result) -> dict[str, str | bytes | None]:
    """Return the arguments `result` and `failure` for a Lua op that ends a call with a result.

    `failure` is for RQ's record of the job, and is None for a success. It has the error's code
    alone, since the message may quote a secret.
    """
    failure = None
    if result.error:
        failure = base64.b64encode(zlib.compress(result.error.code.encode()))
    return {"result": json.dumps(result.to_json()), "failure": failure}
