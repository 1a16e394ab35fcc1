"""Runs a loop in a thread of this process."""

import threading
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.config.options import Option, number

if TYPE_CHECKING:
    from fumehood.orchestrator.model.messages_api import Model
    from fumehood.orchestrator.runs.owned_run import OwnedRun, StopReason, Veto

CAPACITY = Option(number(1, 10_000, whole=True), 64, "N", "Runs at once.")  # of an orchestrator


class Driver:
    """The thread of one run. It is in `drivers` for as long as it runs."""

    def __init__(
        self,
        run: "OwnedRun",
        drivers: "Drivers",
        model: "Model | None" = None,
        may_leave: bool = False,
        veto: "Veto" = lambda run, spent: None,
    ) -> None:
        run.keep_alive()  # first, as importing the SDK takes longer than a lease lasts
        from fumehood.orchestrator.model.messages_api import Model
        from fumehood.orchestrator.runs import loop

        def work() -> None:
            try:
                loop.drive(run, model or Model(drivers.model_client), may_leave, veto)
            finally:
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


class Drivers(set[Driver]):
    """Those of one client or orchestrator, with the SDK's client that it was given, if any."""

    model_client: Any = None


def stop_all(drivers: set[Driver], reason: "StopReason") -> None:
    """Stop loops together, and wait for them."""
    running = list(drivers)
    for driver in running:
        driver.stop(reason)
    for driver in running:
        driver.join()
