"""The connection to Redis. Every command sent through it is safe to send twice."""

import collections
import contextlib
import functools
import hashlib
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from fumehood.sandbox.queue import keys, link
from fumehood.sandbox.queue.link import Command, Link, Lost, RedisError, Refused, WrongPassword
from fumehood.tools.result import Failure, InvalidInput

T = TypeVar("T")
Argument = str | bytes | float | None  # None and False reach Lua as nil
# Refusals that end when Redis has memory, disk or its role back.
_PASSING = re.compile(r"OOM|READONLY|MASTERDOWN|NOREPLICAS|MISCONF|BUSY")

_KEYS = {name: key for name, key in vars(keys).items() if name.isupper()}
_STATEMENT = re.compile(r"^(?=local |function )", re.MULTILINE)
_FUNCTION = re.compile(r"(?:local )?function ([\w.]+)")
_CALL = re.compile(r"(?<![\w.])([\w.]+)\(")
_PRELUDE = """
local call, ops, clock = redis.call, {}, nil
local function now()  -- in milliseconds, and the same for a whole op
  clock = clock or call('TIME')
  return clock[1] * 1000 + math.floor(clock[2] / 1000)
end
local arguments = {}
for i = 1, #ARGV, 2 do arguments[ARGV[i]] = ARGV[i + 1] end
"""


def paired(reply: list[bytes]) -> dict[str, bytes]:
    """A hash's fields, from the flat list that Redis gives."""
    return {key.decode(): value for key, value in zip(reply[::2], reply[1::2], strict=True)}


def decoded(reply: list[bytes]) -> dict[str, str]:
    """The same, where they are text."""
    return {key: value.decode() for key, value in paired(reply).items()}


class Outage(Failure):
    """Redis stayed away for longer than the caller's patience."""


class _ReplyLost(Lost):
    """The command was sent, so it may have run."""


class Connection:
    """Sits out an outage for `patience` seconds. Raises `InvalidInput` for a malformed URL.

    Meanwhile it calls `revive`, which may restart what has stopped, or raise the true cause.
    """

    def __init__(
        self,
        url: str,
        patience: float = 30,
        revive: Callable[[], object] | None = None,
        advice: str = "Start it, or check FUMEHOOD_REDIS_URL.",
    ) -> None:
        self.where = re.sub(r"//.*@|\?.*", lambda m: "//" if m[0][0] == "/" else "", url)
        try:
            self._address = link.parse(url)
        except ValueError:
            raise InvalidInput(
                "FUMEHOOD_REDIS_URL must look like redis://:password@host:6379/0, rediss://... "
                "or unix:///path, with special characters in the password percent-encoded"
            ) from None
        self.patience = patience
        self._revive, self._advice = revive, advice
        self._reached = False
        self.lost_at = -math.inf  # when a connection last broke, by the monotonic clock
        self._sources: dict[str, str] = {}
        self._idle: dict[int, list[Link]] = collections.defaultdict(list)  # by pid, for a fork

    def persist(self, action: Callable[[], T]) -> T:
        """Try until Redis answers. Raises `Outage` after the patience, or `Failure` if refused."""
        since, in_doubt = None, False
        while True:
            try:
                value = action()
            except WrongPassword:
                raise Failure(
                    f"Redis at {self.where} refused the password. Check FUMEHOOD_REDIS_URL."
                ) from None
            except RedisError as error:
                if not isinstance(error, Lost) and not _PASSING.search(str(error)):
                    raise Failure(f"Redis at {self.where} refused a command: {error}") from None
                self.lost_at = time.monotonic()
                since = since or time.monotonic()
                in_doubt |= isinstance(error, _ReplyLost)
                # An address that has never answered is more likely wrong than down.
                if time.monotonic() - since > (self.patience if self._reached else 3):
                    raise Outage(
                        f"Cannot use Redis at {self.where}. {self._advice} ({error})",
                        "outcome_unknown" if in_doubt else "unavailable",
                    ) from None
                try:
                    if self._revive:
                        self._revive()
                except Failure as cause:
                    raise Outage(
                        str(cause), "outcome_unknown" if in_doubt else cause.code
                    ) from None
                time.sleep(0.1)
            else:
                self._reached = True
                return value

    def __call__(self, *command: Any) -> Any:
        """One command, with `persist`."""
        return self.persist(lambda: self.together(command)[0])

    def each(self, commands: Iterable[Command]) -> list[Any]:
        """`together`, with `persist`."""
        listed = list(commands)
        return self.persist(lambda: self.together(*listed)) if listed else []

    def together(self, *commands: Command, probe: bool = False) -> list[Any]:
        """One round trip, one try, and raw replies. For the path of every call.

        With `probe`, an outage tells whether the commands may have been sent.
        """
        idle, used = self._idle[os.getpid()], None
        try:
            used = self._take_link(idle, probe)
            used.send(*commands)
            replies = [used.read() for _ in commands]
        except BaseException as error:
            if used:
                used.close()
            if isinstance(error, Refused) and str(error).startswith("NOSCRIPT"):  # it has restarted
                lacking = {command[1] for command in commands if command[0] == "EVALSHA"}
                loads = [("SCRIPT", "LOAD", self._sources[digest]) for digest in lacking]
                return self.together(*loads, *commands, probe=probe)[len(loads) :]
            if not isinstance(error, Lost):
                raise
            self._note_loss()
            was_sent = used and probe and not isinstance(error, WrongPassword)
            raise _ReplyLost(error) if was_sent else error from None
        idle.append(used)
        return replies

    def _take_link(self, idle: list[Link], probe: bool) -> Link:
        with contextlib.suppress(IndexError):
            found = idle.pop()
            if not (probe and found.has_news(0)):
                return found
            found.close()  # an idle one has no news but that Redis has hung up
            self._note_loss()
        return self.new_link()

    def _note_loss(self) -> None:
        self.lost_at = time.monotonic()
        self._drop_idle()

    def new_link(self, buffer: int = 1 << 16) -> Link:
        """A connection of the caller's own. One try: raises `RedisError`."""
        return Link(self._address, buffer)

    def scan(self, prefix: str) -> Iterator[str]:
        """The rest of each key that starts so. One may come twice."""
        cursor = None
        while cursor != b"0":
            cursor, found = self("SCAN", cursor or 0, "MATCH", f"{prefix}*", "COUNT", 10_000)
            yield from (key.decode().removeprefix(prefix) for key in found)

    def script(self, *paths: Path) -> "Script":
        """Lua files of `ops`. Each op is loaded whenever Redis lacks it."""
        return Script(self, "".join(f"{path.read_text()}\n" for path in paths))

    def register(self, source: str) -> str:
        """The name by which Redis knows a script."""
        digest = hashlib.sha1(source.encode()).hexdigest()
        self._sources[digest] = source
        return digest

    def _drop_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle[os.getpid()].pop().close()

    def close(self) -> None:
        """Close idle connections. A later command opens a new one."""
        self._drop_idle()


