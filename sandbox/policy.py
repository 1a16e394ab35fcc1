"""What a sandbox may use, and the ceiling that a worker puts on it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, fields, replace
from typing import Any

from fumehood.sandbox import settings
from fumehood.sandbox.guest import wire
from fumehood.sandbox.hosts import Rule, covered
from fumehood.tools.result import Failure, InvalidInput, Json

MIB = 1024 * 1024
_UNITS = {"": 1, "k": 1024, "m": MIB, "g": 1024 * MIB, "t": MIB * MIB}
_LIMITS = ("memory", "disk", "cpus", "pids")
_PACKAGE = re.compile(r"[a-z0-9][a-z0-9._-]*(\[[a-z0-9,._-]+\])?(,?[<>=!~]=?[a-z0-9.*+!]+)*|\*")
_SAFE_RUNTIMES = (None, "runc", "runsc")


def parse_size(value: Any, name: str, least: int = 0) -> int:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not parts:
        raise InvalidInput(f"{name} must be a size such as 512m or 2g, not {value!r}")
    size = int(float(parts[1]) * _UNITS[parts[2] or ""])
    if size < least:
        raise InvalidInput(f"{name} must be at least {show_size(least)}, not {value!r}")
    return size


def show_size(size: float) -> str:
    unit = next((unit for unit in "tgmk" if size >= _UNITS[unit]), "")
    return f"{round(size / _UNITS[unit], 1):g}{unit or 'b'}"


def parse_number(value: Any, name: str, least: float, most: float, whole: bool = False) -> Any:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = float("nan")
    if isinstance(value, bool) or not least <= number <= most or (whole and number % 1):
        kind = "a whole number" if whole else "a number"
        raise InvalidInput(f"{name} must be {kind} from {least:,} to {most:,}, not {value!r}")
    return int(number) if whole else number


def parse_list(value: Any, name: str) -> list[str]:
    """Words from a list or a comma-separated string. Commas within a requirement stay."""
    items = value if isinstance(value, list | tuple) else [value]
    items = [str(item) if isinstance(item, os.PathLike) else item for item in items]
    if not all(isinstance(item, str) for item in items):
        raise InvalidInput(f"{name} must be a list of strings, not {value!r}")
    words = (w for item in items for w in re.split(r",(?![^\[]*\]|\s*[<>=!~])", item))
    return list(dict.fromkeys(word.strip() for word in words if word.strip()))


def _name(value: Any, name: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.:/@-]*", value.strip(), re.ASCII):
        raise InvalidInput(f"{value!r} is not a valid {name} name")
    return value.strip()


def _packages(value: Any) -> tuple[str, ...]:
    packages = sorted(word.lower().replace(" ", "") for word in parse_list(value, "with"))
    for package in packages:
        if not _PACKAGE.fullmatch(package) or package.endswith((".whl", ".zip", ".tar.gz")):
            raise InvalidInput(f"{package!r} is not a package name, such as numpy or numpy==2.1")
    return tuple(packages)


_PARSERS: dict[str, Any] = {
    "image": lambda value: _name(value, "image"),
    "memory": lambda value: parse_size(value, "memory", 32 * MIB),
    "disk": lambda value: parse_size(value, "disk", MIB),
    "cpus": lambda value: parse_number(value, "cpus", 0.05, 1024),
    "pids": lambda value: parse_number(value, "pids", 8, 1_000_000, whole=True),
    "allow": lambda value: tuple(str(Rule.parse(rule)) for rule in parse_list(value, "allow")),
    "runtime": lambda value: _name(value, "runtime"),
    "packages": _packages,
}
KEYS = [*_PARSERS, "with"]


def parse_policy(given: Json) -> Json:
    """The keys that are set, checked and in their stored form. `with` is `packages`."""
    settings.refuse_unknown(given, KEYS)
    named = {key.replace("with", "packages"): v for key, v in given.items() if v is not None}
    return {key: _PARSERS[key](value) for key, value in named.items()}


def layered(base: Json, layer: Json) -> Json:
    """Options on top of others. One that is unset changes nothing, and lists add up."""
    layer = {"packages" if k == "with" else k: v for k, v in layer.items() if v not in (None, ())}
    both = [
        key for key in ("tools", "allow", "approve", "packages") if key in base and key in layer
    ]
    return (
        base
        | layer
        | {key: parse_list(base[key], key) + parse_list(layer[key], key) for key in both}
    )


@dataclass(frozen=True)
class Policy:
    image: str | None = None
    memory: int = 2048 * MIB
    disk: int = 2048 * MIB
    cpus: float = 2.0
    pids: int = 512
    allow: tuple[str, ...] = ()
    runtime: str | None = None
    packages: tuple[str, ...] = ()

    @property
    def rules(self) -> list[Rule]:
        return [Rule.parse(rule) for rule in self.allow]

    @property
    def mounts(self) -> dict[str, int]:
        side = max(self.disk // 2, 16 * MIB)
        return {
            wire.WORKSPACE: self.disk,
            wire.HOME: side,
            "/tmp": side,
            "/dev/shm": max(self.disk // 8, 128 * MIB),
            wire.RUN: 32 * MIB,
        }

    @property
    def total_memory(self) -> int:
        """Files on a tmpfs count as memory."""
        return self.memory + sum(self.mounts.values())

    def show(self, limit: str) -> str:
        value = getattr(self, limit)
        return show_size(value) if limit in ("memory", "disk") else f"{value:g}"

    def grant(self, asked: Json, unlimited: bool = False) -> Policy:
        """The policy for a job under this ceiling. Raises `denied` if it asks for more."""
        defaults = Policy()
        start = {limit: min(getattr(defaults, limit), getattr(self, limit)) for limit in _LIMITS}
        base = Policy(image=self.image, runtime=self.runtime, **start)
        policy = replace(base, **parse_policy(asked))
        if not unlimited and (excess := self._excess(policy)):
            wish, flag = excess
            raise Failure(
                f"The worker's policy does not allow {wish}. Its operator can allow it with "
                f"`fumehood worker {flag}`.",
                "denied",
            )
        return policy

    def _excess(self, job: Policy) -> tuple[str, str] | None:
        for limit in _LIMITS:
            if getattr(job, limit) > getattr(self, limit):
                wish = f"{limit} {job.show(limit)} (at most {self.show(limit)})"
                return wish, f"--{limit} {job.show(limit)}"
        for rule in job.rules:
            if not covered(rule, self.rules):
                return f"the host {rule}", f"--allow '{rule}'"
        if self.image and job.image != self.image:
            return f"the image {job.image}", f"--image {job.image}"
        if job.runtime not in ((self.runtime,) if self.runtime else _SAFE_RUNTIMES):
            return f"the runtime {job.runtime}", f"--runtime {job.runtime}"
        for package in job.packages:
            if not {"*", package, re.split(r"[^\w.-]", package)[0]} & set(self.packages):
                return f"the package {package}", f"--with '{package}'"
        return None

    def to_json(self) -> Json:
        return {field.name: getattr(self, field.name) for field in fields(self)}
