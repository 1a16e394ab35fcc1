"""Runs the steps of a policy's set-up, and caches the result of each as a named sandbox.

A cache's name is a hash of all that its steps were given, other than the content of the inputs. The
cache itself records which inputs they read. It is used only by way of a copy that has been given
today's inputs, and that copy then takes its place, so no cache keeps a file that has since gone.
"""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.sandbox_records import temporary_name
from fumehood.orchestrator.service.file_service import FileService
from fumehood.orchestrator.service.leftovers import Leftovers
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.allowlist import Rule, as_address, endpoint, is_public
from fumehood.sandbox.contract.policy import Ceiling, Policy
from fumehood.sandbox.contract.protocol import Call
from fumehood.tools.result import Failure, InvalidInput, Result
from fumehood.tools.text import one_line, readable

# A set-up runs with none of these options of the sandbox that it is for.
_NOT_FOR_SETUPS = (
    *("setup", "setup_allow", "install_steps"),
    *("public_hosts_only", "services", "entrypoint"),
)


class SetupRunner:
    """Carries out one `SetUp` request. Its methods raise `Failure` if a step fails."""

    def __init__(
        self,
        backend: Backend,
        user: str,
        leftovers: Leftovers,
        request: requests.SetUp,
        stop: threading.Event | None,
    ) -> None:
        """Check the request. Temporary sandboxes are listed in `leftovers` while they exist.

        Setting `stop` kills the step that runs.
        """
        self._stop = stop
        self._backend = backend
        self._sandboxes = backend.sandboxes
        self._user = user
        self._leftovers = leftovers
        self._request = request
        self._asked = request.policy.with_default_image()
        self._files = FileService(backend, user)
        if not self._asked.setup:
            raise InvalidInput("the policy has no set-up")
        holder = self._sandboxes.get(request.sandbox)
        if holder.kind != "temporary" or holder.head or holder.token:
            raise InvalidInput("a set-up needs a new temporary sandbox")
        self._files.check_uploaded(holder.name, *(stored["tree"] for stored in request.inputs))

    def run(self) -> str:
        """Return the name of a temporary sandbox in which every step has been done."""
        self._backend.ensure_ready_for_work()
        holder = self._request.sandbox
        policy = _policy_while_setting_up(self._backend, self._asked)
        self._sandboxes.set_policy(holder, policy)
        image = self._backend.calls.call(holder, Call(protocol.FindImage())).checked().data
        default_workdir = image["workdir"] if self._asked.root else protocol.WORKSPACE
        policy = policy.replace(workdir=self._asked.workdir or default_workdir)
        caches = list(self._cache_names(image["id"], policy))
        ready = holder
        try:
            for number, cache in enumerate(caches):
                with self._backend.lock(cache, "waiting for the same set-up, which runs elsewhere"):
                    if copy := self._copy_of_cache(number, cache, policy):
                        self._remove_temporary(ready)
                        ready = copy
                        continue
                    for outdated in caches[number:]:
                        self._backend.ledger.remove(outdated)
                    self._run_step(number, ready, policy)
                    self._store_cache(ready, cache, policy)
            if len(caches) == self._asked.install_steps:
                self._add_inputs_to_installed(ready)
        except BaseException:
            self._remove_temporary(ready)
            raise
        return ready

    def _cache_names(self, image_id: str, policy: Policy) -> Iterator[str]:
        """Yield the name of each step's cache, which also stands for all the steps before it."""
        asked = self._asked
        sources = (stored["source"] for stored in self._request.inputs)
        folders = [(source["folder"], source["is_whole"]) for source in sources]
        hosts = asked.given().get("setup_allow")
        facts = [image_id, asked.image, asked.packages, asked.env, policy.workdir, hosts]
        for number, command in enumerate(asked.setup):
            if number == asked.install_steps:
                facts.append(folders)
            facts.append(command)
            yield f"setup-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]}"

    def _name_of_step(self, number: int) -> str:
        """Return the words by which the user knows a step, which is counted from 0."""
        count = len(self._asked.setup)
        return "the set-up" if count == 1 else f"step {number + 1} of {count} of the set-up"

    def _copy_of_cache(self, number: int, cache: str, policy: Policy) -> str | None:
        """Return a temporary copy of a step's cache with today's inputs, or None if it is stale."""
        if not self._sandboxes.find(cache):
            return None
        copy = temporary_name()
        self._leftovers.add(copy)
        with contextlib.ExitStack() as unless_fresh:
            unless_fresh.callback(self._remove_temporary, copy)
            self._sandboxes.fork(cache, copy, "temporary", self._user, None, policy, head_only=True)
            sees_inputs = number >= self._asked.install_steps
            refresh = protocol.RefreshSetup(inputs=self._request.inputs if sees_inputs else [])
            result = self._sandboxes.call_with_blocks_of(self._request.sandbox, copy, refresh)
            step = self._name_of_step(number)
            if result.data:
                self._backend.report(f"{step} runs again, because {result.data}")
                return None
            if result.checkpoint != 1:
                self._store_cache(copy, cache, policy)
            self._backend.report(f"{step} is cached; `fumehood rm {cache}` makes it run again")
            unless_fresh.pop_all()
        return copy

    def _add_inputs_to_installed(self, sandbox: str) -> None:
        """Give the inputs to a sandbox whose set-up has so far only installed programs."""
        refresh = protocol.RefreshSetup(inputs=self._request.inputs, was_blind=True)
        self._sandboxes.call_with_blocks_of(self._request.sandbox, sandbox, refresh)

    def _run_step(self, number: int, sandbox: str, policy: Policy) -> None:
        """Run a step in a sandbox that has had the steps before it, and show its output."""
        if number == 0:
            self._sandboxes.set_policy(sandbox, policy)
        if number == self._asked.install_steps == 0:
            self._files.add_inputs(sandbox, requests.AddInputs(inputs=self._request.inputs))
        elif number == self._asked.install_steps:
            self._add_inputs_to_installed(sandbox)
        command = self._asked.setup[number]
        hosts = ("every public host" if host == "*" else host for host in policy.allow)
        access = ", ".join(hosts) or "no host"
        self._backend.report(f"setting up as root, with access to {access}: {command}")
        output = _OutputLines(self._backend)
        call = Call(protocol.RunSetupStep(command=command))
        result = self._backend.calls.call(
            sandbox, call, lambda _, __, data: output.show(data), self._stop
        )
        output.finish(result)
        if result.error:
            raise _failure_of(self._name_of_step(number), result)

    def _store_cache(self, sandbox: str, cache: str, policy: Policy) -> None:
        """Make a step's cache a copy of a sandbox's current checkpoint, with no network."""
        kept = policy.without("public_hosts_only").replace(allow=())
        self._backend.ledger.remove(cache)
        self._sandboxes.fork(sandbox, cache, "named", self._user, None, kept, head_only=True)

    def _remove_temporary(self, sandbox: str) -> None:
        """Remove a copy that this runner has made. The caller's own sandbox stays."""
        if sandbox != self._request.sandbox:
            self._backend.ledger.remove(sandbox)
            self._leftovers.forget(sandbox)


