"""Copies inputs into a sandbox. One that went in before brings only the user's later edits."""

import os
import tempfile
from pathlib import Path

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import FileApi, Report
from fumehood.orchestrator.api.replies import FileChange
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.input_plan import Inputs, Plan
from fumehood.orchestrator.project.diff import applied
from fumehood.orchestrator.project.diff.applied import Shared
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    can_be_marked,
    describe_conflicts,
    merge,
)
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.sandbox.contract.protocol import BASE, NOW
from fumehood.sandbox.contract.records import Source, StoredInput
from fumehood.tools.result import Failure, InvalidInput

# A merge is tried this often, since an agent at work may change a file before the merge is used.
_TRIES = 6


def copy_in(
    files: FileApi, sandbox: str, inputs: Inputs, report: Report, markers: bool = False
) -> list[FileChange]:
    """Copy inputs into a sandbox, and return what changed in those that had gone in before.

    Such an input brings only the user's later edits, which are merged with the agent's. A conflict
    raises `Failure`, unless `markers` is set and both sides can be written between conflict
    markers.
    """
    before = Snapshot(files, sandbox, report)
    sources = before.sources() if before.checkpoint else []
    known = {(source["folder"], source["is_whole"]) for source in sources}
    changes: list[FileChange] = []
    for plan, stored in intake.upload_with_plans(files, sandbox, inputs, report, may_fill=True):
        if (stored["source"]["folder"], stored["source"]["is_whole"]) in known:
            changes += _bring_edits(files, sandbox, plan, stored, markers, report)
            continue
        if before.checkpoint:
            undo = f"`fumehood rewind {sandbox} {before.checkpoint}`"
            report(f"copying over what is there; {undo} undoes that")
        files.add_inputs(sandbox, requests.AddInputs(inputs=[stored]))
    return changes


def sync(files: FileApi, sandbox: str, markers: bool, report: Report) -> list[FileChange]:
    """Bring in the user's later edits to all of a sandbox's inputs, and return what changed.

    The same secrets are let in as before. With `markers`, a conflict in text is marked in the file,
    and any other raises `Failure`. Raises `InvalidInput` if nothing ever went in.
    """
    snapshot = Snapshot(files, sandbox, report)
    sources = {(source["folder"], source["is_whole"]): source for source in snapshot.sources()}
    if not sources:
        raise InvalidInput(f"nothing was copied into {sandbox}, so there is nothing to sync")
    changes = []
    for (folder, is_whole), source in sources.items():
        paths = [folder]
        if not is_whole:
            single_files = (f"{folder}/{name}" for name in snapshot.names_from(source))
            paths = list(filter(os.path.exists, single_files))
        secrets = source.get("secrets", False)
        if not isinstance(secrets, bool):  # A relative path would be tried from here too.
            secrets = [os.path.join(folder, path) for path in secrets]
        inputs = Inputs(tuple(paths), secrets)
        changes += copy_in(files, sandbox, inputs, report, markers)
    return changes


def _bring_edits(
    files: FileApi, sandbox: str, plan: Plan, stored: StoredInput, markers: bool, report: Report
) -> list[FileChange]:
    """Merge a later copy of an input into a sandbox, and return what changed.

    `stored` is the uploaded copy, and `plan` chose its files. Raises `Failure` at a conflict that
    is not marked, or if the agent keeps changing the files that are being merged.
    """
    source = stored["source"]
    # The worker has left these paths for the client to merge, as both sides changed them.
    contested: set[str] = set()
    for _ in range(_TRIES):
        with tempfile.TemporaryDirectory() as folder:
            spool = Path(folder)
            snapshot = Snapshot(files, sandbox, report)
            record = applied.load(snapshot, plan.root, spool)
            # A file that was applied may stay out, as a secret does. The user has not deleted it.
            paths = sorted(contested | {path for path in record if plan.covers(path)})
            merged, shared, marked = _merge_paths(
                snapshot, source, stored["tree"], record, paths, spool, markers
            )
            request = requests.SyncFiles(
                input=stored,
                checkpoint=snapshot.checkpoint,
                paths=paths,
                merged=applied.store(snapshot, merged),
                marked=marked,
                spared=[name.rstrip("/") for names in plan.left_out.values() for name in names],
            )
            answer = files.sync(sandbox, request)
            if not answer.contested:
                if shared:
                    applied.save(snapshot, plan.root, record | shared)
                return [
                    FileChange(path=path, status="conflict" if path in marked else status)
                    for status, path in answer.changes
                ]
            if contested.issuperset(answer.contested) and snapshot.is_current():
                clash = Conflict("a file on one side, and a folder on the other")
                raise _conflict_failure(source, dict.fromkeys(answer.contested, clash))
            contested.update(answer.contested)
    raise Failure(
        "Nothing was synced, as the agent keeps changing the files that you changed.", "tool_failed"
    )


def _merge_paths(
    snapshot: Snapshot,
    source: Source,
    tree: str,
    record: dict[str, Shared],
    paths: list[str],
    spool: Path,
    markers: bool,
) -> tuple[list[Shared], dict[str, Shared], list[str]]:
    """Merge the user's versions of some paths, from the uploaded `tree`, with the sandbox's.

    `record` has what was applied to the user's folder before. Returns three things: each path's new
    base and merged file, in the order of `paths`; the entries to update in `record`; and the paths
    that got conflict markers. Raises `Failure` at a conflict, unless `markers` lets it be marked.
    """
    in_sandbox = snapshot.fetch(((side, path) for path in paths for side in (BASE, NOW)), spool)
    in_folder = snapshot.of_tree(tree).fetch(((NOW, path) for path in paths), spool)
    went_in = snapshot.from_input(source, [path for path in paths if path not in record], spool)
    merged = []
    shared = {}
    marked = []
    conflicts = {}
    for path in paths:
        base = in_sandbox.get((BASE, path))
        agents = in_sandbox.get((NOW, path))
        users = in_folder.get((NOW, path))
        ancestor = record[path].version_for(base, spool) if path in record else went_in.get(path)
        try:
            version = merge(ancestor, agents, users, spool)
        except Conflict as conflict:
            if not (markers and conflict.marked):
                conflicts[path] = conflict
            version = conflict.marked
            marked.append(path)
        try:
            new_base = merge(ancestor, base, users, spool)
        except Conflict:
            # The user has edited lines that came from the agent, and so made them their own.
            new_base = users
        merged.append(Shared(new_base, version))
        if path in record:
            shared[path] = Shared(new_base, users)
    if conflicts:
        raise _conflict_failure(source, conflicts)
    return merged, shared, marked


def _conflict_failure(source: Source, conflicts: dict[str, Conflict]) -> Failure:
    """Return the failure that tells the user which conflicts stopped a sync, and what to do."""
    advice = "Change one side"
    if can_be_marked(conflicts):
        advice += ", or with `fumehood sync --markers` let the agent resolve it"
    return Failure(
        f"Nothing was synced from {source['folder']}, because of {describe_conflicts(conflicts)}. "
        f"{advice}.",
        "tool_failed",
    )
