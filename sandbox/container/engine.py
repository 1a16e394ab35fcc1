"""The Docker engine: locked-down containers, each with a guest that is ready for tasks."""

import contextlib
import logging
import re
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import docker

from fumehood.sandbox.config.options import show_size
from fumehood.sandbox.container import bundle, disks, lockdown, runtime
from fumehood.sandbox.container.channel import Broken, Channel, Exited
from fumehood.sandbox.container.session import Overdue, Session
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import Hello
from fumehood.sandbox.telemetry import faultpoints
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

ERRORS = (docker.errors.DockerException, OSError)  # requests' errors are OSErrors
STACK_LABEL, WORKER_LABEL = "fumehood.stack", "fumehood.worker"
STARVED = "it ran out of memory"
Mounts = Callable[[], contextlib.AbstractContextManager[Json | None]]  # good within the block
log = logging.getLogger("fumehood")


class _Unfit(Failure):
    """The image's own python3 or bash is missing, or does not work."""


@dataclass
class Container:
    """A running container, and the conversation with its guest."""

    id: str
    session: Session


def explain(error: Exception) -> str:
    """Docker's own words for an error."""
    return one_line(str(getattr(error, "explanation", None) or error), 400)


def _unreachable(error: Exception) -> str:
    reason = "permission denied" if "PermissionError" in str(error) else "no answer"
    return (
        f"Cannot reach a Docker engine ({reason}). Start Docker, or set DOCKER_HOST to an engine "
        "that you may use."
    )


