"""Commands that measure, free and check what a stack keeps."""

import click

from fumehood.orchestrator.api.replies import DiskUsage
from fumehood.orchestrator.cli.common import command, connect
from fumehood.orchestrator.cli.render import terminal
from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract.records import DamagedFile

COMMANDS: list[click.Command] = []
# `df` names this many of the largest runs, sandboxes and cached set-ups.
_LARGEST = 10
_KINDS_IN_WORDS = {
    "run": "run",
    "named": "sandbox",
    "temporary": "unnamed sandbox",
    "set-up": "cached set-up",
    "image": "an image for --root",
    "base": "files that forks share",
    "system": "a set-up's image",
    "packages": "an image of --with",
    "default": "default image",
    "runtime": "runtime volume",
}


@command(COMMANDS)
def df() -> None:
    """Show what takes room."""
    usage = connect().disk_usage()
    terminal.print_result(usage, _describe_usage(usage))


def _describe_usage(usage: DiskUsage) -> str:
    """Return the lines that `fumehood df` prints."""
    stored = usage["stored"]
    lines = [f"The store has {show_size(usage['store_bytes'])}. What is shared counts for each:"]
    rows = [
        (item["name"], _KINDS_IN_WORDS[item["kind"]], show_size(item["bytes"]))
        for item in stored[:_LARGEST]
    ]
    lines.append(terminal.table(("NAME", "KIND", "SIZE"), rows) if rows else "nothing")
    if len(stored) > _LARGEST:
        lines.append(f"and {len(stored) - _LARGEST:,} smaller ones; --json lists them all")
    items = usage["items"]
    total = show_size(sum(item["bytes"] for item in items))
    lines.append(f"\nThe Docker engine of {usage['host']} has {total} of fumehood's:")
    engine_rows = [
        (
            item["name"],
            _KINDS_IN_WORDS[item["kind"]],
            show_size(item["bytes"]),
            "kept" if item["in_use"] else "`fumehood gc` frees it",
        )
        for item in items
    ]
    lines.append(
        terminal.table(("NAME", "KIND", "SIZE", "USE"), engine_rows) if items else "nothing"
    )
    budget = show_size(usage["cache_size"])
    lines.append(f"\nCached set-ups and their images are each kept within {budget}.")
    return "\n".join(lines)


@command(COMMANDS)
def gc() -> None:
    """Delete the blocks, images and volumes that nothing needs."""
    counts = connect().gc()
    freed = show_size(counts["bytes"])
    kept = show_size(counts["kept_bytes"])
    text = f"removed {counts['objects']} objects ({freed}); {kept} are in use"
    if count := counts["images_and_volumes"]:
        size = show_size(counts["engine_bytes"])
        text += f"\nremoved {count} images, volumes and files that forks shared ({size})"
    terminal.print_result(counts, text)
    for name in counts["damaged_sandboxes"]:
        terminal.note(f"{name} has a damaged checkpoint, so all that it may need was kept")
    if counts["damaged_blocks"]:
        terminal.note("the store has damaged blocks; `fumehood verify` names their files")


@command(COMMANDS)
def verify() -> int:
    """Read the whole store, and name what is damaged.

    It exits with 1 if anything is.
    """
    report = connect().verify()
    lines = [
        f"{sandbox}: {_describe_damage(file)}"
        for sandbox, files in report["damaged"].items()
        for file in files
    ]
    is_damaged = bool(lines or report["bad_blocks"])
    verdict = f"{report['bad_blocks']:,} are missing or damaged" if is_damaged else "all are sound"
    lines.append(f"read {report['blocks']:,} blocks; {verdict}")
    terminal.print_result(report, "\n".join(lines))
    return int(is_damaged)


def _describe_damage(file: DamagedFile) -> str:
    """Return a damaged file's path, and which checkpoint has it."""
    which = "the current checkpoint" if file["is_current"] else "the earlier checkpoint"
    return f"{file['path'] or 'its own record'}, in {which} {file['checkpoint']}"
