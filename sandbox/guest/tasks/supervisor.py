"""Keeps a sandbox's services running, and answers the `service` tool.

The wanted services are those that the policy declares, changed by what the tool has started and
stopped. That change is part of each checkpoint. The worker asks for them before each call, so they
come back in any new container, after a rewind, and after one has crashed.
"""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import places
from fumehood.sandbox.guest.tasks import login
from fumehood.sandbox.guest.tasks.service_process import ServiceProcess
from fumehood.sandbox.guest.tasks.stepped import SteppedTask, Steps

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import ServiceDefinition, ServicesTask
    from fumehood.sandbox.guest.session_record import SessionRecord
    from fumehood.sandbox.guest.tasks.shell import Shell

# A service that has failed this often in a row is left alone, until it or the files are renewed.
_MAX_FAILURES = 3
# A service that has run for this long before it ends starts that count again.
_STEADY_SECONDS = 60
_MAX_SERVICES = 32
_QUOTED_CHARACTERS = 500


class ServiceError(Exception):
    """The `service` tool cannot do what it was asked. The message is for the model."""


class Supervisor:
    """Starts, stops and describes the services."""

    def __init__(self, record: SessionRecord, shell: Shell) -> None:
        """Keep the tool's changes in `record`. A new service starts where `shell` stands."""
        self._record = record
        self._shell = shell
        self._declared: dict[str, ServiceDefinition] = {}
        # This has each service's latest run, until it is stopped on purpose.
        self._runs: dict[str, ServiceProcess] = {}
        self._failures: dict[str, int] = {}
        # The failure of each of these runs has been counted and reported.
        self._reported: set[ServiceProcess] = set()

    def _wanted(self) -> dict[str, ServiceDefinition]:
        """Return the services that should be running, in the order in which they start."""
        services = {**self._declared, **self._record.services}
        return {name: definition for name, definition in services.items() if definition}

    def owns(self, pid: int) -> bool:
        """Return whether a process belongs to a service."""
        return any(run.owns(pid) for run in self._runs.values())

    def volatile_paths(self) -> set[bytes]:
        """Return the sockets and the files in /dev/shm that the services would make again."""
        return {path for run in self._runs.values() for path in run.volatile_paths}

    def forget_runs(self) -> None:
        """Take note that every process was killed on purpose, so that no service has failed."""
        self._runs.clear()
        self._reported.clear()
        self.forget_failures()

    def forget_failures(self) -> None:
        """Give the services that have failed a new chance, as after new files have come in."""
        self._failures.clear()

    def carry_out(self, request: ServicesTask, task: SteppedTask) -> Steps[int]:
        """Do what `request` asks, put the answer and any notes in the task's end, and return 0.

        Return 1 if the tool cannot do what it was asked.
        """
        self._declared = request["declared"]
        notes = task.ending["notes"] = []
        action = request["action"]
        name = request.get("name", "")
        if request.get("only_declared"):
            self._record.services.clear()
        try:
            if action == "ensure":
                yield from self._ensure(notes)
            elif action == "stop_all":
                while self._runs:
                    _, run = self._runs.popitem()
                    yield from run.stop()
            elif action == "start":
                task.ending["head"] = yield from self._start_by_tool(name, request, task)
            elif action == "stop":
                task.ending["head"] = yield from self._stop_by_tool(name)
            elif action == "logs":
                task.ending["head"] = self._logs(name)
            else:
                task.ending["head"] = self._listing()
        except ServiceError as error:
            task.ending["head"] = str(error)
            return 1
        return 0

    def _ensure(self, notes: list[str]) -> Steps[None]:
        """Start each wanted service that is not running, and add to `notes` what went wrong."""
        for name, definition in self._wanted().items():
            run = self._runs.get(name)
            if run and not run.has_failed:
                self._take_entrypoint_variables(run)  # It may only now have come to its command.
                continue
            if run and run not in self._reported:
                notes.append(self._report_failure(name, run))
            if self._failures.get(name, 0) < _MAX_FAILURES:
                problem = yield from self._start(name, definition)
                notes += filter(None, [problem])

    def _start(self, name: str, definition: ServiceDefinition) -> Steps[str]:
        """Start a service in place of its last run. Return "" once it is ready, or else why not."""
        if old := self._runs.pop(name, None):
            self._reported.discard(old)
            yield from old.stop()
        try:
            run = self._runs[name] = ServiceProcess(definition)
            yield from run.wait_until_ready()
        except OSError as error:
            self._failures[name] = self._failures.get(name, 0) + 1
            return f"The service {name} could not start: {error.strerror}."
        if run.is_ready:
            self._take_entrypoint_variables(run)
            return ""
        if run.has_failed:
            return self._report_failure(name, run)
        waited = f"{definition['timeout']:g} s"
        return f"The service {name} runs, but was not ready after {waited}.{_last_words(run)}"

    def _take_entrypoint_variables(self, run: ServiceProcess) -> None:
        """Give every command what a service has exported so far, if it is the ENTRYPOINT."""
        if "entrypoint" in run.definition:
            places.use_entrypoint_variables(login.new_variables(run.exported_variables()))
            self._shell.export_variables()

    def _report_failure(self, name: str, run: ServiceProcess) -> str:
        """Count a service's failure, and return the sentences that name it."""
        self._reported.add(run)
        was_steady = time.clock_gettime(time.CLOCK_BOOTTIME) - run.started_at > _STEADY_SECONDS
        count = 1 if was_steady and run.is_ready else self._failures.get(name, 0) + 1
        self._failures[name] = count
        how = f"ended with status {run.exit_code}" if run.exit_code else "ended"
        if not run.is_ready:
            how += " before it was ready"
        outlook = "It is started again before each call, up to three times."
        if count >= _MAX_FAILURES:
            outlook = "It stays down until the service tool starts it."
        return f"The service {name} {how}. {outlook}{_last_words(run)}"

    def _start_by_tool(self, name: str, request: ServicesTask, task: SteppedTask) -> Steps[str]:
        """Start or restart a service, and keep it from now on. Raises `ServiceError`."""
        known = self._wanted().get(name) or self._declared.get(name)
        definition = request.get("definition")
        if definition:
            cwd = os.path.join(self._shell.cwd, definition.get("cwd") or "")
            definition["cwd"] = os.path.normpath(cwd)
            definition["env"] = yield from login.variables_of(self._shell.export_script, task)
        elif known:
            definition = known
        else:
            raise ServiceError(f"There is no service {name} yet, so give its command.")
        if not known and len(self._wanted()) >= _MAX_SERVICES:
            raise ServiceError(f"A sandbox can have {_MAX_SERVICES} services. Stop one first.")
        self._failures.pop(name, None)
        # The service is wanted from now on, even if the wait for it is cut off.
        self._record.services[name] = definition
        if definition == self._declared.get(name):
            del self._record.services[name]
        problem = yield from self._start(name, definition)
        run = self._runs.get(name)
        if not problem:
            return f"The service {name} is ready. It is started again whenever it is needed."
        if run and run.has_failed:
            self._failures[name] = _MAX_FAILURES
            problem = f"The service {name} ended with status {run.exit_code}.{_last_words(run)}"
            if not known:
                del self._record.services[name]
        raise ServiceError(problem)

    def _stop_by_tool(self, name: str) -> Steps[str]:
        """Stop a service, and no longer want it. Raises `ServiceError` if there is none such."""
        if name not in self._wanted():
            raise self._unknown(name)
        self._record.services[name] = None
        if name not in self._declared:
            del self._record.services[name]
        if run := self._runs.pop(name, None):
            yield from run.stop()
            if run.is_listening:
                return f"The service {name} is stopped, but another process still has its port."
        return f"The service {name} is stopped."

    def _logs(self, name: str) -> str:
        """Return a service's last output. Raises `ServiceError` if it has not been run."""
        if name not in self._runs:
            raise self._unknown(name)
        return self._runs[name].output()

    def _unknown(self, name: str) -> ServiceError:
        """Return the error for the name of a service that is not running."""
        return ServiceError(f"No service {name} is running.\n{self._listing()}")

    def _listing(self) -> str:
        """Return a line for each service, with its state and its command."""
        lines = []
        for name, definition in {**self._declared, **self._wanted()}.items():
            run = self._runs.get(name)
            if not run:
                state = "stopped"
            elif run.has_failed:
                state = f"failed with status {run.exit_code}"
            else:
                state = "running" if run.is_ready else "running, and was not ready in time"
            lines.append(f"{name} ({state}): {definition['command']}")
        return "\n".join(lines) or "There are no services."


def _last_words(run: ServiceProcess) -> str:
    """Return a sentence that quotes the end of a service's output, or "" if it has none."""
    output = run.output().strip()[-_QUOTED_CHARACTERS:]
    return f" Its last output:\n{output}" if output else ""
