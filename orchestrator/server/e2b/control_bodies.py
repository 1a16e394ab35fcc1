"""The requests of E2B's control plane, and what each may have under a tenant's ceiling."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from fumehood.orchestrator.server.e2b.e2b_doors import E2bBody
from fumehood.orchestrator.server.e2b.refusals import NotServed
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract.allowlist import Rule, covered
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.tools.result import InvalidInput, Json

DEFAULT_TIMEOUT = 300
_ALL_ADDRESSES = ("0.0.0.0/0", "::/0")
_MAX_METADATA_CHARACTERS = 64 * 1024
# From these releases on, an SDK asks to keep memory only if its user has said so.
_ASKS_ONLY_IF_TOLD = {"python": (2, 68), "js": (2, 52)}
# A sandbox runs for at most 30 days at a time.
Seconds = Annotated[int, pydantic.Field(ge=0, le=30 * 86400)]


class _Refusing(E2bBody):
    """A request whose other fields are refused by their names, unless they are empty."""

    model_config = pydantic.ConfigDict(extra="allow")

    def refuse_other_fields(self) -> None:
        """Raise `NotServed` if the request has a field that is not known, and is not empty."""
        for name, value in (self.model_extra or {}).items():
            if value:
                raise NotServed(f"the option {name[:100]!r}")


class Sizes(_Refusing):
    """How much of the machine a sandbox or a template asks for."""

    cpu_count: int | None = None
    memory_mb: int | None = pydantic.Field(None, alias="memoryMB")

    def limits(self) -> Json:
        """Return the options of a policy that these sizes give."""
        limits = {"cpus": self.cpu_count, "memory": self.memory_mb and self.memory_mb * MIB}
        return Policy.parse({name: value for name, value in limits.items() if value}).given()


class NetworkWishes(_Refusing):
    """Which hosts a sandbox asks to reach, and who may reach its ports."""

    allow_internet_access: bool | None = None
    allow_out: list[str] = pydantic.Field(default_factory=list)
    deny_out: list[str] = pydantic.Field(default_factory=list)
    allow_public_traffic: bool = True
    # Every port is reached on the sandbox's loopback, so this changes nothing.
    expose_localhost_ports: Any = None

    def hosts(self, tenant: Tenant) -> tuple[str, ...]:
        """Return the hosts that the sandbox gets. Raises `Failure` if a named one is denied.

        A request for the whole internet gets what the tenant's ceiling has.
        """
        self.refuse_other_fields()
        if set(self.deny_out) - set(_ALL_ADDRESSES):
            raise NotServed("a denyOut of single addresses", "Deny all, and name some in allowOut.")
        named = [host for host in self.allow_out if host not in _ALL_ADDRESSES]
        if any("/" in host for host in named):
            raise NotServed("an allowOut of ranges", "Name hosts or single addresses.")
        rules = list(map(Rule.parse, named))
        for rule in rules:
            if tenant.has_ceiling and not covered(rule, tenant.rules):
                raise tenant.refusal(f"the host {rule}", f"--allow '{rule}'")
        is_closed = self.deny_out or self.allow_internet_access is False
        wants_all = not is_closed or len(named) < len(self.allow_out)
        return tuple(dict.fromkeys([*(tenant.allow if wants_all else ()), *map(str, rules)]))


class NewSandbox(Sizes):
    """A sandbox to make."""

    template: str = pydantic.Field("base", alias="templateID")
    timeout: Seconds = DEFAULT_TIMEOUT
    auto_pause: bool = False
    auto_pause_memory: bool = False
    auto_resume: dict[str, bool] = pydantic.Field(default_factory=dict)
    paused_retention_seconds: Annotated[int, pydantic.Field(ge=0, le=10**9)] | None = None
    # Every sandbox is secure: its commands and files always take a key.
    secure: Any = None
    allow_internet_access: bool | None = None
    network: NetworkWishes = pydantic.Field(default_factory=NetworkWishes)
    metadata: dict[str, str] = pydantic.Field(default_factory=dict)
    env_vars: dict[str, str] = pydantic.Field(default_factory=dict)

    def check(self) -> None:
        """Raise `InvalidInput` if the request asks for what is not served, or is too large."""
        self.refuse_other_fields()
        if sum(map(len, [*self.metadata, *self.metadata.values()])) > _MAX_METADATA_CHARACTERS:
            raise InvalidInput(f"metadata is over the limit of {_MAX_METADATA_CHARACTERS:,} bytes")


class SandboxChange(Sizes):
    """The fields of the requests that pause, resume, extend, fork or snapshot a sandbox."""

    timeout: Seconds = DEFAULT_TIMEOUT
    duration: Seconds = 15
    auto_pause: bool | None = None
    paused_retention_seconds: Annotated[int, pydantic.Field(ge=0, le=10**9)] | None = None
    memory: bool = False
    count: Annotated[int, pydantic.Field(ge=1, le=100)] = 1
    name: str | None = None


def refuse_memory(headers: Mapping[str, str]) -> None:
    """Raise `NotServed` for a request to keep memory, unless that is an older SDK's default."""
    version = tuple(map(int, re.findall(r"\d{1,9}", headers.get("package_version", ""))))
    if not version or version >= _ASKS_ONLY_IF_TOLD.get(headers.get("lang", ""), ()):
        raise NotServed("snapshots of memory", 'It keeps files: use the mode "filesystem".')
