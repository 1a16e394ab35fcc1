"""Times one command in one harness. bench/evaluations.py runs it with the Python that has that."""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

IMAGE = os.environ["FUMEHOOD_IMAGE"]
COMMAND = "/bin/echo hi"


async def race(commands):
    """Print the milliseconds of each command, which take turns."""
    samples = {name: [] for name in commands}
    for round_number in range(11):
        for name, command in commands.items():
            for _ in range(5):
                began = time.perf_counter()
                output = await command()
                if output.strip() != "hi":
                    raise RuntimeError(f"{name} gave {output!r}")
                if round_number:
                    samples[name].append((time.perf_counter() - began) * 1000)
    Path(sys.argv[2]).write_text(json.dumps(samples))


def stdout_of(run):
    async def command():
        done = await run()
        return done.stdout or repr(done)

    return command


async def harbor(folder):
    from harbor.environments.docker.docker import DockerEnvironment
    from harbor.models.task.config import EnvironmentConfig
    from harbor.models.trial.paths import TrialPaths

    from fumehood.orchestrator.integrations.harbor_environment import FumehoodEnvironment

    commands = {}
    async with contextlib.AsyncExitStack() as stack:
        for name, kind in (("its own", DockerEnvironment), ("fumehood", FumehoodEnvironment)):
            paths = TrialPaths(folder / name.replace(" ", "-"))
            paths.mkdir()
            config = EnvironmentConfig(docker_image=IMAGE)
            environment = kind(folder, "bench", f"bench-{os.getpid()}", paths, config)
            stack.push_async_callback(environment.stop, delete=False)
            await environment.start(force_build=False)
            commands[name] = stdout_of(lambda run=environment.exec: run(COMMAND))
        await race(commands)


async def inspect(folder):
    from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment

    from fumehood.orchestrator.integrations.inspect_sandbox import FumehoodSandbox

    service = {"image": IMAGE, "x-local": True, "command": "sleep 3600", "network_mode": "none"}
    compose = folder / "compose.yaml"
    compose.write_text(json.dumps({"services": {"default": service}}))
    sides = {
        "its own": (DockerSandboxEnvironment, str(compose)),
        "fumehood": (FumehoodSandbox, None),
    }
    commands = {}
    async with contextlib.AsyncExitStack() as stack:
        for name, (kind, config) in sides.items():
            await kind.task_init("bench", config)
            boxes = await kind.sample_init("bench", config, {})
            stack.push_async_callback(kind.sample_cleanup, "bench", config, boxes, False)
            commands[name] = stdout_of(lambda run=boxes["default"].exec: run(COMMAND.split()))
        await race(commands)


async def others(_):
    """Pydantic AI and deepagents have no back end for Docker, so `docker exec` stands in."""
    import docker

    from fumehood.orchestrator import Client
    from fumehood.orchestrator.integrations.deepagents_backend import FumehoodBackend
    from fumehood.orchestrator.integrations.pydantic_workspace import FumehoodWorkspace

    container = docker.from_env().containers.run(
        IMAGE, "sleep 600", network_mode="none", detach=True
    )
    workspace = FumehoodWorkspace()

    async def docker_exec():
        return container.exec_run(["sh", "-c", COMMAND]).output.decode()

    async def deepagents():
        return (await backend.aexecute(COMMAND)).output

    try:
        with Client() as client, client.sandbox() as box:
            backend = FumehoodBackend(box)
            pydantic = stdout_of(lambda: workspace.run(COMMAND, shell=True))
            await race(
                {"docker exec": docker_exec, "Pydantic AI": pydantic, "deepagents": deepagents}
            )
    finally:
        container.remove(force=True)
        await workspace.destroy()


with tempfile.TemporaryDirectory() as temporary:
    harness = {"harbor": harbor, "inspect": inspect, "others": others}[sys.argv[1]]
    asyncio.run(harness(Path(temporary)))
