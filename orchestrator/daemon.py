"""Starts workers, orchestrators and servers, and is the program of the local stack's processes.

Those run as `python -m fumehood.orchestrator.daemon ROLE LOCK`. Each role imports its heavy
libraries, such as Docker's and Anthropic's, only when it is chosen.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from fumehood.orchestrator.api.server_options import ServerOptions
from fumehood.orchestrator.local import disk_reserve
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract import worker_config
from fumehood.sandbox.contract.worker_config import OrchestratorOptions, WorkerConfig
from fumehood.sandbox.telemetry.logs import log_to_stderr
from fumehood.tools.result import Failure

_DEFAULT_IDLE_SECONDS = 300
_MAX_SECONDS_BETWEEN_IDLE_CHECKS = 5
# The stack's processes get this long to end after SIGTERM, before they are killed.
_STOP_GRACE_SECONDS = 15


def run_worker(config: WorkerConfig) -> None:
    """Run a worker in this process until it is told to stop, as `fumehood worker` does."""
    from fumehood.sandbox.worker import worker_process

    log_to_stderr()
    worker_process.serve(settings.get("FUMEHOOD_REDIS_URL") or LocalStack().start_redis(), config)


def run_orchestrator(options: OrchestratorOptions) -> None:
    """Drive submitted runs in this process until it is told to stop."""
    from fumehood.orchestrator.runs import orchestrator_process

    log_to_stderr()
    orchestrator_process.serve(Backend(), options)


def run_server(options: ServerOptions) -> None:
    """Serve HTTP in this process until it is told to stop."""
    from fumehood.orchestrator.server import server_process

    log_to_stderr()
    server_process.serve(options)


def run_console(port: int, opens_browser: bool, show: Callable[[str], None]) -> None:
    """Serve the console to this machine's user until told to stop. `show` gets its address."""
    from fumehood.orchestrator.server import server_process

    logging.getLogger("uvicorn.error").disabled = True  # It would report each stream at Ctrl-C.
    server_process.serve_own_console(port, opens_browser, show)


def _stop_when_idle(stack: LocalStack) -> None:
    """Watch the local stack, and stop it once it has had no work for FUMEHOOD_IDLE seconds."""
    limit = settings.seconds("FUMEHOOD_IDLE") or _DEFAULT_IDLE_SECONDS
    backend = Backend(stack.url())
    last_activity = None
    idle_since = time.monotonic()
    while stack.folder.exists():
        time.sleep(min(limit / 4, _MAX_SECONDS_BETWEEN_IDLE_CHECKS))
        with contextlib.suppress(Failure):
            activity = backend.activity()
            if activity is None or activity != last_activity:
                last_activity = activity
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > limit:
                stack.stop_from_within()


def _watch_home(stack: LocalStack) -> None:
    """Wait until the local stack's folder is deleted, and then kill this process's group.

    Meanwhile, look after the reserve of disk space in that folder, once a second.
    """
    while stack.folder.exists():
        disk_reserve.tend_reserve(stack.folder)
        time.sleep(1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(_STOP_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _serve(stack: LocalStack, role: str, lock: str, server: str = "") -> None:
    """Run the local stack's worker, orchestrator or Redis, as `role` says.

    `lock` is the descriptor of the inherited lock file that marks the role as running. `server`
    says which Redis to start.
    """
    mark_ready = (stack.folder / f"{role}.ready").touch
    if role == "worker":
        from fumehood.sandbox.worker import worker_process

        url = stack.url()
        config = worker_config.load(settings.worker_config(), {}, unlimited=True)
        worker_process.serve(url, config, mark_ready)
    elif role == "orchestrator":
        from fumehood.orchestrator.runs import orchestrator_process

        orchestrator_process.serve(Backend(local=stack), OrchestratorOptions(), mark_ready)
    else:
        from fumehood.orchestrator.local import redis_server

        threading.Thread(target=_stop_when_idle, args=(stack,), daemon=True).start()
        redis_server.run_until_stopped(server, stack.url(), stack.folder, int(lock))


def main() -> None:
    """Serve the role in `sys.argv`. If it fails, leave the cause in a file for the client."""
    stack = LocalStack(renew=False)
    log_to_stderr()
    threading.Thread(target=_watch_home, args=(stack,), daemon=True).start()
    try:
        _serve(stack, *sys.argv[1:])
    except Failure as failure:
        (stack.folder / f"{sys.argv[1]}.failure").write_text(str(failure))
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
