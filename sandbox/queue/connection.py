"""Talks to Redis over redis-py's connections. Every command sent here is safe to send twice.

redis-py's own client would hide two facts that we need. One is whether a command that failed had
been sent, which makes its outcome unknown. The other is that a connection has broken at all, after
which Redis may have come back with older data. So we keep the idle connections ourselves.
"""

import collections
import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import redis
from redis.connection import ConnectionInterface
from redis.exceptions import NoScriptError

from fumehood.sandbox.queue import addresses
from fumehood.sandbox.queue.replication import Replicas
from fumehood.tools.result import ErrorCode, Failure

T = TypeVar("T")
Command = tuple[Any, ...]

# These errors mean that Redis cannot be reached, has hung up, or is not yet ready.
CONNECTION_LOST = (redis.ConnectionError, redis.TimeoutError, redis.InvalidResponse)
# These refusals end when Redis has its memory, its disk or its role back. From inside a script,
# Redis 6.2 puts the code in the middle of the message.
_TEMPORARY_REFUSAL = re.compile(
    r"OOM|READONLY|MASTERDOWN|NOREPLICAS|MISCONF|BUSY|UNBLOCKED|WAIT cannot be used with replica"
)
# An address that has never answered is more likely wrong than down, so it gets only this long.
_FIRST_CONTACT_SECONDS = 3
_RETRY_PAUSE_SECONDS = 0.1
# A burst may open many connections. No more than this many are kept afterwards.
_MAX_IDLE_CONNECTIONS = 128


def hash_fields(reply: list[bytes]) -> dict[str, bytes]:
    """Return a hash's values by field, from the flat list that Redis gives."""
    return {key.decode(): value for key, value in zip(reply[::2], reply[1::2], strict=True)}


def text_fields(reply: list[bytes]) -> dict[str, str]:
    """Return a hash's values by field and as text, from the flat list that Redis gives."""
    return {key: value.decode() for key, value in hash_fields(reply).items()}


def redis_words(error: redis.RedisError) -> str:
    """Return an error as Redis worded it, with the code, such as OOM, that redis-py takes off."""
    code = error.status_code
    return f"{code} {error}" if code and not str(error).startswith(code) else str(error)


class Outage(Failure):
    """Raised when Redis has stayed away for longer than the retry timeout."""


class _ReplyLost(redis.ConnectionError):
    """Raised when a connection broke after a command was sent, so the command may have run."""


