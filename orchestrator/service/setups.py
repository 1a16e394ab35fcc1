"""Runs a policy's set-up once, and caches the result as a named sandbox."""

import hashlib
import json
import os
import shlex

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.file_service import FileService
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.allowlist import Rule, as_address, endpoint, is_public
from fumehood.sandbox.contract.policy import Ceiling, Policy
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import SandboxRecord
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.text import readable

_SETUP_SECONDS = 2 * 3600
# The shell lists its exported variables in this file, each ended by a NUL.
_EXPORTS = "/run/fumehood/exports"
_LIST_EXPORTS = (
    '( for v in $(compgen -e); do printf \'%s=%s\\0\' "$v" "${!v}"; done ) >|' + _EXPORTS
)
# The shell sets these variables by itself, so they are not the set-up's.
_NOT_EXPORTS = ("PWD=", "OLDPWD=", "SHLVL=", "_=")


def find_or_run(backend: Backend, user: str, request: requests.SetUp) -> SandboxRecord | None:
    """Return the sandbox that caches a set-up's result, or None if there is none.

    With `request.run`, a missing one is made by running the set-up.
    """
    asked = request.policy.with_default_image()
    if not asked.setup:
        raise InvalidInput("the policy has no set-up")
    backend.ensure_ready_for_work()
    policy = _policy_while_setting_up(backend, asked)
    with backend.sandboxes.temporary(policy, user) as probe:
        image = backend.calls.call(probe, Call(protocol.FindImage())).checked().data
    default_workdir = image["workdir"] if asked.root else protocol.WORKSPACE
    workdir = asked.workdir or default_workdir
    cache = _cache_name(request, asked, image["id"], workdir)
    if not request.run:
        return backend.sandboxes.find(cache)
    with backend.lock(cache, "waiting for the same set-up, which is running elsewhere"):
        found = backend.sandboxes.find(cache)
        if found and found.identity != request.run.replaces:
            return found
        backend.ledger.remove(cache)
        policy = policy.replace(workdir=workdir)
        exports = _run_setup(backend, user, request.run, policy, asked.setup)
        kept = policy.without("public_hosts_only").replace(allow=())
        kept = kept.layered_with(Policy.parse({"env": exports}))
        backend.sandboxes.fork(request.run.sandbox, cache, "named", user, policy=kept)
    return backend.sandboxes.get(cache)


def _policy_while_setting_up(backend: Backend, asked: Policy) -> Policy:
    """Return the policy under which a set-up runs: with root, and with hosts of its own.

    Unless the user has named those hosts, they are public ones only, and get no bound secret.
    """
    policy = asked.without("setup", "setup_allow", "public_hosts_only").replace(root=True)
    if "setup_allow" in asked.given():
        return policy.replace(allow=asked.setup_allow)
    return policy.replace(allow=_widest_public_hosts(backend), public_hosts_only=True)


def _widest_public_hosts(backend: Backend) -> tuple[str, ...]:
    """Return the hosts that the most generous worker allows, less any private addresses."""

    def is_private(rule: Rule) -> bool:
        """Return whether a rule spells out an address that is not public."""
        address = as_address(rule.host)
        return address is not None and not is_public(address)

    choices: list[tuple[str, ...]] = []
    for worker in backend.ledger.workers():
        ceiling = Ceiling.parse(worker["policy"] or {"allow": "*"})
        choices.append(tuple(str(rule) for rule in ceiling.rules if not is_private(rule)))
    return max(choices, key=lambda hosts: ("*" in hosts, len(hosts)), default=("*",))


def _cache_name(request: requests.SetUp, asked: Policy, image_id: str, workdir: str) -> str:
    """Return the name of a set-up's cache, from a hash of all that it is taken to depend on."""
    given = asked.given()
    options = [given.get(name) for name in ("setup", "image", "packages", "env")]
    facts = [image_id, workdir, request.secrets, *options, *request.manifests]
    if "setup_allow" in given:  # With other hosts and their secrets, the result may be another.
        facts.append(asked.setup_allow)
    return f"setup-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]}"