class Subscription:
    """A channel's messages. It subscribes again after an outage, and those in between are missed.

    Making one sits out an outage, as `Connection.persist` does.
    """

    def __init__(self, db: Connection, channel: str, buffer: int = 1 << 16) -> None:
        self._db, self._channel, self._buffer = db, channel, buffer
        self._link: Link | None = None
        db.persist(self._subscribe)

    def _subscribe(self) -> Link:
        self.close()
        self._link = self._db.new_link(self._buffer)
        self._link.ask(("SUBSCRIBE", self._channel))
        return self._link

    def next(self, seconds: float) -> bytes | None:
        """A message, if one comes within so long."""
        try:
            listening = self._link or self._subscribe()
            return cast(bytes, listening.read()[2]) if listening.has_news(seconds) else None
        except RedisError:
            self.close()
            time.sleep(0.1)
            return None

    def close(self) -> None:
        """Never raises."""
        if self._link:
            self._link.close()
        self._link = None


class Script:
    """A Lua file of `ops`, as a function that takes an op's name and its named arguments."""

    def __init__(self, db: Connection, source: str) -> None:
        self._db, self._source = db, source
        self._digests: dict[str, str] = {}

    @functools.cached_property
    def _statements(self) -> list[str]:
        return _STATEMENT.split(self._source)

    def _digest(self, op: str) -> str:
        """Redis makes all of a script's functions each time it runs, so an op gets only its own."""
        if op not in self._digests:
            kept, called = f"return ops.{op}(arguments)\n", {f"ops.{op}"}
            for part in reversed(self._statements):  # each uses only earlier ones
                name = _FUNCTION.match(part)
                if not name or name[1] in called:
                    kept = part + kept
                    called.update(_CALL.findall(part))
            names = (f"local {name}='{key}' " for name, key in _KEYS.items() if name in kept)
            self._digests[op] = self._db.register("".join(names) + _PRELUDE + kept)
        return self._digests[op]

    def command(self, op: str, /, **arguments: Argument) -> Command:
        """The op as a command, to be sent with others."""
        flat: list[Argument] = []
        for name, value in arguments.items():
            if value is not None and value is not False:
                flat += (name, 1 if value is True else value)
        return ("EVALSHA", self._digest(op), 0, *flat)

    def __call__(self, op: str, /, **arguments: Argument) -> Any:
        """Run the op, with `persist`."""
        return self._db.each([self.command(op, **arguments)])[0]
