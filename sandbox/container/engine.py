"""Starts locked-down containers, each with a guest that is ready for tasks."""

import contextlib
import logging
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import docker

from fumehood.sandbox.config.values import MIB, show_size
from fumehood.sandbox.container import (
    bundle,
    diagnosis,
    disks,
    hosts_file,
    image_accounts,
    lockdown,
    runtime,
)
from fumehood.sandbox.container.channel import Broken, Channel, Exited
from fumehood.sandbox.container.docker_connection import (
    ERRORS,
    Container,
    DockerConnection,
    docker_message,
)
from fumehood.sandbox.container.session import Session
from fumehood.sandbox.container.watch_budget import WatchBudget
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import DEFAULT_DISK, Policy
from fumehood.sandbox.guest.messages import Hello
from fumehood.sandbox.telemetry import faultpoints
from fumehood.tools.result import Failure, Json

# A default memory limit that is too large for the engine becomes this share of its memory.
_FITTED_MEMORY_SHARE = 0.75
# Starting more containers than this at once only slows each of them down.
_MAX_CONCURRENT_STARTS = 8
_HELLO_TIMEOUT_SECONDS = 30
# The guest's bytecode is kept for this many images.
_MAX_COMPILED_GUESTS = 32
# A container is started again at most this often, after the engine has shown what it lacks.
_MAX_RESTARTS = 3

# Such a function opens a block in which a container can be given its saved folders. The block
# gets their Docker mounts by path, or None if the folders are to be in memory.
_ProvideMounts = Callable[[], contextlib.AbstractContextManager[Json | None]]

log = logging.getLogger("fumehood")


class _UnfitImage(Failure):
    """The image's own python3 or bash is missing, or does not work."""


class _NoIpv6(Failure):
    """The engine's kernel has no IPv6, so a container cannot be given the address ::1."""


class _NoHostsFile(Failure):
    """A container for which Docker sets up no network could not be given its /etc/hosts."""


class _Wanted(NamedTuple):
    """The container that is to be started."""

    policy: Policy
    # This is Docker's description of the image.
    image: Json
    layout: Layout
    # These mounts take the place of the tmpfs of some saved folders, or are further ones.
    volumes: Sequence[Json]
    # Each of these further folders gets a loop device with this many bytes.
    further_disks: Mapping[str, int]


