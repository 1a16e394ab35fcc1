"""A worker's configuration: its policy ceiling, its capacity and its secrets."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.sandbox import policy, settings
from fumehood.sandbox.gate import Egress, Secret
from fumehood.sandbox.hosts import Rule
from fumehood.sandbox.policy import Policy, parse_number, parse_policy, parse_size
from fumehood.tools.result import InvalidInput, Json

_OWN_KEYS = ["capacity", "idle", "warm", "max_connections", "max_bytes", "metrics", "secrets"]
_BRAVE = {"host": "api.search.brave.com", "header": "X-Subscription-Token", "env": "BRAVE_API_KEY"}


@dataclass(frozen=True)
class WorkerConfig:
    ceiling: Policy = field(default_factory=Policy)
    unlimited: bool = False  # on the local stack the user is the operator, so there is no ceiling
    capacity: int = 256
    idle: float = 300.0
    warm: int = 4
    metrics: str | None = None
    egress: Egress = field(default_factory=Egress)


def load(path: Path | None, flags: Json, unlimited: bool = False) -> WorkerConfig:
    table = settings.read_toml(path) if path else {}
    table |= {key: value for key, value in flags.items() if value not in (None, ())}
    settings.refuse_unknown(table, [*policy.KEYS, *_OWN_KEYS])
    own = {key: table.pop(key) for key in _OWN_KEYS if key in table}
    ceiling = Policy(**parse_policy(table))
    bindings = secret_bindings(own) + ([_BRAVE] if settings.get("BRAVE_API_KEY") else [])
    egress = Egress(
        ceiling.rules,
        [_secret(binding, path) for binding in bindings],
        parse_number(
            own.get("max_connections", Egress.max_connections), "max_connections", 1, 1000, True
        ),
        parse_size(own.get("max_bytes", Egress.max_bytes), "max_bytes"),
    )
    return WorkerConfig(
        ceiling,
        unlimited,
        parse_number(own.get("capacity", WorkerConfig.capacity), "capacity", 1, 10_000, True),
        parse_number(own.get("idle", WorkerConfig.idle), "idle", 0.1, 10**7),
        parse_number(own.get("warm", WorkerConfig.warm), "warm", 0, 100, True),
        str(own["metrics"]) if "metrics" in own else None,
        egress,
    )


def secret_bindings(table: Json) -> list[Json]:
    bindings = table.get("secrets", [])
    if not isinstance(bindings, list) or not all(isinstance(item, dict) for item in bindings):
        raise InvalidInput("write each secret as a [[secrets]] table")
    return [{key: str(v) for key, v in settings.normal_keys(item).items()} for item in bindings]


def _secret(binding: Json, path: Path | None) -> Secret:
    settings.refuse_unknown(binding, ["host", "header", "prefix", "env", "file"])
    if not {"host", "header"} <= binding.keys() or ("env" in binding) == ("file" in binding):
        raise InvalidInput("a secret needs host, header, and either env or file")
    if "env" in binding:
        value = os.environ.get(binding["env"], "").strip()
    else:
        folder = path.parent if path else Path()
        value = settings.read_text(folder / Path(binding["file"]).expanduser()).strip()
    rule, source = Rule.parse(binding["host"]), binding.get("env") or binding["file"]
    if rule.host == "*":
        raise InvalidInput("a secret cannot be bound to every host")
    # Checked here, or an HTTP library's complaint would later quote the value.
    if not value or not re.fullmatch(r"[!-~][ -~]*", binding.get("prefix", "") + value):
        raise InvalidInput(f"the secret in {source} must be set, as one line of ASCII")
    if not re.fullmatch(r"[\w-]+", binding["header"], re.ASCII):
        raise InvalidInput(f"{binding['header']!r} is not a header name")
    return Secret(rule, binding["header"], value, binding.get("prefix", ""))
