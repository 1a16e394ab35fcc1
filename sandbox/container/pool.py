"""A few containers started ahead of need. Each is handed out once, and never comes back."""

import logging
import threading
import time
from dataclasses import replace

from fumehood.sandbox.container.engine import Container, Engine
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Failure, Json

Shape = tuple[Policy, Layout]
_KEEP_SECONDS = 30.0
log = logging.getLogger("fumehood")


class Pool:
    """Fills only after two like sandboxes opened within 30 s, so that a lone run leaves nothing."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._size = engine, size
        self._lock = threading.Lock()
        self._ready: list[tuple[Shape, Container]] = []
        self._last: tuple[Shape, float] | None = None
        self._wanted: tuple[Shape, Json, float] | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._tend, name="pool", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._ready)

    def take(self, policy: Policy, image: Json, layout: Layout) -> Container:
        # Allowed hosts are the worker's business, not the container's.
        plain = replace(
            policy, image=image["Id"], allow=(), packages=(), setup=None, setup_allow=()
        )
        shape, now = (plain, layout), time.monotonic()
        with self._lock:
            if self._last and self._last[0] == shape and now < self._last[1]:
                self._wanted = (shape, image, now + _KEEP_SECONDS)
            self._last = (shape, now + _KEEP_SECONDS)
            for index, (kind, container) in enumerate(self._ready):
                if kind == shape and not container.session.broken:
                    del self._ready[index]
                    return container
        return self._engine.start(policy, image, layout)

    def _tend(self) -> None:
        while not self._closed.wait(0.1):
            wanted = self._wanted if self._wanted and time.monotonic() < self._wanted[2] else None
            self._keep_only(wanted[0] if wanted else None)
            if wanted and len(self._ready) < self._size:
                try:
                    container = self._engine.start(wanted[0][0], wanted[1], wanted[0][1])
                except Failure as error:
                    log.warning("pool not filled", extra={"error": str(error)})
                    self._wanted = None
                else:
                    with self._lock:
                        self._ready.append((wanted[0], container))
        self._keep_only(None)

    def _keep_only(self, shape: Shape | None) -> None:
        with self._lock:
            stale = [pair for pair in self._ready if pair[0] != shape or pair[1].session.broken]
            self._ready = [pair for pair in self._ready if pair not in stale]
        for _, container in stale:
            self._engine.destroy(container)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
