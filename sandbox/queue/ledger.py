"""The ledger: what Redis holds about sandboxes, calls and workers, with one method for each op.

Each change is one atomic step of `ledger.lua`. Unless its docstring says otherwise, a method sits
out an outage for the connection's patience, then raises `Outage`, and raises `Failure` if Redis
refuses it.
"""

import base64
import contextlib
import itertools
import json
import secrets
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, cast

from fumehood.sandbox.contract import protocol, records
from fumehood.sandbox.contract.protocol import Call, Lane
from fumehood.sandbox.contract.records import Checkpoint, Kind, SandboxRecord, WorkerState
from fumehood.sandbox.queue import keys, replies
from fumehood.sandbox.queue.connection import Connection, paired
from fumehood.sandbox.queue.link import Command, RedisError
from fumehood.sandbox.queue.replies import Began, CallStatus, Claim, Move, Notice, Progress, Taken
from fumehood.tools.result import Json, Result

LANE_SUFFIXES: dict[Lane, str] = {"workspace": "", "stateless": "/side", "containerless": "/bare"}

Forked = Literal["forked", "taken", "removed", "unknown"]  # the last is said of the checkpoint
_REMOVED = Result.failed("cancelled", "The sandbox was removed.")


class LeaseLost(Exception):
    """The token no longer holds its sandbox."""


