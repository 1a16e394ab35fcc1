"""Commands that run and inspect the system itself."""

import socket
from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.orchestrator.runs.driver import CAPACITY
from fumehood.orchestrator.service.backend.backend import Backend, Status
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.options import declared, show_size
from fumehood.sandbox.contract import policy, worker_config
from fumehood.sandbox.telemetry.logs import log_to_stderr

COMMANDS: list[click.Command] = []
_METRICS = declared(worker_config.WorkerConfig)["metrics"]


@command(COMMANDS)
@click.option(
    "--config",
    "path",
    type=click.Path(path_type=Path),
    help="A TOML file with these keys, and secrets.",
)
@common.flags(worker_config.OPTIONS)
def worker(path: Path | None, **flags: Any) -> None:
    """Run a worker. Its policy options are the most that a job may ask.

    SIGTERM drains it. A second signal cancels the calls that still run.
    """
    from fumehood.sandbox.worker import worker_process

    chosen = worker_config.load(path or settings.worker_config(), flags)
    log_to_stderr()
    worker_process.serve(settings.get("FUMEHOOD_REDIS_URL") or LocalStack().start_redis(), chosen)


@command(COMMANDS)
@common.flags({"capacity": CAPACITY, "metrics": _METRICS})
def orchestrator(capacity: str | None, metrics: str | None) -> None:
    """Drive submitted runs. Only this needs the model key."""
    from fumehood.orchestrator.runs import orchestrator_process

    runs = CAPACITY.parse(capacity or CAPACITY.default, "capacity")
    log_to_stderr()
    orchestrator_process.serve(
        Backend(), runs, metrics_address=metrics and _METRICS.parse(metrics, "metrics")
    )


@command(COMMANDS)
@click.option(
    "--healthy",
    type=click.Choice(["worker", "orchestrator"]),
    help="Exit 1 unless one is fit for work on this host.",
)
def status(healthy: str | None) -> int:
    """Show workers, their load and memory, and the queue."""
    if not settings.get("FUMEHOOD_REDIS_URL") and not LocalStack().running("redis"):
        idle: Status = {
            "redis": None,
            "workers": [],
            "orchestrators": [],
            "waiting_sandboxes": 0,
            "queue_age": 0,
            "submitted_runs": 0,
        }
        terminal.result(
            idle, "The local stack is not running. It starts with the first command that needs it."
        )
        return int(bool(healthy))
    state = connect().status()
    rows = [
        (
            w["id"],
            "unfit" if w.get("problem") else "draining" if w["draining"] else "ready",
            f"{w['sandboxes']}/{w['capacity']}",
            w["busy"],
            w["warm"],
            f"{show_size(w['memory'])} of {show_size(w['engine_memory'])}",
        )
        for w in state["workers"]
    ]
    waiting, orchestrators = state["waiting_sandboxes"], len(state["orchestrators"])
    lines = [
        f"redis: {state['redis']}",
        f"queue: {waiting} sandboxes wait for a worker; oldest {state['queue_age']:.1f} s",
        f"orchestrators: {orchestrators}, with {state['submitted_runs']} submitted runs",
        terminal.table(("WORKER", "STATE", "SANDBOXES", "BUSY", "WARM", "MEMORY"), rows)
        if rows
        else "workers: none",
        *(f"{w['id']}: {w['problem']}" for w in state["workers"] if w.get("problem")),
    ]
    terminal.result(state, "\n".join(lines))
    fit = [w["id"] for w in state["workers"] if not w.get("problem")]
    names = fit if healthy == "worker" else state["orchestrators"]
    here = socket.gethostname().partition(".")[0]
    return int(bool(healthy) and all(name.rpartition("-")[0] != here for name in names))


@command(COMMANDS)
@common.flags(policy.OPTIONS, "image", "runtime", "root")
def doctor(**flags: Any) -> int:
    """Prove each limit in a live sandbox."""
    from fumehood.orchestrator.cli.commands.doctor import examine

    checks = []
    for check in examine(connect(), {key: value for key, value in flags.items() if value}):
        checks.append(check)
        if not terminal.as_json:
            mark = (
                terminal.styled("✓ ", fg="green")
                if check["ok"]
                else terminal.styled("✗ ", fg="red")
            )
            terminal.say(
                mark, terminal.styled(f"{check['check']}\n{check['detail']}".strip()), err=False
            )
    held = all(check["ok"] for check in checks)
    terminal.result({"ok": held, "checks": checks}, "")
    return int(not held)


@command(COMMANDS)
def gc() -> None:
    """Delete the stored blocks that no checkpoint needs."""
    done = connect().gc()
    freed, kept = show_size(done["bytes"]), show_size(done["kept_bytes"])
    terminal.result(done, f"removed {done['objects']} objects ({freed}); {kept} are in use")
    for name in done["damaged_sandboxes"]:
        terminal.note(f"{name} has a damaged checkpoint, so all that it may need was kept")


@command(COMMANDS)
def down() -> None:
    """Stop the local stack. Runs and sandboxes are kept."""
    stopped = LocalStack().stop()
    terminal.result(
        {"stopped": stopped}, f"stopped: {', '.join(stopped)}" if stopped else "nothing was running"
    )
