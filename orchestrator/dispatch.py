"""The caller's side of a call: enqueue it, watch over it, and get its one result."""

import base64
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fumehood.sandbox import keys, settings
from fumehood.sandbox.connection import Command, Outage
from fumehood.sandbox.guest import wire
from fumehood.sandbox.ledger import INLINE, SIDE, Ledger
from fumehood.tools.result import Failure, Json, Result

Output = Callable[[int, int, bytes], None]  # stream, offset, bytes

_NUDGE_SECONDS = 0.5
_CANCEL_SECONDS = 5.0  # for the worker to stop a call before the caller answers for it
_OVERDUE_SECONDS = 150.0  # past a call's timeout: the worker's own limits, and its checkpoint


class Deposed(Exception):
    """Another process owns the run now."""


def new_call_id() -> str:
    return f"call-{secrets.token_hex(8)}"


@dataclass
class Ticket:
    request: Json
    id: str = field(default_factory=new_call_id)
    side: bool = False  # runs beside the sandbox's line of calls
    made: float = field(default_factory=time.monotonic)


class Upload:
    """A call's stdin, sent to Redis as it is written."""

    def __init__(self, ledger: Ledger, call_id: str) -> None:
        self._ledger, self._blob = ledger, call_id
        self._buffer, self._chunks = bytearray(), 0

    def write(self, data: bytes) -> int:
        for start in range(0, len(data), wire.CHUNK):
            self._buffer += data[start : start + wire.CHUNK]
            if len(self._buffer) >= wire.CHUNK:
                self._flush()
        return len(data)

    def _flush(self) -> None:
        self._ledger.put_chunk(self._blob, self._chunks, bytes(self._buffer))
        self._buffer.clear()
        self._chunks += 1

    def close(self, inline: bool = True) -> int | str:
        """The request's `stdin`: a number of chunks, or the few bytes themselves."""
        if inline and not self._chunks and len(self._buffer) <= INLINE:
            return base64.b64encode(self._buffer).decode() or 0
        if self._buffer:
            self._flush()
        return self._chunks


