"""Implements `AccountApi`."""

import base64
import re
import secrets

from fumehood.orchestrator.api import accounts
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.policy import Ceiling
from fumehood.sandbox.contract.tenant import Tenant, TenantSettings
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, parse_tenant
from fumehood.tools.result import Failure, InvalidInput, Missing

_DEFAULT_AUDIT_ENTRIES = 100
_MAX_TOKENS = 10_000


class AccountService:
    """Manages tokens and tenants for one tenant's administrator, as `AccountApi` describes."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._is_operator = backend.tenant == DEFAULT_TENANT

    def _may_manage(self, tenant: str) -> bool:
        """Return whether the caller may see and change a tenant's tokens and log."""
        return self._is_operator or tenant == self._backend.tenant

    def _backend_of(self, tenant: str | None) -> Backend:
        """Return the backend of a tenant, or else of the caller's. Raises `Failure` if denied."""
        if tenant and not self._may_manage(tenant):
            raise Failure("Only an operator can manage another tenant.", "denied")
        return self._backend.for_tenant(tenant or self._backend.tenant)

    def add_token(self, request: accounts.NewToken) -> accounts.MadeToken:
        """Make a token. A tenant that is new gets the default settings."""
        backend = self._backend_of(request.tenant)
        if sum(token.tenant == backend.tenant for token in backend.tokens.all()) >= _MAX_TOKENS:
            raise InvalidInput(f"a tenant may have {_MAX_TOKENS:,} tokens; revoke some")
        is_known = any(tenant.name == backend.tenant for tenant in backend.all_tenants())
        if not is_known and backend.tenant != DEFAULT_TENANT:
            backend.store_tenant(Tenant(name=backend.tenant))
        secret, info = backend.tokens.add(request, backend.tenant)
        return accounts.MadeToken(token=secret, **info.model_dump())

    def tokens(self) -> list[accounts.TokenInfo]:
        """Return the tokens that the caller may manage, the oldest first."""
        return [token for token in self._backend.tokens.all() if self._may_manage(token.tenant)]

    def revoke_token(self, token: str) -> None:
        """Revoke the token with an id, which also ends its open streams."""
        if all(known.id != token for known in self.tokens()):
            raise Missing(f"there is no token {quoted(token)}; `fumehood token list` has their ids")
        self._backend.tokens.revoke(token)

    def tenants(self) -> list[accounts.TenantInfo]:
        """Return the tenants that the caller may see, by name."""
        known = self._backend.all_tenants()
        return [self._info(tenant) for tenant in known if self._may_manage(tenant.name)]

    def _info(self, tenant: Tenant) -> accounts.TenantInfo:
        """Return a tenant's settings, and what it uses."""
        backend = self._backend.for_tenant(tenant.name)
        return accounts.TenantInfo(
            name=tenant.name,
            settings=tenant.part(TenantSettings),
            sandboxes=backend.ledger.count(),
            stored_bytes=backend.stored_bytes(),
            spent=backend.runs.spent_by_tenant(),
            webhook_secret=tenant.webhook_secret if tenant.webhook else "",
        )

    def set_tenant(self, tenant: str, request: accounts.TenantChanges) -> accounts.TenantInfo:
        """Change a tenant's settings, or make the tenant. Only an operator may."""
        if not self._is_operator:
            raise Failure("Only an operator can change a tenant's settings.", "denied")
        backend = self._backend.for_tenant(parse_tenant(tenant))
        changes = request.settings.given()
        if changes.get("image"):
            raise InvalidInput("a tenant has `images`, which are patterns, in place of `image`")
        if backend.tenant == DEFAULT_TENANT and changes.keys() & {*Ceiling.fields(), "images"}:
            raise InvalidInput("the default tenant has no ceiling; make another tenant for that")
        with self._backend.lock(f"tenant-{backend.tenant}", "waiting for another change"):
            old = backend.ledger.tenant()
            changed = old.replace(**changes)
            if changed.webhook != old.webhook:
                key = base64.b64encode(secrets.token_bytes(24)).decode()
                changed = changed.replace(webhook_secret=f"whsec_{key}")
            backend.store_tenant(changed)
        return self._info(changed)

    def audit(self, request: accounts.AuditQuery) -> list[accounts.AuditEntry]:
        """Return entries of a tenant's audit log, the newest first."""
        if request.after and not re.fullmatch(r"(?a)[1-9]\d{0,17}-\d{1,18}", request.after):
            raise InvalidInput(f"{quoted(request.after)} is not the id of an entry")
        log = self._backend_of(request.tenant).audit
        return log.newest(request.limit or _DEFAULT_AUDIT_ENTRIES, request.after)
