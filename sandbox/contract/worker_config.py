"""A worker's configuration: its policy ceiling, its capacity and its secrets."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from fumehood.sandbox.config import settings, userfiles
from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import (
    MIB,
    duration,
    number,
    quoted,
    refuse_unknown,
    size,
    switch,
    words,
)
from fumehood.sandbox.contract import policy
from fumehood.sandbox.contract.allowlist import Rule
from fumehood.sandbox.contract.policy import DEFAULT_DISK, Ceiling
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT, parse_tenant
from fumehood.sandbox.telemetry import metrics_server
from fumehood.tools.result import InvalidInput, Json

DEFAULT_MAX_BYTES = 4096 * MIB
# A worker that has the key for Brave's search acts as if its file had this [[secrets]] table.
_BRAVE_BINDING = {
    "host": "api.search.brave.com",
    "header": "X-Subscription-Token",
    "env": "BRAVE_API_KEY",
}


class Secret(NamedTuple):
    """A header that the worker adds to requests for a host."""

    rule: Rule
    header: str
    value: str
    # This text, such as "Bearer ", goes before the value in the header.
    prefix: str = ""
    # Only this tenant's sandboxes get the secret.
    tenant: str = DEFAULT_TENANT

    def __repr__(self) -> str:
        """Show the secret without its value."""
        return f"Secret({self.rule}, {self.header})"


def _parse_bindings(value: Any, _: str) -> tuple[dict[str, str], ...]:
    """Check and return the [[secrets]] tables of a worker's file. Raises `InvalidInput`.

    Each table binds a secret to a host. The secrets themselves are not read.
    """
    if not isinstance(value, list | tuple) or not all(isinstance(item, dict) for item in value):
        raise InvalidInput("write each secret as a [[secrets]] table")
    bindings = tuple(map(userfiles.normal_keys, value))
    for binding in bindings:
        refuse_unknown(binding, ["host", "header", "prefix", "env", "file", "tenant"])
        if not all(isinstance(part, str) for part in binding.values()):
            raise InvalidInput("every key of a secret must be a string")
        has_one_source = ("env" in binding) != ("file" in binding)
        if "host" not in binding or "header" not in binding or not has_one_source:
            raise InvalidInput("a secret needs host, header, and either env or file")
    return bindings


def _parse_tenants(value: Any, name: str) -> tuple[str, ...]:
    """Return the names of one or several tenants. Raises `InvalidInput`."""
    return tuple(parse_tenant(tenant, name) for tenant in words(value, name))


class MetricsOptions(Options):
    """Where a worker or an orchestrator serves its metrics."""

    metrics: Annotated[
        str | None,
        Option(metrics_server.address, "[HOST:]PORT", "Serve Prometheus metrics.", "off"),
    ] = None


class OrchestratorOptions(MetricsOptions):
    """All that `fumehood orchestrator` is told."""

    capacity: Annotated[int, Option(number(1, 10_000, whole=True), "N", "Runs at once.")] = 64


class WorkerOptions(MetricsOptions, Ceiling):
    """All that `fumehood worker` is told, by its flags and its file."""

    capacity: Annotated[
        int, Option(number(1, 10_000, whole=True), "N", "Live sandboxes at most.")
    ] = 256
    tenants: Annotated[
        tuple[str, ...],
        Option(_parse_tenants, "NAME", "Serve only this tenant.", "all", alias="tenant"),
    ] = ()
    idle: Annotated[
        float, Option(number(0.1, 10**7), "SECONDS", "Park a sandbox after this long.")
    ] = 300.0
    warm: Annotated[
        int,
        Option(number(0, 1000, whole=True), "N", "Containers started ahead under load, at most."),
    ] = 32
    max_copy: Annotated[
        int,
        Option(
            size(), "SIZE", "A fork copies a folder up to this size, and shares a larger.", "4m"
        ),
    ] = 4 * MIB
    patience: Annotated[
        float,
        Option(
            number(0, 60),
            "SECONDS",
            "Leave a sandbox this long to a worker that has room, and its shared files or image.",
        ),
    ] = 0.3
    max_connections: Annotated[
        int, Option(number(1, 1000, whole=True), "N", "Of a sandbox at once; more wait.")
    ] = 64
    max_bytes: Annotated[int, Option(size(), "SIZE", "Over the network, for each call.", "4g")] = (
        DEFAULT_MAX_BYTES
    )
    max_tmpfs: Annotated[
        int,
        Option(
            size(),
            "SIZE",
            "A larger `disk` is kept on the engine's disk, and not in its memory.",
            "2g",
        ),
    ] = DEFAULT_DISK
    cache_size: Annotated[
        int,
        Option(size(), "SIZE", "Keep this much of cached set-ups, and as much of images.", "10g"),
    ] = 10 * 1024 * MIB
    expire_runs: Annotated[
        float | None,
        Option(duration, "AGE", "Delete runs that ended this long ago, such as 30d.", "never"),
    ] = None
    store_history: Annotated[
        float | None,
        Option(
            duration,
            "AGE",
            "Move a run's history from Redis to the store this long after its end.",
            "1h, or 7d on the local stack",
        ),
    ] = None
    lease: Annotated[
        float | None,
        Option(
            number(1, 600),
            "SECONDS",
            "For the whole stack: how long a silent process keeps its sandboxes and runs.",
            "as last set, or 4",
        ),
    ] = None
    accept_data_loss: Annotated[
        bool,
        Option(
            switch,
            "",
            "Use a Redis that does not sync every write. When it crashes, results that were "
            "already shown are lost, and their files with them.",
        ),
    ] = False
    secrets: Annotated[
        tuple[dict[str, str], ...],
        Option(_parse_bindings, "TABLES", "Headers to add for a host.", in_file_only=True),
    ] = ()


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """A worker's options, with the secrets that they name."""

    options: WorkerOptions
    secrets: tuple[Secret, ...]
    # On the local stack the user is the operator, so no ceiling applies.
    unlimited: bool

    @property
    def history_seconds(self) -> float:
        """Return how long an ended run's history stays in Redis.

        On the local stack that is long, since reading it back would start the worker and Docker.
        """
        return self.options.store_history or (7 * 86400 if self.unlimited else 3600)


