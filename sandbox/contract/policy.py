"""What a sandbox may use, and the ceiling that a worker puts on it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from fumehood.sandbox.config import settings
from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import (
    MIB,
    command,
    number,
    quoted,
    show_size,
    size,
    switch,
    words,
)
from fumehood.sandbox.contract import requirements
from fumehood.sandbox.contract.allowlist import Rule, covered
from fumehood.sandbox.contract.layout import parse_workdir
from fumehood.sandbox.contract.services import ServiceSpec, parse_services
from fumehood.sandbox.contract.variables import parse_sandbox_variables, parse_variables
from fumehood.tools.result import Failure, InvalidInput, Json, NeedsRoot

LIMITS = ("memory", "disk", "cpus", "pids")
DEFAULT_MEMORY = 2048 * MIB
DEFAULT_DISK = 2048 * MIB
# A ceiling that names no runtime allows these. None is the engine's default.
_SAFE_RUNTIMES = (None, "runc", "runsc")
_PAGE_SIZE = 4096
# A checkpoint of a sandbox with root may hold this many more files, for its system.
_MAX_IMAGE_FILES = 3_000_000
_MAX_SETUP_STEPS = 32


def _parse_docker_name(value: Any, name: str) -> str:
    """Return the name of an image or a runtime. Raises `InvalidInput`."""
    if not isinstance(value, str) or not re.fullmatch(r"(?a)\w[\w.:/@-]{0,999}", value.strip()):
        raise InvalidInput(f"{quoted(value)} is not a valid {name} name")
    return value.strip()


def _parse_hosts(value: Any, name: str) -> tuple[str, ...]:
    """Return allow-list rules, each in its one spelling. Raises `InvalidInput`."""
    return tuple(dict.fromkeys(str(Rule.parse(rule)) for rule in words(value, name)))


def _parse_steps(value: Any, name: str) -> tuple[str, ...]:
    """Return a set-up's commands, given one or a list of them. Raises `InvalidInput`."""
    steps = value if isinstance(value, list | tuple) else [value]
    if len(steps) > _MAX_SETUP_STEPS:
        raise InvalidInput(f"{name} is over the limit of {_MAX_SETUP_STEPS} steps")
    return tuple(command(step, name) for step in steps)


Hosts = Annotated[
    tuple[str, ...],
    Option(_parse_hosts, "HOST[:PORT]", "A host to reach; *.example.com and * work."),
]


class Grants(Options):
    """The part of a policy that a worker's operator can limit."""

    image: Annotated[str | None, Option(_parse_docker_name, "NAME", "Any Linux image.")] = None
    memory: Annotated[int, Option(size(32 * MIB), "SIZE", "For processes.", "2g")] = DEFAULT_MEMORY
    disk: Annotated[int, Option(size(MIB), "SIZE", "For the workspace.", "2g")] = DEFAULT_DISK
    cpus: Annotated[float, Option(number(0.05, 1024), "N", "Cores, at most the engine's.")] = 2.0
    pids: Annotated[
        int, Option(number(8, 1_000_000, whole=True), "N", "Processes and threads.")
    ] = 512
    allow: Hosts = ()
    runtime: Annotated[
        str | None,
        Option(_parse_docker_name, "NAME", "A Docker runtime, such as runsc for gVisor."),
    ] = None
    packages: Annotated[
        tuple[str, ...],
        Option(
            requirements.parse,
            "A,B|FILE.txt",
            "Python wheels to add to the image.",
            alias="with",
            read_files=requirements.read_files,
        ),
    ] = ()
    root: Annotated[
        bool, Option(switch, "", "Be root inside, with a writable system that is saved.")
    ] = False

    @property
    def rules(self) -> list[Rule]:
        """Return the allowed hosts, parsed."""
        return [Rule.parse(rule) for rule in self.allow]

    def show(self, limit: str) -> str:
        """Return one of the `LIMITS` as its flag would give it, such as 2g."""
        value = getattr(self, limit)
        return show_size(value) if limit in ("memory", "disk") else f"{value:g}"