def _policy_while_setting_up(backend: Backend, asked: Policy) -> Policy:
    """Return the policy under which a set-up runs: with root, and with hosts of its own.

    Unless the user has named those hosts, they are public ones only, and get no bound secret.
    """
    policy = asked.without(*_NOT_FOR_SETUPS).replace(root=True)
    if "setup_allow" in asked.given():
        return policy.replace(allow=asked.setup_allow)
    return policy.replace(allow=widest_public_hosts(backend), public_hosts_only=True)


def widest_public_hosts(backend: Backend) -> tuple[str, ...]:
    """Return the hosts that the tenant or else the most generous worker allows, if public."""

    def is_private(rule: Rule) -> bool:
        """Return whether a rule spells out an address that is not public."""
        address = as_address(rule.host)
        return address is not None and not is_public(address)

    tenant = backend.ledger.tenant()
    if tenant.has_ceiling:
        return tuple(str(rule) for rule in tenant.rules if not is_private(rule))
    choices: list[tuple[str, ...]] = []
    for worker in backend.ledger.workers():
        ceiling = Ceiling.parse(worker["policy"] or {"allow": "*"})
        choices.append(tuple(str(rule) for rule in ceiling.rules if not is_private(rule)))
    return max(choices, key=lambda hosts: ("*" in hosts, len(hosts)), default=("*",))


class _OutputLines:
    """Reports a step's output line by line."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._unfinished_line = ""
        self._has_shown = False

    def show(self, output: bytes) -> None:
        """Report each line that this output completes, and keep the unfinished rest."""
        text = self._unfinished_line[-2000:] + output.decode(errors="replace")
        *lines, self._unfinished_line = text.split("\n")
        for line in lines:
            self._backend.report(f"  │ {readable(line)[:300]}")
        self._has_shown = True

    def finish(self, result: Result) -> None:
        """Report what is left of the output, once the step has ended with `result`."""
        if not self._has_shown and result.data:  # It ended before any output was sampled.
            self.show(result.data["output"].encode())
        if self._unfinished_line:
            self.show(b"\n")


def _failure_of(step: str, result: Result) -> Failure:
    """Return the failure for a step whose command failed, with what would let it succeed."""
    assert result.error
    message = f"{step.capitalize()} failed, and was not cached. {result.error.message}"
    if blocked := [attempt for attempt in result.network if attempt["flag"]]:
        host = endpoint(blocked[0]["host"], blocked[0]["port"])
        message += f" A host was blocked; to allow it, add --setup-allow {host}."
    output = readable(result.data["output"]).strip() if result.data else ""
    if last_line := one_line(output.rpartition("\n")[2], 300):
        message += f" Its last line: {last_line}"
    code = result.error.code
    return Failure(message, "tool_failed" if code == "exit_status" else code)
