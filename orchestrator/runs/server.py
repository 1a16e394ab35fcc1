"""An orchestrator: drives queued runs, many at once, and those whose owner died."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable

from fumehood.orchestrator.client import Client
from fumehood.orchestrator.dispatch import Deposed
from fumehood.orchestrator.local import has_model_key
from fumehood.orchestrator.runs import launch
from fumehood.orchestrator.runs.handle import Run
from fumehood.orchestrator.runs.model import Model
from fumehood.tools.result import Failure

log = logging.getLogger("fumehood")


class Orchestrator:
    def __init__(self, client: Client, capacity: int = 64) -> None:
        if not has_model_key():
            raise Failure(launch.NO_KEY)
        self.id = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(3)}"
        self._client, self._capacity, self._model = client, capacity, Model()
        self._stopping = threading.Event()

    def on_signal(self, *_: object) -> None:
        self._stopping.set()

    def run(self, ready: Callable[[], None] = lambda: None) -> None:
        """Serve until a signal. Runs then go back to the queue, and their calls go on meanwhile."""
        client = self._client
        client.journal.op("orchestrators", self.id, 1)
        client.ledger.db.patience = float("inf")
        log.info("orchestrator ready", extra={"orchestrator": self.id})
        ready()
        threading.Thread(target=self._serve, daemon=True).start()
        self._stopping.wait()
        client.ledger.db.patience = 5
        for wait in (False, True):
            for run in list(client.driven):
                run.interrupt("handover", wait)
        client.journal.op("orchestrators", self.id, 0)
        client.close()

    def _serve(self) -> None:
        journal, beaten = self._client.journal, 0.0
        while not self._stopping.wait(0.1):
            try:
                if time.monotonic() - beaten > 1:
                    beaten = time.monotonic()
                    journal.op("orchestrators", self.id, 1)
                room = self._capacity - len(self._client.driven)
                for run in journal.op("unowned", room) if room > 0 else ():
                    self._take(run.decode())
            except Exception as error:
                log.warning("poll failed", extra={"error": repr(error)})
                self._stopping.wait(1)

    def _take(self, run: str) -> None:
        if lease := self._client.journal.claim(run, queued_only=True):
            with contextlib.suppress(Deposed):  # this process was frozen for longer than the lease
                Run(self._client, run).drive(launch.reopen(lease), self._model, may_leave=True)
