"""Runs a loop in a thread of this process."""

import logging
import threading
from typing import TYPE_CHECKING

from fumehood.sandbox.options import Option, number
from fumehood.tools.result import Failure

if TYPE_CHECKING:
    from fumehood.orchestrator.model.api import Model
    from fumehood.orchestrator.runs.owned import OwnedRun, StopReason, Veto

CAPACITY = Option(number(1, 10_000, whole=True), 64, "N", "Runs at once.")  # of an orchestrator
log = logging.getLogger("fumehood")


class Driver:
    """The thread of one run. It is in `drivers` for as long as it runs."""

    def __init__(
        self,
        run: "OwnedRun",
        drivers: set["Driver"],
        model: "Model | None" = None,
        may_leave: bool = False,
        veto: "Veto" = lambda run, cost: None,
    ) -> None:
        run.keep_alive()  # first, as importing the SDK takes longer than a lease lasts
        from fumehood.orchestrator.model.api import Model
        from fumehood.orchestrator.runs.loop import Loop

        def work() -> None:
            try:
                Loop(run, model or Model(), may_leave, veto).run()
            except Failure as failure:  # Redis is away, so not even the end can be journaled
                log.warning("run abandoned", extra={"run": run.id, "error": str(failure)})
            finally:
                run.let_go()
                drivers.discard(self)

        self._stop = run.stop
        self._thread = threading.Thread(target=work, name=f"run-{run.id}", daemon=True)
        drivers.add(self)
        self._thread.start()

    def stop(self, reason: "StopReason") -> None:
        """Ask the loop to stop, without waiting for it."""
        self._stop.because(reason)

    def join(self, timeout: float | None = None) -> bool:
        """Whether the loop has ended within the timeout."""
        self._thread.join(timeout)
        return not self._thread.is_alive()


def stop_all(drivers: set[Driver], reason: "StopReason") -> None:
    """Stop loops together, and wait for them."""
    running = list(drivers)
    for driver in running:
        driver.stop(reason)
    for driver in running:
        driver.join()
