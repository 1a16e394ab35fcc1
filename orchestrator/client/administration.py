"""Tokens, tenants and audit logs, as a program sees them."""

from collections.abc import Sequence
from typing import Any

from fumehood.orchestrator.api import accounts
from fumehood.orchestrator.api.interface import Api
from fumehood.sandbox.contract.tenant import TenantSettings


class Accounts:
    """Manages who may use a service, as `Client.accounts`.

    Through a service, it needs a token with the scope "admin". Whoever has the Redis password is an
    operator, who manages every tenant, and so is an administrator of the default tenant.
    """

    def __init__(self, api: Api) -> None:
        self._api = api.accounts

    def add_token(
        self,
        user: str,
        *,
        tenant: str | None = None,
        scopes: str | Sequence[str] | None = None,
        expires: float | str | None = None,
    ) -> accounts.MadeToken:
        """Make a token for a user, by default of the caller's own tenant.

        The reply's `token` is shown only this once. It `expires` after so long, such as "30d".
        """
        fields = {"user": user, "tenant": tenant, "scopes": scopes, "expires": expires}
        given = {name: value for name, value in fields.items() if value is not None}
        return self._api.add_token(accounts.NewToken.parse(given))

    def tokens(self) -> list[accounts.TokenInfo]:
        """Return the tokens that have not been revoked, the oldest first."""
        return self._api.tokens()

    def revoke_token(self, token_id: str) -> None:
        """Revoke the token with an id, which also ends its open streams."""
        self._api.revoke_token(token_id)

    def tenants(self) -> list[accounts.TenantInfo]:
        """Return the tenants, with what each uses of its quotas."""
        return self._api.tenants()

    def set_tenant(self, /, tenant: str, **settings: Any) -> accounts.TenantInfo:
        """Make a tenant, or change it. The keywords are the flags of `fumehood tenant set`."""
        changes = accounts.TenantChanges(settings=TenantSettings.load(settings))
        return self._api.set_tenant(tenant, changes)

    def audit(
        self, limit: int | None = None, *, tenant: str | None = None, after: str | None = None
    ) -> list[accounts.AuditEntry]:
        """Return up to `limit` entries of a tenant's audit log, by default its newest 100.

        To get the next page, give the last id of the one before as `after`.
        """
        fields = {"limit": limit, "tenant": tenant, "after": after}
        return self._api.audit(accounts.AuditQuery.parse(fields))
