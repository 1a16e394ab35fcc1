"""The workers' side of the ledger: heartbeats, leases, taking calls, and the commit."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Literal, cast

from redis import RedisError

from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.records import Checkpoint, Pin, SandboxRecord, WorkerState
from fumehood.sandbox.queue import keys, ledger_replies
from fumehood.sandbox.queue.connection import Database, hash_fields
from fumehood.sandbox.queue.ledger import REMOVED, LeaseLost, Ledger, ending_arguments
from fumehood.sandbox.queue.ledger_replies import Began, Claim, Move, Notice, Taken
from fumehood.tools.result import Json, Result

_IDLE_WAIT_SECONDS = 60


class WorkerLedger(Ledger):
    """Runs the workers' steps, which are in `ledger_workers.lua`. Threads may share it."""

    def __init__(self, db: Database) -> None:
        super().__init__(db)
        # This numbers the commits, so that Redis can tell a repeat of one from the next.
        self._commits = itertools.count()

    def beat(
        self, state: WorkerState, *, identity: dict[str, str], stack: str
    ) -> tuple[float, bool]:
        """Send a heartbeat, which renews all of a worker's leases.

        Returns for how many seconds, and whether the last one had lapsed. `identity` is what RQ
        shows of the worker. `stack` is the id that Redis gets if it has none.
        """
        milliseconds, was_missed = self._op(
            "beat",
            worker=state["id"],
            state=json.dumps(state),
            identity=json.dumps(identity),
            stack=stack,
        )
        return int(milliseconds) / 1000, bool(was_missed)

    def leave(self, worker: str) -> None:
        """End a worker's leases, and unlist it."""
        self._op("leave", worker=worker)

    def sweep(self) -> None:
        """End the leases of dead workers, and enqueue again the "open" jobs that died with them."""
        self._op("sweep")

    def expire_runs(self, *, age: float) -> list[str]:
        """Delete the runs that ended and were last used over `age` seconds ago, with their files.

        Returns their ids. A run that is in use stays.
        """
        removed: list[str] = []
        start = 0
        # The op gives the start of the next page, which is -1 after the last.
        while start >= 0:
            start, runs = self._op("expire_runs", age=age, start=start, **ending_arguments(REMOVED))
            removed += map(bytes.decode, runs)
        return removed

    def next_notice(self, worker: str) -> Notice | None:
        """Take the next notice from a worker's inbox. Return None if none comes within a second."""
        message = self._db("BLPOP", keys.INBOX + worker, 1)
        return Notice(*json.loads(message[1])) if message else None

    def take_open_job(self, queue: str) -> Taken | None:
        """Take the next "open" job from a shared queue, as RQ's reliable dequeue does.

        Returns None if no job comes within a second. The wait gets one try, and raises
        `RedisError`.
        """
        key = keys.RQ_QUEUE + queue
        (job,) = self._db.send_once(("BLMOVE", key, f"{key}:intermediate", "LEFT", "RIGHT", 1))
        if job is None:
            return None
        job = job.decode(errors="replace")
        return Taken(job, self._db("HGET", keys.RQ_JOB + job, "data") or b"")

    def discard_job(self, job: str, *, queue: str) -> None:
        """Delete an RQ job that is not one of ours."""
        self._op("discard_job", job=job, queue=queue)

    def decline(self, sandbox: str) -> None:
        """Put a sandbox's "open" job back for another worker."""
        self._op("decline", sandbox=sandbox)

    def claim(self, sandbox: str, *, worker: str, token: str) -> Claim | None:
        """Take a sandbox's lease under a new token, and return the sandbox as it is now.

        Returns None if another token holds the sandbox, or no call waits any more.
        """
        found = self._op("claim", sandbox=sandbox, worker=worker, token=token)
        if not found:
            return None
        fields, checkpoint_json = found
        state = json.loads(checkpoint_json or "{}").get("state", "")
        return Claim(ledger_replies.record(sandbox, fields), state)

    def take(self, sandbox: str, *, token: str, begin: bool, wait: float = 1) -> Taken | None:
        """Take the job of a sandbox's next call, or return None if none comes in `wait` seconds.

        With `begin`, the call's attempt is counted too. Raises `LeaseLost`. This gets one try, and
        after a `RedisError` the caller must `resync`.
        """
        # Moving the first job onto itself waits for one without taking it, so a worker that has
        # lost the lease can steal nothing. Redis runs the script as the job arrives, so the two
        # share one synced write.
        key = keys.RQ_QUEUE + keys.CALL_QUEUE + sandbox
        peek = [("BLMOVE", key, key, "LEFT", "LEFT", wait)] if wait else []
        take = self._op.command("take", sandbox=sandbox, token=token, begin=begin)
        job = self._db.send_once(*peek, take)[-1]
        if job is None:
            raise LeaseLost
        if not job:
            return None
        job_id, data = job[:2]
        began = ledger_replies.began(job[2]) if begin else None
        return Taken(job_id.decode(), data, began)

    def await_job(self, sandbox: str, meanwhile: Callable[[], bool]) -> None:
        """Wait for up to a minute until a sandbox has a job, or `meanwhile` returns False.

        The job stays in its queue. Raises `RedisError`.
        """
        self._db.wait_for_item(
            keys.RQ_QUEUE + keys.CALL_QUEUE + sandbox, _IDLE_WAIT_SECONDS, meanwhile
        )

    def resync(self, claimed: SandboxRecord, *, running: Iterable[str]) -> bool:
        """Queue again the calls that were taken from Redis but never reached the worker.

        `claimed` is the record that `claim` gave, and `running` has the ids of the calls that did
        arrive. Returns False if the lease is lost. A Redis that was restored from before the lease
        began is told of the lease again.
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
        """Count an attempt of a call, once for each lease, and return it.

        Returns None if the call is answered or the lease is lost.
        """
        return ledger_replies.began(self._op("begin", sandbox=sandbox, token=token, call=call))

    def publish_output(
        self, call: str, *, token: str, stream: int, offset: int, data: bytes
    ) -> None:
        """Pass a call's live output to a caller who watches. This gets one try, and never raises.

        `stream` is the number of the output stream, and `offset` is the place of `data` in it.
        """
        with contextlib.suppress(RedisError):
            self._db.send_once(
                self._op.command(
                    "publish_output",
                    call=call,
                    token=token,
                    stream=stream,
                    offset=offset,
                    data=data,
                ),
                is_awaited=False,
            )

    def announce_stream(self, call: str, *, token: str) -> None:
        """Tell a call's caller that the worker listens on the stream of this attempt."""
        self._op("announce_stream", call=call, token=token)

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
        first_image: Pin | None = None,
    ) -> Literal["committed", "refused", "behind"]:
        """Write a call's result and the sandbox's move to a checkpoint together, or else nothing.

        Without a `call`, no result is written. `had_processes`, `news` and `first_image` go into
        the fields of those names in the sandbox's record.

        Returns "refused" if the lease is lost or the call has another result. Returns "behind" if
        the head and the last checkpoint that Redis has for the sandbox are not those in `after`.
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
            first_image=json.dumps(first_image) if first_image else None,
            head=move.head if move else None,
            last=move.last if move else None,
            checkpoint=json.dumps(vars(move.checkpoint)) if move and move.checkpoint else None,
            drops=" ".join(map(str, move.drops)) if move else None,
            **ending_arguments(result),
        )
        return cast(Literal["committed", "refused", "behind"], outcome.decode())

    def leases_of(self, worker: str) -> dict[str, str]:
        """Return the names of the lanes that a worker holds according to Redis, by token."""
        return {
            token.decode(): name.decode() for name, token in self._op("leases_of", worker=worker)
        }

    def release(self, sandbox: str, *, token: str) -> None:
        """Give up a sandbox's lease. Unanswered calls go to the next worker."""
        self._op("release", sandbox=sandbox, token=token)

    def checkpoints_v1(self, sandbox: str) -> list[Json]:
        """Return a sandbox's checkpoints that are still in format 1, as stored and oldest first."""
        stored = map(json.loads, self._db("HVALS", keys.CHECKPOINTS + sandbox))
        unconverted = [fields for fields in stored if "object" in fields]
        return sorted(unconverted, key=lambda fields: fields["number"])

    def inputs_v1(self, sandbox: str) -> dict[str, bytes]:
        """Return the record of what each call copied into a sandbox in format 1, by call."""
        stored = hash_fields(self._db("HGETALL", keys.INPUTS + sandbox))
        return {call: record for call, record in stored.items() if record}

    def archive_v1(self, call: str, *, chunk: int) -> bytes | None:
        """Return a chunk of the input of a run that 0.1.0 queued, or None if it is missing."""
        return cast(bytes | None, self._db("HGET", keys.BLOB + call, chunk))

    def migrate(
        self, sandbox: str, *, token: str, checkpoints: list[Checkpoint], store: str | None
    ) -> None:
        """Replace a sandbox's whole history in format 1 with the converted `checkpoints`.

        `store` is the id of the store that has them, if any. Raises `LeaseLost`.
        """
        numbered = [
            [str(checkpoint.number), json.dumps(vars(checkpoint))] for checkpoint in checkpoints
        ]
        is_written = self._op(
            "migrate",
            sandbox=sandbox,
            token=token,
            version=records.VERSION,
            checkpoints=json.dumps(numbered),
            inputs=json.dumps([checkpoint.call for checkpoint in checkpoints]),
            store=store,
        )
        if not is_written:
            raise LeaseLost