def _run_setup(
    backend: Backend, user: str, run: requests.SetupRun, policy: Policy, command: str
) -> list[str]:
    """Run a set-up over its inputs, and park its sandbox. Return its exports, as NAME=VALUE."""
    record = backend.sandboxes.get(run.sandbox)
    if record.kind != "temporary" or record.head or record.token:
        raise InvalidInput("a set-up needs a new temporary sandbox")
    backend.sandboxes.set_policy(run.sandbox, policy)
    FileService(backend, user).add_inputs(run.sandbox, requests.AddInputs(inputs=run.inputs))
    hosts = ("every public host" if host == "*" else host for host in policy.allow)
    backend.report(f"setting up as root, with access to {', '.join(hosts) or 'no host'}: {command}")
    shell = _SetupShell(backend, run.sandbox, policy.workdir or protocol.WORKSPACE)
    before = shell.exports()
    result = shell.run_shown(command)
    if result.error:
        raise _failure_of(result)
    exported = [pair for pair in shell.exports() if pair not in before]
    backend.sandboxes.park(run.sandbox).checked()
    return exported


class _SetupShell:
    """Runs a set-up's commands in a sandbox's shell, and reports their output line by line."""

    def __init__(self, backend: Backend, sandbox: str, workdir: str) -> None:
        self._backend = backend
        self._sandbox = sandbox
        self._workdir = workdir
        self._unfinished_line = ""
        self._has_shown = False

    def exports(self) -> list[str]:
        """Return the shell's exported variables, as NAME=VALUE strings."""
        listing = self._bash_call(f"cd {shlex.quote(self._workdir)}; {_LIST_EXPORTS}")
        self._backend.calls.call(self._sandbox, listing).checked()
        result, data = self._backend.transfers.pipe(
            self._sandbox,
            protocol.ReadFile(path=_EXPORTS),
            lambda pieces: b"".join(data for _, data in pieces),
        )
        result.checked()
        pairs = os.fsdecode(data or b"").split("\0")
        return [pair for pair in pairs if pair and not pair.startswith(_NOT_EXPORTS)]

    def run_shown(self, command: str) -> Result:
        """Run a command, report its output as it comes, and return its result."""
        result = self._backend.calls.call(
            self._sandbox, self._bash_call(command), lambda _, __, data: self._show(data)
        )
        if not self._has_shown and result.data:  # It ended before any output was sampled.
            self._show(result.data["output"].encode())
        if self._unfinished_line:
            self._show(b"\n")
        return result

    def _bash_call(self, command: str) -> Call:
        """Return the call that runs a command in the shell."""
        request = protocol.UseTool(
            name="bash", input={"command": command}, timeout=_SETUP_SECONDS, label="set-up"
        )
        return Call(request)

    def _show(self, output: bytes) -> None:
        """Report each line that this output completes, and keep the unfinished rest."""
        text = self._unfinished_line[-2000:] + output.decode(errors="replace")
        *lines, self._unfinished_line = text.split("\n")
        for line in lines:
            self._backend.report(f"  │ {readable(line)[:300]}")
        self._has_shown = True


def _failure_of(result: Result) -> Failure:
    """Return the failure for a set-up whose command failed, with what would let it succeed."""
    assert result.error
    message = f"The set-up failed, and was not cached. {result.error.message}"
    if blocked := [attempt for attempt in result.network if attempt["flag"]]:
        host = endpoint(blocked[0]["host"], blocked[0]["port"])
        message += f" A host was blocked; to allow it, add --setup-allow {host}."
    output = readable(result.data["output"]).strip() if result.data else ""
    if last_line := output.rpartition("\n")[2][:300]:
        message += f" Its last line: {last_line}"
    code = result.error.code
    return Failure(message, "tool_failed" if code == "exit_status" else code)
