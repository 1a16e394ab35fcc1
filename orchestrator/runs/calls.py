"""Gets a result for every call of a turn: refused, approved, run or cancelled."""

import codecs
import itertools

from fumehood.orchestrator.box import Sandbox
from fumehood.orchestrator.dispatch import Ticket
from fumehood.orchestrator.runs import prompt
from fumehood.orchestrator.runs.model import Stopped
from fumehood.orchestrator.runs.record import Record
from fumehood.orchestrator.runs.state import Use
from fumehood.orchestrator.toolbox import Toolbox
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.validate import check_input

LEAVE_RUNNING = ("handover", "deposed")  # the next owner collects the results


class Paused(Exception):
    """The run waits for an approval, and nobody owns it meanwhile."""


class Calls:
    def __init__(self, record: Record, box: Sandbox, may_leave: bool) -> None:
        self._record, self._box, self._may_leave = record, box, may_leave
        self._dispatcher = box.dispatcher
        self._cancelled: dict[str, Result] = {}

    def answer_all(self) -> list[Result]:
        """Calls go out together, up to one that needs approval: order matters to the model."""
        record, results = self._record, []
        while uses := record.state.open_uses:
            if record.stop.is_set():
                raise Stopped
            if self._undecided(uses[0]):
                self._await_decision(uses[0])
            ready = list(itertools.takewhile(lambda use: not self._undecided(use), uses))
            plans = [self._plan(use) for use in ready]
            tickets = [plan for plan in plans if isinstance(plan, Ticket)]
            self.submit(tickets)
            for use, plan in zip(ready, plans, strict=True):
                results.append(self.wait(plan, tickets) if isinstance(plan, Ticket) else plan)
                record.write_result("result", use.call, results[-1], tool=use.name)
        return results

    def submit(self, tickets: list[Ticket]) -> None:
        record = self._record
        for ticket in tickets:
            ticket.request |= {"live": True, "run": record.id}
        for batch in range(0, len(tickets), 500):  # Lua takes only so many arguments
            self._dispatcher.submit(
                record.id, tickets[batch : batch + 500], record.id, record.lease.token, True
            )

    def wait(self, ticket: Ticket, tickets: list[Ticket]) -> Result:
        """A call's result. A stop cancels it and the `tickets` after it."""
        record, decoder = self._record, codecs.getincrementaldecoder("utf-8")("replace")

        def show(_: int, __: int, data: bytes) -> None:
            record.announce("output", call=ticket.id, text=decoder.decode(data))

        if result := self._dispatcher.wait(ticket, show, record.stop, record.report):
            return result
        if record.stop.reason in LEAVE_RUNNING:
            raise Stopped
        if ticket.id not in self._cancelled:
            rest = tickets[tickets.index(ticket) :]
            self._cancelled = dict(
                zip((t.id for t in rest), self._dispatcher.cancel(rest), strict=True)
            )
        return self._cancelled[ticket.id]

    def _plan(self, use: Use) -> Ticket | Result:
        record = self._record
        try:
            ticket = self._ticket(use)
        except Failure as refusal:
            return refusal.result()
        if record.state.specs[use.name].irreversible:
            decision = record.lease.journal.decision(record.id, use.call) or {}
            if not decision.get("approved"):
                reason = f" Their reason: {decision['reason']}" if decision.get("reason") else ""
                return Result.failed(
                    "denied", f"The user denied this call, so it did not run.{reason}"
                )
        return ticket

    def _ticket(self, use: Use) -> Ticket:
        state = self._record.state
        if not use.runnable:
            raise InvalidInput(prompt.CUT_OFF)
        ticket = Toolbox(self._record.agent.tools, state.specs).ticket(
            use.name, use.input, None, use.call
        )
        if state.specs[use.name].irreversible:
            check_input(
                state.specs[use.name], use.input
            )  # nobody is asked about a call that cannot run
        return ticket

    def _undecided(self, use: Use) -> bool:
        state = self._record.state
        if use.name not in state.specs or not state.specs[use.name].irreversible:
            return False
        try:
            self._ticket(use)
        except Failure:
            return False
        return use.call not in state.decided

    def _await_decision(self, use: Use) -> None:
        record, journal = self._record, self._record.lease.journal
        if not record.state.awaiting:
            self._box.park()  # the wait may take days
            record.write("approval", call=use.call, tool=use.name, input=use.input)
        while not (decision := journal.decision(record.id, use.call)):
            if self._may_leave and record.lease.op("pause", use.call):
                raise Paused
            if record.stop.wait(0.2):
                raise Stopped
        record.write("decision", call=use.call, **decision)