class Policy(Grants):
    """The image, the limits and the hosts of one sandbox.

    Only the options that were given are stored, since a worker fills in the rest.
    """

    workdir: Annotated[
        str | None,
        Option(
            parse_workdir,
            "PATH",
            "The workspace. What the image has there is its first content.",
            "/workspace, or with --root the image's WORKDIR",
        ),
    ] = None
    env: Annotated[
        tuple[str, ...],
        Option(
            parse_sandbox_variables,
            "NAME=VALUE",
            "A variable for every command.",
            keyword_type="Strings | Mapping[str, str]",
        ),
    ] = ()
    setup: Annotated[
        tuple[str, ...],
        Option(
            _parse_steps,
            "COMMAND",
            "A step to run as root, with a network, before all else. Each is cached.",
            replaces=True,
        ),
    ] = ()
    setup_allow: Annotated[
        tuple[str, ...],
        Option(
            _parse_hosts, "HOST[:PORT]", "A host that the set-up may reach.", "every public one"
        ),
    ] = ()
    services: Annotated[
        tuple[ServiceSpec, ...],
        Option(
            parse_services,
            "NAME=COMMAND",
            "A program to keep running, such as a database.",
            alias="service",
            keyword_type="Strings | Mapping[str, str | Mapping[str, object]]",
        ),
    ] = ()
    entrypoint: Annotated[bool, Option(switch, "", "Run the image's ENTRYPOINT, as a service.")] = (
        False
    )
    # If true, the user did not name the hosts in `allow`, so the worker lends the sandbox neither
    # its secrets nor its private addresses. The service sets this for a set-up.
    public_hosts_only: bool = False
    # So many of the set-up's first steps install a program. They run before the inputs go in.
    install_steps: pydantic.NonNegativeInt = 0
    # If the image has an account of this name, commands run as that in place of the image's USER.
    # /workspace is then writable too. The service sets this for E2B's API.
    account: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_stored_lack_of_setup(cls, fields: Any) -> Any:
        """Take a set-up of null, as release 0.2.0 stored it, for one with no steps."""
        is_null = isinstance(fields, dict) and fields.get("setup", ()) is None
        return fields | {"setup": ()} if is_null else fields

    @pydantic.model_serializer(mode="wrap")
    def _dump_given_fields(self, dump_all: Callable[[Self], Json]) -> Json:
        """Serialise only the fields that were given, wherever a policy is a part of a model."""
        fields = dump_all(self)
        return {name: value for name, value in fields.items() if name in self.model_fields_set}

    def with_every_option(self) -> Self:
        """Return the same policy with its defaults spelled out, so that they are stored too."""
        return self.replace(**{name: getattr(self, name) for name in self.fields()})

    def with_default_image(self) -> Self:
        """Return the policy for a new sandbox, whose image is FUMEHOOD_IMAGE unless it has one."""
        default = settings.get("FUMEHOOD_IMAGE")
        if self.image or not default:
            return self
        return self.parse(self.given() | {"image": default})

    def check_may_act_as(self, user: str | None) -> None:
        """Raise `NeedsRoot` if a request names a user, and this policy has no root."""
        if user is not None and not self.root:
            raise NeedsRoot

    def check_services(self) -> None:
        """Raise `NeedsRoot` if a service names a user, and this policy has no root."""
        for service in self.services:
            self.check_may_act_as(service.user)

    @property
    def room(self) -> int:
        """Return about how many bytes fit in all the folders that a checkpoint covers."""
        # The workspace counts as one disk, the other folders as two, and root's system as one.
        disks = 4 if self.root else 3
        return max(self.disk, 32 * MIB) * disks

    @property
    def max_files(self) -> int:
        """Return how many files a checkpoint may hold: one for each page, and root's system."""
        of_the_image = _MAX_IMAGE_FILES if self.root else 0
        return self.room // _PAGE_SIZE + of_the_image

    @property
    def variables(self) -> dict[str, str]:
        """Return `env` as a mapping from names to values."""
        return parse_variables(self.env, "env")

    def in_words(self) -> dict[str, str]:
        """Return each given option in words, by its key. The values of variables are left out."""
        fields = self.fields()
        names = [name for name in self.given() if name in fields]
        return {fields[name].key: self._show_option(name) for name in names}

    def describe(self) -> str:
        """Return the given options as one line, such as "memory 4g; allow example.com"."""
        return "; ".join(f"{key} {value}" for key, value in self.in_words().items())

    def _show_option(self, name: str) -> str:
        """Return the value of the option called `name` in words, or "none" if it is empty."""
        value = getattr(self, name)
        if name in LIMITS:
            return self.show(name)
        if isinstance(value, str):
            return value
        if isinstance(value, bool):
            return str(value).lower()
        if name == "packages":
            value = map(requirements.short, value)
        elif name == "env":
            value = self.variables
        elif name == "services":
            value = [service.name for service in self.services]
        return ", ".join(value or ()) or "none"


