"""The lease under which one process at a time writes a run's journal."""

import json
from collections.abc import Callable, Sequence
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from fumehood.orchestrator.agents.team import parent_of
from fumehood.orchestrator.api.events import Event, LiveEvent
from fumehood.orchestrator.api.replies import RunStatus, Totals
from fumehood.orchestrator.service.backend.calls import RunLeaseLost
from fumehood.orchestrator.service.backend.run_setup import RunSetup
from fumehood.sandbox.queue.scripts import Script

# This says why a run's owner must stop driving it.
StopOrder = Literal["cancelled", "interrupted", "lease_lost"]


class News(TypedDict):
    """Tells a run's followers that its journal has `after` events, and of a live `event` since."""

    after: int
    event: NotRequired[LiveEvent]


class RunLease:
    """Gives the right to write a run's journal. It lapses unless it is renewed within `seconds`."""

    def __init__(
        self, op: Script, run: str, token: str, seconds: float, publish: Callable[[str], object]
    ) -> None:
        """Wrap a lease that `token` already has.

        `op` runs the steps of `journal.lua`, and `publish` sends news to the run's followers.
        """
        self._publish = publish
        self._op = op
        self.run = run
        self.token = token
        self.seconds = seconds

    def renew(self) -> StopOrder | None:
        """Renew the lease, and return why the run must stop, or None if it may go on."""
        order = self._op("renew", run=self.run, token=self.token)
        return cast(StopOrder, order.decode()) if order else None

    def set_setup(self, setup: RunSetup) -> None:
        """Replace what the run was started with. Does nothing if the lease is lost."""
        self._op("set_setup", run=self.run, token=self.token, setup=json.dumps(setup.model_dump()))

    def append(
        self,
        event: Event,
        *,
        index: int,
        status: RunStatus,
        totals: Totals,
        answered: Sequence[str] = (),
    ) -> None:
        """Journal an event at `index`, and drop the results of the `answered` calls.

        The run gets `status` and `totals`, and a status that is not active ends the lease. Raises
        `RunLeaseLost` if the lease is lost, or if `index` is not the end of the journal.
        """
        is_top_run = not parent_of(self.run)
        is_written = self._op(
            "append",
            run=self.run,
            token=self.token,
            index=index,
            event=json.dumps(event),
            status=status,
            totals=json.dumps(totals),
            answered=json.dumps(list(answered)),
            takes_mail="mail" in event,
            is_for_webhook=event["type"] == "approval" or (event["type"] == "end" and is_top_run),
        )
        if not is_written:
            raise RunLeaseLost

    def announce(self, event: LiveEvent, *, after: int) -> None:
        """Send the run's followers a live event, which comes after `after` journaled events."""
        self._publish(json.dumps(News(after=after, event=event)))

    def close_mail(self, *, unless_waiting: bool) -> bool:
        """Refuse further messages, as the run is about to end, and return True.

        With `unless_waiting`, return False and change nothing if a message waits.
        """
        is_closed = self._op(
            "close_mail", run=self.run, token=self.token, unless_waiting=unless_waiting
        )
        return bool(is_closed)

    def hand_over(self, queued: bool = True) -> None:
        """End the lease. With `queued`, leave the run for an orchestrator to drive."""
        self._op("hand_over", run=self.run, token=self.token, queued=queued)

    def pause(self, call: str) -> bool:
        """End the lease while a call waits for approval, and return True.

        Return False, and keep the lease, if the call is already decided or the run is cancelled.
        """
        return bool(self._op("pause", run=self.run, token=self.token, call=call))
