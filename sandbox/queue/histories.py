"""The steps in Redis by which a worker moves a finished run's history to the store, and back."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from fumehood.sandbox.contract import records
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.scripts import Script

_EVENTS_PER_READ = 100


class RunHead(NamedTuple):
    """What a run's record has of its history."""

    version: int
    # This is the JSON of what the run was started with.
    setup: str
    # The journal has this many events.
    length: int


class Histories:
    """Runs the ops of `histories.lua`, and waits out an outage. Threads may share it."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._op = Script(db, "leases.lua", "histories.lua")

    def due(self, *, age: float) -> list[str]:
        """Return some runs that have ended, and have been left alone for `age` seconds."""
        return [run.decode() for run in self._op("due", age=age)]

    def head(self, run: str) -> RunHead | None:
        """Return the start of a run's history, or None if Redis has none in a known format."""
        (version, setup), length = self._db.pipeline(
            [("HMGET", keys.RUN + run, "version", "setup"), ("LLEN", keys.JOURNAL + run)]
        )
        if not setup or int(version) > records.RUN_VERSION:
            return None
        return RunHead(int(version), setup.decode(), length)

    def events(self, run: str, *, length: int) -> Iterator[bytes]:
        """Yield the JSON of the first `length` events of a run's journal. Each is one line."""
        for start in range(0, length, _EVENTS_PER_READ):
            end = min(start + _EVENTS_PER_READ, length)
            yield from self._db("LRANGE", keys.JOURNAL + run, start, end - 1)

    def move_out(self, run: str, *, tree: str, head: RunHead, children: list[str]) -> bool:
        """Delete a run's history, which `tree` now has. Return False if the run has gone on."""
        was_moved = self._op(
            "move_out",
            run=run,
            tree=tree,
            length=head.length,
            setup=head.setup,
            children=json.dumps(children),
            version=records.RUN_VERSION,
        )
        return bool(was_moved)

    def stored_tree(self, run: str) -> str | None:
        """Return the ref of the tree with a run's history, or None if Redis has that history."""
        tree: bytes | None = self._db("HGET", keys.RUN + run, "history")
        return tree.decode() if tree else None

    def put_back(self, run: str, *, tree: str, start: int, events: list[bytes]) -> None:
        """Put some events back into a run's journal, of which the first has the index `start`."""
        self._op("put_back", run=run, tree=tree, start=start, events=b"\n".join(events))

    def move_in(self, run: str, *, tree: str, head: RunHead) -> None:
        """Make a run readable again, once `put_back` has had its whole journal."""
        self._op("move_in", run=run, tree=tree, setup=head.setup, version=head.version)
