"""The connection to Docker, with all that is done to a container once it has started."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from typing import Any, NamedTuple

import docker

from fumehood.sandbox.container import (
    diagnosis,
)
from fumehood.sandbox.container.channel import Broken, Exited
from fumehood.sandbox.container.session import Overdue, Session
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

# A request to Docker can raise these. The errors of the `requests` library are OSErrors.
ERRORS = (docker.errors.DockerException, OSError)
STACK_LABEL = "fumehood.stack"
WORKER_LABEL = "fumehood.worker"

_MAX_API_CONNECTIONS = 32
_API_TIMEOUT_SECONDS = 60
_PROBE_TIMEOUT_SECONDS = 5
_IMAGE_TIMEOUT_SECONDS = 3600
# A container whose channel was closed has this long to remove itself, before it is killed.
_EXIT_GRACE_SECONDS = 1.5
_KILL_WAIT_SECONDS = 15
_REMOVAL_WAIT_SECONDS = 10
# Docker reports this exit code for a container that SIGKILL ended.
_KILLED_EXIT_CODE = "137"
# A kill is put down to lack of memory if it comes this soon after an out-of-memory event.
_OUT_OF_MEMORY_WINDOW_SECONDS = 3
_MAX_ERROR_CHARACTERS = 400
_MAX_CRASH_CHARACTERS = 300
_SHORT_ID_LENGTH = 12

log = logging.getLogger("fumehood")


@dataclass
class Container:
    """A running container, and the conversation with its guest."""

    id: str
    session: Session
    # This is called once the container has been destroyed.
    on_destroyed: Callable[[], None] = lambda: None


class Death(NamedTuple):
    """The reason why a container ended."""

    # The cause is a clause that can follow "because".
    cause: str
    is_out_of_memory: bool = False


def docker_message(error: Exception) -> str:
    """Return Docker's own words for an error, as one short line."""
    return one_line(str(getattr(error, "explanation", None) or error), _MAX_ERROR_CHARACTERS)


def _unreachable_message(error: Exception) -> str:
    """Return the message for an engine that could not be reached, with the cure."""
    if "PermissionError" in str(error):
        cure = diagnosis.cure_for_refused_socket()
        return f"Cannot reach a Docker engine (permission denied). {cure}"
    return (
        "Cannot reach a Docker engine (no answer). Start Docker, or set DOCKER_HOST to an engine "
        "that you may use."
    )


