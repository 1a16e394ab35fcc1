"""Other ways to run a command, each as a function that runs /bin/echo and checks its output."""

import asyncio
import contextlib
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from typing import Any

from bench.measure import ECHO, Action, expect_hi
from tests.support.fleet import free_port, until

IMAGE = os.environ["FUMEHOOD_IMAGE"]


def docker_run(fleet: Any) -> None:
    expect_hi(fleet.docker.containers.run(IMAGE, ECHO, network_mode="none", remove=True))


@contextlib.contextmanager
def docker_exec(fleet: Any) -> Iterator[Action]:
    """Through the API, which is faster than the docker command."""
    container = fleet.docker.containers.run(IMAGE, "sleep 3600", network_mode="none", detach=True)
    try:
        yield lambda: expect_hi(container.exec_run(ECHO).output)
    finally:
        container.remove(force=True)


@contextlib.contextmanager
def llm_sandbox() -> Iterator[Action]:
    from llm_sandbox import SandboxSession

    with SandboxSession(
        image=IMAGE,
        keep_template=True,
        skip_environment_setup=True,
        runtime_configs={"network_mode": "none", "command": "bash"},
    ) as session:
        yield lambda: expect_hi(session.execute_command(" ".join(ECHO)).stdout)


@contextlib.contextmanager
def swe_rex(fleet: Any) -> Iterator[tuple[Action, Action]]:
    """Its stateless call and its shell. The server gets a head start: it has no container."""
    from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest
    from swerex.runtime.remote import RemoteRuntime

    port, token = free_port(), secrets.token_hex(16)
    options = ["--host", "127.0.0.1", "--port", port, "--auth-token", token]
    fleet.spawn([sys.executable, "-m", "swerex", *options])

    def listening() -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    until(listening)
    runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=token)
    command, line = Command(command=ECHO), BashAction(command=" ".join(ECHO))
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        run = loop.run_until_complete
        run(runtime.create_session(CreateBashSessionRequest()))
        yield (
            lambda: expect_hi(run(runtime.execute(command)).stdout),
            lambda: expect_hi(run(runtime.run_in_session(line)).output),
        )
