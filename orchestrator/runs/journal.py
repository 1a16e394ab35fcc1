"""Runs in Redis: a record, a journal of events that never expires, and one owner at a time."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fumehood.orchestrator.dispatch import Deposed
from fumehood.sandbox import keys
from fumehood.sandbox.connection import Connection, paired
from fumehood.sandbox.ledger import check_version, decoded
from fumehood.tools.result import Failure, InvalidInput, Json

VERSION = 1  # of a run's record and its events
LEASE_SECONDS = 4
_LEASE = LEASE_SECONDS * 1000
ACTIVE = ("queued", "running", "waiting")


class Journal:
    def __init__(self, db: Connection) -> None:
        self.db = db
        self.op = db.script(Path(__file__).with_name("journal.lua"))

    def create(
        self,
        run: str,
        task: str,
        setup: Json,
        source: str = "",
        count: int = 0,
        first: Json | None = None,
    ) -> "Lease":
        lease = Lease(self, run)
        self.op(
            "create",
            run,
            VERSION,
            task,
            json.dumps(setup),
            lease.token,
            _LEASE,
            source,
            count,
            json.dumps(first),
        )
        return lease

    def claim(self, run: str, queued_only: bool = False) -> "Lease | None":
        lease = Lease(self, run)
        return lease if self.op("claim", run, lease.token, _LEASE, int(queued_only)) else None

    def ids(self, limit: int | None = None) -> list[str]:
        return [run.decode() for run in self.db("ZREVRANGE", keys.RUNS, 0, (limit or 0) - 1)]

    def resolve(self, name: str, what: str = "run") -> str:
        if self.db("EXISTS", keys.RUN + name):
            return name
        found = (
            self.ids(1)
            if name == "last"
            else [run for run in self.ids() if name and run.startswith(name)]
        )
        if len(found) != 1:
            problem = (
                f"{name!r} starts several runs' ids" if found else f"there is no {what} {name!r}"
            )
            raise InvalidInput(f"{problem}; `fumehood ps` lists them")
        return found[0]

    def info(self, run: str) -> Json | None:
        fields, owned, queued, length = self.op("info", run)
        if not (record := decoded(paired(fields))):
            return None
        status = record["status"]
        if status == "running" and not owned:
            status = "queued" if queued else "crashed"
        return {
            "id": run,
            "status": status,
            "task": record["task"],
            "created": int(record["created"]) / 1000,
            "owned": bool(owned),
            "detached": bool(queued),
            "events": length,
            **json.loads(
                record.get("totals", '{"turns": 0, "calls": 0, "tokens": 0, "cost": null}')
            ),
        }

    def setup(self, run: str) -> Json:
        version, setup = self.db("HMGET", keys.RUN + run, "version", "setup")
        if version is None:
            raise InvalidInput(f"the run {run} was removed")
        check_version(version, VERSION, f"The run {run}")
        return dict(json.loads(setup))

    def events(self, run: str, start: int = 0, end: int | None = None) -> list[Json]:
        if end is not None and end <= start:
            return []
        return [
            json.loads(text)
            for text in self.db("LRANGE", keys.JOURNAL + run, start, (end or 0) - 1)
        ]

    def decision(self, run: str, call: str) -> Json | None:
        return json.loads(self.db("HGET", keys.DECISIONS + run, call) or "null") or None

    def orchestrators(self) -> list[str]:
        return [name.decode() for name in self.op("orchestrators", "", 0)]


class Stop(threading.Event):
    """Asks a loop to stop. The first reason counts."""

    reason = ""

    def because(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.set()


class Lease:
    """The right to write a run's journal. It lapses unless it is kept alive."""

    def __init__(self, journal: Journal, run: str) -> None:
        self.journal, self.run, self.token = journal, run, secrets.token_hex(8)
        self.stop = Stop()
        self.over = threading.Event()

    def op(self, name: str, *arguments: object) -> object:
        return self.journal.op(name, self.run, self.token, *arguments)

    def keep_alive(self, out_of_time: Callable[[], bool]) -> None:
        def beat() -> None:
            renewed = 0.0
            while not self.over.is_set():
                if out_of_time():
                    self.stop.because("time")
                if time.monotonic() - renewed > 0.5:
                    renewed = time.monotonic()
                    try:
                        news = self.op("renew", _LEASE)
                    except Failure:
                        continue
                    if news and isinstance(news, bytes):
                        self.stop.because(news.decode())
                self.over.wait(0.1)

        threading.Thread(target=beat, name=f"lease-{self.run}", daemon=True).start()

    def append(
        self, index: int, event: Json, status: str, totals: Json, answered: Sequence[str]
    ) -> None:
        if not self.op("append", index, json.dumps(event), status, json.dumps(totals), *answered):
            raise Deposed

    def announce(self, after: int, event: Json) -> None:
        """Tell those who follow the run of something that is not worth keeping."""
        self.journal.db(
            "PUBLISH", keys.NEWS + self.run, json.dumps({"after": after, "event": event})
        )
