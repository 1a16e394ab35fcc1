"""The connection to Redis. Every command sent through it is safe to send twice."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import redis

from fumehood.sandbox import keys
from fumehood.tools.result import Failure, InvalidInput

T = TypeVar("T")
LOST = (redis.ConnectionError, redis.TimeoutError)

_PRELUDE = "".join(f"local {name}='{v}' " for name, v in vars(keys).items() if name.isupper())
_PRELUDE += (
    "local call, ops = redis.call, {} "
    "local function now() local t = call('TIME') return t[1] * 1000 + math.floor(t[2] / 1000) end "
)


class Connection:
    """`patience` is how long an outage is sat out; `revive` may restart what has stopped."""

    def __init__(self, url: str, patience: float = 30, revive: Callable[[], object] | None = None):
        self.where = re.sub(r"//.*@|\?.*", lambda m: "//" if m[0][0] == "/" else "", url)
        try:
            # from_url does not retry by itself, so retries happen here and nowhere else.
            self.redis: Any = redis.Redis.from_url(
                url, socket_timeout=10, socket_connect_timeout=3, max_connections=100_000
            )
        except ValueError:
            raise InvalidInput(
                "FUMEHOOD_REDIS_URL must look like redis://:password@host:6379/0, rediss://... "
                "or unix:///path, with special characters in the password percent-encoded"
            ) from None
        self.patience = patience
        self.revive = revive
        self._reached = False

    def persist(self, action: Callable[[], T]) -> T:
        since = None
        while True:
            try:
                value = action()
            except redis.AuthenticationError:
                raise Failure(
                    f"Redis at {self.where} refused the password. Check FUMEHOOD_REDIS_URL."
                ) from None
            except LOST as error:
                since = since or time.monotonic()
                # An address that has never answered is more likely wrong than down.
                if time.monotonic() - since > (self.patience if self._reached else 3):
                    raise Failure(
                        f"Cannot reach Redis at {self.where}. Start it, or check "
                        f"FUMEHOOD_REDIS_URL. ({error})"
                    ) from None
                if self.revive:
                    self.revive()
                time.sleep(0.1)
            except redis.ResponseError as error:
                raise Failure(f"Redis at {self.where} refused a command: {error}") from None
            else:
                self._reached = True
                return value

    def __call__(self, *command: Any) -> Any:
        return self.persist(lambda: self.redis.execute_command(*command))

    def script(self, path: Path) -> Callable[..., Any]:
        """A Lua file of `ops`, as a function that takes an op's name and its arguments."""
        dispatch = "\nreturn ops[ARGV[1]](unpack(ARGV, 2))"
        script = self.redis.register_script(_PRELUDE + path.read_text() + dispatch)
        return lambda *arguments: self.persist(lambda: script(args=arguments))

    def close(self) -> None:
        self.redis.close()
