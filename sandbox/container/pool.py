"""Containers started ahead of need. Each is handed out once, and never comes back."""

import collections
import concurrent.futures
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Failure, Json

# A request for a container counts as recent for this long.
_RECENT_SECONDS = 30.0
# Requests that come within this time of each other are one burst.
_BURST_SECONDS = 1.0
# A shape that is in demand at all gets this many spares.
_MIN_SPARES = 4
# Containers that were asked for ahead of a burst are kept for this long.
_RESERVED_SECONDS = 300.0
_REFILL_INTERVAL_SECONDS = 0.1
_STARTS_AT_ONCE = 6

log = logging.getLogger("fumehood")


class Recipe(NamedTuple):
    """How to start a container. Sandboxes whose recipes have one shape can use the same spare."""

    shape: Hashable
    start: Callable[[], Container]


def plain_recipe(engine: Engine, policy: Policy, image: Json, layout: Layout) -> Recipe:
    """Return the recipe for a container whose saved folders start empty."""
    # The worker enforces the allowed hosts, and runs the set-up and the services. The image has the
    # packages.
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
    return Recipe((container_policy, layout), lambda: engine.start(policy, image, layout))


@dataclasses.dataclass
class _Demand:
    """The recent requests for containers of one shape, and the spares that await the next."""

    recipe: Recipe
    spares: list[Container] = dataclasses.field(default_factory=list)
    # The requests came at these times of the monotonic clock.
    requests: collections.deque[float] = dataclasses.field(default_factory=collections.deque)
    # This many spares are kept for a burst that was announced, until that time.
    reserved: int = 0
    reserved_until: float = 0

    def expected(self, now: float) -> int:
        """Return how many spares the largest recent burst calls for: none for a lone request."""
        while self.requests and self.requests[0] < now - _RECENT_SECONDS:
            self.requests.popleft()
        if len(self.requests) < 2:
            return 0
        bursts = collections.Counter(at // _BURST_SECONDS for at in self.requests)
        return max(_MIN_SPARES, *bursts.values())


class Pool:
    """Keeps spare containers running, so that a sandbox need not wait for one to start.

    A shape gets spares only after two sandboxes have asked for it within 30 s, so that a lone run
    leaves nothing behind. They are started only while no sandbox waits for a start of its own.
    """

    def __init__(self, engine: Engine, size: int) -> None:
        """Start the thread that keeps up to `size` spares on `engine`, besides reserved ones."""
        self._engine = engine
        self._size = size
        # The worker sets this to say for how many spares it has the slots and the memory.
        self.room: Callable[[], int] = lambda: size
        self._lock = threading.Lock()
        # The shape that was last asked for comes last.
        self._demands: dict[Hashable, _Demand] = {}
        self._waiting_sandboxes: set[object] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._refill_until_closed, name="pool", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        """Return how many spare containers are ready."""
        with self._lock:
            return sum(len(demand.spares) for demand in self._demands.values())

    def take(self, recipe: Recipe) -> Container:
        """Return a spare container of a recipe's shape, or else start one. Raises `Failure`."""
        with self._lock:
            demand = self._demand_for(recipe)
            if demand.reserved:
                demand.reserved -= 1
            else:
                demand.requests.append(time.monotonic())
            for spare in demand.spares:
                if not spare.session.broken:
                    demand.spares.remove(spare)
                    return spare
        marker = object()
        self._waiting_sandboxes.add(marker)
        try:
            return recipe.start()
        finally:
            self._waiting_sandboxes.remove(marker)

    def _demand_for(self, recipe: Recipe) -> _Demand:
        """Return the demand for a recipe's shape, which becomes the most recent. Needs the lock."""
        demand = self._demands.pop(recipe.shape, None) or _Demand(recipe)
        self._demands[recipe.shape] = demand
        return demand

    def reserve(
        self, recipe: Recipe, first: Container, count: int, progress: Callable[[], None]
    ) -> int:
        """Have `count` spares ready and keep them for a while. Return how many there was room for.

        `first` is an unused container from `take`, which becomes one of them. `progress` is called
        again and again meanwhile, and may raise to stop. Raises `Failure`.
        """
        with self._lock:
            demand = self._demand_for(recipe)
            demand.spares.append(first)
            others = sum(other.reserved for other in self._demands.values() if other is not demand)
            count = max(min(count, self.room() - others), 0)
            demand.reserved = max(demand.reserved, count)
            demand.reserved_until = float("inf")
            missing = count - len(demand.spares)

        def add_spare() -> None:
            """Start one spare, unless memory has run short meanwhile."""
            if not self._closed.is_set() and self.room():
                container = recipe.start()
                with self._lock:
                    self._demand_for(recipe).spares.append(container)

        starters = concurrent.futures.ThreadPoolExecutor(_STARTS_AT_ONCE)
        try:
            for start in [starters.submit(add_spare) for _ in range(missing)]:
                progress()
                start.result()
        finally:
            starters.shutdown(cancel_futures=True)
            demand.reserved_until = time.monotonic() + _RESERVED_SECONDS
        # A sandbox that has taken one of them meanwhile has lowered `reserved` too.
        return count - max(min(demand.reserved, count) - len(demand.spares), 0)

    def _refill_until_closed(self) -> None:
        """Keep as many spares of each shape as are wanted, until the pool closes."""
        while not self._closed.wait(_REFILL_INTERVAL_SECONDS):
            lacking = self._drop_surplus(self.room() if self._demands else 0)
            if lacking and not self._waiting_sandboxes:
                self._add_spare(lacking)
        self._drop_surplus(room=0)

    def _drop_surplus(self, room: int) -> _Demand | None:
        """Destroy the spares that are broken, unwanted or beyond `room`.

        Returns a demand that lacks a spare, if there is one.
        """
        now = time.monotonic()
        unreserved_room = self._size
        surplus = []
        lacking = None
        with self._lock:
            for shape, demand in reversed(list(self._demands.items())):
                if now > demand.reserved_until:
                    demand.reserved = 0
                expected = min(demand.expected(now), unreserved_room)
                unreserved_room -= expected
                wanted = max(min(max(expected, demand.reserved), room), 0)
                kept = [spare for spare in demand.spares if not spare.session.broken][:wanted]
                room -= len(kept)
                kept_ids = {spare.id for spare in kept}
                surplus += [spare for spare in demand.spares if spare.id not in kept_ids]
                demand.spares = kept
                if len(kept) < min(expected, wanted):
                    lacking = lacking or demand
                if not (kept or demand.requests or demand.reserved):
                    del self._demands[shape]
        if surplus:
            with concurrent.futures.ThreadPoolExecutor(_STARTS_AT_ONCE) as destroyers:
                destroyers.map(self._engine.destroy, surplus)
        return lacking

    def _add_spare(self, demand: _Demand) -> None:
        """Start a spare container for `demand`. If that fails, log why, and drop the demand."""
        try:
            container = demand.recipe.start()
        except Failure as error:
            log.warning("pool not filled", extra={"error": str(error)})
            with self._lock:
                demand.requests.clear()
        else:
            with self._lock:
                demand.spares.append(container)

    def close(self) -> None:
        """Stop filling the pool, and wait until its spare containers have been destroyed."""
        self._closed.set()
        self._thread.join()
