"""The two RQ jobs. A worker runs these and nothing else, whatever a queue holds.

`ledger.lua` enqueues them, in RQ's JSON format, in the same step as it records their call.
"""

import logging
from collections.abc import Callable
from typing import Any

import rq
from rq.serializers import JSONSerializer

from fumehood.sandbox import keys
from fumehood.sandbox.connection import Command, Connection, paired
from fumehood.tools.result import Json

log = logging.getLogger("fumehood")


def _handle(argument: Any) -> None:
    job = rq.get_current_job()
    assert isinstance(job, OwnJob)
    job.handler(job.id, argument)


def open_sandbox(name: str) -> None:
    """Take a sandbox that has calls but no worker."""
    _handle(name)


def run_call(request: Json) -> None:
    """Run one call. Its result is committed with its checkpoint, not returned through RQ."""
    _handle(request)


class OwnJob(rq.job.Job):
    """Stock RQ imports any dotted name. This knows one function, and no callback or webhook."""

    function: Callable[[Any], None]
    handler: Callable[[str, Any], None]

    @property
    def func(self) -> Callable[[Any], None]:
        return self.function

    def is_call_to(self, function: Callable[[Any], None], kind: type) -> bool:
        named = self.func_name == f"{__name__}.{function.__name__}"
        return named and not self.kwargs and [type(arg) for arg in self.args] == [kind]


class Line:
    """One RQ queue, served by one thread, with no fork per job."""

    def __init__(
        self, db: Connection, name: str, function: Callable[[Any], None], argument: type
    ) -> None:
        self._db, self._function, self._argument = db, function, argument
        self._queue = rq.Queue(name, db.redis, job_class=OwnJob, serializer=JSONSerializer)
        self._taken = self._queue.intermediate_queue_key

    def dequeue(self, *then: Command) -> tuple[str | None, list[Any]]:
        """RQ's reliable dequeue, for a second at most, and the replies to commands sent behind it.

        Redis runs those as the job arrives, so they share one fsync with its enqueue.
        """
        move = ("BLMOVE", self._queue.key, self._taken, "LEFT", "RIGHT", 1)
        job_id, *replies = self._db.together(move, *then)
        return job_id and job_id.decode(errors="replace"), replies

    def serve_one(self, handler: Callable[[str, Any], None]) -> None:
        if job_id := self.dequeue()[0]:
            self.perform(job_id, self._db.together(("HGETALL", keys.RQ_JOB + job_id))[0], handler)

    def perform(
        self, job_id: str, fields: list[bytes], handler: Callable[[str, Any], None]
    ) -> None:
        try:
            job = OwnJob(job_id, self._db.redis, JSONSerializer)
            job.restore(paired(fields))
            if not job.is_call_to(self._function, self._argument):
                raise ValueError("not one of fumehood's job functions")
        except Exception as error:
            if fields:  # otherwise it was only cancelled
                log.warning("job refused", extra={"call": job_id, "error": repr(error)})
                self._db("DEL", keys.RQ_JOB + job_id)
            self._db("LREM", self._taken, 0, job_id)
            return
        job.function, job.handler = self._function, handler
        job.perform()