class Engine:
    """Raises `Failure` if no engine answers, or if it cannot enforce the lockdown."""

    def __init__(self, connections: int = 1, in_memory: int = Policy.disk) -> None:
        self._connections = connections  # through each guest's proxy at once
        self._in_memory = in_memory  # the largest `disk` that is a tmpfs by choice
        try:
            self.api: Any = docker.from_env(timeout=60, max_pool_size=32).api
            self._probe: Any = docker.from_env(timeout=5, version=self.api.api_version).api
            self.info: Json = self.api.info()
        except ERRORS as error:
            raise Failure(_unreachable(error)) from None
        lockdown.check_engine(self.info)
        self.runtime = runtime.Runtime(self.api, self.info)
        self.default_image: Callable[[], str] = str  # its id; helpers run in it
        self._unfit: set[str] = set()  # ids of images that need it
        self.labels: dict[str, str] = {}
        self._making: set[object] = set()
        self._starting = threading.Semaphore(8)  # more at once only slows each of them down

    def problem(self) -> str:
        """Why the engine cannot be used just now, or nothing."""
        try:
            self._probe.ping()
        except ERRORS as error:
            return _unreachable(error)
        return ""

    def failure(self, what: str, error: Exception) -> Failure:
        """The failure of a step. If the engine is down, that is the cause, whatever the step."""
        return Failure(self.problem() or f"{what}: {explain(error)}")

    def fit(self, policy: Policy) -> Policy:
        """The policy as this engine can give it. What can never fit is refused."""
        lockdown.check_policy(self.info, policy)
        if policy.memory > self.info["MemTotal"]:
            raise Failure(
                f"memory {policy.show('memory')} can never fit: the Docker engine has "
                f"{show_size(self.info['MemTotal'])}. Lower --memory.",
                "denied",
            )
        return replace(policy, cpus=min(policy.cpus, self.info["NCPU"]))

    def start(self, policy: Policy, image: Json, layout: Layout) -> Container:
        """A container whose lockdown has been checked. Raises `Failure`, and leaves nothing."""
        with self.making():
            return self._start_on_any_storage(policy, image, layout)

    @contextlib.contextmanager
    def making(self) -> Iterator[None]:
        """For as long as a container is needed that has been created, and not started."""
        self._making.add(work := object())
        try:
            yield
        finally:
            self._making.remove(work)

    def _start_on_any_storage(self, policy: Policy, image: Json, layout: Layout) -> Container:
        if policy.disk > self._in_memory:
            try:
                return self._start_on_disk(policy, image, layout)
            except disks.NoDisk as lack:
                if policy.disk > self.info["MemTotal"]:
                    raise Failure(
                        f"disk {policy.show('disk')} does not fit on the Docker engine: {lack}, "
                        f"and it has {show_size(self.info['MemTotal'])} of memory. Lower --disk.",
                        "denied",
                    ) from None
                log.warning("files kept in memory", extra={"error": str(lack)})
        return self._start_any_image(policy, image, layout, contextlib.nullcontext)

    def _start_on_disk(self, policy: Policy, image: Json, layout: Layout) -> Container:
        kind = lockdown.dialect(self.info, None)
        if kind.is_podman:
            raise disks.NoDisk("Podman gives a container no volume with a quota")

        @contextlib.contextmanager
        def mounts() -> Iterator[Json]:
            with contextlib.ExitStack() as undo:
                try:
                    options = disks.helper_options(
                        self.default_image(), "runc" if kind.is_gvisor else None
                    )
                    helper = self._launch(*options, undo).session
                    uid = lockdown.user_of(policy, image)
                    made = disks.make(helper, policy, layout.sizes(policy.disk), uid)
                except disks.NoDisk:
                    raise
                except (Failure, Broken) as error:
                    raise disks.NoDisk(f"the helper for loop devices failed ({error})") from None
                faultpoints.reach("worker.after_disks", "")
                yield made
                try:
                    disks.confirm(helper)  # or a device may by now be another sandbox's
                except Broken:
                    raise Failure("The helper for loop devices was killed.") from None
                undo.pop_all()
                helper.end(Broken("it has done its work"))  # it removes itself

        return self._start_any_image(policy, image, layout, mounts)

    def _start_any_image(
        self, policy: Policy, image: Json, layout: Layout, mounts: Mounts
    ) -> Container:
        """Root could change the image's Python under the guest, so it always gets the runtime."""
        if not policy.root and image["Id"] not in self._unfit:
            with contextlib.suppress(_Unfit):
                return self._start(policy, image, layout, mounts, None)
            self._unfit.add(image["Id"])
        try:
            volume = self.runtime.volume(image["Id"], self.labels, self.default_image)
        except ERRORS as error:
            raise self.failure(
                "Docker could not make the volume for fumehood's runtime", error
            ) from None
        return self._start(policy, image, layout, mounts, volume)

    def _start(
        self, policy: Policy, image: Json, layout: Layout, mounts: Mounts, volume: str | None
    ) -> Container:
        python = runtime.PYTHON if volume else ["python3"]
        with self._starting, contextlib.ExitStack() as undo:
            with mounts() as on_disk:
                options, host = lockdown.container_options(
                    policy, image, layout, self.info, on_disk
                )
                host["mounts"] += [runtime.mount(volume)] if volume else []
                options["entrypoint"] = [*python, "-I", "-S", "-X", "utf8", "-c", bundle.BOOT]
                container = self._launch(options | {"command": ["fumehood-guest"]}, host, undo)
            facts = self._greet(container, self._hello(policy, image, layout, bool(on_disk)))
            if not facts.get("bash"):
                raise _Unfit("The sandbox has no bash.")
            lockdown.check_guest(facts, self.info, policy)
            undo.pop_all()
        return container

    def _launch(self, options: Json, host: Json, undo: contextlib.ExitStack) -> Container:
        """A container that runs. `undo` removes it."""
        try:
            config = self.api.create_host_config(**host)
            made = self.api.create_container(**options, labels=self.labels, host_config=config)
            undo.callback(self.remove, made["Id"])
            session = Session(self._attach(made["Id"]), self._connections)
        except ERRORS as error:
            raise self.failure("Docker could not create the sandbox", error) from None
        undo.callback(session.end, Broken("it did not start"))
        try:
            self.api.start(made["Id"])
        except ERRORS as error:
            if re.search(r"""["`]python3["`]""", explain(error)):  # it got as far as looking for it
                raise _Unfit(explain(error)) from None
            if "/dev/loop" in explain(error):
                raise disks.NoDisk(f"it cannot use loop devices ({explain(error)})") from None
            name = host["runtime"] or self.info.get("DefaultRuntime")
            raise self.failure(f"The runtime {name} could not start the sandbox", error) from None
        return Container(made["Id"], session)

    def _attach(self, container_id: str) -> Channel:
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        attached = self.api.attach_socket(container_id, streams)
        connection = getattr(attached, "_sock", attached)  # wrapped, except under TLS
        if not isinstance(connection, socket.socket):
            raise Failure("A worker needs a unix:// or tcp:// DOCKER_HOST. Run it on that host.")
        return Channel(connection, attached._response.close)

    def _hello(self, policy: Policy, image: Json, layout: Layout, is_on_disk: bool) -> Hello:
        kind = lockdown.dialect(self.info, policy.runtime)
        return Hello(
            op="hello",
            memory=policy.memory,
            pids=policy.pids,
            connections=self._connections,
            workdir=layout.workdir,
            home=layout.home,
            saved=list(layout.saved),
            env=policy.variables,
            system_disk=policy.disk * policy.root,
            reserve=disks.reserve(policy) * is_on_disk,
            trusts_atime=kind.trusts_atime,
            max_files=0 if is_on_disk or kind.limits_files else policy.max_files * 5 // 6,
            gvisor_user=lockdown.user_of(policy, image) * kind.is_gvisor,
        )

    def _greet(self, container: Container, hello: Hello) -> Json:
        try:
            with contextlib.suppress(Exited):  # the reading end hears why
                container.session.channel.send_raw(bundle.guest_program())
            return container.session.run(hello, 30)["facts"]
        except Broken as error:
            cause = self.post_mortem(container, error)
            raise _Unfit(f"The sandbox ended as it started, because {cause}.") from None

    def commit(self, container: Container, tag: str) -> None:
        """Make an image of a container's system. Raises Docker's errors."""
        patient = docker.from_env(timeout=3600, version=self.api.api_version)
        with contextlib.closing(patient):
            repository, _, version = tag.partition(":")
            patient.api.commit(container.id, repository, version)

    def post_mortem(self, container: Container, error: Broken) -> str:
        """End a broken container, and say why it broke. Its guest's last words go to the log."""
        self.destroy(container)
        last_words = container.session.channel.stderr.decode(errors="replace").strip()
        cause = str(error)
        if isinstance(error, Exited):
            cause = self._how_it_died(container.id)
            if last_words:
                cause = f"its guest crashed with {one_line(last_words.splitlines()[-1], 300)}"
        facts = {"container": container.id[:12], "cause": cause, "last_words": last_words or None}
        log.warning("container lost", extra=facts)
        return cause

    def _how_it_died(self, container_id: str) -> str:
        """From the engine's recent events, as the container has removed itself."""
        try:
            until = datetime.fromisoformat(self._probe.info()["SystemTime"]).timestamp()
            wanted = {"container": container_id, "event": ["die", "oom"]}
            events = list(self._probe.events(1, f"{until:.6f}", wanted, decode=True))
        except ERRORS:
            return "the Docker engine stopped answering"
        deaths = [event for event in events if event["Action"] == "die"]
        if not deaths:
            return "the Docker engine was restarted"
        status = deaths[0]["Actor"]["Attributes"].get("exitCode")
        if status != "137":
            return f"its guest exited with status {status}"
        last = deaths[0]["time"]
        starved = any(event["Action"] == "oom" and last - event["time"] < 3 for event in events)
        return STARVED if starved else "it was killed from outside"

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
        """Each container of a stack, with the worker that made it, unless it is of no more use.

        That includes our own that were never started, as when Docker went down just then.
        """
        own = None if self._making else self.labels.get(WORKER_LABEL)
        found = {}
        for row in self.api.containers(all=True, filters={"label": f"{STACK_LABEL}={stack}"}):
            worker, state = row["Labels"].get(WORKER_LABEL, ""), row["State"]
            is_over = state in ("exited", "removing", "dead") or (state, worker) == ("created", own)
            found[row["Id"]] = "" if is_over else worker
        return found
