"""Makes a sandbox's changes in the user's folder: all of them, or none."""

import contextlib
import os
from pathlib import Path

from fumehood.orchestrator.project.branch import commit
from fumehood.orchestrator.project.changes import Change, Comparison
from fumehood.orchestrator.project.guard import Guard
from fumehood.orchestrator.project.origin import (
    Origin,
    Version,
    is_on_disk,
    version_on_disk,
)
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.protocol import EXECUTABLE, LINK
from fumehood.tools.result import Failure, InvalidInput


def apply(changes: Comparison, folder: Path | None, branch: str | None) -> None:
    if not (folder := folder or changes.origin.folder):
        raise InvalidInput(
            "nothing was copied in, so name the folder with --to, or use `fumehood cp`"
        )
    if not folder.is_dir():
        raise InvalidInput(f"the folder {folder} is not here; name another with --to")
    guard, deleted = Guard(folder), {change.path for change in changes.files if not change.new}
    obstacles = [
        f"{change.path} ({why})"
        for change in changes.files
        if (why := _obstacle(folder, guard, change, changes.origin, deleted))
    ]
    if obstacles:
        more = f" and {len(obstacles) - 5} more" if len(obstacles) > 5 else ""
        raise Failure(
            f"Nothing was applied to {folder}, because of {', '.join(obstacles[:5])}{more}. "
            "`fumehood diff` gives a patch to read and merge by hand.",
            "tool_failed",
        )
    if branch:
        commit(folder, changes, branch)
        return
    with Writer(folder) as writer:
        for change in changes.files:
            if not change.new:
                if is_on_disk(folder / change.path):
                    writer.delete(change.path)
            elif change.new.mode == LINK:
                writer.link(change.path, _target(change.new))
            else:
                with open(change.new.file, "rb") as source:
                    writer.file(
                        change.path, source, 0o777 if change.new.mode == EXECUTABLE else 0o666
                    )
    for path in deleted:
        with contextlib.suppress(OSError):  # as git does, take emptied folders away too
            for parent in Path(path).parents[:-1]:
                (folder / parent).rmdir()


def _target(version: Version) -> str:
    return os.fsdecode(version.file.read_bytes())


def _obstacle(
    folder: Path, guard: Guard, change: Change, origin: Origin, deleted: set[str]
) -> str | None:
    old, new = change.old, change.new
    if reason := guard.objection(change.path, _target(new) if new and new.mode == LINK else None):
        return reason
    if old and change.source != origin.folder:
        return f"it came from {change.source}; use `fumehood cp`"
    parents = (parent for parent in Path(change.path).parents if str(parent) in deleted)
    if any(is_on_disk(folder / parent) for parent in parents):
        return None  # a file or a link gives way to a folder
    try:
        now = version_on_disk(folder / change.path)
    except OSError as error:
        return error.strerror
    # A file that an earlier apply brought to this very state is no conflict.
    if any(version.matches(now) if version else not now for version in (old, new)):
        return None
    return "changed since it went in" if old else "you have one that did not go in"
