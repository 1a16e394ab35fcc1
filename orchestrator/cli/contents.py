"""Which commands there are. Imports are most of a command's time, so only its own is loaded."""

import contextlib
import gc
import importlib
from collections.abc import Iterator

import click

# By section of the help: each command's module, and the first sentence of its docstring.
SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Runs": {
        "demo": ("runs", "Watch a scripted model fix a bug."),
        "run": ("runs", "Give the model a task, and watch it work."),
        "chat": ("runs", "Talk with the model, in one warm sandbox."),
        "submit": ("runs", "Queue a task for an orchestrator, and print the run's id."),
        "batch": ("runs", "Run a JSON Lines file of tasks."),
        "logs": ("runs", "Show what a run has done."),
        "wait": ("runs", "Wait for a run, print its answer, and exit as it did."),
        "resume": ("runs", "Go on after a crash, Ctrl-C or a spent budget."),
        "continue": ("runs", "Add a message to a run, and go on."),
        "approve": ("runs", "Let the call that a run waits on go ahead."),
        "deny": ("runs", "Refuse the call that a run waits on."),
        "cancel": ("runs", "Stop a run, and kill its call."),
        "ps": ("keeping", "List runs, or named sandboxes."),
        "rm": ("keeping", "Delete runs or named sandboxes, with their files."),
    },
    "History": {
        "fork": ("history", "Start a new run from a turn's conversation and files."),
        "rewind": ("history", "Take a named sandbox back to a checkpoint, or list them."),
        "report": ("history", "Write a run as one self-contained HTML page."),
        "memory": ("history", "List the names given to --remember, or show or clear one."),
    },
    "Files": {
        "diff": ("files", "Show what the sandbox has changed, as a patch."),
        "apply": ("files", "Merge those changes into your folder: all of them, or none."),
        "sync": ("files", "Bring your later edits in, and keep the agent's."),
        "cp": ("files", "Copy a file or a folder out: cp ID:PATH TARGET."),
    },
    "Sandboxes": {
        "exec": ("sandboxes", "Run one program in a sandbox, and exit with its code."),
        "call": ("sandboxes", "Call one tool, and print what the model would get."),
        "tools": ("sandboxes", "List the tools; --json gives their schemas."),
        "mcp": ("sandboxes", "Serve a sandbox's tools over MCP on stdio."),
        "attach": ("inside", "Get a terminal in the live sandbox, beside the agent."),
        "shell": ("inside", "Get a terminal in a copy of a sandbox, which is then thrown away."),
        "forward": ("inside", "Show a sandbox's server on this machine's loopback, until Ctrl-C."),
    },
    "Operating": {
        "trust": ("trust", "Let this folder's fumehood.toml loosen the policy."),
        "worker": ("operate", "Run a worker."),
        "orchestrator": ("operate", "Drive submitted runs."),
        "status": ("operate", "Show workers, their load and memory, and the queue."),
        "doctor": ("operate", "Prove each limit in a live sandbox."),
        "gc": ("operate", "Delete the stored blocks that no checkpoint needs."),
        "down": ("operate", "Stop the local stack."),
    },
}
MODULES = {name: row[0] for section in SECTIONS.values() for name, row in section.items()}


def load(name: str) -> click.Command:
    """Raises `KeyError` for a name that is not in `MODULES`."""
    with importing():
        module = importlib.import_module(f"{__package__}.{MODULES[name]}")
    commands: list[click.Command] = module.COMMANDS
    return next(command for command in commands if command.name == name)


def sections() -> dict[str, list[click.Command]]:
    """Loads them all."""
    return {title: list(map(load, section)) for title, section in SECTIONS.items()}


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Makes imports quicker. They make many objects, and no garbage worth collecting."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
