"""The workers' side of the ledger: heartbeats, leases, taking calls, and the commit."""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterable
from typing import Literal, cast

from redis import RedisError

from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.records import Checkpoint, Pin, SandboxRecord, WorkerState
from fumehood.sandbox.queue import keys, ledger_replies
from fumehood.sandbox.queue.connection import Command, Database, hash_fields
from fumehood.sandbox.queue.ledger import REMOVED, LeaseLost, Ledger, ending_arguments
from fumehood.sandbox.queue.ledger_replies import Began, Claim, Move, Notice, OpenJob, Taken
from fumehood.tools.result import Json, Result


class WorkerLedger(Ledger):
    """Runs the workers' steps, which are in `ledger_workers.lua`. Threads may share it."""

    def __init__(self, db: Database, tenant: str | None = None) -> None:
        super().__init__(db, tenant)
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

    def next_open_job(
        self, queue: str, *, skipped: Iterable[str] = (), tenants: Iterable[str] = ()
    ) -> OpenJob | None:
        """Return the "open" job whose turn it is, which stays queued until its lane is claimed.

        The `skipped` lanes are passed over, and if `tenants` are named, so are those of others that
        need a container. Returns None if there is no other job, after waiting up to a second for
        one. This gets one try, and raises `RedisError`.
        """
        choose = self._op.command(
            "next_open_job",
            queue=queue,
            skipped=json.dumps(dict.fromkeys(skipped, True)),
            tenants=json.dumps(dict.fromkeys(tenants, True)),
        )
        _, found = self._db.send_once(_await_job_command(queue, 1), choose, is_awaited=False)
        if not found:
            return None
        job_id, data, waited_milliseconds = found
        return OpenJob(job_id.decode(errors="replace"), data, waited_milliseconds / 1000)

    def discard_job(self, job: str, *, queue: str) -> None:
        """Delete an RQ job that is not one of ours."""
        self._op("discard_job", job=job, queue=queue)

    def decline(self, sandbox: str) -> None:
        """Leave a sandbox to another worker, and let those behind it go first."""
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

    def reserve_memory(self, sandbox: str, *, token: str, size: int, quota: int) -> bool:
        """Count a lane's bytes of memory for its tenant. Return False if that passes `quota`."""
        fits = self._op("reserve_memory", sandbox=sandbox, token=token, bytes=size, quota=quota)
        return bool(fits)

    def take(self, sandbox: str, *, token: str, begin: bool, wait: float = 1) -> Taken | None:
        """Take the job of a sandbox's next call, or return None if none comes in `wait` seconds.

        With `begin`, the call's attempt is counted too. Raises `LeaseLost`. This gets one try, and
        after a `RedisError` the caller must `resync`.
        """
        # Redis runs the script as the job arrives, so the two share one synced write.
        peek = [_await_job_command(keys.CALL_QUEUE + sandbox, wait)] if wait else []
        take = self._op.command("take", sandbox=sandbox, token=token, begin=begin)
        job = self._db.send_once(*peek, take)[-1]
        if job is None:
            raise LeaseLost
        if not job:
            return None
        job_id, data = job[:2]
        began = ledger_replies.began(job[2]) if begin else None
        return Taken(job_id.decode(), data, began)

    def with_jobs(self, lanes: Collection[str]) -> list[str]:
        """Return those of some lanes whose queues have a job. If none has, that is one command."""
        queues = {lane: keys.RQ_QUEUE + keys.CALL_QUEUE + lane for lane in lanes}
        if not queues or not self._db("EXISTS", *queues.values()):
            return []
        found = self._db.pipeline(("EXISTS", queue) for queue in queues.values())
        return list(itertools.compress(queues, found))

    def list_as_executing(self, worker: str, *, calls: list[tuple[str, str, str]]) -> None:
        """Have RQ list calls as executing. Each is given by its lane, its token and its id."""
        self._op("list_as_executing", worker=worker, calls=json.dumps(calls))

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
        idle_seconds: float = 0,
    ) -> Literal["committed", "refused", "behind"]:
        """Write a call's result and the sandbox's move to a checkpoint together, or else nothing.

        Without a `call`, no result is written. `had_processes`, `news` and `first_image` go into
        the fields of those names in the sandbox's record. Its last use was `idle_seconds` ago.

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
            idle=round(idle_seconds * 1000) or None,
            head=move.head if move else None,
            last=move.last if move else None,
            checkpoint=json.dumps(vars(move.checkpoint)) if move and move.checkpoint else None,
            drops=" ".join(map(str, move.drops)) if move else None,
            **ending_arguments(result),
        )
        return cast(Literal["committed", "refused", "behind"], outcome.decode())

    def hold_image_record(self, name: str, *, token: str) -> None:
        """Make the record of a stored image if need be, and let `token` store blocks for it."""
        self._op("hold_image_record", name=name, token=token, version=records.VERSION)

    def release_image_record(self, name: str, *, token: str) -> None:
        """End what `hold_image_record` has allowed."""
        self._op("release_image_record", name=name, token=token)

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


def _await_job_command(queue: str, seconds: float) -> Command:
    """Return the command that waits for a queue to have a job, and leaves the job where it is.

    It moves the first job onto itself. So a worker that has lost a lease can steal nothing.
    """
    key = keys.RQ_QUEUE + queue
    return ("BLMOVE", key, key, "LEFT", "LEFT", seconds)
