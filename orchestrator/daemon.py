"""The local stack's background processes: `python -m fumehood.orchestrator.daemon ROLE LOCK`.

Each role imports only what it needs, for the sake of start-up time.
"""

import contextlib
import os
import signal
import sys
import threading
import time

from fumehood.orchestrator.local import disk_reserve
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract import worker_config
from fumehood.sandbox.telemetry.logs import log_to_stderr
from fumehood.tools.result import Failure


def _leave_when_idle(stack: LocalStack) -> None:
    limit, backend = settings.seconds("FUMEHOOD_IDLE") or 300, Backend(stack.url())
    seen, since = None, time.monotonic()
    while stack.folder.exists():
        time.sleep(min(limit / 4, 5))
        with contextlib.suppress(Failure):
            if (activity := backend.activity()) is None or activity != seen:
                seen, since = activity, time.monotonic()
            elif time.monotonic() - since > limit:
                stack.stop_from_within()


def _watch_home(stack: LocalStack) -> None:
    while stack.folder.exists():
        disk_reserve.tend_reserve(stack.folder)
        time.sleep(1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(15)
    os.killpg(0, signal.SIGKILL)


def _serve(stack: LocalStack, role: str, lock: str, server: str = "") -> None:
    ready = (stack.folder / f"{role}.ready").touch
    if role == "worker":
        from fumehood.sandbox.worker import worker_process

        worker_process.serve(
            stack.url(), worker_config.load(settings.worker_config(), {}, unlimited=True), ready
        )
    elif role == "orchestrator":
        from fumehood.orchestrator.runs import orchestrator_process as orchestrator

        orchestrator.serve(Backend(local=stack), ready=ready)
    else:
        from fumehood.orchestrator.local import redis_server

        threading.Thread(target=_leave_when_idle, args=(stack,), daemon=True).start()
        redis_server.keep(server, stack.url(), stack.folder, int(lock))


def main() -> None:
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
