"""What the ledger's methods take and give, and how Redis's replies become that."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from fumehood.sandbox.contract.records import Checkpoint, Kind, SandboxRecord
from fumehood.sandbox.queue.connection import decoded
from fumehood.tools.result import Json, Result


class CallStatus(NamedTuple):
    """How a call stands."""

    state: Literal["unowned", "opening", "running", "answered", "gone"]
    workers: int = 0  # that are fit to take a sandbox
    draining: bool = False  # a worker is finishing its calls, as before a restart
    problem: str = ""  # of a worker that is not
    note: str = ""  # what the worker is doing, if that takes a while
    may_have_acted: bool = False  # it was tried, in a sandbox with a network
    current: str = ""  # the running call: this one, or one ahead of it
    token: str = ""  # of the lease that `current` runs under
    timeout: float = 0  # of `current`


class Progress(NamedTuple):
    """What a call has sent since a cursor."""

    output: list[tuple[int, int, bytes]]  # stream, offset, bytes
    result: Result | None
    cursor: bytes
    attach: str = ""  # the token of an attempt that has opened a stream


class Claim(NamedTuple):
    """A sandbox as a new lease finds it."""

    record: SandboxRecord
    state: str  # of its current checkpoint


class Move(NamedTuple):
    """A change of a sandbox's current checkpoint."""

    head: int
    last: int  # the highest number that a checkpoint has had
    checkpoint: Checkpoint | None = None  # if the head is a new one
    drops: Sequence[int] = ()  # checkpoints that are no longer kept


class Began(NamedTuple):
    """A call's attempt, once it is counted."""

    attempts: int
    waited: float  # seconds since it was submitted
    sent: bytes  # tells it from an earlier call with the same id


class Taken(NamedTuple):
    """An RQ job that has left its queue."""

    id: str
    data: bytes
    began: Began | None = None


class Notice(NamedTuple):
    """Word to a worker: stop a call or a visit, drop a sandbox, or take a visit."""

    what: Literal["cancel", "revoke", "visit"]
    token: str
    call: str


def record(name: str, reply: Any) -> SandboxRecord:
    """A sandbox's record, from its hash."""
    fields = decoded(reply)
    return SandboxRecord(
        name=name,
        version=int(fields["version"]),
        kind=cast(Kind, fields["kind"]),
        policy=json.loads(fields["policy"]),
        head=int(fields["head"]),
        last=int(fields["last"]),
        used=int(fields["used"]) / 1000,
        store=fields.get("store"),
        worker=fields.get("worker"),
        token=fields.get("token"),
        had_processes=fields.get("background") == "1",
        news=json.loads(fields.get("news", "{}")),
        size=int(fields.get("bytes", 0)),
        identity=fields.get("nonce", ""),
        leases=int(fields.get("leases", 0)),
        opens=int(fields.get("opens", 0)),
    )


def checkpoint(stored: Json) -> Checkpoint:
    """From its stored JSON, of either version."""
    return Checkpoint(**{name: stored.get(name, "") for name in Checkpoint.__dataclass_fields__})


def began(reply: Any) -> Began | None:
    """From the reply to `begin`."""
    return Began(reply[0], reply[1] / 1000, reply[2]) if reply else None


def progress(streams: Any, cursor: bytes) -> Progress:
    """From the reply to an XREAD of a call's stream."""
    output, result, attach = [], None, ""
    for cursor, (first, *fields) in streams[0][1] if streams else ():  # noqa: B007
        if first == b"result":
            result = Result.from_json(json.loads(fields[0]))
        elif first == b"attach":
            attach = fields[0].decode()
        else:
            stream, offset, data = fields[::2]
            output.append((int(stream), int(offset), data))
    return Progress(output, result, cursor, attach)
