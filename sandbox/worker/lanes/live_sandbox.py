"""A sandbox that a worker holds: its policy and its container, which is started on demand."""

import abc
import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import Serve
from fumehood.sandbox.container.docker_connection import Container, Death
from fumehood.sandbox.container.pool import Recipe
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.sandbox.contract.tenant_names import tenant_of
from fumehood.sandbox.egress.gate import Egress, Gate
from fumehood.sandbox.queue import tenant_records
from fumehood.sandbox.queue.ledger_replies import Claim
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.history import Step
from fumehood.sandbox.worker.lanes.news import Reader
from fumehood.tools.result import Failure, Result

_REMEMBERED_CALLS = 200
_LEASE_POLL_SECONDS = 0.05
_FIRST_REPORT_SECONDS = 3
_MAX_SECONDS_BETWEEN_REPORTS = 20


class Network(NamedTuple):
    """A call's access to the network."""

    gate: Gate
    # If this is given, the call's programs get a proxy port that no other call has, and this
    # function serves its connections.
    serve_own_port: Serve | None = None


class Saved(NamedTuple):
    """What a call has changed, with its checkpoint, which counts once it is committed."""

    # This is None if a save during the call has already committed everything.
    step: Step | None
    # Each change is a pair of "added", "changed" or "deleted", and a path in the workspace.
    changes: list[list[str]]


