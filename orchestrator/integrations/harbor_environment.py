"""A fumehood sandbox as an environment of Harbor, which names it by its module and its class."""

import asyncio
import collections
import contextlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import yaml
from harbor.environments import definition, tar_transfer
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode
from harbor.models.trial.paths import EnvironmentPaths
from pydantic import Field

from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.integrations import adapter_basics
from fumehood.orchestrator.integrations.adapter_basics import to_its_end
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract.protocol import STDOUT
from fumehood.tools.result import Json
from fumehood.tools.spec import MAX_TIMEOUT

_MAX_OUTPUT_BYTES = 64 * MIB
# Trials of one task wait for each other's build. The keys are the names of the images.
_build_locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)


class FumehoodOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` can set."""

    registry: str | None = Field(
        default=None, description="Push built images here, for workers on other machines."
    )
    runtime: str | None = Field(default=None, description="A Docker runtime, such as runsc.")


class FumehoodEnvironment(BaseEnvironment):
    """One trial's sandbox, which has root and the network that its task asks for."""

    options_model = FumehoodOptions
    options: FumehoodOptions

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._box: Sandbox | None = None
        self._kept_open = contextlib.ExitStack()
        # Docker would run commands as the image's USER.
        self._image_user: str | None = None

    @staticmethod
    def type() -> str:
        """Return the name by which Harbor reports this kind of environment."""
        return "fumehood"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Return which of Harbor's rules for the network a sandbox can keep."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Return that cores and memory are limits, and not reservations."""
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        """Raise unless the task has an image or a Dockerfile, and needs only one container."""
        compose_file = self.environment_dir / definition.COMPOSE_FILE_NAME
        if compose_file.exists():
            services = (yaml.safe_load(compose_file.read_bytes()) or {}).get("services") or {}
            if others := sorted(set(services) - {"main"}):
                raise ValueError(
                    f"The task {self.environment_name} needs several containers (main, "
                    f"{', '.join(others)}), and a fumehood sandbox is one."
                )
            if settings := sorted(set(services.get("main") or ()) - {"build"}):
                raise ValueError(
                    f"The task {self.environment_name} sets {', '.join(settings)} in "
                    f"{compose_file.name}, which a fumehood sandbox would not heed."
                )
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    @property
    def box(self) -> Sandbox:
        """Return the trial's sandbox. Raises `RuntimeError` unless it has been started."""
        if not self._box:
            raise RuntimeError("The environment has not been started.")
        return self._box

    async def start(self, force_build: bool) -> None:
        """Build the task's image if it names none, and start a sandbox of that."""
        image = self.task_env_config.docker_image
        if not image or not definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            image = await self._build(force_build)
        await to_its_end(lambda: self._start_sandbox(image))
        paths = EnvironmentPaths()
        await self.ensure_dirs([paths.agent_dir, paths.verifier_dir, paths.artifacts_dir])
        await self._upload_environment_dir_after_start()

    async def _build(self, force_build: bool) -> str:
        """Build the task's Dockerfile with this machine's Docker, and return the image's name."""
        registry = self.options.registry
        image = f"{registry + '/' if registry else ''}harbor-task:{self.environment_id}"
        async with _build_locks[image]:
            if force_build or await to_its_end(lambda: _config_of(image)) is None:
                await _docker("build", "--tag", image, str(self.environment_dir))
            if registry:
                await _docker("push", image)
        return image

    def _start_sandbox(self, image: str) -> None:
        """Start the sandbox, and keep its processes however long an agent thinks. This blocks."""
        task = self.task_env_config
        network = self.network_policy
        config = _config_of(image)
        keywords = {
            "image": image,
            "root": True,
            "entrypoint": config is None or bool(config.get("Entrypoint")),
            "runtime": self.options.runtime,
            "allow": ["*"] if network.network_mode == NetworkMode.PUBLIC else network.allowed_hosts,
            "cpus": task.cpus,
            "memory": task.memory_mb and f"{task.memory_mb}m",
            "disk": task.storage_mb and f"{task.storage_mb}m",
            "labels": {"harbor": self.session_id},
        }
        self._box = adapter_basics.start_sandbox(adapter_basics.shared_client(), None, keywords)
        self._kept_open.enter_context(self._box.keep_open())
        self._image_user = self._box.image().user or None

    async def stop(self, delete: bool) -> None:
        """Delete the sandbox. Unless Harbor says to `delete`, a named copy of it stays."""

        def end() -> None:
            """End the sandbox, if it has started. This blocks."""
            self._kept_open.close()
            if self._box and not delete:
                kept = self._box.fork(name=f"harbor-{self._box.name.removeprefix('tmp-')}")
                self.logger.info("The files stay in the sandbox %s.", kept.name)
            if self._box:
                self._box.remove()
                self._box = None

        await to_its_end(end)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a line for bash, beside any others. Raises `RuntimeError` if it times out."""
        chosen = next((u for u in (user, self.default_user, self._image_user) if u is not None), 0)
        name = str(chosen).partition(":")[0]  # The user gets the groups that the image gives it.
        keywords = {
            "cwd": cwd or self.task_env_config.workdir,
            "env": self._merge_env(env),
            "user": None if name in ("root", "0") else name,
        }
        argv = ["bash", "-c", command]
        done = await in_thread(
            lambda stop: adapter_basics.run_for_text(
                self.box, argv, _MAX_OUTPUT_BYTES, timeout_sec, beside=True, stop=stop, **keywords
            )
        )
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file in, with its mode."""
        source = Path(source_path)
        with open(source, "rb") as file:
            await to_its_end(lambda: self.box.write_bytes(target_path, file))
        await self.box.aexec(["chmod", f"{source.stat().st_mode & 0o777:o}", target_path])

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Copy a folder's content in. The folder that gets it keeps its own mode."""
        script = (
            'mkdir -p "$0" && mode=$(stat -c %a "$0") && tar -xof - -C "$0" && chmod $mode "$0"'
        )
        unpack = ["sh", "-c", script, target_dir]
        with tempfile.TemporaryFile() as archive:
            await to_its_end(lambda: tar_transfer.pack_dir(source_dir, archive, compress=False))
            archive.seek(0)
            done = await self.box.aexec(unpack, stdin=archive, timeout=MAX_TIMEOUT)
        if done.exit_code:
            raise RuntimeError(
                f"Cannot copy to {target_dir}: {done.stderr.decode(errors='replace')}"
            )

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file out."""
        content = await to_its_end(lambda: self.box.read_bytes(source_path))
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(content)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Copy a folder's content out. Harbor leaves out the entries that are unsafe."""
        with tempfile.TemporaryFile() as archive:

            def keep(stream: int, offset: int, data: bytes) -> None:
                """Write a piece of the archive at its offset."""
                if stream == STDOUT:
                    archive.seek(offset)
                    archive.write(data)

            pack = ["tar", "-cf", "-", "-C", source_dir, "."]
            done = await self.box.aexec(pack, timeout=MAX_TIMEOUT, on_output=keep, capture=False)
            if done.exit_code > 1:  # With 1, a file has only changed while it was read.
                raise RuntimeError(
                    f"Cannot copy from {source_dir}: tar exited with {done.exit_code}"
                )
            archive.seek(0)
            await to_its_end(lambda: tar_transfer.extract_dir(archive, target_dir))


def _config_of(image: str) -> Json | None:
    """Return an image's configuration, or None if this machine has no such image, or no Docker."""
    if not shutil.which("docker"):
        return None
    inspect = ["docker", "image", "inspect", "--format", "{{json .Config}}", image]
    done = subprocess.run(inspect, capture_output=True)
    return None if done.returncode else dict(json.loads(done.stdout) or {})


async def _docker(*arguments: str) -> None:
    """Run Docker's command line. Raises `SandboxBuildFailedError` with the end of its output."""
    if not shutil.which("docker"):
        raise SandboxBuildFailedError(
            "Building needs Docker here; or give the task a docker_image."
        )
    process = await asyncio.create_subprocess_exec(
        "docker", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output, _ = await process.communicate()
    except asyncio.CancelledError:
        process.kill()
        raise
    if process.returncode:
        printed = output[-2000:].decode(errors="replace")
        raise SandboxBuildFailedError(f"docker {arguments[0]} failed: {printed}")
