"""Runs the steps of an E2B template in a sandbox, as a set-up is run, and publishes the result."""

import contextlib
import logging
import posixpath
import re
import shlex
import tempfile
import threading
import time
from typing import IO, Annotated, Any, Literal

import pydantic

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.accounts import TokenInfo
from fumehood.orchestrator.api.http.connection_to_service import repeating
from fumehood.orchestrator.server.e2b import lifetimes, templates
from fumehood.orchestrator.server.e2b.e2b_doors import E2bBody
from fumehood.orchestrator.server.e2b.refusals import NotServed
from fumehood.orchestrator.server.e2b.templates import Template
from fumehood.orchestrator.service import setups
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.service import Service
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line, readable

# The SDKs start from these images of E2B's unless they are told otherwise. Ours stands in for them.
_E2B_IMAGES = re.compile(r"e2bdev/(base|code-interpreter)(:latest)?")
_STEP_SECONDS = 2 * 3600
_START_SECONDS = 300
_MAX_LOG_LINES = 2000
# A build's record is stored this often while it changes, and at the second pace while it does not.
_REPORT_SECONDS = 0.5
_SIGN_SECONDS = 10
_UNFINISHED_TTL_SECONDS = 86400
# E2B gives every image this account. One that has neither program goes on as root.
_ADD_ACCOUNT = f"""
id {lifetimes.USER} || useradd -d {lifetimes.HOME} {lifetimes.USER} ||
  adduser -D -h {lifetimes.HOME} {lifetimes.USER}
chown {lifetimes.USER}: {lifetimes.HOME}
""".strip()
# This takes a tar on stdin, and as arguments a source in it, a destination, an owner and a mode.
_COPY = """
set -e
unpacked=$(mktemp -d)
tar -xzf - --no-same-owner -C "$unpacked"
source=$unpacked/$1
[ -z "$3" ] || chown -R "$3" "$unpacked"
[ -z "$4" ] || chmod -R "$4" "$source"
if [ -d "$source" ]; then folder=$2; else folder=$(dirname "$2x"); fi
[ -d "$folder" ] || { mkdir -p "$folder"; [ -z "$3" ] || chown "$3" "$folder"; }
if [ -d "$source" ]; then
  find "$source/" -mindepth 1 -maxdepth 1 -exec sh -c 'cp -a "$@" "$0"' "$2/" {} +
else
  cp -a "$source" "$2"
fi
rm -rf "$unpacked"
"""
log = logging.getLogger("fumehood")


class Build(Model):
    """The record of one build of a template."""

    id: str
    template: str
    names: list[str]
    limits: Json
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    # The build's server last stored this record at this Unix time.
    heard_at: float = 0
    # Each entry is a Unix time and a line.
    log: list[tuple[float, str]] = pydantic.Field(default_factory=list)
    step: str = "base"
    problem: str = ""

    @property
    def upload_sandbox(self) -> str:
        """Return the name of the sandbox that has the archives of the build's files."""
        return f"{self.template}-files"

    def store(self, backend: Backend) -> None:
        """Store this record, and mark that its server is there."""
        backend.e2b.store("build", self.template, self.replace(heard_at=time.time()).model_dump())


class _Step(E2bBody):
    """One step of a template."""

    type: str
    args: list[str] = pydantic.Field(default_factory=list)
    files_hash: str | None = None

    def arguments(self, count: int) -> list[str]:
        """Return the step's first so many arguments, with "" for each that it lacks."""
        return [*self.args, *[""] * count][:count]


class TemplateRecipe(E2bBody):
    """How to build a template."""

    from_image: str = ""
    from_template: str = ""
    from_image_registry: Any = None
    steps: Annotated[list[_Step], pydantic.Field(max_length=500)] = pydantic.Field(
        default_factory=list
    )
    start_cmd: str = ""
    ready_cmd: str = ""

    def check(self) -> None:
        """Raise `NotServed` if the recipe asks for what is not served."""
        if self.from_image_registry:
            raise NotServed("a registry's credentials in a build", "Log the workers in to it.")
        for step in self.steps:
            if step.type.upper() not in ("COPY", "ENV", "RUN", "USER", "WORKDIR"):
                raise NotServed(f"the step {quoted(step.type)}")