class LiveSandbox(abc.ABC):
    """One lane of a sandbox. `Workspace` keeps files, and `Stateless` keeps nothing."""

    max_parallel_calls: ClassVar[int]

    def __init__(self, facilities: Facilities, claim: Claim, token: str) -> None:
        """Set up the lane in `claim`, under the lease with `token`. No container is started yet."""
        self.facilities = facilities
        self.record = claim.record
        self.token = token
        self.name = claim.record.name
        self._container: Container | None = None
        self.is_lease_over = False
        # The lease is known to have outlasted this many lapses of the worker's heartbeat.
        self.outlasted_lapses = facilities.lease_clock.lapses
        # When the lane parks, this is for how many seconds it has gone unused.
        self.unused_seconds = 0.0
        # If this is true, the next container must have its own copy of every file.
        self.needs_own_files = False
        self._open_lock = threading.Lock()
        # This has the id and the `Began.sent` of each recently committed call. A Redis that was
        # restored from a backup may hand such a call out again.
        self.answered_calls: collections.deque[tuple[str, bytes]] = collections.deque(
            maxlen=_REMEMBERED_CALLS
        )

    @functools.cached_property
    def _tenant(self) -> Tenant:
        """Return the settings that the sandbox's tenant had when they were first needed."""
        return tenant_records.read(self.facilities.db, tenant_of(self.name))

    @functools.cached_property
    def policy(self) -> Policy:
        """Return the policy that this worker grants the sandbox. Raises `Failure` if it refuses.

        It is worked out on first use, so that a refusal becomes the result of a call.
        """
        asked = self._tenant.limited(self.record.policy)
        asked.check_services()
        config = self.facilities.config
        granted = config.options.grant(asked, config.unlimited).with_default_image()
        return self.facilities.engine.fit(granted, is_memory_default="memory" not in asked.given())

    @functools.cached_property
    def egress(self) -> Egress:
        """Return the worker's network settings, as far as this sandbox may use them."""
        of_tenant = self.facilities.egress.for_tenant(self._tenant)
        egress = dataclasses.replace(of_tenant, before_traffic=self._await_sure_lease)
        return egress.for_public_hosts_only() if self.policy.public_hosts_only else egress

    def _await_sure_lease(self) -> None:
        """Wait while another worker may have this sandbox. Raises `Failure` once the lease is over.

        So a worker that is cut off from Redis lets nothing out that its successor might repeat.
        """
        clock = self.facilities.lease_clock
        while clock.has_run_out or clock.lapses != self.outlasted_lapses:
            if self.is_lease_over:
                raise Failure("The worker lost the sandbox.")
            time.sleep(_LEASE_POLL_SECONDS)

    def confirm_lease(self) -> bool:
        """If the heartbeat has lapsed, ask the ledger about the lease. Return False if lost."""
        lapses = self.facilities.lease_clock.lapses
        if lapses == self.outlasted_lapses:
            return True
        record = self.facilities.ledger.record(self.name)
        if not record or record.identity != self.record.identity:
            return False
        if record.token == self.token:
            self.outlasted_lapses = lapses
            return True
        # A Redis that has counted fewer leases came back from a backup, and is yet to be told.
        return record.leases < self.record.leases

    @property
    def has_container(self) -> bool:
        """Return whether the lane has a container, even one that has broken."""
        return self._container is not None

    @property
    def is_open(self) -> bool:
        """Return whether the lane has a container that works."""
        container = self._container
        return container is not None and not container.session.broken

    @property
    def has_processes(self) -> bool:
        """Return whether processes were still running in the container when its last task ended."""
        container = self._container
        return container is not None and container.session.last_task_end["background"]

    @property
    def memory_in_use(self) -> int:
        """Return the container's bytes of memory as of its last task, or 0 without a container.

        The guest reports the figure, and is not believed beyond what its limits allow.
        """
        container = self._container
        if not container:
            return 0
        most_possible = self.policy.memory + 2 * self.policy.room
        return min(container.session.last_task_end["memory"], most_possible)

    def report(self, text: str) -> None:
        """Tell waiting callers what the sandbox is busy with. A new text is a sign of life."""
        self.facilities.ledger.note(self.name, token=self.token, text=text)

    def progress_reporter(self, doing: str) -> Callable[[], None]:
        """Return a function to call at each step of long work, which `doing` describes.

        The function tells waiting callers of the work and its time so far, less and less often.
        """
        began = time.monotonic()
        due = began + _FIRST_REPORT_SECONDS

        def tick() -> None:
            """Tell waiting callers how long the work has taken, if the next report is due."""
            nonlocal due
            now = time.monotonic()
            if now > due:
                elapsed = now - began
                due = now + min(elapsed, _MAX_SECONDS_BETWEEN_REPORTS)
                self.report(f"{doing} ({elapsed:.0f} s)")

        return tick

    def open(self) -> Container:
        """Return the lane's container, after starting a new one if it has none that works.

        Raises `Failure` if the new container cannot be started, or given the sandbox's files.
        """
        with self._open_lock:
            container = self._container
            if container and container.session.broken:
                self.drop_broken_container(container, container.session.broken)
            elif container:
                return container
            self._count_memory_for_tenant()
            container, plan = self._start_container(self._blueprint())
            try:
                self._set_up_container(container, plan)
            except BaseException:
                # A half-filled container must never be taken for the sandbox.
                self.facilities.engine.destroy(container)
                raise
            self._container = container
            return container

    def _count_memory_for_tenant(self) -> None:
        """Count the lane's memory against its tenant's quota, or raise a `denied` failure."""
        quota = self._tenant.max_memory
        ledger = self.facilities.ledger
        if quota and not ledger.reserve_memory(
            self.name, token=self.token, size=self.policy.memory, quota=quota
        ):
            wish = f"more than {show_size(quota)} of memory at once, so remove a sandbox or wait"
            raise self._tenant.refusal(wish, "--max-memory SIZE")

    def _recipe(self, plan: Blueprint) -> Recipe:
        """Return how a plan's container is started. No tenant gets another's spare."""
        recipe = plan.recipe(self.facilities.engine)
        return recipe._replace(shape=(tenant_of(self.name), recipe.shape))

    def _start_container(self, plan: Blueprint) -> tuple[Container, Blueprint]:
        """Return a container for `plan`, with the plan that it follows. Raises `Failure`.

        If the plan's base cannot be used, the container gets none, and the files are copied.
        """
        facilities = self.facilities
        if plan.base:
            try:
                container = facilities.pool.take(self._recipe(plan))
            except Failure as failure:
                facilities.bases.record_failure(plan.base, failure)
                plan = plan._replace(base=None)
            else:
                facilities.bases.record_success()
                return container, plan
        return facilities.pool.take(self._recipe(plan)), plan

    def warm(self, count: int, cancel: threading.Event) -> int:
        """Have `count` containers ready for sandboxes like this one. Return how many have room.

        Raises `Failure` if they cannot start, or once `cancel` is set.
        """
        tick = self.progress_reporter(f"starting {count} containers")

        def progress() -> None:
            """Tell the caller that the starts go on. Raises `Failure` if it has cancelled."""
            if cancel.is_set():
                raise Failure("The call was cancelled.", "cancelled")
            tick()

        # The first start shows whether the base works, and checks the policy as any sandbox's.
        container, plan = self._start_container(self._blueprint())
        return self.facilities.pool.reserve(self._recipe(plan), container, count, progress)

    def drop_broken_container(self, container: Container, error: Broken) -> Death:
        """Return why a container broke with `error`, and drop it if it is still the lane's."""
        death = self.facilities.engine.post_mortem(container, error)
        if self._container is container:
            self.close()
        return death

    def close(self) -> None:
        """Destroy the container, if there is one, and with it all that no checkpoint has."""
        container = self._container
        self._container = None
        if container:
            self.facilities.engine.destroy(container)

    def open_with_services(self, cancel: threading.Event, only_declared: bool) -> Container:
        """Return the lane's container as `open` does, with its services running if it has any.

        With `only_declared`, the sandbox first forgets what the `service` tool has done.
        """
        return self.open()

    def save_beside_call(self, call: str) -> None:  # noqa: B027
        """Commit what others have written while `call` runs, if this lane keeps files."""

    def has_saved_part_of(self, call: str) -> bool:
        """Return whether the current checkpoint was taken in the middle of `call`."""
        return False

    @abc.abstractmethod
    def _blueprint(self) -> Blueprint:
        """Return the policy, the image and the state that the lane's next container must have."""

    @abc.abstractmethod
    def _set_up_container(self, container: Container, plan: Blueprint) -> None:
        """Give a new container this lane's proxy, and whatever it needs of the state in `plan`."""

    @abc.abstractmethod
    def network(self) -> Network:
        """Return the access to the network that one call is to use."""

    @abc.abstractmethod
    def save(self, call: str, label: str) -> Saved | None:
        """Store what `call` changed as a checkpoint named `label`, which is not yet committed.

        Returns None if nothing has changed. Raises `Failure` or `Broken` if it cannot be stored.
        """

    @abc.abstractmethod
    def checkpoint_after(self, saved: Saved | None) -> int | None:
        """Return the number of the checkpoint that is current once `saved`, if any, is committed.

        A call's result carries this number. It is None in a lane that has no checkpoints.
        """

    @abc.abstractmethod
    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        """Write a call's result and its checkpoint to the ledger together, and return True.

        If the ledger refuses, undo what the call did and return False. If `call` is None, no call
        is answered and `result` is unused.
        """

    @abc.abstractmethod
    def commit_before_closing(self) -> None:
        """Stop the services and commit all writes. Raises `Failure`, `Broken` or `LeaseLost`."""

    @abc.abstractmethod
    def free_dropped_checkpoints(self) -> None:
        """Free the storage of checkpoints no longer kept. This can wait until a result is out."""

    @abc.abstractmethod
    def roll_back(self) -> None:
        """Undo all that is not committed."""

    @abc.abstractmethod
    def volatile_losses(self) -> list[str]:
        """Return a clause for each thing that would be lost if the container were replaced now."""

    @abc.abstractmethod
    def take_news(self, reader: Reader, knows_of_lost_processes: bool) -> list[str]:
        """Return the notes that `reader` has yet to get, such as what a lost container took along.

        Each is returned only once. With `knows_of_lost_processes`, that loss is left out.
        """