class DockerConnection:
    """Asks a Docker engine about containers, ends them, and says why one has ended."""

    def __init__(self) -> None:
        """Connect to the engine that the environment names. Raises `Failure` if none answers."""
        try:
            self.api: Any = docker.from_env(
                timeout=_API_TIMEOUT_SECONDS, max_pool_size=_MAX_API_CONNECTIONS
            ).api
            # This client gives up soon, so it suits an engine that may be down.
            self._probe_api: Any = docker.from_env(
                timeout=_PROBE_TIMEOUT_SECONDS, version=self.api.api_version
            ).api
            self.info: Json = self.api.info()
        except ERRORS as error:
            raise Failure(_unreachable_message(error)) from None
        # Every container gets these labels.
        self.labels: dict[str, str] = {}
        # This set has one marker for each `keeping_unstarted` block that is in progress.
        self._creations: set[object] = set()

    def problem(self) -> str:
        """Ping the engine, and return why it cannot be used just now, or "" if it answers."""
        try:
            self._probe_api.ping()
        except ERRORS as error:
            return _unreachable_message(error)
        return ""

    def failure(self, what: str, error: Exception) -> Failure:
        """Return the `Failure` to raise for an error of Docker's, with the cure if one is known.

        `what` says which step failed, and starts the message. If the engine is down, the message
        says only that, whatever the step.
        """
        complaint = docker_message(error)
        cure = diagnosis.cure_for(self.info, str(error))
        return Failure(self.problem() or f"{what}: {complaint} {cure}".strip())

    def patient_api(self) -> contextlib.closing[Any]:
        """Return a client for a block, which waits as long as work on a whole image may take."""
        client = docker.from_env(timeout=_IMAGE_TIMEOUT_SECONDS, version=self.api.api_version)
        return contextlib.closing(client.api)

    @contextlib.contextmanager
    def keeping_unstarted(self) -> Iterator[None]:
        """Mark a block that needs a container which has been created but not started.

        During the block, `containers` does not report this worker's unstarted containers as
        abandoned, so no sweep removes them.
        """
        marker = object()
        self._creations.add(marker)
        try:
            yield
        finally:
            self._creations.remove(marker)

    def volume_paths(self, container: Container, paths: Sequence[str]) -> dict[str, str]:
        """Return where the engine has the volumes that are at `paths` in a container, by that path.

        Raises `Failure`, also if one of those is no volume.
        """
        try:
            mounts = self.api.inspect_container(container.id)["Mounts"]
        except ERRORS as error:
            raise self.failure("Docker could not describe a container", error) from None
        sources = {mount["Destination"]: mount["Source"] for mount in mounts}
        if not all(map(sources.get, paths)):
            raise Failure("The engine gave the folders no volumes.")
        return sources

    def commit(self, container: Container, tag: str) -> None:
        """Make an image called `tag` of a container's system files. Raises Docker's errors."""
        repository, _, version = tag.partition(":")
        with self.patient_api() as api:
            api.commit(container.id, repository, version)

    def post_mortem(self, container: Container, error: Broken) -> Death:
        """End a broken container, and return why it broke. Its guest's stderr goes to the log."""
        self.destroy(container)
        last_words = container.session.channel.stderr.decode(errors="replace").strip()
        if not isinstance(error, Exited):
            death = Death(str(error))
        elif last_words:
            last_line = one_line(last_words.splitlines()[-1], _MAX_CRASH_CHARACTERS)
            death = Death(f"its guest crashed with {last_line}")
        else:
            death = self._death_from_events(container.id)
        details = {
            "container": container.id[:_SHORT_ID_LENGTH],
            "last_words": last_words or None,
            "cause": death.cause,
        }
        log.warning("container lost", extra=details)
        return death

    def _death_from_events(self, container_id: str) -> Death:
        """Return why a container ended, judging by the engine's recent events.

        The container itself cannot be inspected, as it has removed itself.
        """
        try:
            now = datetime.fromisoformat(self._probe_api.info()["SystemTime"]).timestamp()
            filters = {"container": container_id, "event": ["die", "oom"]}
            events = list(
                self._probe_api.events(since=1, until=f"{now:.6f}", filters=filters, decode=True)
            )
        except ERRORS:
            return Death("the Docker engine stopped answering")
        deaths = [event for event in events if event["Action"] == "die"]
        if not deaths:
            return Death("the Docker engine was restarted")
        status = deaths[0]["Actor"]["Attributes"].get("exitCode")
        if status != _KILLED_EXIT_CODE:
            return Death(f"its guest exited with status {status}")
        died_at = deaths[0]["time"]
        for event in events:
            if event["Action"] == "oom" and died_at - event["time"] < _OUT_OF_MEMORY_WINDOW_SECONDS:
                return Death("it ran out of memory", is_out_of_memory=True)
        return Death("it was killed from outside")

    def destroy(self, container: Container) -> None:
        """End a container's session, kill the container if it lingers, and wait for its removal.

        The container removes itself. Forcing the removal as well can leave it half removed, on a
        busy engine.
        """
        container.session.end(Broken("it was closed"))
        is_stuck = isinstance(container.session.broken, Overdue)
        if is_stuck or not self._wait_until_removed(container.id, _EXIT_GRACE_SECONDS):
            self._kill(container.id)
        container.on_destroyed()

    def _kill(self, container_id: str) -> None:
        """Kill a container, and wait a while for it to remove itself."""
        with contextlib.suppress(*ERRORS):
            self.api.kill(container_id)
        # Each wait is short, since one that begins just as the removal ends can miss it.
        for _ in range(_KILL_WAIT_SECONDS):
            if self._wait_until_removed(container_id, seconds=1):
                break

    def _wait_until_removed(self, container_id: str, seconds: float) -> bool:
        """Wait at most `seconds` for a container to be removed, and return whether it is gone."""
        try:
            self.api.wait(container_id, timeout=seconds, condition="removed")
        except ERRORS as error:
            return isinstance(error, docker.errors.NotFound)
        return True

    def remove(self, container_id: str) -> None:
        """Remove a container by force, and wait until it is gone.

        Errors are ignored, as a later sweep removes a container that the engine failed to.
        """
        with contextlib.suppress(*ERRORS):
            try:
                self.api.remove_container(container_id, force=True, v=True)
            except docker.errors.APIError as error:
                # A conflict means that the container is already removing itself.
                if error.status_code == HTTPStatus.CONFLICT:
                    self._wait_until_removed(container_id, _REMOVAL_WAIT_SECONDS)

    def containers(self, stack: str) -> dict[str, str]:
        """Map the id of each container of a stack to the id of the worker that made it.

        A container that is of no more use maps to "". Such a container has ended, or is this
        worker's own and was never started, as when Docker went down just then.
        """
        # While this worker is making a container, one that is not yet started may be needed.
        own_id = None if self._creations else self.labels.get(WORKER_LABEL)
        workers = {}
        for row in self.api.containers(all=True, filters={"label": f"{STACK_LABEL}={stack}"}):
            worker = row["Labels"].get(WORKER_LABEL, "")
            has_ended = row["State"] in ("exited", "removing", "dead")
            is_abandoned = row["State"] == "created" and worker == own_id
            workers[row["Id"]] = "" if has_ended or is_abandoned else worker
        return workers