def read(path: Path) -> WorkerOptions:
    """Return the options in a worker's TOML file. Raises `InvalidInput` that names the file."""
    table = userfiles.read_toml(path)
    with userfiles.naming(path):
        return WorkerOptions.load(policy.with_paths_from(path.parent, table))


def load(path: Path | None, flags: Json, unlimited: bool = False) -> WorkerConfig:
    """Return a worker's configuration: its TOML file, if any, overridden by its flags.

    The secrets are read too. With `unlimited`, no ceiling applies. Raises `InvalidInput`.
    """
    from_file = read(path) if path else WorkerOptions()
    options = from_file.replace(**WorkerOptions.load(flags).given())
    folder = path.parent if path else Path()
    with userfiles.naming(path) if path else contextlib.nullcontext():
        secrets = [_read_secret(binding, folder) for binding in options.secrets]
    if settings.get("BRAVE_API_KEY"):
        secrets.append(_read_secret(_BRAVE_BINDING, folder))
    return WorkerConfig(options, tuple(secrets), unlimited)


def _read_secret(binding: dict[str, str], folder: Path) -> Secret:
    """Read the secret that a [[secrets]] table names, from a variable or from a file.

    A file's relative path is joined onto `folder`. Raises `InvalidInput`.
    """
    if "env" in binding:
        source = binding["env"]
        value = os.environ.get(source, "").strip()
    else:
        source = binding["file"]
        value = userfiles.read_text(folder / os.path.expanduser(source)).strip()
    rule = Rule.parse(binding["host"])
    if rule.host == "*":
        raise InvalidInput("a secret cannot be bound to every host")
    prefix = binding.get("prefix", "")
    # The value is checked here, or an HTTP library's complaint would later quote it.
    if not value or not re.fullmatch(r"[!-~][ -~]*", prefix + value):
        raise InvalidInput(f"the secret in {source} must be set, as one line of ASCII")
    if not re.fullmatch(r"[\w-]+", binding["header"], re.ASCII):
        raise InvalidInput(f"{quoted(binding['header'])} is not a header name")
    tenant = parse_tenant(binding.get("tenant", DEFAULT_TENANT))
    return Secret(rule, binding["header"], value, prefix, tenant)
