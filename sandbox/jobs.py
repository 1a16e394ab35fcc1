"""The two functions that RQ jobs name. A worker runs these and nothing else.

Their dotted names are stored with every job that waits in Redis, so this module does not move.
"""

import os
from collections.abc import Callable
from typing import Any

import redis
import rq
from rq.serializers import JSONSerializer

from fumehood.tools.result import Json


def open_sandbox(name: str) -> None:
    """Take the lease on a sandbox that has calls but no worker."""
    _handle(name)


def run_call(request: Json) -> None:
    """Run one call. Its result is committed with its checkpoint, not returned through RQ."""
    _handle(request)


def _handle(argument: Any) -> None:
    job = rq.get_current_job()
    assert isinstance(job, OwnJob)
    job.handler(argument)


# RQ wants a connection, though the ledger writes all of a job's records.
_NOWHERE = redis.Redis(unix_socket_path=os.devnull, driver_info=None)
_ARGUMENTS: dict[Callable[[Any], None], type] = {open_sandbox: str, run_call: dict}


class OwnJob(rq.job.Job):
    """Stock RQ imports any dotted name. This knows one function, and no callback or webhook."""

    def __init__(
        self,
        job_id: str,
        data: bytes,
        function: Callable[[Any], None],
        handler: Callable[[Any], None],
    ) -> None:
        super().__init__(job_id, _NOWHERE)
        self.serializer = JSONSerializer  # set here, as RQ's check of the argument is slow
        if data.startswith(b"["):  # as the ledger writes it; `restore` is slow
            self.data = data
        else:
            self.restore({b"data": data})
        self._function, self.handler = function, handler

    @property
    def func(self) -> Callable[[Any], None]:
        """The function that the worker expects on this queue, whatever the job names."""
        return self._function

    def is_genuine(self) -> bool:
        """Whether the job is a JSON call of that function, with one argument of its type."""
        try:
            given = (self.func_name, [type(argument) for argument in self.args], self.kwargs)
        except (rq.exceptions.DeserializationError, TypeError):
            return False
        return given == (f"{__name__}.{self._function.__name__}", [_ARGUMENTS[self._function]], {})