class Database:
    """Sends commands to one Redis database.

    Threads may share it, and a forked child gets connections of its own.

    An outage is waited out for `retry_timeout` seconds. Meanwhile `revive` is called, which may
    restart what has stopped or raise the true cause. `advice` goes into the error at the end.
    Raises `InvalidInput` for a malformed URL.
    """

    def __init__(
        self,
        url: str,
        retry_timeout: float = 30,
        revive: Callable[[], object] = lambda: None,
        advice: str = "Start it, or check FUMEHOOD_REDIS_URL.",
    ) -> None:
        self._pool = addresses.pool_for(url)
        self._replicas = Replicas(self._pool)
        # This is the URL without its password and its options, for messages.
        self.where = re.sub(r"//.*@", "//", url.partition("?")[0])
        self.retry_timeout = retry_timeout
        # This is when a connection last broke, by the monotonic clock.
        self.lost_at = -math.inf
        # This has the source of each Lua script by its SHA-1, to load it when Redis lacks it.
        self.scripts: dict[str, str] = {}
        self._revive = revive
        self._advice = advice
        self._has_answered = False
        self._idle_by_pid: dict[int, list[ConnectionInterface]] = collections.defaultdict(list)

    def channel(self, prefix: str) -> str:
        """Return this database's own start for a channel's name. Pub/sub spans all databases."""
        return f"{prefix}{self._pool.connection_kwargs.get('db', 0)}:"

    def __call__(self, *command: Any) -> Any:
        """Send one command and return its reply. An outage is waited out, as `retry` does."""
        return self.retry(lambda: self.send_once(command)[0])

    def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        """Send commands in one round trip and return their replies, waiting out an outage."""
        listed = list(commands)
        return self.retry(lambda: self.send_once(*listed)) if listed else []

    def retry(self, action: Callable[[], T]) -> T:
        """Call `action` until Redis answers, and return its value.

        Raises `Failure` if Redis refuses, and `Outage` after the retry timeout. An outage has the
        code `outcome_unknown` if `send_once` found that its commands may have run.
        """
        began = time.monotonic()
        code: ErrorCode = "unavailable"
        while True:
            try:
                value = action()
            except redis.RedisError as error:
                self._raise_unless_temporary(error)
                self.lost_at = time.monotonic()
                if isinstance(error, _ReplyLost):
                    code = "outcome_unknown"
                self._pause_or_give_up(error, self.lost_at - began, code)
            else:
                self._has_answered = True
                return value

    def _raise_unless_temporary(self, error: redis.RedisError) -> None:
        """Raise `Failure` for an error that would be the same at the next try."""
        if isinstance(error, redis.AuthenticationError):
            raise Failure(
                f"Redis at {self.where} refused the password. Check FUMEHOOD_REDIS_URL."
            ) from None
        words = redis_words(error)
        if not isinstance(error, CONNECTION_LOST) and not _TEMPORARY_REFUSAL.search(words):
            raise Failure(f"Redis at {self.where} refused a command: {words}") from None

    def _pause_or_give_up(self, error: redis.RedisError, waited: float, code: ErrorCode) -> None:
        """Call `revive` and pause before the next try, after `waited` seconds of an outage.

        Raises `Outage` with `code` if the wait has been too long, and also if `revive` fails.
        """
        limit = self.retry_timeout if self._has_answered else _FIRST_CONTACT_SECONDS
        if waited > limit:
            raise Outage(
                f"Cannot use Redis at {self.where}. {self._advice} ({redis_words(error)})", code
            ) from None
        try:
            self._revive()
        except Failure as cause:
            raise Outage(str(cause), code if code == "outcome_unknown" else cause.code) from None
        time.sleep(_RETRY_PAUSE_SECONDS)

    def send_once(
        self, *commands: Command, track_doubt: bool = False, is_awaited: bool = True
    ) -> list[Any]:
        """Send commands in one round trip, with no retry, and return their raw replies.

        Raises `redis.RedisError`. With `track_doubt`, the error tells `retry` whether the commands
        may have run, and an idle connection is first checked so that this is seldom in doubt. If
        the commands' outcome `is_awaited`, this returns only once any replicas have it too.
        """
        connection = None
        try:
            connection = self._take_connection(checked=track_doubt)
            connection.send_packed_command(connection.pack_commands(commands))
            replies = [connection.read_response() for _ in commands]
            if is_awaited:
                self._replicas.await_copies(connection)
        except BaseException as error:
            if connection:
                connection.disconnect()  # It may still have replies on their way.
            if isinstance(error, NoScriptError):
                return self._load_scripts_and_send(commands, track_doubt)
            if isinstance(error, CONNECTION_LOST):
                self._record_loss()
                was_refused = isinstance(error, redis.AuthenticationError)
                if connection and track_doubt and not was_refused:
                    raise _ReplyLost(str(error)) from None
            raise
        idle = self._idle_by_pid[os.getpid()]
        if len(idle) < _MAX_IDLE_CONNECTIONS:
            idle.append(connection)
        else:
            connection.disconnect()
        return replies

    def _load_scripts_and_send(self, commands: tuple[Command, ...], track_doubt: bool) -> list[Any]:
        """Load the scripts that the commands run, send the commands again, and return the replies.

        Redis forgets its scripts at a restart.
        """
        digests = {command[1] for command in commands if command[0] == "EVALSHA"}
        loads = [("SCRIPT", "LOAD", self.scripts[digest]) for digest in digests]
        return self.send_once(*loads, *commands, track_doubt=track_doubt)[len(loads) :]

    def _take_connection(self, checked: bool) -> ConnectionInterface:
        """Return an idle connection or a new one. If `checked`, never one that Redis has closed."""
        try:
            connection = self._idle_by_pid[os.getpid()].pop()
        except IndexError:
            return self.connect()
        if not checked:
            return connection
        with contextlib.suppress(*CONNECTION_LOST):
            if not connection.can_read():
                return connection
        connection.disconnect()
        self._record_loss()
        return self.connect()

    def _record_loss(self) -> None:
        """Note that a connection has broken, and close the idle ones, which may have too."""
        self.lost_at = time.monotonic()
        self.close()

    def connect(self) -> ConnectionInterface:
        """Open a connection for the caller alone, with no retry. Raises `redis.RedisError`."""
        connection = self._pool.make_connection()
        connection.connect()
        return connection

    def scan(self, prefix: str) -> Iterator[str]:
        """Yield each key that starts with `prefix`, less that prefix. One may come twice."""
        cursor = None
        while cursor != b"0":
            cursor, found = self("SCAN", cursor or 0, "MATCH", f"{prefix}*", "COUNT", 10_000)
            yield from (key.decode().removeprefix(prefix) for key in found)

    def close(self) -> None:
        """Close this process's idle connections. A later command opens a new one."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle_by_pid[os.getpid()].pop().disconnect()


class Subscription:
    """Receives the messages of a pub/sub channel, or of all that match a name which ends in "*".

    It subscribes again after an outage, and the messages in between are missed. Making one waits
    out an outage, as `Database.retry` does.
    """

    def __init__(self, db: Database, channel: str) -> None:
        self._db = db
        self._channel = channel
        self._connection: ConnectionInterface | None = None
        db.retry(self._subscribe)

    def _subscribe(self) -> ConnectionInterface:
        """Subscribe on a new connection, and return that once Redis has confirmed."""
        self.close()
        self._connection = self._db.connect()
        command = "PSUBSCRIBE" if self._channel.endswith("*") else "SUBSCRIBE"
        self._connection.send_command(command, self._channel)
        self._connection.read_response()
        return self._connection

    def next(self, seconds: float) -> bytes | None:
        """Return the next message, or None if none comes within so many seconds."""
        received = self.next_with_channel(seconds)
        return received[1] if received else None

    def next_with_channel(self, seconds: float) -> tuple[bytes, bytes] | None:
        """Return the next message's channel and the message, or None if none comes in time."""
        try:
            connection = self._connection or self._subscribe()
            if not connection.can_read(seconds):
                return None
            *_, channel, message = connection.read_response()
            return channel, message
        except redis.RedisError:
            self.close()
            time.sleep(_RETRY_PAUSE_SECONDS)
            return None

    def close(self) -> None:
        """Close the subscription's connection. Never raises."""
        if self._connection:
            self._connection.disconnect()
        self._connection = None
