"""Tracks the sandboxes that end with the service that made them."""

import contextlib
import os

from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.tools.result import Failure


class Leftovers:
    """Lists the sandboxes to remove when the service closes. Threads may share it.

    They are the temporary sandboxes, and those of runs that have not started yet.
    """

    def __init__(self) -> None:
        # Each sandbox has the process that made it, and what to release when it is forgotten.
        self._sandboxes: dict[str, tuple[int, contextlib.ExitStack | None]] = {}

    def __contains__(self, sandbox: str) -> bool:
        return sandbox in self._sandboxes

    def add(self, sandbox: str, release: contextlib.ExitStack | None = None) -> None:
        """List a sandbox for removal. `release` is closed when the sandbox leaves the list."""
        self._sandboxes[sandbox] = (os.getpid(), release)

    def forget(self, sandbox: str) -> None:
        """Take a sandbox off the list, because it has been removed or has become a run's."""
        _pid, release = self._sandboxes.pop(sandbox, (0, None))
        if release:
            release.close()

    def remove_all(self, backend: Backend) -> None:
        """Remove the sandboxes that this process made. A forked child leaves its parent's."""
        with contextlib.suppress(Failure):
            for sandbox, (pid, _) in list(self._sandboxes.items()):
                if pid == os.getpid():
                    if not backend.runs.exists(sandbox):
                        backend.ledger.remove(sandbox)
                    self.forget(sandbox)
