"""The Docker engine: locked-down containers, each with a guest that is ready for tasks."""

import contextlib
import socket
import threading
from dataclasses import dataclass, replace
from typing import Any

import docker

from fumehood.sandbox import bundle, lockdown
from fumehood.sandbox.channel import Broken, Channel
from fumehood.sandbox.policy import Policy, show_size
from fumehood.sandbox.session import Overdue, Session
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

ERRORS = (docker.errors.DockerException, OSError)  # requests' errors are OSErrors
STACK_LABEL, WORKER_LABEL = "fumehood.stack", "fumehood.worker"


@dataclass
class Container:
    id: str
    session: Session


def explain(error: Exception) -> str:
    return one_line(str(getattr(error, "explanation", None) or error), 400)


class Engine:
    def __init__(self, connections: int = 1) -> None:
        self._connections = connections  # through each guest's proxy at once
        try:
            self.api: Any = docker.from_env(timeout=60, max_pool_size=32).api
            self.info: Json = self.api.info()
        except ERRORS as error:
            reason = "permission denied" if "PermissionError" in str(error) else "no answer"
            raise Failure(
                f"Cannot reach a Docker engine ({reason}). Start Docker, or set DOCKER_HOST to an "
                "engine that you may use."
            ) from None
        self.labels: dict[str, str] = {}
        self._starting = threading.Semaphore(8)  # more at once only slows each of them down

    def fit(self, policy: Policy) -> Policy:
        """The policy as this engine can give it. What can never fit is refused."""
        for limit in ("memory", "disk"):
            if getattr(policy, limit) > self.info["MemTotal"]:
                raise Failure(
                    f"{limit} {policy.show(limit)} can never fit: the Docker engine has "
                    f"{show_size(self.info['MemTotal'])} of memory, and files live there too. "
                    f"Lower --{limit}.",
                    "denied",
                )
        return replace(policy, cpus=min(policy.cpus, self.info["NCPU"]))

    def start(self, policy: Policy, image: Json) -> Container:
        options, host = lockdown.container_options(policy, image, self.info)
        with self._starting, contextlib.ExitStack() as undo:
            try:
                created = self.api.create_container(
                    **options,
                    entrypoint=["python3", "-I", "-S", "-X", "utf8", "-c", bundle.BOOT],
                    command=["fumehood-guest"],
                    labels=self.labels,
                    host_config=self.api.create_host_config(**host),
                )
            except ERRORS as error:
                raise Failure(f"Docker could not create the sandbox: {explain(error)}") from None
            undo.callback(self.remove, created["Id"])
            try:
                session = Session(self._attach(created["Id"]))
                undo.callback(session.end, Broken("it did not start"))
                self.api.start(created["Id"])
                facts = self._greet(session, policy)
            except (*ERRORS, Broken) as error:
                raise Failure(
                    f"The image {policy.image} did not start. A sandbox needs python3 (3.9 or "
                    f"later) and bash. The cause: {explain(error)}"
                ) from None
            lockdown.check_guest(facts, self.info, policy)
            undo.pop_all()
        return Container(created["Id"], session)

    def _attach(self, container_id: str) -> Channel:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        attached = self.api.attach_socket(container_id, streams)
        connection = getattr(attached, "_sock", attached)  # wrapped, except under TLS
        if not isinstance(connection, socket.socket):
            raise Failure("A worker needs a unix:// or tcp:// DOCKER_HOST. Run it on that host.")
        return Channel(connection, attached._response.close)

    def _greet(self, session: Session, policy: Policy) -> Json:
        try:
            session.channel.send_raw(bundle.guest_program())
            hello = {"timeout": 30, "memory": policy.memory, "pids": policy.pids}
            return session.run({**hello, "connections": self._connections})[0].facts
        except Broken as error:
            last_words = session.channel.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Broken(last_words or str(error)) from None

    def destroy(self, container: Container) -> None:
        """It removes itself. Forcing that too can leave it half removed, on a busy engine."""
        container.session.end(Broken("it was closed"))
        if isinstance(container.session.broken, Overdue) or not self._goes(container.id, 1.5):
            with contextlib.suppress(*ERRORS):
                self.api.kill(container.id)
            for _ in range(15):  # short waits, in case one begins just as the removal ends
                if self._goes(container.id, 1):
                    break

    def _goes(self, container_id: str, seconds: float) -> bool:
        try:
            self.api.wait(container_id, timeout=seconds, condition="removed")
        except ERRORS as error:
            return isinstance(error, docker.errors.NotFound)
        return True

    def remove(self, container_id: str) -> None:
        """Return once the container is gone. If the engine fails, a later sweep removes it."""
        with contextlib.suppress(*ERRORS):
            try:
                self.api.remove_container(container_id, force=True, v=True)
            except docker.errors.APIError as error:
                if error.status_code == 409:  # it is removing itself
                    self._goes(container_id, 10)

    def containers(self, stack: str) -> dict[str, str]:
        """Each container of a stack, with the worker that started it, unless it has ended."""
        found = self.api.containers(all=True, filters={"label": f"{STACK_LABEL}={stack}"})
        ended = ("exited", "removing", "dead")
        return {
            row["Id"]: "" if row["State"] in ended else row["Labels"].get(WORKER_LABEL, "")
            for row in found
        }