class Ceiling(Grants):
    """The most that a worker grants to a sandbox."""

    def grant(self, asked: Policy, unlimited: bool = False) -> Policy:
        """Return the whole policy of a sandbox, with defaults that fit below this ceiling.

        Raises a `denied` failure if `asked` is above the ceiling, unless `unlimited` is set.
        """
        limits = {name: min(Policy.fields()[name].default, getattr(self, name)) for name in LIMITS}
        defaults = Policy().replace(image=self.image, runtime=self.runtime, **limits)
        named = {name: value for name, value in asked.given().items() if value is not None}
        policy = defaults.replace(**named).with_every_option()
        if unlimited:
            return policy
        if excess := self._find_excess(policy):
            raise self.refusal(*excess)
        return policy

    def refusal(self, wish: str, flag: str) -> Failure:
        """Return the failure that refuses a `wish`, which the operator's `flag` would allow."""
        return Failure(
            f"The worker's policy does not allow {wish}. Its operator can allow it with "
            f"`fumehood worker {flag}`.",
            "denied",
        )

    def _find_excess(self, policy: Policy) -> tuple[str, str] | None:
        """Find the first thing in a policy that is above this ceiling, or None if nothing is.

        Return that thing in words, and the worker's flag that would allow it.
        """
        for limit in LIMITS:
            if getattr(policy, limit) > getattr(self, limit):
                wish = f"{limit} {policy.show(limit)} (at most {self.show(limit)})"
                return wish, f"--{limit} {policy.show(limit)}"
        for rule in policy.rules:
            if not covered(rule, self.rules):
                return f"the host {rule}", f"--allow '{rule}'"
        if policy.root and not self.root:
            return "root", "--root"
        if self.image and policy.image != self.image:
            return f"the image {policy.image}", f"--image {policy.image}"
        runtimes = (self.runtime,) if self.runtime else _SAFE_RUNTIMES
        if policy.runtime not in runtimes:
            return f"the runtime {policy.runtime}", f"--runtime {policy.runtime}"
        allowed = set(map(requirements.short, self.packages))
        for package in map(requirements.short, policy.packages):
            bare_name = re.split(r"[^\w.-]", package)[0]
            if allowed.isdisjoint({"*", package, bare_name}):
                return f"the package {package}", f"--with '{package}'"
        return None


def with_paths_from(folder: Path, keys: Json) -> Json:
    """Return a TOML file's keys, with the paths of requirements files joined onto `folder`."""
    joined = dict(keys)
    for key in ("packages", "with"):
        if keys.get(key):
            joined[key] = [
                str(folder / os.path.expanduser(word)) if requirements.is_file(word) else word
                for word in requirements.split(keys[key], "with")
            ]
    return joined
