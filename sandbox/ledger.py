"""The state of sandboxes, calls and workers in Redis. `ledger.lua` makes every change to it."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fumehood.sandbox import keys
from fumehood.sandbox.connection import Connection
from fumehood.tools.result import Failure, Json, Result

VERSION = 1  # of a sandbox's record and its list of checkpoints
INLINE = 64 * 1024  # more bytes than this travel as a blob, not in a job or a result
SIDE = "/side"  # the suffix of a sandbox's companion, which runs its stateless calls

# A temporary sandbox keeps no history; a side one keeps no files at all.
Kind = Literal["named", "run", "temporary", "side"]


@dataclass(frozen=True)
class Point:
    """A checkpoint: one stored delta, to be unpacked after those of its `parent`."""

    number: int
    parent: int
    previous: int  # the checkpoint before it in time, which differs once deltas are merged
    object: str
    size: int  # before compression
    call: str
    label: str
    at: float


def check_version(found: Any, known: int, what: str) -> None:
    if int(found) > known:
        raise Failure(f"{what} has format version {int(found)}. Upgrade fumehood to open it.")


def decoded(fields: dict[bytes, bytes]) -> dict[str, str]:
    return {key.decode(): value.decode() for key, value in fields.items()}


class Ledger:
    def __init__(self, connection: Connection) -> None:
        self.db = connection
        self.op = connection.script(Path(__file__).with_name("ledger.lua"))

    def stack_id(self) -> str:
        self.db("HSETNX", keys.STACK, "id", secrets.token_hex(6))
        return str(self.db("HGET", keys.STACK, "id").decode())

    def box(self, name: str) -> dict[str, str]:
        return decoded(self.db("HGETALL", keys.BOX + name))

    def boxes(self) -> list[str]:
        return sorted(name.decode() for name in self.db("SMEMBERS", keys.BOXES))

    def points(self, name: str) -> dict[int, Point]:
        points = (Point(**json.loads(text)) for text in self.db("HVALS", keys.POINTS + name))
        return {point.number: point for point in sorted(points, key=lambda point: point.number)}

    def knows(self, call_id: str) -> bool:
        return bool(self.db("EXISTS", keys.CALL + call_id, keys.REPLY + call_id))

    def remove(self, name: str) -> None:
        result = Result.failed("cancelled", "The sandbox was removed.")
        self.op("remove", name, name + SIDE, json.dumps(result.to_json()))

    def workers(self) -> list[Json]:
        names = sorted(keys.WORKER + name.decode() for name in self.db("SMEMBERS", keys.WORKERS))
        return [json.loads(state) for state in (self.db("MGET", *names) if names else []) if state]

    def waiting(self) -> tuple[int, float]:
        """How many sandboxes wait for a worker, and for how many seconds the first has."""
        count, milliseconds = self.op("oldest_wait")
        return count, milliseconds / 1000

    def put_chunk(self, blob: str, index: int, chunk: bytes, wait: float = 0) -> None:
        """The blob is kept for an hour more than the `wait` until its reader may come."""

        def put() -> None:
            steps = self.db.redis.pipeline()
            steps.hset(keys.BLOB + blob, index, chunk).expire(
                keys.BLOB + blob, 3600 + int(wait)
            ).execute()

        self.db.persist(put)

    def blob(self, blob: str, count: int) -> Iterator[bytes]:
        for index in range(count):
            if (chunk := self.db("HGET", keys.BLOB + blob, index)) is None:
                raise Failure("The call's bytes are no longer in Redis.", "tool_failed")
            yield chunk
