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
    """Pass a job's argument to the handler that the worker gave the current `OwnJob`."""
    job = rq.get_current_job()
    assert isinstance(job, OwnJob)
    job.handler(argument)


# RQ wants a connection, though the ledger writes all of a job's records.
_UNUSED_CONNECTION = redis.Redis(unix_socket_path=os.devnull, driver_info=None)
# Each job function takes one argument, which must have this type.
_ARGUMENT_TYPES: dict[Callable[[Any], None], type] = {open_sandbox: str, run_call: dict}


class OwnJob(rq.job.Job):
    """An RQ job that can run only the one function that the worker expects.

    Stock RQ imports any dotted name that a job has. This class imports nothing, and runs no
    callback or webhook.
    """

    def __init__(
        self,
        job_id: str,
        data: bytes,
        function: Callable[[Any], None],
        handler: Callable[[Any], None],
    ) -> None:
        """Load a job from `data`, the serialized call that RQ keeps in Redis.

        `function` is `open_sandbox` or `run_call`, whichever the job's queue is for. When the job
        is performed, that function passes its argument on to `handler`, which does the work.
        """
        super().__init__(job_id, _UNUSED_CONNECTION)
        # The serializer is not passed to RQ's constructor, whose check of it is slow.
        self.serializer = JSONSerializer
        if data.startswith(b"["):
            # The ledger writes plain JSON, which does not need RQ's slow `restore`.
            self.data = data
        else:
            self.restore({b"data": data})
        self._function = function
        self.handler = handler

    @property
    def func(self) -> Callable[[Any], None]:
        """Return the function that the worker expects on this queue, whatever the job names."""
        return self._function

    def is_genuine(self) -> bool:
        """Return whether the job is a JSON call of the expected function, and so may be performed.

        The call must have exactly one argument, which is positional and has the right type.
        """
        try:
            given = (self.func_name, [type(argument) for argument in self.args], self.kwargs)
        except (rq.exceptions.DeserializationError, TypeError):
            return False
        expected_name = f"{__name__}.{self._function.__name__}"
        return given == (expected_name, [_ARGUMENT_TYPES[self._function]], {})
