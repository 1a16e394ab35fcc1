"""Merges one sandbox's changes into another, as `apply` merges them into a folder."""

import contextlib
from typing import Any

from fumehood.orchestrator.project.diff import applied, comparison
from fumehood.orchestrator.project.diff.merging import Conflict, can_be_marked, listed, merge
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import is_same
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract.protocol import NOW, PutFiles
from fumehood.tools.result import Failure


def request(backend: Backend, source: str, target: str, markers: bool, **more: Any) -> PutFiles:
    """The one step that takes them. Raises `Failure` at a conflict that is not to be marked."""
    with comparison.compare(backend, source) as theirs:
        snapshot = Snapshot(backend, target)
        ours = snapshot.fetch(((NOW, change.path) for change in theirs.files), theirs.spool)
        merged, marked, conflicts = {}, [], {}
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
            way_out = " Set markers to get both versions in the files." * can_be_marked(conflicts)
            raise Failure(
                f"Nothing was taken, because of {listed(conflicts)}.{way_out}", "tool_failed"
            )
        tree = applied.store(backend, target, list(merged.values()))
    return PutFiles(state=snapshot.state, paths=list(merged), tree=tree, marked=marked, **more)


def summary(backend: Backend, sandbox: str) -> list[str] | None:
    """Each change in words, or None if they cannot be read."""
    with contextlib.suppress(Failure), comparison.compare(backend, sandbox) as found:
        return [f"{file['status']} {file['path']}" for file in comparison.summary(found.files)]
    return None
