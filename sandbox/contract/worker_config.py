"""A worker's configuration: its policy ceiling, its capacity and its secrets."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.sandbox.config import options, settings, userfiles
from fumehood.sandbox.config.options import MIB, duration, number, option, quoted, size, switch
from fumehood.sandbox.contract import policy
from fumehood.sandbox.contract.allowlist import Rule
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.telemetry import metrics_server
from fumehood.tools.result import InvalidInput, Json

_BRAVE = {"host": "api.search.brave.com", "header": "X-Subscription-Token", "env": "BRAVE_API_KEY"}


class Secret(NamedTuple):
    """A header that the worker adds to requests for a host."""

    rule: Rule
    header: str
    value: str
    prefix: str = ""

    def __repr__(self) -> str:
        return f"Secret({self.rule}, {self.header})"


def _bindings(value: Any, _: str) -> tuple[dict[str, str], ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, dict) for item in value):
        raise InvalidInput("write each secret as a [[secrets]] table")
    bindings = tuple(map(userfiles.normal_keys, value))
    for binding in bindings:
        options.refuse_unknown(binding, ["host", "header", "prefix", "env", "file"])
        if not all(isinstance(part, str) for part in binding.values()):
            raise InvalidInput("every key of a secret must be a string")
        if not {"host", "header"} <= binding.keys() or ("env" in binding) == ("file" in binding):
            raise InvalidInput("a secret needs host, header, and either env or file")
    return bindings


@dataclass(frozen=True)
class WorkerConfig:
    """All that `fumehood worker` is told, by its flags and its file."""

    ceiling: Policy = field(default_factory=Policy)
    unlimited: bool = False  # on the local stack the user is the operator, so there is no ceiling
    capacity: int = option(number(1, 10_000, whole=True), 256, "N", "Live sandboxes at most.")
    idle: float = option(number(0.1, 10**7), 300.0, "SECONDS", "Park a sandbox after this long.")
    warm: int = option(number(0, 100, whole=True), 4, "N", "Containers started ahead under load.")
    max_connections: int = option(
        number(1, 1000, whole=True), 64, "N", "Of a sandbox at once; more wait."
    )
    max_bytes: int = option(
        size(), 4096 * MIB, "SIZE", "Over the network, for each call.", shown="4g"
    )
    max_tmpfs: int = option(
        size(),
        Policy.disk,
        "SIZE",
        "A larger `disk` is kept on the engine's disk, and not in its memory.",
        shown="2g",
    )
    expire_runs: float | None = option(
        duration, None, "AGE", "Delete runs that ended this long ago, such as 30d.", shown="never"
    )
    metrics: str | None = option(
        metrics_server.address, None, "[HOST:]PORT", "Serve Prometheus metrics.", shown="off"
    )
    accept_data_loss: bool = option(
        switch,
        False,
        "",
        "Use a Redis that does not sync every write. When it crashes, results that were "
        "already shown are lost, and their files with them.",
    )
    secrets: tuple[Secret, ...] = option(
        _bindings, (), "TABLES", "Headers to add for a host.", in_file_only=True
    )


OPTIONS = {**options.declared(WorkerConfig), **policy.CEILING}


def read(path: Path) -> Json:
    """The keys of a worker's file, checked. Raises `InvalidInput` that names the file."""
    table = userfiles.read_toml(path)
    with userfiles.naming(path):
        return options.parse(OPTIONS, policy.relative_to(path.parent, table))


def load(path: Path | None, flags: Json, unlimited: bool = False) -> WorkerConfig:
    """The file's keys with the flags on top, and the secrets read. Raises `InvalidInput`."""
    chosen = (read(path) if path else {}) | options.parse(OPTIONS, flags)
    ceiling = Policy(**{key: chosen.pop(key) for key in policy.OPTIONS if key in chosen})
    with userfiles.naming(path) if path else contextlib.nullcontext():
        secrets = [_secret(binding, path) for binding in chosen.pop("secrets", ())]
    if settings.get("BRAVE_API_KEY"):
        secrets.append(_secret(_BRAVE, None))
    return WorkerConfig(ceiling, unlimited, secrets=tuple(secrets), **chosen)


def _secret(binding: dict[str, str], path: Path | None) -> Secret:
    if "env" in binding:
        value = os.environ.get(binding["env"], "").strip()
    else:
        folder = path.parent if path else Path()
        value = userfiles.read_text(folder / os.path.expanduser(binding["file"])).strip()
    rule, source = Rule.parse(binding["host"]), binding.get("env") or binding.get("file")
    if rule.host == "*":
        raise InvalidInput("a secret cannot be bound to every host")
    # Checked here, or an HTTP library's complaint would later quote the value.
    if not value or not re.fullmatch(r"[!-~][ -~]*", binding.get("prefix", "") + value):
        raise InvalidInput(f"the secret in {source} must be set, as one line of ASCII")
    if not re.fullmatch(r"[\w-]+", binding["header"], re.ASCII):
        raise InvalidInput(f"{quoted(binding['header'])} is not a header name")
    return Secret(rule, binding["header"], value, binding.get("prefix", ""))
