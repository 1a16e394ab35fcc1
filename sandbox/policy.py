"""What a sandbox may use, and the ceiling that a worker puts on it."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from fumehood.sandbox import options, settings
from fumehood.sandbox.allowlist import Rule, covered
from fumehood.sandbox.guest import wire
from fumehood.sandbox.options import MIB, number, option, quoted, show_size, size, words
from fumehood.tools.result import Failure, InvalidInput, Json

LIMITS = ("memory", "disk", "cpus", "pids")
_PACKAGE = r"[a-z0-9][a-z0-9._-]*(\[[a-z0-9,._-]+\])?(,?[<>=!~]=?[a-z0-9.*+!]++)*|\*"
_SAFE_RUNTIMES = (None, "runc", "runsc")


def _docker_name(value: Any, name: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(?a)\w[\w.:/@-]{0,999}", value.strip()):
        raise InvalidInput(f"{quoted(value)} is not a valid {name} name")
    return value.strip()


def _hosts(value: Any, name: str) -> tuple[str, ...]:
    return tuple(str(Rule.parse(rule)) for rule in words(value, name))


def _packages(value: Any, name: str) -> tuple[str, ...]:
    packages = sorted(word.lower().replace(" ", "") for word in words(value, name))
    for package in packages:
        if not re.fullmatch(_PACKAGE, package) or package.endswith((".whl", ".zip", ".tar.gz")):
            raise InvalidInput(
                f"{quoted(package)} is not a package name, such as numpy or numpy==2.1"
            )
    return tuple(packages)


@dataclass(frozen=True)
class Policy:
    """The image, the limits and the hosts of one sandbox, or the most that a worker grants."""

    image: str | None = option(_docker_name, None, "NAME", "Any image with python3 and bash.")
    memory: int = option(size(32 * MIB), 2048 * MIB, "SIZE", "For processes.", shown="2g")
    disk: int = option(size(MIB), 2048 * MIB, "SIZE", "For /workspace.", shown="2g")
    cpus: float = option(number(0.05, 1024), 2.0, "N", "Cores, at most the engine's.")
    pids: int = option(number(8, 1_000_000, whole=True), 512, "N", "Processes and threads.")
    allow: tuple[str, ...] = option(
        _hosts, (), "HOST[:PORT]", "A host to reach; *.example.com and * work."
    )
    runtime: str | None = option(
        _docker_name, None, "NAME", "A Docker runtime, such as runsc for gVisor."
    )
    packages: tuple[str, ...] = option(
        _packages, (), "A,B", "Python wheels to add to the image.", alias="with"
    )

    @property
    def rules(self) -> list[Rule]:
        """The allowed hosts, parsed."""
        return [Rule.parse(rule) for rule in self.allow]

    @property
    def mounts(self) -> dict[str, int]:
        """The size of each writable folder."""
        half = max(self.disk // 2, 16 * MIB)
        return {
            wire.WORKSPACE: self.disk,
            wire.HOME: half,
            "/tmp": half,
            wire.SHARED_MEMORY: max(self.disk // 8, 128 * MIB),
            wire.RUN: 32 * MIB,
        }

    @property
    def room(self) -> int:
        """The size of all that a checkpoint covers."""
        mounts = self.mounts
        return sum(mounts[folder] for folder in wire.SAVED)

    @property
    def max_files(self) -> int:
        """How many files fit there: one for each page, and 4,096 in the smallest folder."""
        return self.room // 4096 + 4096 * len(wire.SAVED)

    @property
    def total_memory(self) -> int:
        """The container's limit. Files on a tmpfs count as memory."""
        return self.memory + sum(self.mounts.values())

    def show(self, limit: str) -> str:
        """One of the `LIMITS`, as its flag would give it."""
        value = getattr(self, limit)
        return show_size(value) if limit in ("memory", "disk") else f"{value:g}"

    def grant(self, asked: Json, unlimited: bool = False) -> Policy:
        """The policy for a job under this ceiling. Raises `denied` if it asks for more."""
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
        if self.image and job.image != self.image:
            return f"the image {job.image}", f"--image {job.image}"
        if job.runtime not in ((self.runtime,) if self.runtime else _SAFE_RUNTIMES):
            return f"the runtime {job.runtime}", f"--runtime {job.runtime}"
        for package in job.packages:
            if not {"*", package, re.split(r"[^\w.-]", package)[0]} & set(self.packages):
                return f"the package {package}", f"--with '{package}'"
        return None

    def to_json(self) -> Json:
        """Every key, in the form that `parse_policy` takes."""
        return dict(vars(self))


OPTIONS = options.declared(Policy)


def parse_policy(given: Json) -> Json:
    """The policy keys that are set, in their stored form. Raises `InvalidInput`."""
    return options.parse(OPTIONS, given)


def with_default_image(asked: Json) -> Json:
    """The policy keys for a new sandbox, whose image is FUMEHOOD_IMAGE unless they name one."""
    return {"image": image, **asked} if (image := settings.get("FUMEHOOD_IMAGE")) else asked
