"""An owned run: its state, and the one way to change it, which is to journal an event."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from fumehood.orchestrator.runs.agent import Agent
from fumehood.orchestrator.runs.journal import Lease
from fumehood.orchestrator.runs.state import State
from fumehood.tools.result import Result

log = logging.getLogger("fumehood")


class Record:
    def __init__(self, lease: Lease) -> None:
        self.lease, self.id, self.stop = lease, lease.run, lease.stop
        self.setup = lease.journal.setup(self.id)
        self.agent = Agent.from_json(self.setup["agent"])
        self.state = State(lease.journal.events(self.id))

    def keep_alive(self) -> None:
        limit = self.agent.budgets.max_time
        self.lease.keep_alive(lambda: bool(limit and self.state.seconds() > limit))

    def write(self, kind: str, answered: Sequence[str] = (), **fields: Any) -> None:
        """`answered` are calls whose results this event takes over from the queue."""
        event, state = {"type": kind, "at": time.time(), **fields}, self.state
        state.apply(event)
        status = fields["status"] if kind == "end" else "waiting" if state.awaiting else "running"
        self.lease.append(state.count - 1, event, status, state.totals(), answered)
        facts = {name: fields.get(name) for name in ("call", "status", "stop_reason", "why")}
        log.info(kind, extra={"run": self.id, "sandbox": self.id, **facts})

    def write_result(self, kind: str, call: str, result: Result, **fields: Any) -> None:
        kept = {name: value for name, value in result.to_json().items() if name != "data"}
        self.write(kind, [call], call=call, **kept, **fields)

    def announce(self, kind: str, **fields: Any) -> None:
        self.lease.announce(self.state.count, {"type": kind, "live": True, **fields})

    def report(self, text: str) -> None:
        self.announce("progress", text=text)
