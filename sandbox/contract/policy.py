"""What a sandbox may use, and the ceiling that a worker puts on it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fumehood.sandbox.config import options, settings
from fumehood.sandbox.config.options import (
    MIB,
    number,
    option,
    quoted,
    show_size,
    size,
    strings,
    switch,
    words,
)
from fumehood.sandbox.contract import requirements
from fumehood.sandbox.contract.allowlist import Rule, covered
from fumehood.sandbox.contract.layout import parse_workdir
from fumehood.tools.result import Failure, InvalidInput, Json

LIMITS = ("memory", "disk", "cpus", "pids")
_MAX_ENV = 30_000
_SAFE_RUNTIMES = (None, "runc", "runsc")


def _docker_name(value: Any, name: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(?a)\w[\w.:/@-]{0,999}", value.strip()):
        raise InvalidInput(f"{quoted(value)} is not a valid {name} name")
    return value.strip()


def _hosts(value: Any, name: str) -> tuple[str, ...]:
    return tuple(str(Rule.parse(rule)) for rule in words(value, name))


def _variables(value: Any, name: str) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        if not all(isinstance(part, str) for pair in value.items() for part in pair):
            raise InvalidInput(f"{name} must map names to strings")
        value = [f"{key}={text}" for key, text in value.items()]
    pairs = strings(value, name)
    for pair in pairs:
        if not re.match(r"(?a)[A-Za-z_]\w*=", pair):
            raise InvalidInput(
                f"write {name} as NAME=VALUE, not {quoted(pair)}; nothing is taken from your "
                "environment"
            )
    if sum(map(len, pairs)) > _MAX_ENV:
        raise InvalidInput(f"{name} is over the limit of {_MAX_ENV:,} characters")
    return tuple({pair.partition("=")[0]: pair for pair in pairs}.values())


def _command(value: Any, name: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InvalidInput(f"{name} must be a command, not {quoted(value)}")
    return value.strip().replace("\r\n", "\n")


@dataclass(frozen=True)
class Policy:
    """The image, the limits and the hosts of one sandbox, or the most that a worker grants."""

    image: str | None = option(_docker_name, None, "NAME", "Any Linux image.")
    memory: int = option(size(32 * MIB), 2048 * MIB, "SIZE", "For processes.", shown="2g")
    disk: int = option(size(MIB), 2048 * MIB, "SIZE", "For the workspace.", shown="2g")
    cpus: float = option(number(0.05, 1024), 2.0, "N", "Cores, at most the engine's.")
    pids: int = option(number(8, 1_000_000, whole=True), 512, "N", "Processes and threads.")
    allow: tuple[str, ...] = option(
        _hosts, (), "HOST[:PORT]", "A host to reach; *.example.com and * work."
    )
    runtime: str | None = option(
        _docker_name, None, "NAME", "A Docker runtime, such as runsc for gVisor."
    )
    packages: tuple[str, ...] = option(
        requirements.parse, (), "A,B|FILE.txt", "Python wheels to add to the image.", alias="with"
    )
    workdir: str | None = option(
        parse_workdir,
        None,
        "PATH",
        "The workspace. What the image has there is its first content.",
        shown="/workspace, or with --root the image's WORKDIR",
    )
    root: bool = option(switch, False, "", "Be root inside, with a writable system that is saved.")
    env: tuple[str, ...] = option(_variables, (), "NAME=VALUE", "A variable for every command.")
    setup: str | None = option(
        _command, None, "COMMAND", "Run once as root, with a network, before all else; cached."
    )
    setup_allow: tuple[str, ...] = option(
        _hosts,
        (),
        "HOST[:PORT]",
        "A host that the set-up may reach.",
        shown="every public one",
        may_be_empty=True,
    )

    @property
    def rules(self) -> list[Rule]:
        """The allowed hosts, parsed."""
        return [Rule.parse(rule) for rule in self.allow]

    @property
    def room(self) -> int:
        """About the size of all that a checkpoint covers."""
        return max(self.disk, 32 * MIB) * (4 if self.root else 3)

    @property
    def max_files(self) -> int:
        """How many files fit there, one for each page, and with `root` those of the image."""
        return self.room // 4096 + 3_000_000 * self.root

    @property
    def variables(self) -> dict[str, str]:
        """`env`, by name."""
        return {name: value for name, _, value in (pair.partition("=") for pair in self.env)}

    def show(self, limit: str) -> str:
        """One of the `LIMITS`, as its flag would give it."""
        value = getattr(self, limit)
        return show_size(value) if limit in ("memory", "disk") else f"{value:g}"

    def grant(self, asked: Json, unlimited: bool = False) -> Policy:
        """The policy for a job under this ceiling. Raises `denied` if it asks for more."""
        if any(map(requirements.is_file, requirements.given(_packages_in(asked), "with"))):
            raise InvalidInput("a worker reads no requirements file for a job")
        start = {limit: min(OPTIONS[limit].default, getattr(self, limit)) for limit in LIMITS}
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
        for limit in LIMITS:
            if getattr(job, limit) > getattr(self, limit):
                wish = f"{limit} {job.show(limit)} (at most {self.show(limit)})"
                return wish, f"--{limit} {job.show(limit)}"
        for rule in job.rules:
            if not covered(rule, self.rules):
                return f"the host {rule}", f"--allow '{rule}'"
        if job.root and not self.root:
            return "root", "--root"
        if self.image and job.image != self.image:
            return f"the image {job.image}", f"--image {job.image}"
        if job.runtime not in ((self.runtime,) if self.runtime else _SAFE_RUNTIMES):
            return f"the runtime {job.runtime}", f"--runtime {job.runtime}"
        allowed = set(map(requirements.short, self.packages))
        for package in map(requirements.short, job.packages):
            if not {"*", package, re.split(r"[^\w.-]", package)[0]} & allowed:
                return f"the package {package}", f"--with '{package}'"
        return None

    def to_json(self) -> Json:
        """Every key, in the form that `parse_policy` takes."""
        return dict(vars(self))


OPTIONS = options.declared(Policy)
# A worker has no say in the rest.
CEILING = {
    name: OPTIONS[name] for name in ("image", *LIMITS, "allow", "runtime", "packages", "root")
}


def parse_policy(given: Json) -> Json:
    """The policy keys that are set, in their stored form. Raises `InvalidInput`."""
    return options.parse(OPTIONS, given)


def _packages_in(keys: Json) -> Any:
    return keys.get("packages") or keys.get("with") or ()


def relative_to(folder: Path, keys: Json) -> Json:
    """The keys of a file in `folder`, with the paths of requirements files made to start there."""
    given = requirements.given(_packages_in(keys), "with")
    paths = [str(folder / os.path.expanduser(w)) if requirements.is_file(w) else w for w in given]
    return keys | {name: paths for name in ("packages", "with") if keys.get(name)}


def with_default_image(asked: Json) -> Json:
    """The policy keys for a new sandbox, whose image is FUMEHOOD_IMAGE unless they name one."""
    return {"image": image, **asked} if (image := settings.get("FUMEHOOD_IMAGE")) else asked


def described(keys: Json) -> str:
    """Policy keys in words. The values of variables are left out."""

    def value(name: str) -> str:
        if name in LIMITS:
            return Policy(**keys).show(name)
        if isinstance(found := keys[name], bool | str):
            return str(found).lower() if isinstance(found, bool) else found
        if name == "packages":
            found = map(requirements.short, found)
        return ", ".join(i.partition("=")[0] if name == "env" else i for i in found) or "none"

    return "; ".join(f"{OPTIONS[name].alias or name} {value(name)}" for name in keys)
