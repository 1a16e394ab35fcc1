"""How a run comes to rest: no call is left running and no container stays."""

import threading

from fumehood.orchestrator.box import Sandbox
from fumehood.orchestrator.dispatch import Ticket
from fumehood.orchestrator.runs.record import Record

_PARK_SECONDS = 20


class Ending(Exception):
    def __init__(self, status: str, reason: str, exit_code: int) -> None:
        self.status, self.reason, self.exit_code = status, reason, exit_code


def stopped(record: Record) -> Ending | None:
    """The ending for a stop that was asked for, or None if another owner goes on."""
    reason = record.stop.reason
    if reason == "time":
        return Ending(
            "stopped", f"The budget ran out: --max-time {record.agent.budgets.max_time:g}s.", 3
        )
    if reason in ("interrupted", "cancelled"):
        return Ending(reason, f"The run was {reason}.", 130)
    record.lease.op("hand_over")
    return None


def end(record: Record, box: Sandbox, ending: Ending) -> None:
    # An earlier owner may have sent calls that this one never waited for.
    sent = [use for use in record.state.open_uses if box.dispatcher.ledger.knows(use.call)]
    results = box.dispatcher.cancel([Ticket({}, use.call) for use in sent])
    for use, result in zip(sent, results, strict=True):
        record.write_result("result", use.call, result, tool=use.name)
    # Parking is a courtesy: an idle sandbox is parked anyway, so it must not hold up the end.
    impatient = threading.Event()
    timer = threading.Timer(_PARK_SECONDS, impatient.set)
    timer.start()
    try:
        box.park(impatient)
    finally:
        timer.cancel()
    box.dispatcher.forget()
    record.write("end", status=ending.status, reason=ending.reason, exit_code=ending.exit_code)
