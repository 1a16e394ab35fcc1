"""How the names of one tenant's things are kept apart from another's.

In Redis and on workers, a sandbox's or a run's name starts with its tenant and a tilde. The default
tenant's names have no such start, so all that earlier releases stored belongs to it.
"""

import re
from collections.abc import Iterable
from typing import Any

from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import InvalidInput, Missing

DEFAULT_TENANT = "default"
_SEPARATOR = "~"


def parse_tenant(value: Any, name: str = "tenant") -> str:
    """Return a tenant's name in lower case. Raises `InvalidInput` if it is not a valid one."""
    tenant = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,39}", tenant):
        raise InvalidInput(f"{name} must be up to 40 letters, digits and '-', not {quoted(value)}")
    return tenant


def qualify(tenant: str, name: str) -> str:
    """Return the stored name for a tenant's own. Raises `InvalidInput` if it names a tenant."""
    if _SEPARATOR in name:
        raise Missing(f"there is no run or sandbox {quoted(name)}")
    return name if tenant == DEFAULT_TENANT else f"{tenant}{_SEPARATOR}{name}"


def tenant_of(stored_name: str) -> str:
    """Return the tenant that a stored name belongs to."""
    tenant, separator, _ = stored_name.partition(_SEPARATOR)
    return tenant if separator else DEFAULT_TENANT


def own_name(stored_name: str) -> str:
    """Return a stored name as its tenant knows it."""
    return stored_name.rpartition(_SEPARATOR)[2]


def names_of(tenant: str, stored_names: Iterable[str]) -> list[str]:
    """Return those of the stored names that are a tenant's, as that tenant knows them."""
    return [own_name(name) for name in stored_names if tenant_of(name) == tenant]
