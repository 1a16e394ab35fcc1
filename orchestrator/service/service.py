"""Defines `Service`, which answers the `Api` for one user in this process."""

import getpass
import os
import socket
import time
from typing import Any, get_args

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.events import EndStatus
from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.api.replies import DiskUsage, MemoryNote, Removed, Status, StoredItem
from fumehood.orchestrator.runs.driver import Drivers
from fumehood.orchestrator.service import names
from fumehood.orchestrator.service.account_service import AccountService
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.file_service import FileService
from fumehood.orchestrator.service.leftovers import Leftovers, ProcessLeftovers
from fumehood.orchestrator.service.run_service import RunService
from fumehood.orchestrator.service.sandbox_service import SandboxService
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.models import validate
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.keeping import has_labels
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import (
    EngineRoom,
    Verified,
    WorkerState,
    is_setup_cache,
    serves,
)
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.tools.result import Json
from fumehood.tools.text import one_line

_GC_SECONDS = 3600


class Service:
    """Answers the `Api` for `user`, who is recorded as the creator of all that it makes.

    It knows only the things of its backend's tenant. `drivers` runs loops in this process, and
    without it orchestrators drive every run. Calls that share a `call_key` run only once.
    """

    def __init__(
        self,
        backend: Backend,
        user: str,
        leftovers: Leftovers,
        drivers: Drivers | None = None,
        call_key: str = "",
    ) -> None:
        self.backend = backend
        self._user = user
        self._leftovers = leftovers
        self._drivers = drivers
        self.sandboxes = SandboxService(backend, user, leftovers, call_key)
        self.files = FileService(backend, user)
        self.runs = RunService(backend, user, leftovers, drivers)
        self.accounts = AccountService(backend)

    def resolve(self, request: requests.Lookup) -> str:
        """Return the exact name of the run or the sandbox that a user means."""
        self.backend.ledger.expire()
        return names.resolve(self.backend, self._user, request)

    def remove_unused(self, request: requests.RemovalFilter) -> Removed:
        """Delete the runs or the named sandboxes that match a filter and are not in use."""
        outcome = Removed(names=[], in_use=[])
        for name in self._matching(request):
            family = self.runs.family(name) if request.of == "runs" else [name]
            is_unused = self.backend.ledger.remove_unused(family, request.dry_run)
            if is_unused:
                outcome.names.append(name)
            else:
                outcome.in_use.append(name)
        if outcome.names and not request.dry_run:
            self.backend.wake_worker_to_free_files()
        return outcome

    def _matching(self, request: requests.RemovalFilter) -> list[str]:
        """Return the runs or sandboxes that match a filter, less children that go with a parent."""
        # On a local stack, what an earlier release made with no creator is this user's too.
        own = {self._user, None} if self.backend.is_local else {self._user}
        if request.of == "sandboxes":
            last_used = {
                box.name: box.used
                for box in self.sandboxes.list_named(requests.SandboxQuery(labels=request.labels))
                if request.all_users or box.creator in own
                # What E2B's API keeps as a template matches only if that label is asked for.
                if box.labels.get("e2b") not in ("template", "snapshot")
                or any(label.startswith("e2b=") for label in request.labels)
            }
        else:
            runs = self.runs.query(requests.RunQuery())
            all_ids = {run["id"] for run in runs}
            statuses = request.statuses or get_args(EndStatus)
            last_used = {
                run["id"]: run["used"]
                for run in runs
                if run["status"] in statuses and team.parent_of(run["id"]) not in all_ids
                if request.all_users or run["creator"] in own
                if has_labels(run["labels"], request.labels)
            }
        if request.older_than is None:
            return list(last_used)
        cutoff = time.time() - request.older_than
        return [name for name, used in last_used.items() if used < cutoff]

    def memory_names(self) -> list[str]:
        """Return the names of the memories that hold something."""
        return self.backend.memories.names()

    def memory_notes(self, name: str) -> list[MemoryNote]:
        """Return a memory's notes, oldest first."""
        return self.backend.memories.notes(name)

    def clear_memory(self, name: str) -> None:
        """Forget all that a memory holds."""
        self.backend.memories.clear(name)

    def status(self, examine_redis: bool = False) -> Status:
        """Return the workers, the orchestrators, the queue and, if asked, any fault of Redis."""
        status = self.backend.status()
        tenant = self.backend.tenant
        if tenant != DEFAULT_TENANT:  # It sees its workers' load, and no other tenant's names.
            status["redis"] = "(the operator's)"
            status["orchestrators"] = ["(an orchestrator)" for _ in status["orchestrators"]]
            own = (worker for worker in status["workers"] if serves(worker, tenant))
            status["workers"] = list(map(_without_private_fields, own))
        if examine_redis:
            status["redis_problem"] = self.backend.redis_problem()
        return status

    def collect_garbage(self) -> Json:
        """Have a worker delete the blocks and images that nothing needs, and return its counts."""
        return dict(self._ask_any_worker(protocol.CollectGarbage(timeout=_GC_SECONDS)))

    def verify(self) -> Verified:
        """Have a worker read every block that a sandbox needs, and return what is damaged."""
        return validate(Verified, self._ask_any_worker(protocol.VerifyStore()))

    def disk_usage(self) -> DiskUsage:
        """Return what takes room in the store, and on the engine of one worker."""
        engine = validate(EngineRoom, self._ask_any_worker(protocol.MeasureRoom()))
        stored = []
        for record in self.backend.sandboxes.all():
            kind = "set-up" if is_setup_cache(record) else record.kind
            size = self.backend.sandboxes.info(record).bytes
            stored.append(StoredItem(name=record.name, kind=kind, bytes=size, used=record.used))
        return DiskUsage(**engine, stored=sorted(stored, key=lambda item: -item["bytes"]))

    def _ask_any_worker(self, request: protocol.OnStore) -> Any:
        """Send a request that is about no sandbox in particular, and return its result's data."""
        self.backend.ensure_worker()
        with self.backend.sandboxes.temporary(Policy(), self._user) as sandbox:
            return self.backend.calls.call(sandbox, protocol.Call(request)).checked().data

    def close(self) -> None:
        """Interrupt the runs that are driven here, and delete temporary sandboxes. Never raises."""
        if self._drivers is not None:
            self._drivers.stop_all("interrupted")
        self.backend.set_retry_timeout(1)
        self._leftovers.remove_all()
        self.backend.close()


def _without_private_fields(worker: WorkerState) -> WorkerState:
    """Return a worker's state without what it says of other tenants, and of its own process."""
    return worker | {"pid": 0, "stores": [], "has_ready": [], "tenants": []}


def connect(url: str | None, report: Report, sdk_client: Any) -> Service:
    """Return a service for this process's user, on the Redis at `url` or the configured one."""
    backend = Backend(url, report)
    user = current_user(backend.is_local)
    return Service(backend, user, ProcessLeftovers(backend), Drivers(sdk_client))


def current_user(is_local: bool) -> str:
    """Return FUMEHOOD_USER, or else the login name, followed on a fleet by this machine's name."""
    user = settings.get("FUMEHOOD_USER")
    if not user:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # As in a container, the user has only a number.
            user = f"uid{os.getuid()}"
        if not is_local:
            user += "@" + socket.gethostname().partition(".")[0]
    return one_line(user, 200)
