"""A few containers started ahead of need. Each is handed out once, and never comes back."""

import logging
import threading
import time
from typing import NamedTuple

from fumehood.sandbox.container.engine import Container, Engine
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Failure, Json

# A request for a container counts as recent for this long.
_KEEP_SECONDS = 30.0
_REFILL_INTERVAL_SECONDS = 0.1

log = logging.getLogger("fumehood")


class _ContainerShape(NamedTuple):
    """All that decides how a container is made. Sandboxes of one shape can use the same spare."""

    policy: Policy
    layout: Layout


class _Demand(NamedTuple):
    """A recent request for a container."""

    shape: _ContainerShape
    image: Json
    # The request stops counting at this time of the monotonic clock.
    expires: float


class _Spare(NamedTuple):
    """A running container that no sandbox has used."""

    shape: _ContainerShape
    container: Container


def _shape_of(policy: Policy, image: Json, layout: Layout) -> _ContainerShape:
    """Return the shape of a sandbox's container, without the options that do not affect it.

    The worker enforces the allowed hosts, and runs the set-up and the services. The image has the
    packages.
    """
    container_policy = policy.replace(
        image=image["Id"],
        allow=(),
        packages=(),
        setup=(),
        services=(),
        entrypoint=False,
        setup_allow=(),
        public_hosts_only=False,
    )
    return _ContainerShape(container_policy, layout)


class Pool:
    """Keeps spare containers running, so that a sandbox need not wait for one to start.

    The pool fills only after two sandboxes of the same shape have opened within 30 s, so that a
    lone run leaves nothing behind.
    """

    def __init__(self, engine: Engine, size: int) -> None:
        """Start the thread that keeps up to `size` spare containers on `engine`."""
        self._engine = engine
        self._size = size
        self._lock = threading.Lock()
        self._spares: list[_Spare] = []
        self._last_demand: _Demand | None = None
        # This is the last request that repeated the one before it. Spares are made in its shape.
        self._repeated_demand: _Demand | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._refill_until_closed, name="pool", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        """Return how many spare containers are ready."""
        return len(self._spares)

    def take(self, policy: Policy, image: Json, layout: Layout) -> Container:
        """Return a spare container that suits a sandbox, or else start one. Raises `Failure`."""
        shape = _shape_of(policy, image, layout)
        now = time.monotonic()
        demand = _Demand(shape, image, now + _KEEP_SECONDS)
        with self._lock:
            last = self._last_demand
            if last and last.shape == shape and now < last.expires:
                self._repeated_demand = demand
            self._last_demand = demand
            for index, spare in enumerate(self._spares):
                if spare.shape == shape and not spare.container.session.broken:
                    del self._spares[index]
                    return spare.container
        return self._engine.start(policy, image, layout)

    def _refill_until_closed(self) -> None:
        """Keep the pool full while one shape is in demand, and empty otherwise, until it closes."""
        while not self._closed.wait(_REFILL_INTERVAL_SECONDS):
            demand = self._repeated_demand
            if demand and time.monotonic() < demand.expires:
                self._keep_only(demand.shape)
                if len(self._spares) < self._size:
                    self._add_spare(demand)
            else:
                self._keep_only(None)
        self._keep_only(None)

    def _add_spare(self, demand: _Demand) -> None:
        """Start a spare container for `demand`. If that fails, log why, and drop the demand."""
        try:
            container = self._engine.start(demand.shape.policy, demand.image, demand.shape.layout)
        except Failure as error:
            log.warning("pool not filled", extra={"error": str(error)})
            self._repeated_demand = None
        else:
            with self._lock:
                self._spares.append(_Spare(demand.shape, container))

    def _keep_only(self, shape: _ContainerShape | None) -> None:
        """Destroy every spare container that is broken or of another shape, or all for None."""
        with self._lock:
            stale = [
                spare
                for spare in self._spares
                if spare.shape != shape or spare.container.session.broken
            ]
            self._spares = [spare for spare in self._spares if spare not in stale]
        for spare in stale:
            self._engine.destroy(spare.container)

    def close(self) -> None:
        """Stop filling the pool, and wait until its spare containers have been destroyed."""
        self._closed.set()
        self._thread.join()
