"""The requests and the replies about tokens, tenants and the audit log."""

import re
from typing import Annotated, Any, Literal, get_args

import pydantic

from fumehood.orchestrator.api.requests import ApiRequest, PageRequest
from fumehood.sandbox.config.models import Model, parsed_by
from fumehood.sandbox.config.values import duration, quoted, words
from fumehood.sandbox.contract.tenant import TenantSettings
from fumehood.sandbox.contract.tenant_names import parse_tenant
from fumehood.tools.result import InvalidInput

# "read" looks at what is stored, and "use" runs and changes things. "approve" answers calls that
# wait. "admin" manages tokens, reads the audit log and cleans up after others.
Scope = Literal["read", "use", "approve", "admin"]
DEFAULT_SCOPES: tuple[Scope, ...] = ("read", "use", "approve")
_DAY_SECONDS = 86400
DEFAULT_DAYS = 90
_MAX_DAYS = 3650


def _parse_user(value: Any, name: str) -> str:
    """Return the name of a token's user. Raises `InvalidInput`."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.@+-]{0,99}", value):
        raise InvalidInput(
            f"{name} must be up to 100 letters, digits, '_', '.', '@', '+' and '-', not "
            f"{quoted(value)}"
        )
    return value


def _parse_scopes(value: Any, name: str) -> tuple[str, ...]:
    """Return one or several scopes. "use" and "approve" bring "read". Raises `InvalidInput`."""
    given = {scope.lower() for scope in words(value, name)}
    if not given or not given <= set(get_args(Scope)):
        known = ", ".join(get_args(Scope))
        raise InvalidInput(f"{name} must be some of {known}, not {quoted(value)}")
    if given & {"use", "approve"}:
        given.add("read")
    return tuple(scope for scope in get_args(Scope) if scope in given)


def _parse_lifetime(value: Any, name: str) -> float:
    """Return for how many seconds a token is to last. Raises `InvalidInput`."""
    seconds = duration(value, name)
    if seconds > _MAX_DAYS * _DAY_SECONDS:
        raise InvalidInput(f"{name} must be at most {_MAX_DAYS}d")
    return seconds


_Tenant = Annotated[str | None, parsed_by(parse_tenant)]


class NewToken(ApiRequest):
    """A token to make, by default for the caller's own tenant."""

    user: Annotated[str, parsed_by(_parse_user)]
    tenant: _Tenant = None
    scopes: Annotated[tuple[Scope, ...], parsed_by(_parse_scopes)] = DEFAULT_SCOPES
    # The token lasts for this many seconds.
    expires: Annotated[float, parsed_by(_parse_lifetime)] = DEFAULT_DAYS * _DAY_SECONDS


class TokenInfo(Model):
    """A token, without the secret itself. The times are Unix times."""

    id: str
    user: str
    tenant: str
    scopes: tuple[Scope, ...]
    created: float
    expires: float


class MadeToken(TokenInfo):
    """A new token. This is the only time that it is shown."""

    token: str


class TenantChanges(ApiRequest):
    """Settings to give a tenant. A list takes the place of the earlier one."""

    settings: TenantSettings = pydantic.Field(default_factory=TenantSettings)


class TenantInfo(Model):
    """A tenant's settings, and what it uses of its quotas."""

    name: str
    settings: TenantSettings
    sandboxes: int
    # This is None for the default tenant, whose bytes `fumehood df` counts.
    stored_bytes: int | None
    # The tenant's runs have cost this many dollars in this month of UTC.
    spent: float
    # Webhooks are signed with this. It is empty if the tenant has none.
    webhook_secret: str


class AuditQuery(PageRequest):
    """Which entries of an audit log to list, the newest first. By default it is the caller's."""

    tenant: _Tenant = None


class AuditEntry(Model):
    """One request. It is recorded before it is carried out, and again if it is then refused."""

    id: str
    at: float
    # These are empty if the request had no valid token.
    user: str = ""
    token: str = ""
    # This is the address that the request came from.
    address: str = ""
    action: str
    target: str = ""
    # This says why the request was refused, if it was.
    refused: str = ""
