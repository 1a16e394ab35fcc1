"""Implements `Api` by requests to a service."""

import contextlib
from typing import cast

from fumehood.orchestrator.api import accounts, replies, requests
from fumehood.orchestrator.api.http import bodies
from fumehood.orchestrator.api.http.connection_to_service import ServiceConnection
from fumehood.orchestrator.api.http.remote_files import RemoteFiles
from fumehood.orchestrator.api.http.remote_runs import RemoteRuns
from fumehood.orchestrator.api.http.remote_sandboxes import RemoteSandboxes
from fumehood.orchestrator.api.http.remote_session import RemoteSession, all_pages
from fumehood.orchestrator.api.http.routes import DEFAULT_PAGE
from fumehood.orchestrator.api.interface import Report
from fumehood.sandbox.contract.records import Verified
from fumehood.sandbox.contract.tenant_names import parse_tenant
from fumehood.tools.result import Failure, Json


class RemoteAccounts:
    """Manages tokens and tenants through a service, as `AccountApi` describes."""

    def __init__(self, connection: ServiceConnection) -> None:
        self._connection = connection
        self._ask = connection.ask

    def add_token(self, request: accounts.NewToken) -> accounts.MadeToken:
        """Make a token. A tenant that is new gets the default settings."""
        return cast(accounts.MadeToken, self._ask("accounts.add_token", request=request))

    def tokens(self) -> list[accounts.TokenInfo]:
        """Return the tokens that the caller may manage, the oldest first."""
        return list(self._ask("accounts.tokens"))

    def revoke_token(self, token: str) -> None:
        """Revoke the token with an id, which also ends its open streams."""
        self._ask("accounts.revoke_token", token)

    def tenants(self) -> list[accounts.TenantInfo]:
        """Return the tenants that the caller may see, with what each uses."""
        return list(self._ask("accounts.tenants"))

    def set_tenant(self, tenant: str, request: accounts.TenantChanges) -> accounts.TenantInfo:
        """Change a tenant's settings, or make the tenant. Only an operator may."""
        info = self._ask("accounts.set_tenant", parse_tenant(tenant), request=request)
        return cast(accounts.TenantInfo, info)

    def audit(self, request: accounts.AuditQuery) -> list[accounts.AuditEntry]:
        """Return entries of a tenant's audit log, the newest first."""
        limited = request.replace(limit=request.limit or DEFAULT_PAGE)
        return all_pages(self._connection, "accounts.audit", limited)


class RemoteApi:
    """Answers the `Api` by way of the service at `url`, for whoever has `token`."""

    def __init__(self, url: str, token: str, report: Report) -> None:
        self._connection = ServiceConnection(url, token, report)
        self._ask = self._connection.ask
        self._session = RemoteSession(self._connection)
        self.sandboxes = RemoteSandboxes(self._connection, self._session)
        self.files = RemoteFiles(self._connection)
        self.runs = RemoteRuns(self._connection, self._session)
        self.accounts = RemoteAccounts(self._connection)

    def resolve(self, request: requests.Lookup) -> str:
        """Return the exact name of the run or the sandbox that a user means."""
        return str(self._ask("resolve", request=request))

    def remove_unused(self, request: requests.RemovalFilter) -> replies.Removed:
        """Delete the runs or the named sandboxes that match a filter and are not in use."""
        return cast(replies.Removed, self._ask("remove_unused", request=request))

    def memory_names(self) -> list[str]:
        """Return the names of the memories that hold something."""
        return list(self._ask("memory_names"))

    def memory_notes(self, name: str) -> list[replies.MemoryNote]:
        """Return a memory's notes, oldest first."""
        return list(self._ask("memory_notes", request=bodies.MemoryQuery.parse({"name": name})))

    def clear_memory(self, name: str) -> None:
        """Forget all that a memory holds."""
        self._ask("clear_memory", request=bodies.MemoryQuery.parse({"name": name}))

    def status(self, examine_redis: bool = False) -> replies.Status:
        """Return the workers, the orchestrators and the queue."""
        request = bodies.StatusQuery(examine_redis=examine_redis)
        return cast(replies.Status, self._ask("status", request=request))

    def collect_garbage(self) -> Json:
        """Have a worker delete the blocks and images that nothing needs, and return its counts."""
        return dict(self._ask("collect_garbage"))

    def verify(self) -> Verified:
        """Have a worker read every block that a sandbox needs, and return what is damaged."""
        return cast(Verified, self._ask("verify"))

    def disk_usage(self) -> replies.DiskUsage:
        """Return what takes room in the store, and on the engine of one worker."""
        return cast(replies.DiskUsage, self._ask("disk_usage"))

    def close(self) -> None:
        """Interrupt this client's own runs, and delete its temporary sandboxes. Never raises."""
        self._connection.retry_timeout = 1
        self.runs.interrupt_own()
        with contextlib.suppress(Failure):
            self._session.end()
        self._connection.close()
