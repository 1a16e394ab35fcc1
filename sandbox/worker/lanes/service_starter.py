"""Has a sandbox's guest start its services before a call, and stop them before a park."""

import shlex
import threading
from collections.abc import Callable
from typing import cast

from fumehood.sandbox.container.session import STALL_SECONDS, Session
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.services import ENTRYPOINT, ServiceSpec
from fumehood.sandbox.guest.messages import ServiceDefinition, ServicesTask
from fumehood.tools.result import Json
from fumehood.tools.spec import SERVICE_SECONDS
from fumehood.tools.text import clip, readable

_MAX_NOTES = 4
_MAX_NOTE_CHARACTERS = 700
# The guest waits for each service only so long, so only a guest that is stuck takes longer.
_MAX_START_SECONDS = 4 * 3600
_MAX_STOP_SECONDS = 4 * STALL_SECONDS


def definition_of(service: ServiceSpec) -> ServiceDefinition:
    """Return a service as the guest takes it."""
    return cast(ServiceDefinition, service.model_dump(exclude={"name"}))


def _entrypoint_service(image: Json) -> dict[str, ServiceDefinition]:
    """Return the service that runs an image as Docker would, by name, or none if it cannot be."""
    config = image.get("Config") or {}
    entrypoint = config.get("Entrypoint") or []
    arguments = config.get("Cmd") or []
    if not entrypoint and not arguments:
        return {}
    definition = ServiceDefinition(
        command=shlex.join([*entrypoint, *arguments]),
        timeout=SERVICE_SECONDS,
        cwd=config.get("WorkingDir") or "/",
        entrypoint=entrypoint,
        arguments=arguments,
    )
    return {ENTRYPOINT: definition}


class ServiceStarter:
    """The worker's side of one container's services. Its methods raise `Broken` with the guest."""

    def __init__(self, session: Session, policy: Policy, image: Json) -> None:
        """Look after the services that `policy` declares, and those that the tool starts."""
        self._session = session
        self.declared = _entrypoint_service(image) if policy.entrypoint else {}
        self.declared |= {service.name: definition_of(service) for service in policy.services}
        # This is false until the first start, and again once a rewind has killed every process.
        self.have_started = False

    @property
    def are_wanted(self) -> bool:
        """Return whether the sandbox has any service that should run."""
        return bool(self.declared) or self._session.last_task_end["has_services"]

    def start_missing(
        self, cancel: threading.Event, tick: Callable[[], None], only_declared: bool
    ) -> list[str]:
        """Start the services that are not running, wait for them, and return notes on failures.

        With `only_declared`, the guest first forgets what the `service` tool has done.
        """
        notes = []
        if self.are_wanted:
            task = ServicesTask(op="services", action="ensure", declared=self.declared)
            task["only_declared"] = only_declared
            end = self._session.run(task, _MAX_START_SECONDS, cancel=cancel, meanwhile=tick)
            notes = end["notes"][:_MAX_NOTES]
            if len(end["notes"]) > _MAX_NOTES:
                notes.append("More services have failed. The service tool lists them.")
        self.have_started = True
        return [clip(readable(note), _MAX_NOTE_CHARACTERS) for note in notes]

    def stop_all(self) -> None:
        """Give each running service a few seconds to write its data and end."""
        if self.have_started and self.are_wanted:
            task = ServicesTask(op="services", action="stop_all", declared=self.declared)
            self._session.run(task, _MAX_STOP_SECONDS)
            self.have_started = False
