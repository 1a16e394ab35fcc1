"""Runs the loops of runs, each in a thread of this process."""

import collections
import contextlib
import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from fumehood.orchestrator.local import environment
from fumehood.orchestrator.runs.owned_run import OwnedRun, StopReason
from fumehood.tools.result import Failure

if TYPE_CHECKING:
    from fumehood.orchestrator.model.messages_api import ModelClient


class _Driver(NamedTuple):
    """One run, with the thread of its loop and the process that has that thread."""

    run: OwnedRun
    thread: threading.Thread
    pid: int


class Drivers:
    """The loops of one service or orchestrator. Threads may share it.

    `sdk_client` is a ready client of Anthropic's SDK. With `may_leave`, a loop gives its run up
    while that waits for approval.
    """

    def __init__(self, sdk_client: Any = None, may_leave: bool = False) -> None:
        self.sdk_client = sdk_client
        self._may_leave = may_leave
        self._drivers: list[_Driver] = []
        self._models: dict[str, ModelClient] = {}

    def __len__(self) -> int:
        """Return the number of runs that are being driven, without their children."""
        return len(self._drivers)

    def __contains__(self, run: str) -> bool:
        """Return whether a thread of this process drives the run with this id."""
        return any(driver.run.id == run for driver in self._drivers_in_this_process())

    def count_by_tenant(self) -> collections.Counter[str]:
        """Return how many runs of each tenant are being driven, without their children."""
        return collections.Counter(driver.run.backend.tenant for driver in list(self._drivers))

    def _drivers_in_this_process(self) -> list[_Driver]:
        """Return the drivers of this process. A forked child has none of its parent's threads."""
        return [driver for driver in list(self._drivers) if driver.pid == os.getpid()]

    def start(self, run: OwnedRun) -> None:
        """Drive a run in a new thread, until it comes to rest."""
        run.keep_alive()  # This comes first, as importing the SDK takes longer than a lease lasts.
        from fumehood.orchestrator.runs import loop

        model = self._model()

        def drive() -> None:
            """Run the run's loop, and then take it off the list of drivers."""
            veto = loop.shared_budget_veto(run)
            try:
                loop.drive(run, model, self._may_leave, veto)
                with contextlib.suppress(Failure):  # A shared budget counts the last turn too.
                    veto(run.id, run.state.total)
            finally:
                self._drivers.remove(driver)

        thread = threading.Thread(target=drive, name=f"run-{run.id}", daemon=True)
        driver = _Driver(run, thread, os.getpid())
        self._drivers.append(driver)
        thread.start()

    def _model(self) -> "ModelClient":
        """Return the model client for the current settings. Its runs back off together."""
        from fumehood.orchestrator.model.messages_api import ModelClient

        return self._models.setdefault(environment.model_digest(), ModelClient(self.sdk_client))

    def stop(self, runs: Iterable[str], reason: StopReason) -> None:
        """Stop whichever of `runs` this process drives, all at once, and wait for their loops."""
        wanted = set(runs)
        chosen = [driver for driver in self._drivers_in_this_process() if driver.run.id in wanted]
        for driver in chosen:
            driver.run.stop.because(reason)
        for driver in chosen:
            driver.thread.join()

    def stop_all(self, reason: StopReason) -> None:
        """Stop every loop of this process, and wait for them."""
        self.stop((driver.run.id for driver in self._drivers_in_this_process()), reason)