class Dispatcher:
    def __init__(
        self, ledger: Ledger, need_worker: Callable[[], None], report: Callable[[str], None]
    ) -> None:
        self.ledger, self._need_worker, self.report = ledger, need_worker, report
        self._seen: list[str] = []  # results that were read; deleted with the next submit
        self.temporary: set[str] = set()  # sandboxes that end with this client
        self._deserted_since: float | None = None
        wait = settings.seconds("FUMEHOOD_WAIT")
        self._wait_limit, self._deserted_limit = wait or 600.0, wait or 20.0

    def submit(
        self,
        box: str,
        tickets: Sequence[Ticket],
        run: str = "",
        owner: str = "",
        durable: bool = False,
    ) -> None:
        """Enqueue calls together. One that is already known is left as it is."""
        self._enqueue(box, tickets, (run, owner), durable)

    def submit_again(self, box: str, ticket: Ticket, run: str, owner: str) -> None:
        """Drop a run's unjournaled result and enqueue its call anew, in one step."""
        self._enqueue(box, [ticket], (run, owner), True, drop=f"{box} {ticket.id} ")

    def _enqueue(
        self,
        box: str,
        tickets: Sequence[Ticket],
        fence: tuple[str, str],
        durable: bool,
        *then: Command,
        drop: str = "",
    ) -> list[Any]:
        fields = []
        for ticket in tickets:
            request, bulk = json.dumps(ticket.request), ""
            if len(request) > 2 * INLINE:
                plain = {k: v for k, v in ticket.request.items() if not isinstance(v, dict)}
                request, bulk = json.dumps(plain), request
            description = ticket.request.get("name") or ticket.request["op"]
            fields += [ticket.id, SIDE * ticket.side, int(durable), request, description, bulk]
            fields.append(ticket.request.get("timeout", 0))
        db, seen = self.ledger.db, drop + " ".join(self._take_seen())
        submit = self.ledger.op.command("submit", box, *fence, seen, *fields)
        status, *replies = db.persist(lambda: db.together(submit, *then, probe=True))
        if status == b"deposed":
            raise Deposed
        if status == b"removed":
            raise Failure(f"The sandbox {box} was removed.")
        return replies

    def _take_seen(self) -> Iterator[str]:
        try:
            while True:
                yield self._seen.pop()  # atomic, so threads may share the list
        except IndexError:
            return

    def close(self) -> None:
        for box in list(self.temporary):
            self.ledger.remove(box)
        self.forget()

    def forget(self) -> None:
        if seen := " ".join(self._take_seen()):
            self.ledger.op("forget", seen)

    def call(
        self,
        box: str,
        ticket: Ticket,
        on_output: Output | None = None,
        stop: threading.Event | None = None,
        report: Callable[[str], None] | None = None,
    ) -> Result:
        """Submit a call and wait for it. Ctrl-C or `stop` kills it."""
        sent = False
        try:
            # A short call is sent and answered in one round trip.
            (streams,) = self._enqueue(box, [ticket], ("", ""), False, _xread(ticket, b"0", 0.1))
            sent = True
            result, cursor = _result_in(streams, b"0", on_output)
            result = result or self.wait(ticket, on_output, stop, report, cursor=cursor)
            result = result or self.cancel([ticket])[0]
        except Outage as outage:
            if sent or outage.code == "outcome_unknown":
                raise Outage(f"{outage} The call may still run.", "outcome_unknown") from None
            raise
        except (KeyboardInterrupt, BrokenPipeError):  # nobody reads the output any more
            self.cancel([ticket])
            raise
        finally:
            self._seen.append(f"{box} {ticket.id}")
        return result

    def cancel(self, tickets: Sequence[Ticket]) -> list[Result]:
        """End calls and return their results. One that has finished keeps its own."""
        cancelled = Result.failed("cancelled", "The call was cancelled and changed no file.")
        for ticket in reversed(tickets):  # or the next in line would start as the first stops
            self._answer(ticket, cancelled, force=False)
        deadline, results = time.monotonic() + _CANCEL_SECONDS, []
        for ticket in tickets:
            result, cursor = None, b"0"
            while not result and time.monotonic() < deadline:
                result, cursor = self._read(ticket, cursor, None, 0.1)
                if not result and self._nudge(ticket)["state"] == "gone":
                    break
            results.append(result or self._force(ticket, cancelled))
        return results

    def wait(
        self,
        ticket: Ticket,
        on_output: Output | None = None,
        stop: threading.Event | None = None,
        report: Callable[[str], None] | None = None,
        keep: bool = False,
        cursor: bytes = b"0",
    ) -> Result | None:
        """The result, or None once `stop` is set.

        A call that no worker takes is answered here; with `keep` it stays queued, and this raises.
        """
        told = ""
        waiting_since = nudged = time.monotonic()
        while not (stop and stop.is_set()):
            result, cursor = self._read(ticket, cursor, on_output, 0.1 if stop else _NUDGE_SECONDS)
            if result:
                return result
            if (now := time.monotonic()) - nudged < _NUDGE_SECONDS:
                continue
            status, nudged = self._nudge(ticket), now
            if status["state"] in ("running", "answered"):
                waiting_since = now
            why = self._why_waiting(status, now - waiting_since)
            if why and why != told:
                (report or self.report)(why)
                if status["note"]:
                    waiting_since = now  # an image build that makes progress is no hang
                told = why
            if verdict := self._verdict(ticket, status, now - waiting_since):
                return verdict.checked() if keep else self._force(ticket, verdict)
        return None

    def _nudge(self, ticket: Ticket) -> Json:
        status: Json = json.loads(self.ledger.op("nudge", ticket.id))
        if status.get("workers") == 0:
            self._deserted_since = self._deserted_since or time.monotonic()
            self._need_worker()
        elif "workers" in status:
            self._deserted_since = None
        return status

    def _why_waiting(self, status: Json, waited: float) -> str:
        if status["state"] == "opening":
            return str(status["note"])
        if status["state"] != "unowned" or waited < 1:
            return ""
        if not status["workers"]:
            return "waiting: no worker is running"
        return f"waiting for room: all workers are full ({status['workers']} running)"

    def _verdict(self, ticket: Ticket, status: Json, waited: float) -> Result | None:
        if status["state"] == "gone":
            return Result.failed(
                "outcome_unknown", "Redis no longer has this call. Was it flushed?"
            )
        if status["state"] == "running":
            if status["late"] > _OVERDUE_SECONDS:  # this call, or one ahead whose caller is gone
                stuck = Result.failed("timeout", "The worker never finished the call.")
                self._answer(Ticket({}, status["current"]), stuck, force=True)
            return None
        since = self._deserted_since
        deserted = since and time.monotonic() - max(since, ticket.made)
        overdue = waited > self._wait_limit
        if (
            status["state"] == "unowned"
            and deserted
            and (overdue or deserted > self._deserted_limit)
        ):
            why = "No worker is running. Start one with `fumehood worker`."
        elif overdue:
            why = (
                f"No worker took the call within {self._wait_limit:g} s. Add workers, or raise "
                "FUMEHOOD_WAIT."
            )
        else:
            return None
        if status["attempts"] and json.loads(status["policy"]).get("allow"):
            return Result.failed("outcome_unknown", f"The call's worker was lost as it ran. {why}")
        return Result.failed("unavailable", why)

    def _answer(self, ticket: Ticket, result: Result, force: bool) -> None:
        self.ledger.op("answer", ticket.id, json.dumps(result.to_json()), int(force))

    def _force(self, ticket: Ticket, result: Result) -> Result:
        """Answer in the worker's place, unless its own result came first."""
        self._answer(ticket, result, force=True)
        return self._read(ticket, b"0", None, 0.001)[0] or result

    def _read(
        self, ticket: Ticket, cursor: bytes, on_output: Output | None, seconds: float
    ) -> tuple[Result | None, bytes]:
        db = self.ledger.db
        (streams,) = db.persist(lambda: db.together(_xread(ticket, cursor, seconds)))
        return _result_in(streams, cursor, on_output)

    def download(self, flow: Json) -> Iterator[bytes]:
        """The bytes that a result refers to. They can be read once."""
        try:
            yield from self.ledger.blob(flow["blob"], flow["chunks"])
            yield base64.b64decode(flow["rest"])
        finally:
            if flow["chunks"]:
                self.ledger.db("UNLINK", keys.BLOB + flow["blob"])


def _xread(ticket: Ticket, cursor: bytes, seconds: float) -> Command:
    return ("XREAD", "BLOCK", int(seconds * 1000), "STREAMS", keys.REPLY + ticket.id, cursor)


def _result_in(
    streams: Any, cursor: bytes, on_output: Output | None
) -> tuple[Result | None, bytes]:
    """Pass a reply's live output on. Returns its result, if any, and how far it was read."""
    for cursor, (first, *fields) in streams[0][1] if streams else ():
        if first == b"result":
            return Result.from_json(json.loads(fields[0])), cursor
        if on_output:
            stream, offset, data = fields[::2]
            on_output(int(stream), int(offset), data)
    return None, cursor
