"""Merges one sandbox's changes into another, as `apply` merges them into a folder."""

import contextlib

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import FileApi
from fumehood.orchestrator.project.diff import applied, comparison
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    can_be_marked,
    describe_conflicts,
    merge,
)
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import is_same
from fumehood.sandbox.contract.protocol import NOW
from fumehood.tools.result import Failure


def request(files: FileApi, source: str, target: str, markers: bool) -> requests.TakeFiles:
    """Merge the changes of the sandbox `source` with the files of `target`, and upload the result.

    Returns the request that puts the merged files into `target` in one step. A conflict raises
    `Failure`, unless `markers` is set and both sides can be written between conflict markers.
    """
    with comparison.compare(files, source) as theirs:
        snapshot = Snapshot(files, target)
        ours = snapshot.fetch(((NOW, change.path) for change in theirs.files), theirs.spool)
        merged = {}
        marked = []
        conflicts = {}
        for change in theirs.files:
            now = ours.get((NOW, change.path))
            try:
                version = merge(change.old, change.new, now, theirs.spool)
            except Conflict as conflict:
                if not (markers and conflict.marked):
                    conflicts[change.path] = conflict
                version = conflict.marked
                marked.append(change.path)
            if not is_same(version, now):
                merged[change.path] = applied.Shared(None, version)
        if conflicts:
            message = f"Nothing was taken, because of {describe_conflicts(conflicts)}."
            if can_be_marked(conflicts):
                message += " Set markers to get both versions in the files."
            raise Failure(message, "tool_failed")
        tree = applied.store(snapshot, list(merged.values()))
    return requests.TakeFiles(
        checkpoint=snapshot.checkpoint, paths=list(merged), tree=tree, marked=marked
    )


def summary(files: FileApi, sandbox: str) -> list[str] | None:
    """Return a line such as "added a.py" for each change in a sandbox, or None if reading fails."""
    with contextlib.suppress(Failure), comparison.compare(files, sandbox) as found:
        return [f"{file['status']} {file['path']}" for file in comparison.summary(found.files)]
    return None