class TemplateBuilder:
    """Carries out one build. It has root and a network as far as a set-up of its tenant has."""

    def __init__(
        self,
        service: Service,
        tenant: Tenant,
        token: TokenInfo,
        build: Build,
        recipe: TemplateRecipe,
    ) -> None:
        """Mark the build as begun."""
        self._service = service
        self._backend = service.backend
        self._token = token
        self._recipe = recipe
        self._has_root = tenant.root or not tenant.has_ceiling
        self._build = build.replace(status="building")
        self._name = build.template
        self._user = lifetimes.USER
        self._cwd = lifetimes.HOME
        self._variables: dict[str, str] = {}
        # This is set if the build's token ends.
        self._stop = threading.Event()
        self._is_reporting = threading.Lock()
        self._reported_progress: object = None
        self._report()

    def _report(self) -> None:
        """Store how the build stands, and stop it if its token has ended."""
        with self._is_reporting:
            progress = (self._build.status, len(self._build.log), time.monotonic() // _SIGN_SECONDS)
            if progress != self._reported_progress:
                self._build.store(self._backend)
                self._reported_progress = progress
        if not self._backend.tokens.still_valid([self._token.id]):
            self._stop.set()

    def _log(self, line: str) -> None:
        """Add a line to the build's log, if that has room."""
        if len(self._build.log) < _MAX_LOG_LINES:
            self._build.log.append((time.time(), readable(line)[:300]))

    def run(self) -> None:
        """Build the template and publish it, or else record why that has failed."""
        try:
            with repeating(self._report, _REPORT_SECONDS):
                with self._backend.sandboxes.removed_on_failure(self._name):
                    self._build_and_publish()
                self._build.status = "ready"
        except Exception as error:
            if not isinstance(error, Failure | OSError):
                log.exception("build failed")
            self._build.problem = str(error)
            self._build.status = "error"
        with contextlib.suppress(Failure):
            self._report()
            lifetimes.remove_named(self._backend, self._build.upload_sandbox)

    def _build_and_publish(self) -> None:
        """Run every step, and make the sandbox the template of the build's names."""
        sandboxes = self._backend.sandboxes
        policy = self._make_sandbox()
        for number, step in enumerate(self._recipe.steps, 1):
            self._build.step = str(number)
            self._log(f"[{number}/{len(self._recipe.steps)}] {step.type} {' '.join(step.args)}")
            self._run_step(step)
        self._build.step = "finalize"
        added: Json = {"env": self._variables}
        if self._recipe.start_cmd:
            start = {"command": self._recipe.start_cmd, "cwd": self._cwd, "timeout": _START_SECONDS}
            ready = {"ready": self._recipe.ready_cmd} if self._recipe.ready_cmd else {}
            added["services"] = {"start": start | ready | self._as_user(self._user)}
        sandboxes.park(self._name).checked()
        sandboxes.set_policy(self._name, policy.layered_with(Policy.parse(added)))
        keeping = Keeping.parse({"labels": {"e2b": "template", "name": self._build.names[0]}})
        self._backend.ledger.set_keeping(self._name, keeping=keeping)
        template = Template(
            id=self._name,
            sandbox=self._name,
            names=self._build.names,
            user=self._user,
            cwd=self._cwd,
        )
        templates.publish(self._backend, template)

    def _make_sandbox(self) -> Policy:
        """Make the sandbox to build in. Return the template's policy before its steps."""
        backend, recipe, creator = self._backend, self._recipe, self._token.user
        backend.ensure_ready_for_work()
        parent = templates.get(backend, recipe.from_template or "base")
        policy = templates.first_policy()
        if recipe.from_image:
            parent = Template(id="")
            if not _E2B_IMAGES.fullmatch(recipe.from_image):
                policy = policy.layered_with(Policy.parse({"image": recipe.from_image}))
        if parent.sandbox:
            policy = backend.sandboxes.get(parent.sandbox).policy.without("allow")
        policy = policy.with_default_image().replace(root=self._has_root, **self._build.limits)
        hosts = setups.widest_public_hosts(backend)
        building = policy.without("services").replace(allow=hosts, public_hosts_only=True)
        self._user, self._cwd = parent.user, parent.cwd
        if parent.sandbox:
            backend.sandboxes.fork(
                parent.sandbox, self._name, "named", creator, None, building, True
            )
        else:
            backend.sandboxes.create(self._name, "named", building, creator)
        unfinished = Keeping.parse({"labels": {"e2b": "build"}, "ttl": _UNFINISHED_TTL_SECONDS})
        backend.ledger.set_keeping(self._name, keeping=unfinished)
        self._log(f"starting from {recipe.from_image or recipe.from_template or 'base'}")
        prepare = requests.RunProgram(argv=("sh", "-c", _ADD_ACCOUNT if self._has_root else ":"))
        if self._service.sandboxes.exec(self._name, prepare).exit_code:
            self._user = "root"
        return policy

    def _as_user(self, user: str) -> Json:
        """Return the field that names a user, if the build has root. Raises `Failure` if denied."""
        if self._has_root:
            return {"user": user}
        if user != lifetimes.USER:
            raise Failure(f"The tenant has no root, so a step cannot act as {user}.", "denied")
        return {}

    def _run(self, argv: list[str], user: str, stdin: bytes | IO[bytes] = b"") -> None:
        """Run a program in the sandbox, and log its output. Raises `Failure` if it fails."""
        fields = {"argv": argv, "env": self._variables, "cwd": self._cwd, "capture": False}
        request = requests.RunProgram.parse(
            fields | self._as_user(user) | {"timeout": _STEP_SECONDS}
        )
        last_line = ""

        def log_output(_stream: int, _offset: int, data: bytes) -> None:
            """Add each line of some output to the log."""
            nonlocal last_line
            for line in filter(str.strip, data.decode(errors="replace").splitlines()):
                last_line = line
                self._log(line)

        end = self._service.sandboxes.exec(self._name, request, stdin, log_output, self._stop)
        if end.error:
            blocked = sorted({attempt["host"] for attempt in end.network if attempt["flag"]})
            hint = f" These hosts were blocked: {', '.join(blocked[:5])}." if blocked else ""
            message = f"{end.error.message}{hint} {one_line(last_line, 300)}"
            raise Failure(f"Step {self._build.step} failed. {message}".strip(), "tool_failed")

    @property
    def _mightiest(self) -> str:
        """Return the user who may do the most in the build's sandbox."""
        return "root" if self._has_root else lifetimes.USER

    def _run_step(self, step: _Step) -> None:
        """Carry out one step. Raises `Failure`."""
        kind = step.type.upper()
        first, second = step.arguments(2)
        if kind == "RUN":
            shell = '[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec sh -c "$0"'
            self._run(["sh", "-c", shell, first], second or self._user)
        elif kind == "ENV":
            for name, value in zip(step.args[::2], step.args[1::2], strict=False):
                self._variables[name] = self._expanded(value)
        elif kind == "USER":
            self._run(["id", "-u", first], self._mightiest)
            self._as_user(first)
            self._user = first
        elif kind == "WORKDIR":
            folder = posixpath.normpath(posixpath.join(self._cwd, first))
            script = '[ -d "$0" ] || { mkdir -p "$0" && chown "$1" "$0"; }'
            owner = self._user if self._has_root else ""
            making = script if owner else 'mkdir -p "$0"'
            self._run(["sh", "-c", making, folder, owner], self._mightiest)
            self._cwd = folder
        else:
            self._copy(step)

    def _expanded(self, value: str) -> str:
        """Return a variable's value with the variables that it names filled in."""
        if "$" not in value:
            return value
        escaped = re.sub(r'([\\"`]|\$(?=\())', r"\\\1", value)
        argv = ("sh", "-c", f'printf %s "{escaped}"')
        request = requests.RunProgram(argv=argv, env=self._variables)
        printed = self._service.sandboxes.exec(self._name, request)
        if printed.exit_code:
            raise InvalidInput(f"the value {shlex.quote(value[:100])} cannot be expanded")
        return printed.stdout.decode(errors="replace")

    def _copy(self, step: _Step) -> None:
        """Copy a step's uploaded files to their destination."""
        source, destination, owner, mode = step.arguments(4)
        if pattern := re.search(r"[^/]*[*?\[{]", source):  # The archive has only what matched.
            source = source[: pattern.start()]
        if not self._has_root:
            self._as_user(owner.partition(":")[0] or lifetimes.USER)
        owner = (owner or f"{self._user}:") if self._has_root else ""
        file = requests.SandboxFile(path=posixpath.basename(step.files_hash or "none"))
        with tempfile.TemporaryFile() as archive:
            self._service.sandboxes.read_file_into(self._build.upload_sandbox, file, archive)
            archive.seek(0)
            argv = ["sh", "-c", _COPY, "copy", source, destination, owner, mode]
            self._run(argv, self._mightiest, archive)