class Engine(DockerConnection):
    """A connection to a Docker engine, which also starts the containers of sandboxes."""

    def __init__(self, max_connections: int = 1, max_tmpfs: int = DEFAULT_DISK) -> None:
        """Connect to the Docker engine that the environment names.

        Each guest's proxy takes `max_connections` at once. A sandbox whose `disk` is at most
        `max_tmpfs` bytes keeps its files in memory, and a larger one on disk if that is possible.
        Raises `Failure` if no engine answers, or if the engine cannot enforce the lockdown.
        """
        self._max_connections = max_connections
        self._max_tmpfs = max_tmpfs
        super().__init__()
        lockdown.check_engine(self.info)
        self.runtime = runtime.Runtime(self.api, self.info)
        # The worker sets this to return the id of the default image, in which helpers run.
        self.default_image: Callable[[], str] = str
        # The worker sets this to load an image from the store by its id, and say if it was there.
        self.load_stored_image: Callable[[str, Callable[[str], object]], bool] = lambda *_: False
        # The images with these ids have proved to need fumehood's own Python and bash.
        self._unfit_image_ids: set[str] = set()
        self._has_ipv6 = True
        self._hosts_file = hosts_file.HostsFile(self.api)
        self._can_skip_network = True
        # This has the message that starts a guest from bytecode, by image and by runtime volume.
        self._compiled_guests: dict[tuple[str, str | None], bytes] = {}
        self.watch_budget = WatchBudget()
        # This set has one marker for each start that is under way or waits for its turn.
        self._starts: set[object] = set()
        self._start_slots = threading.Semaphore(_MAX_CONCURRENT_STARTS)

    def fit(self, policy: Policy, is_memory_default: bool) -> Policy:
        """Return the policy as this engine can give it. Raises `Failure` if it can never fit.

        A memory limit that the user never set is lowered to fit, and so is the number of CPUs.
        """
        lockdown.check_policy(self.info, policy)
        if is_memory_default and policy.memory > self.info["MemTotal"]:
            fitted = int(self.info["MemTotal"] * _FITTED_MEMORY_SHARE)
            policy = policy.replace(memory=fitted // MIB * MIB)
        if policy.memory > self.info["MemTotal"]:
            raise Failure(
                f"memory {policy.show('memory')} can never fit: the Docker engine has "
                f"{show_size(self.info['MemTotal'])}. Lower --memory.",
                "denied",
            )
        return policy.replace(cpus=min(policy.cpus, float(self.info["NCPU"])))

    @property
    def has_starts_in_line(self) -> bool:
        """Return whether more containers are to be started than can be at once."""
        return len(self._starts) > _MAX_CONCURRENT_STARTS

    def can_share_folders(self, policy: Policy) -> bool:
        """Return whether a sandbox's saved folders may be overlays on a shared base."""
        dialect = lockdown.dialect(self.info, policy.runtime)
        return not (dialect.is_gvisor or dialect.is_podman)

    def wants_disk(self, policy: Policy) -> bool:
        """Return whether a sandbox's saved folders belong on the engine's disk, not in memory."""
        return policy.disk > self._max_tmpfs

    def start(
        self,
        policy: Policy,
        image: Json,
        layout: Layout,
        volumes: Sequence[Json] = (),
        further_disks: Mapping[str, int] = {},
    ) -> Container:
        """Start a sandbox's container, check its lockdown, and return it ready for tasks.

        `image` is Docker's description of the image. Each of `volumes` takes the place of any saved
        folder at its path. `further_disks` has the sizes of more folders, which are to be on the
        engine's disk. Raises `Failure`, and leaves nothing behind.
        """
        wanted = _Wanted(policy, image, layout, volumes, further_disks)
        marker = object()
        self._starts.add(marker)
        has_lacked_hosts_file = False
        with self.keeping_unstarted(), contextlib.ExitStack() as at_end:
            at_end.callback(self._starts.remove, marker)
            for _ in range(_MAX_RESTARTS):
                try:
                    return self._start_on_any_storage(wanted)
                except _NoIpv6:
                    self._has_ipv6 = False
                except _NoHostsFile as lack:
                    self._hosts_file.forget()
                    if has_lacked_hosts_file:
                        log.warning("starts are slower", extra={"error": str(lack)})
                        self._can_skip_network = False
                    has_lacked_hosts_file = True
            return self._start_on_any_storage(wanted)

    def _start_on_any_storage(self, wanted: _Wanted) -> Container:
        """Start a container, with its files on the engine's disk if `policy.disk` is large.

        The files are in memory if the quota is small, or if the engine can give no disk. Raises
        `Failure` if they fit in neither place, or if the container does not start.
        """
        policy = wanted.policy
        if wanted.further_disks:
            return self._start_on_disk(wanted)
        if self.wants_disk(policy):
            try:
                return self._start_on_disk(wanted)
            except disks.NoDisk as lack:
                if policy.disk > self.info["MemTotal"]:
                    raise Failure(
                        f"disk {policy.show('disk')} does not fit on the Docker engine: {lack}, "
                        f"and it has {show_size(self.info['MemTotal'])} of memory. Lower --disk.",
                        "denied",
                    ) from None
                log.warning("files kept in memory", extra={"error": str(lack)})
        return self._start_any_image(wanted, contextlib.nullcontext)

    def _start_on_disk(self, wanted: _Wanted) -> Container:
        """Start a container whose saved folders are on loop devices on the engine's disk.

        Raises `NoDisk` if the engine cannot provide the devices, and `Failure` for other causes.
        """
        dialect = lockdown.dialect(self.info, None)
        if dialect.is_podman:
            raise disks.NoDisk("Podman gives a container no volume with a quota")
        helper_runtime = "runc" if dialect.is_gvisor else None
        return self._start_any_image(
            wanted, lambda: self._loop_device_mounts(wanted, helper_runtime)
        )

    @contextlib.contextmanager
    def _loop_device_mounts(self, wanted: _Wanted, helper_runtime: str | None) -> Iterator[Json]:
        """Make a loop device for each saved folder, and yield their Docker mounts by path.

        The mounts are good only within the block, while a helper container keeps the devices.
        The helper runs under `helper_runtime`, or the engine's default for None. Raises `NoDisk`
        if the devices cannot be made, and `Failure` if the helper dies during the block.
        """
        policy, image, layout, volumes, further_disks = wanted
        sizes = {**layout.sizes(policy.disk), **further_disks}
        for volume in volumes:
            sizes.pop(volume["Target"], None)
        with contextlib.ExitStack() as undo:
            try:
                options, host_options = disks.helper_options(self.default_image(), helper_runtime)
                helper = self._launch(options, host_options, undo).session
                owner = str(image_accounts.of_sandbox(image, policy.root))
                mounts = disks.make(helper, policy, sizes, owner)
            except disks.NoDisk:
                raise
            except (Failure, Broken) as error:
                raise disks.NoDisk(f"the helper for loop devices failed ({error})") from None
            faultpoints.reach("worker.after_disks", "")
            yield mounts
            try:
                # If the helper has died, a device may by now be another sandbox's.
                disks.check_helper(helper)
            except Broken:
                raise Failure("The helper for loop devices was killed.") from None
            undo.pop_all()
            # The helper removes itself once its session has ended.
            helper.end(Broken("it has done its work"))

    def _start_any_image(self, wanted: _Wanted, provide_mounts: _ProvideMounts) -> Container:
        """Start a container on the image's own Python and bash, or on fumehood's if those fail.

        A sandbox with root always gets fumehood's, since root could change the image's Python
        under the guest. Raises `Failure`.
        """
        image = wanted.image
        if not wanted.policy.root and image["Id"] not in self._unfit_image_ids:
            with contextlib.suppress(_UnfitImage):
                return self._start_guest(wanted, provide_mounts, None)
            self._unfit_image_ids.add(image["Id"])
        volume = self._runtime_volume(image)
        try:
            return self._start_guest(wanted, provide_mounts, volume)
        except Failure:
            # Another stack's gc may have removed the volume just before it was mounted.
            if self.problem() or self.runtime.seems_intact(volume):
                raise
        return self._start_guest(wanted, provide_mounts, self._runtime_volume(image))

    def _runtime_volume(self, image: Json) -> str:
        """Return the name of the volume with fumehood's Python and bash. Raises `Failure`."""
        try:
            return self.runtime.volume(image["Id"], self.labels, self.default_image)
        except ERRORS as error:
            what = "Docker could not make the volume for fumehood's runtime"
            raise self.failure(what, error) from None

    def _start_guest(
        self, wanted: _Wanted, provide_mounts: _ProvideMounts, runtime_volume: str | None
    ) -> Container:
        """Try once to start a locked-down container, boot its guest, and check the lockdown.

        `runtime_volume` names the volume with fumehood's Python and bash, or is None to use the
        image's. Raises `_UnfitImage` if those programs do not work, and `Failure` for other causes.
        """
        policy, image, layout, volumes, _ = wanted
        dialect = lockdown.dialect(self.info, policy.runtime)
        skips_network = self._can_skip_network and not (dialect.is_gvisor or dialect.is_podman)
        python = runtime.PYTHON if runtime_volume else ["python3"]
        with self._start_slots, contextlib.ExitStack() as undo:
            with provide_mounts() as disk_mounts:
                options, host_options = lockdown.container_options(
                    policy, image, layout, self.info, disk_mounts, volumes
                )
                options["network_disabled"] = skips_network
                if skips_network and not policy.root:
                    host_options["mounts"].append(self._hosts_mount(image))
                if not self._has_ipv6:
                    del host_options["sysctls"][lockdown.IPV6_SYSCTL]
                if runtime_volume:
                    host_options["mounts"].append(runtime.mount(runtime_volume))
                options["entrypoint"] = [*python, "-I", "-S", "-X", "utf8", "-c", bundle.BOOT]
                options["command"] = ["fumehood-guest"]
                container = self._launch(options, host_options, undo)
            hello = self._hello_task(policy, image, layout, is_on_disk=disk_mounts is not None)
            if skips_network and policy.root:
                hello["hosts"] = hosts_file.CONTENT
            facts = self._boot_guest(container, hello, (image["Id"], runtime_volume))
            if not facts.get("bash"):
                raise _UnfitImage("The sandbox has no bash.")
            lockdown.check_guest(facts, self.info, policy)
            self.watch_budget.learn_limits(facts.get("inotify"))
            container.session.watch_budget = self.watch_budget
            undo.pop_all()
        return container

    def _hosts_mount(self, image: Json) -> Any:
        """Return the mount of /etc/hosts for a container of an image. Raises `Failure`."""
        try:
            return self._hosts_file.mount(image["Id"], self.labels)
        except ERRORS as error:
            failure = self.failure("Docker could not create the sandbox", error)
            if self.problem() or isinstance(error, docker.errors.ImageNotFound):
                raise failure from None
            raise _NoHostsFile(str(failure)) from None

    def _launch(self, options: Json, host_options: Json, undo: contextlib.ExitStack) -> Container:
        """Create a container with Docker's options, attach to it, and start it.

        The steps that remove the container are pushed on `undo`. Raises `_UnfitImage` if the image
        has no python3, `NoDisk` if loop devices cannot be used, and `Failure` for other causes.
        """
        try:
            config = self.api.create_host_config(**host_options)
            created = self.api.create_container(**options, labels=self.labels, host_config=config)
            container_id = created["Id"]
            undo.callback(self.remove, container_id)
            session = Session(self._open_channel(container_id), self._max_connections)
        except ERRORS as error:
            if hosts_file.VOLUME in str(error):
                raise _NoHostsFile(docker_message(error)) from None
            raise self.failure("Docker could not create the sandbox", error) from None
        undo.callback(session.end, Broken("it did not start"))
        try:
            self.api.start(container_id)
        except ERRORS as error:
            complaint = docker_message(error)
            # A runtime that quotes the name python3 got as far as looking for that program.
            if re.search(r"""["`]python3["`]""", complaint):
                raise _UnfitImage(complaint) from None
            if hosts_file.VOLUME in str(error):
                raise _NoHostsFile(complaint) from None
            if "disable_ipv6" in complaint:
                raise _NoIpv6(complaint) from None
            if "/dev/loop" in complaint:
                raise disks.NoDisk(f"it cannot use loop devices ({complaint})") from None
            name = host_options["runtime"] or self.info.get("DefaultRuntime")
            raise self.failure(f"The runtime {name} could not start the sandbox", error) from None
        return Container(container_id, session)

    def _open_channel(self, container_id: str) -> Channel:
        """Return a channel over a container's stdin, stdout and stderr.

        Raises Docker's errors, and `Failure` if DOCKER_HOST gives no real socket, as with ssh://.
        """
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        attached = self.api.attach_socket(container_id, streams)
        # Docker's library wraps the socket, except under TLS.
        connection = getattr(attached, "_sock", attached)
        if not isinstance(connection, socket.socket):
            raise Failure("A worker needs a unix:// or tcp:// DOCKER_HOST. Run it on that host.")
        return Channel(connection, attached._response.close)

    def _hello_task(self, policy: Policy, image: Json, layout: Layout, is_on_disk: bool) -> Hello:
        """Return a guest's first task, which tells the guest its limits, folders and variables.

        `is_on_disk` is true if the saved folders are on loop devices, and not in memory.
        """
        dialect = lockdown.dialect(self.info, policy.runtime)
        mounts_limit_files = is_on_disk or dialect.limits_files
        account = image_accounts.of_sandbox(image, policy.root)
        return Hello(
            op="hello",
            memory=policy.memory,
            pids=policy.pids,
            connections=self._max_connections,
            workdir=layout.workdir,
            home=layout.home,
            saved=list(layout.saved),
            env=policy.variables,
            system_disk=policy.disk if policy.root else 0,
            reserve=disks.reserved_bytes(policy) if is_on_disk else 0,
            trusts_atime=dialect.trusts_atime,
            # The guest's limit stays a sixth below the number that a checkpoint may hold.
            max_files=0 if mounts_limit_files else policy.max_files * 5 // 6,
            gvisor_user=account.uid if dialect.is_gvisor else 0,
            gvisor_groups=[account.gid, *account.other_groups],
            hosts="",
            wants_bytecode=False,
        )

    def _boot_guest(
        self, container: Container, hello: Hello, python: tuple[str, str | None]
    ) -> Json:
        """Send the guest's program and `hello` to a new container, and return the guest's facts.

        The facts are what the guest sees of its own lockdown. `python` is the image's id and the
        runtime volume, if any. Raises `_UnfitImage` if the guest does not answer.
        """
        compiled = self._compiled_guests.get(python)
        hello["wants_bytecode"] = not compiled
        try:
            # If the container has exited, reading the answer fails too, and finds out why.
            with contextlib.suppress(Exited):
                container.session.channel.send_raw(compiled or bundle.guest_program())
            facts = container.session.run(hello, _HELLO_TIMEOUT_SECONDS)["facts"]
        except Broken as error:
            cause = self.post_mortem(container, error).cause
            cure = diagnosis.cure_for(self.info, cause)
            message = f"The sandbox ended as it started, because {cause}. {cure}"
            raise _UnfitImage(message.strip()) from None
        if not compiled:
            if len(self._compiled_guests) >= _MAX_COMPILED_GUESTS:
                self._compiled_guests.clear()
            self._compiled_guests[python] = bundle.compiled_guest_program(facts.pop("bytecode", ""))
        return facts
