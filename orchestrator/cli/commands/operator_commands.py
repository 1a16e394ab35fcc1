"""Commands that run and inspect the system itself."""

import socket
import webbrowser
from pathlib import Path
from typing import Any

import click

from fumehood.orchestrator import daemon
from fumehood.orchestrator.api.replies import Status
from fumehood.orchestrator.api.server_options import ServerOptions
from fumehood.orchestrator.cli import common
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.local.stack import LocalStack
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract import worker_config
from fumehood.sandbox.contract.records import WorkerState
from fumehood.sandbox.contract.worker_config import OrchestratorOptions, WorkerOptions

COMMANDS: list[click.Command] = []
_NOT_RUNNING = Status(
    redis=None, workers=[], orchestrators=[], waiting_sandboxes=0, queue_age=0, submitted_runs=0
)


@command(COMMANDS)
@click.option(
    "--config",
    "path",
    type=click.Path(path_type=Path),
    help="A TOML file with these keys, and secrets.",
)
@common.flags(WorkerOptions)
def worker(path: Path | None, **flags: Any) -> None:
    """Run a worker. Its policy options are the most that a job may ask.

    SIGTERM drains it. A second signal cancels the calls that still run.
    """
    daemon.run_worker(worker_config.load(path or settings.worker_config(), flags))


@command(COMMANDS)
@common.flags(OrchestratorOptions, "capacity", "metrics")
def orchestrator(**flags: Any) -> None:
    """Drive submitted runs. Only this needs the model key."""
    daemon.run_orchestrator(OrchestratorOptions.load(flags))


@command(COMMANDS)
@common.flags(ServerOptions)
def serve(**flags: Any) -> None:
    """Serve our API, E2B's and the console, to whoever has a token.

    It prints its address. Several can run behind one address.
    """
    daemon.run_server(ServerOptions.load(flags))


@command(COMMANDS)
@click.option("--no-open", is_flag=True, help="Only print the address.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any that is free.")
def ui(no_open: bool, port: int) -> None:
    """Open the console in your browser, until Ctrl-C.

    It prints an address that signs you in. With FUMEHOOD_URL, it opens that service's console.
    """

    def show(url: str) -> None:
        """Print the console's address."""
        terminal.print_result({"url": url}, url)

    if url := settings.get("FUMEHOOD_URL"):
        show(url)
        if not no_open:
            webbrowser.open(url)
    else:
        daemon.run_console(port, not no_open, show)


@command(COMMANDS)
@click.option(
    "--healthy",
    type=click.Choice(["worker", "orchestrator"]),
    help="Exit 1 unless one is fit for work on this host.",
)
def status(healthy: str | None) -> int:
    """Show workers, their load and memory, and the queue."""
    is_elsewhere = settings.get("FUMEHOOD_URL") or settings.get("FUMEHOOD_REDIS_URL")
    if is_elsewhere or LocalStack().running("redis"):
        state = connect().status()
        text = _describe_status(state)
    else:
        state = _NOT_RUNNING
        text = "The local stack is not running. It starts with the first command that needs it."
    terminal.print_result(state, text)
    return 1 if healthy and not _has_fit_process_here(state, healthy) else 0


def _describe_status(state: Status) -> str:
    """Return the lines that `fumehood status` prints for a running stack."""
    lines = [
        f"redis: {state['redis']}",
        f"queue: {state['waiting_sandboxes']} sandboxes wait for a worker; "
        f"oldest {state['queue_age']:.1f} s",
        f"orchestrators: {len(state['orchestrators'])}, "
        f"with {state['submitted_runs']} submitted runs",
    ]
    workers = state["workers"]
    header = ("WORKER", "STATE", "SANDBOXES", "BUSY", "WARM", "MEMORY")
    lines.append(terminal.table(header, map(_worker_row, workers)) if workers else "workers: none")
    lines += (f"{worker['id']}: {worker['problem']}" for worker in workers if worker.get("problem"))
    return "\n".join(lines)


def _worker_row(worker: WorkerState) -> tuple[object, ...]:
    """Return a worker's cells in the table of `fumehood status`."""
    condition = "draining" if worker["draining"] else "ready"
    return (
        worker["id"],
        "unfit" if worker.get("problem") else condition,
        f"{worker['sandboxes']}/{worker['capacity']}",
        worker["busy"],
        worker["warm"],
        f"{show_size(worker['memory'])} of {show_size(worker['engine_memory'])}",
    )


def _has_fit_process_here(state: Status, role: str) -> bool:
    """Return whether a worker or an orchestrator, as `role` says, is fit for work on this host."""
    if role == "worker":
        ids = [worker["id"] for worker in state["workers"] if not worker.get("problem")]
    else:
        ids = state["orchestrators"]
    # A process's id is its host's name, a hyphen and a random part.
    hosts = {process.rpartition("-")[0] for process in ids}
    return socket.gethostname().partition(".")[0] in hosts


@command(COMMANDS)
def down() -> None:
    """Stop the local stack. Runs and sandboxes are kept."""
    stopped = LocalStack().stop()
    text = f"stopped: {', '.join(stopped)}" if stopped else "nothing was running"
    terminal.print_result({"stopped": stopped}, text)
