"""Defines what the ledger's methods take and give, and makes those from Redis's replies."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from fumehood.sandbox.config.models import validate
from fumehood.sandbox.contract.records import Checkpoint, Kind, Pin, SandboxRecord
from fumehood.sandbox.queue.connection import text_fields
from fumehood.tools.result import Json, Result


class CallStatus(NamedTuple):
    """Says how a call stands, and whether any worker could answer it."""

    # "unowned" means that no worker holds the call's lane, and "opening" that one does but has not
    # begun a call. "gone" means that the call is unknown, or that its result has been deleted.
    state: Literal["unowned", "opening", "running", "answered", "gone"]
    # This many workers are fit to take a sandbox.
    workers: int = 0
    # This is True if a worker is finishing its calls, as before a restart.
    draining: bool = False
    # This says why a worker is unfit, if one is.
    problem: str = ""
    # This says what the lane's worker is doing, if that takes a while.
    note: str = ""
    # This is True if the call was tried, in a sandbox with a network.
    may_have_acted: bool = False
    # This is the id of the running call, which is this call or one ahead of it.
    current: str = ""
    # The `current` call runs under the lease of this token, and has this timeout in seconds.
    token: str = ""
    timeout: float = 0
    # This says why the worker that holds the lane cannot use the store, if it cannot.
    store_problem: str = ""


class Progress(NamedTuple):
    """Holds the live output and the result that a call has sent since a cursor."""

    # Each piece is the number of its output stream, its offset there, and its bytes.
    output: list[tuple[int, int, bytes]]
    result: Result | None
    # The next read goes on from this cursor.
    cursor: bytes
    # This is the token of an attempt that has opened a stream to the caller, if one has.
    attach: str = ""


class Claim(NamedTuple):
    """Describes a sandbox as a worker finds it on taking its lease."""

    record: SandboxRecord
    # This is the `state` of the current checkpoint, or "" if there is none.
    state: str


class Move(NamedTuple):
    """Describes how a commit changes a sandbox's current checkpoint."""

    # This is the number of the checkpoint that becomes current.
    head: int
    # This is the highest number that a checkpoint has had.
    last: int
    # This is the head itself, if it is a new checkpoint.
    checkpoint: Checkpoint | None = None
    # The checkpoints with these numbers are no longer kept.
    drops: Sequence[int] = ()


class Began(NamedTuple):
    """Describes a call's attempt, once the ledger has counted it."""

    # The call has had this many attempts, with this one.
    attempts: int
    # The call was submitted this many seconds ago.
    waited: float
    # This is the time of the submission, which tells the call from an earlier one with its id.
    sent: bytes


class Taken(NamedTuple):
    """Holds an RQ job that a worker has taken from its queue."""

    id: str
    data: bytes
    # This is the call's attempt, if it was counted in the same step.
    began: Began | None = None


class OpenJob(NamedTuple):
    """Holds the RQ job that asks for a worker to take a lane."""

    id: str
    data: bytes
    # The lane has waited for this many seconds.
    waited: float


class Notice(NamedTuple):
    """Tells a worker of a new call or `ttl`, or to stop a call, drop a sandbox, or attach to it."""

    what: Literal["wake", "ttl", "cancel", "revoke", "attach"]
    # The notice is about the lease of this token.
    token: str
    # This is the id of the call or the attachment. It is empty for the other notices.
    call: str


def record(name: str, reply: Any) -> SandboxRecord:
    """Return a sandbox's record, from Redis's reply to an HGETALL of its hash."""
    fields = text_fields(reply)
    return SandboxRecord(
        name=name,
        version=int(fields["version"]),
        kind=cast(Kind, fields["kind"]),
        stored_policy=json.loads(fields["policy"]),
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
        creator=fields.get("creator") or None,
        first_image=validate(Pin, json.loads(fields["image"])) if "image" in fields else None,
        labels=json.loads(fields.get("labels", "{}")),
        ttl=int(fields["ttl"]) / 1000 if "ttl" in fields else None,
        family=fields.get("family", ""),
        assignee=fields.get("assignee"),
        awake_until=int(fields.get("awake_until", 0)) / 1000,
    )


def checkpoint(stored: Json) -> Checkpoint:
    """Return a checkpoint, from its stored JSON in either format version."""
    return Checkpoint(**{name: stored.get(name, "") for name in Checkpoint.__dataclass_fields__})


def began(reply: Any) -> Began | None:
    """Return an attempt from the reply of Lua's `begin_attempt`, or None if none was begun."""
    if not reply:
        return None
    attempts, waited_milliseconds, sent = reply
    return Began(attempts, waited_milliseconds / 1000, sent)


def progress(streams: Any, cursor: bytes) -> Progress:
    """Return a call's progress, from the reply to an XREAD of its results after `cursor`."""
    output = []
    result = None
    attach = ""
    entries = streams[0][1] if streams else ()
    for entry_id, (first_field, *rest) in entries:
        cursor = entry_id
        if first_field == b"result":
            result = Result.from_json(json.loads(rest[0]))
        elif first_field == b"attach":
            attach = rest[0].decode()
        else:
            stream, offset, data = rest[::2]
            output.append((int(stream), int(offset), data))
    return Progress(output, result, cursor, attach)
