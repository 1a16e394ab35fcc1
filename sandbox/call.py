"""A running call: its way to the guest, its bytes in and out, and what it leaves behind."""

import base64
import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

import redis

from fumehood.sandbox import wording
from fumehood.sandbox.checkpoints import Delta
from fumehood.sandbox.guest import wire
from fumehood.sandbox.ledger import INLINE
from fumehood.sandbox.live import LiveSandbox
from fumehood.sandbox.policy import MIB
from fumehood.sandbox.session import Reply, Saved, Session, Sink
from fumehood.tools.result import Failure, Json
from fumehood.tools.spec import MAX_OUTPUT
from fumehood.tools.text import one_line

_LIVE_BYTES = 4 * MIB


class Call:
    def __init__(self, call_id: str, request: Json, box: LiveSandbox, token: str) -> None:
        self.id, self.request, self.box, self.token = call_id, request, box, token
        self.timeout: float = request.get("timeout", 0)
        self.limit: int = request.get("limit", MAX_OUTPUT)
        self.began = time.monotonic()
        self.cancel = threading.Event()
        self.notes: list[str] = []
        self.network: list[Json] = []
        self.staged: tuple[Delta, Saved] | None = None  # to be committed with the result
        self._session: Session | None = None
        self._shown: dict[int, int] = {}

    def begin(self, bulk: Json) -> None:
        """Start the clock. `bulk` is the part of the request that was too large for its job."""
        self.request |= bulk
        self.began = time.monotonic()

    @property
    def deadline(self) -> float:
        return self.began + self.timeout

    @property
    def label(self) -> str:
        return str(self.request.get("label", self.request["op"]))

    @property
    def lost_container(self) -> bool:
        return bool(self._session and self._session.broken)

    def run(
        self,
        task: Json,
        sinks: Mapping[int, Sink] | None = None,
        stdin: Iterable[bytes] | None = None,
        save: bool = False,
    ) -> Reply:
        """Run a task in the guest. With `save`, a checkpoint follows it."""
        box, sinks = self.box, dict(sinks or {})
        task = {"timeout": max(self.deadline - time.monotonic(), 0.001), **task}
        delta = None
        if save and box.kind != "side":
            # Twice the mounts leaves room for names and extent headers.
            delta = Delta(box.chain.next_level(), 2 * sum(box.policy.mounts.values()))
            task["level"], sinks[wire.DELTA] = delta.level, delta.write
        task["stdin"] = stdin is not None
        # One container for the whole call: a new one would not hold its earlier steps' work.
        self._session = self._session or box.open()
        reply, saved = self._session.run(task, sinks, stdin or (), self.cancel)
        box.background, box.memory = reply.background, min(reply.memory, box.policy.total_memory)
        self.notes += wording.notes_on(reply, box.policy)
        if delta and saved:
            box.chain.used = saved.used
            if saved.error or saved.changed != bool(delta.size):
                box.close()
                why = one_line(saved.error, 300)
                raise Failure(f"The call's changes could not be saved: {why}.", "tool_failed")
            self.staged = (delta, saved) if saved.changed else None
        return reply

    def save(self) -> None:
        self.run({"op": "save", "timeout": 30}, save=True)

    def stdin(self) -> Iterator[bytes] | None:
        given = self.request.get("stdin")
        if isinstance(given, str):
            return iter([base64.b64decode(given)])
        return self.box.host.ledger.blob(self.id, given) if given else None

    def show(self, stream: int, data: bytes) -> None:
        """Pass live output to a caller who watches. It is a courtesy, so it gets one try."""
        offset = self._shown.get(stream, 0)
        self._shown[stream] = offset + len(data)
        if self.request.get("live") and data and offset < _LIVE_BYTES:
            ledger = self.box.host.ledger
            with contextlib.suppress(redis.RedisError):
                ledger.db.together(
                    ledger.op.command("progress", self.id, self.token, stream, offset, data)
                )


class Outflow:
    """Exact bytes on their way to the caller, passed on to Redis as they come."""

    def __init__(self, call: Call, stream: int, limit: int) -> None:
        self._call, self._stream, self._room = call, stream, limit
        self._blob = f"{call.id}:{call.token}:{stream}"  # a deposed worker writes elsewhere
        self._buffer, self._chunks = bytearray(), 0

    def write(self, data: bytes) -> None:
        self._buffer += data[: max(self._room, 0)]
        self._room -= len(data)
        self._call.show(self._stream, data)
        if len(self._buffer) >= wire.CHUNK:
            self._flush()

    def _flush(self) -> None:
        ledger = self._call.box.host.ledger
        ledger.put_chunk(self._blob, self._chunks, bytes(self._buffer), self._call.timeout)
        self._buffer.clear()
        self._chunks += 1

    def close(self) -> Json:
        if len(self._buffer) > INLINE:
            self._flush()
        rest = base64.b64encode(self._buffer).decode()
        return {"blob": self._blob, "chunks": self._chunks, "rest": rest, "cut": self._room < 0}
