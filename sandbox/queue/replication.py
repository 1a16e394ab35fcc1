"""Holds each reply of a Redis back until its replicas have all that the reply could show.

Then nothing that a process has seen or acted on is lost in a failover. That takes a Redis with
`min-replicas-to-write`, since any other goes on alone once a replica's link breaks.
"""

import contextlib
import math
import time
from typing import Any

import redis
from redis.connection import ConnectionInterface

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.addresses import REPLY_SECONDS

_RECOUNT_SECONDS = 2
_WAIT_MILLISECONDS = 500
# INFO has this field only if `min-replicas-to-write` is set. It counts the replicas that keep up.
GOOD_REPLICAS = "min_slaves_good_slaves"


def info_fields(reply: bytes) -> dict[str, str]:
    """Return the fields of Redis's answer to INFO, by name."""
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def _ask(connection: ConnectionInterface, *commands: tuple[Any, ...]) -> Any:
    """Send commands in one round trip, and return the last one's reply."""
    connection.send_packed_command(connection.pack_commands(commands))
    return [connection.read_response() for _ in commands][-1]


class Replicas:
    """Knows how many replicas to wait for. Threads may share it."""

    def __init__(self) -> None:
        self._wanted = 0
        self._counted_at = -math.inf

    def await_copies(self, connection: ConnectionInterface) -> None:
        """Return once the replicas have all that Redis has done so far. Raises `RedisError`."""
        began = time.monotonic()
        if began - self._counted_at > _RECOUNT_SECONDS:
            self._recount(connection)
        # WAIT covers only what came before the connection's own last write. PUBLISH counts as one,
        # and costs the disk nothing.
        mark = ("PUBLISH", f"{keys.NEWS}replicas", "")
        while wanted := self._wanted:
            if _ask(connection, mark, ("WAIT", wanted, _WAIT_MILLISECONDS)) >= wanted:
                return
            if time.monotonic() - began > REPLY_SECONDS:
                raise redis.TimeoutError("its replicas do not keep up")
            self._recount(connection)

    def _recount(self, connection: ConnectionInterface) -> None:
        """Ask Redis how many replicas keep up. One that refuses INFO is taken to have none."""
        with contextlib.suppress(redis.ResponseError):
            good = info_fields(_ask(connection, ("INFO", "replication"))).get(GOOD_REPLICAS)
            self._wanted = 0 if good is None else max(int(good), 1)
        self._counted_at = time.monotonic()
