"""Holds each reply of a Redis back until its replicas have all that the reply could show.

Then nothing that a process has seen or acted on is lost in a failover. That takes a Redis with
`min-replicas-to-write`, since any other goes on alone once a replica's link breaks.

Waiting for the replicas that keep up is not enough by itself. One that has dropped out may be the
one that is being promoted, while the old master goes on with the other. All that those two write
is then thrown away. So before a replica is done without, the Sentinels are asked.
"""

import concurrent.futures
import contextlib
import math
import time
from typing import Any, NamedTuple

import redis
from redis.connection import ConnectionInterface
from redis.sentinel import SentinelConnectionPool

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


# A server is known by its host and its port.
_Server = tuple[object, object]


class _SentinelView(NamedTuple):
    """What one Sentinel believes."""

    # Each failover raises this number.
    epoch: int
    master: _Server
    # If true, it takes the master to be up, and is leading no failover.
    is_calm: bool
    known_replicas: int
    # It could promote any of this many replicas.
    reachable_replicas: int


def _view_of(sentinel: Any, name: str) -> _SentinelView | None:
    """Return what a Sentinel believes of the master `name`, or None if it does not answer."""
    try:
        master = sentinel.sentinel_masters()[name]
        replicas = sentinel.sentinel_slaves(name)
    except (redis.RedisError, KeyError):
        return None
    return _SentinelView(
        epoch=int(master["config-epoch"]),
        master=(master["ip"], master["port"]),
        is_calm=master["flags"] == "master",
        known_replicas=len(replicas),
        reachable_replicas=len([replica for replica in replicas if not replica["is_sdown"]]),
    )


def _server_of(connection: ConnectionInterface) -> _Server:
    """Return the server at the other end of a connection."""
    return getattr(connection, "host", None), getattr(connection, "port", None)


class Replicas:
    """Knows how many replicas to wait for. Threads may share it."""

    def __init__(self, pool: redis.ConnectionPool) -> None:
        """Serve the connections of `pool`, which may be one that asks Sentinels."""
        self._pool = pool
        # Each server has the number of replicas to wait for, and the time at which that was found.
        self._counts: dict[_Server, tuple[int, float]] = {}
        # The Sentinels knew of this many replicas when they were last asked.
        self._known_replicas: int | None = None

    def await_copies(self, connection: ConnectionInterface) -> None:
        """Return once the replicas have all that Redis has done so far. Raises `RedisError`."""
        began = time.monotonic()
        wanted, counted_at = self._counts.get(_server_of(connection), (0, -math.inf))
        if began - counted_at > _RECOUNT_SECONDS:
            wanted = self._recount(connection)
        # WAIT covers only what came before the connection's own last write. PUBLISH counts as one,
        # and costs the disk nothing.
        mark = ("PUBLISH", f"{keys.NEWS}replicas", "")
        while wanted:
            if _ask(connection, mark, ("WAIT", wanted, _WAIT_MILLISECONDS)) >= wanted:
                return
            if time.monotonic() - began > REPLY_SECONDS:
                raise redis.TimeoutError("its replicas do not keep up")
            wanted = self._recount(connection)

    def _recount(self, connection: ConnectionInterface) -> int:
        """Return how many replicas to wait for. A Redis that refuses INFO is taken to have none."""
        began = time.monotonic()
        wanted = 0
        with contextlib.suppress(redis.ResponseError):
            good = info_fields(_ask(connection, ("INFO", "replication"))).get(GOOD_REPLICAS)
            if good is not None:
                wanted = max(int(good), 1, self._count_promotable(connection, int(good)))
        self._counts[_server_of(connection)] = (wanted, began)
        return wanted

    def _count_promotable(self, connection: ConnectionInterface, good: int) -> int:
        """Return of how many replicas one may be taking over, given that `good` ones keep up.

        That is 0 without Sentinels, or if none can be leading a failover. Raises `ConnectionError`
        if they have already chosen another master.
        """
        pool = self._pool
        if not isinstance(pool, SentinelConnectionPool) or good == self._known_replicas:
            return 0
        sentinels = list(pool.sentinel_manager.sentinels)
        with concurrent.futures.ThreadPoolExecutor(len(sentinels)) as threads:
            answers = threads.map(_view_of, sentinels, [pool.service_name] * len(sentinels))
            views = [view for view in answers if view]
        if not views:
            return self._known_replicas or 0
        newest = max(views, key=lambda view: view.epoch)
        if newest.master != _server_of(connection):
            self._counts.pop(_server_of(connection), None)
            raise redis.ConnectionError("the Sentinels have chosen another master")
        self._known_replicas = max(view.known_replicas for view in views)
        if len(views) == len(sentinels) and all(view.is_calm for view in views):
            return 0
        return max(view.reachable_replicas for view in views if view.epoch == newest.epoch)
