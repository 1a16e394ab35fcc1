"""Which commands there are. Their summaries are here too, so that `--help` imports none of them."""

import importlib

import click

# Each section of the help gives its commands' modules, and their docstrings' first sentences.
SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Runs": {
        "demo": ("demo", "Watch a scripted model fix a bug."),
        "run": ("run_commands", "Give the model a task, and watch it work."),
        "chat": ("run_commands", "Talk with the model, in one warm sandbox."),
        "submit": ("run_commands", "Queue a task for an orchestrator, and print the run's id."),
        "agent": ("agent_command", "Run Claude Code, Codex or any other agent inside a sandbox."),
        "batch": ("batch_command", "Run a JSON Lines file of tasks, and score them."),
        "check": ("batch_command", "Grade a run again, with its own check or with another."),
        "logs": ("run_commands", "Show what a run has done."),
        "wait": ("run_commands", "Wait for a run, print its answer, and exit as it did."),
        "resume": ("run_commands", "Go on after a crash, Ctrl-C or a spent budget."),
        "continue": ("run_commands", "Add a message to a run, and go on."),
        "approve": ("run_commands", "Let the call that a run waits on go ahead."),
        "deny": ("run_commands", "Refuse the call that a run waits on."),
        "cancel": ("run_commands", "Stop a run, and kill its call."),
        "ps": ("list_remove", "List runs, or named sandboxes."),
        "rm": ("list_remove", "Delete runs or named sandboxes, with their files."),
    },
    "History": {
        "fork": ("history_commands", "Start a new run from a turn's conversation and files."),
        "rewind": ("history_commands", "Take a named sandbox back to a checkpoint, or list them."),
        "ui": ("operator_commands", "Open the console in your browser, until Ctrl-C."),
        "report": ("history_commands", "Write a run as one self-contained HTML page."),
        "memory": ("history_commands", "List the names given to --remember, or show or clear one."),
    },
    "Files": {
        "diff": ("file_commands", "Show what the sandbox has changed, as a patch."),
        "apply": ("file_commands", "Merge those changes into your folder: all of them, or none."),
        "sync": ("file_commands", "Bring your later edits and commits in, and keep the agent's."),
        "cp": ("file_commands", "Copy a file or a folder out: cp ID:PATH TARGET."),
    },
    "Sandboxes": {
        "exec": ("sandbox_commands", "Run one program in a sandbox, and exit with its code."),
        "call": ("sandbox_commands", "Call one tool, and print what the model would get."),
        "tools": ("sandbox_commands", "List the tools; --json gives their schemas."),
        "mcp": ("sandbox_commands", "Serve a sandbox's tools over MCP on stdio."),
        "attach": ("terminal_commands", "Get a terminal in the live sandbox, beside the agent."),
        "shell": (
            "terminal_commands",
            "Get a terminal in a copy of a sandbox, which is then thrown away.",
        ),
        "forward": (
            "terminal_commands",
            "Show a sandbox's server on this machine's loopback, until Ctrl-C.",
        ),
    },
    "Operating": {
        "trust": ("trust", "Let this folder's fumehood.toml loosen the policy."),
        "worker": ("operator_commands", "Run a worker."),
        "orchestrator": ("operator_commands", "Drive submitted runs."),
        "status": ("operator_commands", "Show workers, their load and memory, and the queue."),
        "doctor": ("doctor", "Prove each limit in a live sandbox."),
        "df": ("room_commands", "Show what takes room."),
        "gc": ("room_commands", "Delete the blocks, images and volumes that nothing needs."),
        "verify": ("room_commands", "Read the whole store, and name what is damaged."),
        "down": ("operator_commands", "Stop the local stack."),
    },
    "Serving": {
        "serve": (
            "operator_commands",
            "Serve our API, E2B's and the console, to whoever has a token.",
        ),
        "token": ("account_commands", "Add, list and revoke the tokens of a service."),
        "tenant": ("account_commands", "List the tenants of a service, and set what each may use."),
        "audit": ("account_commands", "Show who did what through a service, the newest first."),
    },
}
MODULES = {name: row[0] for section in SECTIONS.values() for name, row in section.items()}


def load(name: str) -> click.Command:
    """Import and return a command. Raises `KeyError` for a name that is not in `MODULES`."""
    module = importlib.import_module(f"{__package__}.commands.{MODULES[name]}")
    commands: list[click.Command] = module.COMMANDS
    return next(command for command in commands if command.name == name)


def sections() -> dict[str, list[click.Command]]:
    """Import all commands, and return them by the section of the help that they are in."""
    return {title: list(map(load, section)) for title, section in SECTIONS.items()}