class Ledger:
    """Safe to share between threads."""

    def __init__(self, connection: Connection) -> None:
        self._db = connection
        here = Path(__file__).parent
        self._op = connection.script(here / "rq.lua", here / "pins.lua", here / "ledger.lua")
        self._commits = itertools.count()

    # Sandboxes

    def stack_id(self) -> str:
        """The id of this Redis's data, made on first use. It names a folder in the store."""
        self._db("HSETNX", keys.STACK, "id", secrets.token_hex(6))
        return str(self._db("HGET", keys.STACK, "id").decode())

    def create(self, sandbox: str, *, kind: Kind, policy: Json) -> SandboxRecord:
        """The sandbox's record. One that exists is left as it is."""
        fields = self._op(
            "create",
            sandbox=sandbox,
            version=records.VERSION,
            kind=kind,
            policy=json.dumps(policy),
            nonce=secrets.token_hex(8),
        )
        return replies.record(sandbox, fields)

    def record(self, sandbox: str) -> SandboxRecord | None:
        """A sandbox's record, or with a lane's suffix that lane's."""
        fields = self._db("HGETALL", keys.SANDBOX + sandbox)
        return replies.record(sandbox, fields) if fields else None

    def records(self) -> list[SandboxRecord]:
        """Of every sandbox and lane, by name."""
        names = sorted(name.decode() for name in self._db("SMEMBERS", keys.SANDBOXES))
        found = self._db.each(("HGETALL", keys.SANDBOX + name) for name in names)
        return [
            replies.record(name, fields)
            for name, fields in zip(names, found, strict=True)
            if fields
        ]

    def checkpoints(self, sandbox: str) -> dict[int, Checkpoint]:
        """All that a sandbox keeps, by number and in that order."""
        stored = map(json.loads, self._db("HVALS", keys.CHECKPOINTS + sandbox))
        return {
            c["number"]: replies.checkpoint(c) for c in sorted(stored, key=lambda c: c["number"])
        }

    def checkpoint(self, sandbox: str, *, number: int) -> Checkpoint | None:
        """One of them."""
        stored = self._db("HGET", keys.CHECKPOINTS + sandbox, number)
        return replies.checkpoint(json.loads(stored)) if stored else None

    def set_policy(self, sandbox: str, *, policy: Json) -> None:
        """Change the policy of every lane, and end their leases."""
        self._op("set_policy", sandbox=sandbox, policy=json.dumps(policy))

    def set_head(self, sandbox: str, *, checkpoint: int) -> bool:
        """Make a checkpoint the current one. False if the sandbox is held, or a call waits."""
        return bool(self._op("set_head", sandbox=sandbox, checkpoint=checkpoint))

    def fork(
        self,
        sandbox: str,
        *,
        source: str,
        kind: Kind,
        checkpoint: int | None,
        policy: Json | None = None,
    ) -> Forked:
        """Make a sandbox that shares the source's checkpoints, unless its name is taken."""
        outcome = self._op(
            "fork",
            sandbox=sandbox,
            source=source,
            kind=kind,
            checkpoint=checkpoint,
            policy=None if policy is None else json.dumps(policy),
            nonce=secrets.token_hex(8),
        )
        return cast(Forked, outcome.decode())

    def forks(self) -> int:
        """A count that rises with every fork."""
        return int(self._db("HGET", keys.STACK, "forks") or 0)

    def remove(self, sandbox: str) -> None:
        """Delete a sandbox with its lanes. Its unanswered calls end as `cancelled`."""
        self._op("remove", sandbox=sandbox, **_ending(_REMOVED))

    def applied(self, sandbox: str, *, target: str) -> Json | None:
        """What `set_applied` stored."""
        stored = self._db("HGET", keys.INPUTS + sandbox, _applied_field(target))
        return cast(Json, json.loads(stored)) if stored else None

    def set_applied(self, sandbox: str, *, target: str, record: Json) -> None:
        """Keep a record of what a target has been given, for as long as the sandbox exists."""
        self._op(
            "set_applied", sandbox=sandbox, field=_applied_field(target), record=json.dumps(record)
        )

    def is_busy(self, sandbox: str) -> bool:
        """Whether a lane has a call that waits or runs."""
        return bool(self._db("EXISTS", keys.PENDING + sandbox))

    def expire_runs(self, *, age: float) -> list[str]:
        """Delete the runs that ended and were last used so many seconds ago, with their files."""
        start, removed = 0, list[str]()
        while start >= 0:
            start, runs = self._op("expire_runs", age=age, start=start, **_ending(_REMOVED))
            removed += map(bytes.decode, runs)
        return removed

    # What 0.1.0 stored

    def checkpoints_v1(self, sandbox: str) -> list[Json]:
        """Those that are not yet converted, as they are stored, oldest first."""
        stored = map(json.loads, self._db("HVALS", keys.CHECKPOINTS + sandbox))
        return sorted((c for c in stored if "object" in c), key=lambda c: c["number"])

    def inputs_v1(self, sandbox: str) -> dict[str, bytes]:
        """The record of what each call copied in, by call."""
        stored = paired(self._db("HGETALL", keys.INPUTS + sandbox))
        return {call: record for call, record in stored.items() if record}

    def archive_v1(self, call: str, *, chunk: int) -> bytes | None:
        """A part of the input that a queued run has yet to unpack."""
        return cast(bytes | None, self._db("HGET", keys.BLOB + call, chunk))

    def migrate(
        self, sandbox: str, *, token: str, checkpoints: list[Checkpoint], store: str | None
    ) -> None:
        """Replace the whole history with its converted form. Raises `LeaseLost`."""
        if not self._op(
            "migrate",
            sandbox=sandbox,
            token=token,
            version=records.VERSION,
            checkpoints=json.dumps([[str(c.number), json.dumps(vars(c))] for c in checkpoints]),
            inputs=json.dumps([checkpoint.call for checkpoint in checkpoints]),
            store=store,
        ):
            raise LeaseLost

    # Calls, for their callers

    def submit(
        self,
        sandbox: str,
        calls: Sequence[Call],
        *,
        owner: str | None = None,
        durable: bool = False,
        read: Iterable[tuple[str, str]] = (),
        wait: float = 0,
    ) -> tuple[Literal["queued", "deposed", "removed"], Progress]:
        """Record calls and enqueue their RQ jobs, in one step. A known id is left as it is.

        With `owner`, that must be the token of the sandbox's run. A `durable` call's result stays
        until the run journals it. The results in `read` are forgotten first. With `wait`, the same
        round trip waits so long for the first call's progress.

        An `Outage` has the code `outcome_unknown` if the calls may have been sent.
        """
        headers = [
            {
                "id": call.id,
                "suffix": LANE_SUFFIXES[call.lane or protocol.traits(call.request).lane],
                "run": call.request.run,
                "description": protocol.name_of(call.request),
                "timeout": call.request.timeout,
            }
            for call in calls
        ]
        requests = {
            f"request{index}": json.dumps(protocol.encode(call.request))
            for index, call in enumerate(calls, 1)
        }
        submit = self._op.command(
            "submit",
            sandbox=sandbox,
            owner=owner,
            durable=durable,
            read=_pairs(read),
            calls=json.dumps(headers),
            **requests,
        )
        commands = [submit, _read(calls[0].id, b"0", wait)] if wait else [submit]
        outcome, *streams = self._db.persist(lambda: self._db.together(*commands, probe=True))
        return outcome.decode(), replies.progress(streams and streams[0], b"0")

    def progress(self, call: str, *, cursor: bytes = b"0", wait: float) -> Progress:
        """A call's live output and result after `cursor`, waiting so long for there to be some."""
        (streams,) = self._db.persist(lambda: self._db.together(_read(call, cursor, wait)))
        return replies.progress(streams, cursor)

    def poll(self, call: str) -> CallStatus:
        """How a call stands. If its worker is dead, its sandbox is offered to the others."""
        return CallStatus(**json.loads(self._op("poll", call=call)))

    def answer(self, call: str, *, result: Result, force: bool) -> None:
        """Give a result in the worker's place. Without `force` a running call is only told to stop.

        Forcing a call that runs in the workspace also ends the lease, so its changes never count.
        """
        self._op("answer", call=call, force=force, **_ending(result))

    def knock(
        self, sandbox: str, *, what: Literal["visit", "cancel"], visit: str, writes: bool
    ) -> bool:
        """Tell a sandbox's worker of a visit, past any call that runs. False if it has none.

        After one that `writes`, the sandbox counts as having had processes.
        """
        return bool(self._op("knock", sandbox=sandbox, what=what, visit=visit, writes=writes))

    def knows(self, call: str) -> bool:
        """Whether a call is unanswered, or has a result that is not yet forgotten."""
        return bool(self._db("EXISTS", keys.CALL + call, keys.RESULT + call))

    def unanswered(self, run: str) -> list[str]:
        """The ids of a run's calls that have no result, in every lane."""
        return [call.decode() for call in self._op("unanswered", run=run)]

    def forget(self, read: Iterable[tuple[str, str]]) -> None:
        """Delete results that were read. Each is named by its sandbox and its call."""
        if pairs := _pairs(read):
            self._op("forget", read=pairs)

    # Workers

    def beat(self, state: WorkerState, *, identity: dict[str, str], stack: str) -> None:
        """Renew all of a worker's leases for 4 s. `identity` is what RQ shows of the worker."""
        self._op(
            "beat",
            worker=state["id"],
            state=json.dumps(state),
            identity=json.dumps(identity),
            stack=stack,
        )

    def leave(self, worker: str) -> None:
        """End a worker's leases, and unlist it."""
        self._op("leave", worker=worker)

    def sweep(self) -> None:
        """Do that for dead workers, and enqueue again the "open" jobs that died with them."""
        self._op("sweep")

    def worker_ids(self) -> set[str]:
        """Of the workers that are alive, or have not yet been found dead."""
        return {worker.decode() for worker in self._db("SMEMBERS", keys.WORKERS)}

    def workers(self) -> list[WorkerState]:
        """The last heartbeat of each worker that is alive."""
        states = self._db.each(("GET", keys.WORKER + name) for name in sorted(self.worker_ids()))
        return [json.loads(state) for state in states if state]

    def waiting(self) -> tuple[int, float]:
        """How many sandboxes wait for a container, and for how many seconds the first has."""
        count, milliseconds = self._op("waiting")
        return count, milliseconds / 1000

    def activity(self) -> int | None:
        """None while any sandbox is held or waits. Otherwise a count that rises with each lease."""
        held = [keys.HELD + worker for worker in self.worker_ids()]
        if self._db("EXISTS", keys.WAITING, *held):
            return None
        return int(self._db("HGET", keys.STACK, "opens") or 0)

    def next_notice(self, worker: str) -> Notice | None:
        """Waits a second at most."""
        message = self._db("BLPOP", keys.INBOX + worker, 1)
        return Notice(*json.loads(message[1])) if message else None

    # Leases

    def take_open_job(self, queue: str) -> Taken | None:
        """RQ's reliable dequeue, for a second at most. One try: raises `RedisError`."""
        key = keys.RQ_QUEUE + queue
        (job,) = self._db.together(("BLMOVE", key, f"{key}:intermediate", "LEFT", "RIGHT", 1))
        if job is None:
            return None
        job = job.decode(errors="replace")
        return Taken(job, self._db("HGET", keys.RQ_JOB + job, "data") or b"")

    def discard_job(self, job: str, *, queue: str) -> None:
        """Delete a job that is not one of ours."""
        self._op("discard_job", job=job, queue=queue)

    def decline(self, sandbox: str) -> None:
        """Put a sandbox's "open" job back for another worker."""
        self._op("decline", sandbox=sandbox)

    def claim(self, sandbox: str, *, worker: str, token: str) -> Claim | None:
        """Take the lease under a new token. None if it is held, or no call waits any more."""
        found = self._op("claim", sandbox=sandbox, worker=worker, token=token)
        if not found:
            return None
        return Claim(
            replies.record(sandbox, found[0]), json.loads(found[1] or "{}").get("state", "")
        )

    def take(self, sandbox: str, *, token: str, begin: bool, wait: float = 1) -> Taken | None:
        """The next call's job, waiting so long for one. With `begin`, its attempt is counted too.

        Raises `LeaseLost`. It gets one try, and after a `RedisError` needs a `resync`.
        """
        # Moving the first job onto itself waits for one without taking it, so a worker that has
        # lost the lease can steal nothing. Redis runs the script as the job arrives, so the two
        # share one synced write.
        key = keys.RQ_QUEUE + keys.CALL_QUEUE + sandbox
        peek = [("BLMOVE", key, key, "LEFT", "LEFT", wait)] if wait else []
        take = self._op.command("take", sandbox=sandbox, token=token, begin=begin)
        if (job := self._db.together(*peek, take)[-1]) is None:
            raise LeaseLost
        return (
            Taken(job[0].decode(), job[1], replies.began(job[2] if begin else None))
            if job
            else None
        )

    def resync(self, claimed: SandboxRecord, *, running: Iterable[str]) -> bool:
        """Queue again the calls that were taken but never arrived. False if the lease is lost.

        A Redis that was restored from before the lease began is told of it again.
        """
        return bool(
            self._op(
                "resync",
                sandbox=claimed.name,
                token=claimed.token,
                worker=claimed.worker,
                identity=claimed.identity,
                leases=claimed.leases,
                running=json.dumps(dict.fromkeys(running, True)),
            )
        )

    def note(self, sandbox: str, *, token: str, text: str) -> None:
        """Tell waiting callers what a sandbox is busy with, other than their call."""
        self._op("note", sandbox=sandbox, token=token, text=text)

    def begin(self, sandbox: str, *, token: str, call: str) -> Began | None:
        """Count an attempt, once for each lease. None if the call is answered or the lease lost."""
        return replies.began(self._op("begin", sandbox=sandbox, token=token, call=call))

    def show(self, call: str, *, token: str, stream: int, offset: int, data: bytes) -> None:
        """Pass live output to a caller who watches. It gets one try, and never raises."""
        with contextlib.suppress(RedisError):
            self._db.together(
                self._op.command(
                    "show", call=call, token=token, stream=stream, offset=offset, data=data
                )
            )

    def attach(self, call: str, *, token: str) -> None:
        """Tell a call's caller that the worker listens on the stream of this attempt."""
        self._op("attach", call=call, token=token)

    def commit(
        self,
        sandbox: str,
        *,
        token: str,
        call: str | None,
        result: Result,
        had_processes: bool = False,
        news: dict[str, list[str]] | None = None,
        after: tuple[int, int] | None = None,
        move: Move | None = None,
    ) -> Literal["committed", "refused", "behind"]:
        """Write a call's result and the sandbox's move together, or else nothing.

        It is refused if the lease is lost or the call has another result. Redis is behind if the
        sandbox's head and last checkpoint are not those in `after`.
        """
        outcome = self._op(
            "commit",
            sandbox=sandbox,
            token=token,
            nonce=f"{token}{next(self._commits)}",
            call=call,
            had_processes=had_processes,
            news=json.dumps(news or {}),
            after=f"{after[0]} {after[1]}" if after else None,
            head=move.head if move else None,
            last=move.last if move else None,
            checkpoint=json.dumps(vars(move.checkpoint)) if move and move.checkpoint else None,
            drops=" ".join(map(str, move.drops)) if move else None,
            **_ending(result),
        )
        return cast(Literal["committed", "refused", "behind"], outcome.decode())

    def leases_of(self, worker: str) -> dict[str, str]:
        """The sandbox of each token that Redis takes a worker to hold."""
        return {
            token.decode(): name.decode() for name, token in self._op("leases_of", worker=worker)
        }

    def release(self, sandbox: str, *, token: str) -> None:
        """Give the lease up. Unanswered calls go to the next worker."""
        self._op("release", sandbox=sandbox, token=token)


def _ending(result: Result) -> dict[str, str | bytes | None]:
    """RQ is given the error's code alone, since its message may quote a secret."""
    failure = base64.b64encode(zlib.compress(result.error.code.encode())) if result.error else None
    return {"result": json.dumps(result.to_json()), "failure": failure}


def _applied_field(target: str) -> str:
    return f"applied:{json.dumps(target)}"


def _pairs(read: Iterable[tuple[str, str]]) -> str | None:
    return " ".join(f"{sandbox} {call}" for sandbox, call in read) or None


def _read(call: str, cursor: bytes, seconds: float) -> Command:
    return ("XREAD", "BLOCK", max(int(seconds * 1000), 1), "STREAMS", keys.RESULT + call, cursor)
