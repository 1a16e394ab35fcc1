"""Copies inputs into a sandbox. One that went in before brings only the user's later edits."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import FileApi, Report
from fumehood.orchestrator.api.replies import FileChange
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.input_plan import EarlierCopy, Inputs, Plan
from fumehood.orchestrator.project.copy_in.sync_merge import SyncChoices, SyncMerge
from fumehood.orchestrator.project.diff import applied
from fumehood.orchestrator.project.diff.merging import Conflict, content_of, name_some
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git import position, repository
from fumehood.orchestrator.project.git.command import ask
from fumehood.orchestrator.project.git.position import POSITION_FILE, GitPosition
from fumehood.orchestrator.project.write_back import undo_records
from fumehood.sandbox.contract.protocol import SyncAnswer
from fumehood.sandbox.contract.records import Source, StoredInput
from fumehood.tools.result import Failure, InvalidInput

# A merge is tried this often, since an agent at work may change a file before the merge is used.
_TRIES = 6
# Every copy of a repository has this file.
_HEAD_FILE = ".git/HEAD"


class SyncOutcome(NamedTuple):
    """What a sync has changed in a sandbox."""

    changes: list[FileChange]
    # This clause names an input that the sandbox's set-up read, and that has changed since.
    stale_setup: str = ""


def copy_in(
    files: FileApi, sandbox: str, inputs: Inputs, report: Report, choices: SyncChoices
) -> SyncOutcome:
    """Copy inputs into a sandbox, and return what changed in those that had gone in before.

    Such an input brings only the user's later edits and commits, which are merged with the
    agent's. A conflict raises `Failure`, unless `choices` let it be marked.
    """
    before = Snapshot(files, sandbox, report)
    sources = before.sources() if before.checkpoint else []
    known = {(source["folder"], source["is_whole"]): source for source in sources}
    asked = {os.path.realpath(os.path.expanduser(path)) for path in inputs.paths}
    inputs = inputs._replace(hidden=inputs.hidden | _hidden_paths(sources))
    earlier = {}
    for (folder, is_whole), source in known.items():
        if is_whole and folder in asked and os.path.isdir(folder):
            undo_records.refuse_if_half_applied(Path(folder))
            if copy := _earlier_copy(before, source):
                earlier[Path(folder)] = copy
    changes: list[FileChange] = []
    stale_setup = ""
    for plan, stored in intake.upload_with_plans(files, sandbox, inputs, report, True, earlier):
        if (stored["source"]["folder"], stored["source"]["is_whole"]) in known:
            outcome = _bring_edits(files, sandbox, plan, stored, choices, report)
            changes += outcome.changes
            stale_setup = outcome.stale_setup
            continue
        if before.checkpoint:
            undo = f"`fumehood rewind {sandbox} {before.checkpoint}`"
            report(f"copying over what is there; {undo} undoes that")
        files.add_inputs(sandbox, requests.AddInputs(inputs=[stored]))
    return SyncOutcome(changes, stale_setup)


def _hidden_paths(sources: Iterable[Source]) -> frozenset[str]:
    """Return the absolute paths that were kept from the model when some inputs went in."""
    return frozenset(
        os.path.join(source["folder"], name)
        for source in sources
        for name in source.get("hidden", ())
    )


def _earlier_copy(snapshot: Snapshot, source: Source) -> EarlierCopy | None:
    """Return the last copy of a folder that a sandbox was given, or None if that had no .git."""
    view = requests.FileView(checkpoint=snapshot.checkpoint, input=source)
    with tempfile.TemporaryDirectory() as spool:
        found = snapshot.from_input(source, [POSITION_FILE, _HEAD_FILE], Path(spool))
        recorded = (
            position.parse(content_of(found[POSITION_FILE])) if POSITION_FILE in found else None
        )
    if recorded:
        return EarlierCopy(source, view, recorded)
    if not found or "head" not in source:
        return None
    # Release 0.2.0 recorded only the commit.
    folder = Path(source["folder"])
    head = "" if source["prefix"] else source["head"]
    branch = ask(folder, "symbolic-ref", "-q", "HEAD")
    known = GitPosition(root=head, head=head, branch=branch, has_all_refs=True)
    return EarlierCopy(
        source, view, known if repository.stands_alone(folder) else known.with_branch_only()
    )


def inputs_of(snapshot: Snapshot) -> list[Inputs]:
    """Return what went into a sandbox, as it would be asked for again, with the same secrets."""
    sources = {(source["folder"], source["is_whole"]): source for source in snapshot.sources()}
    found = []
    for (folder, is_whole), source in sources.items():
        paths = [folder]
        if not is_whole:
            single_files = (f"{folder}/{name}" for name in snapshot.names_from(source))
            paths = list(filter(os.path.exists, single_files))
        secrets = source.get("secrets", False)
        if not isinstance(secrets, bool):  # A relative path would be tried from here too.
            secrets = [os.path.join(folder, path) for path in secrets]
        found.append(Inputs(tuple(paths), secrets, hidden=_hidden_paths([source])))
    return found


def sync(files: FileApi, sandbox: str, choices: SyncChoices, report: Report) -> SyncOutcome:
    """Bring in the user's later edits to all of a sandbox's inputs, and return what changed.

    Raises `Failure` at a conflict that is not marked, and `InvalidInput` if nothing ever went in.
    """
    all_inputs = inputs_of(Snapshot(files, sandbox, report))
    if not all_inputs:
        raise InvalidInput(f"nothing was copied into {sandbox}, so there is nothing to sync")
    outcomes = [copy_in(files, sandbox, inputs, report, choices) for inputs in all_inputs]
    changes = [change for outcome in outcomes for change in outcome.changes]
    return SyncOutcome(changes, outcomes[-1].stale_setup)


def _bring_edits(
    files: FileApi,
    sandbox: str,
    plan: Plan,
    stored: StoredInput,
    choices: SyncChoices,
    report: Report,
) -> SyncOutcome:
    """Merge a later copy of an input into a sandbox, and return what changed.

    `stored` is the uploaded copy, and `plan` chose its files. Raises `Failure` at a conflict that
    is not marked, or if the agent keeps changing the files that are being merged.
    """
    # The worker has left these paths for the client to merge, as both sides changed them.
    contested: set[str] = set()
    for _ in range(_TRIES):
        with tempfile.TemporaryDirectory() as spool:
            snapshot = Snapshot(files, sandbox, report)
            merge = SyncMerge(snapshot, plan, stored, choices, Path(spool))
            merge.run(contested)
            request = requests.SyncFiles(
                input=stored,
                checkpoint=snapshot.checkpoint,
                paths=list(merge.results),
                merged=applied.store(snapshot, list(merge.results.values())),
                marked=merge.marked,
                spared=[name.rstrip("/") for names in plan.left_out.values() for name in names],
                carries_history=bool(plan.earlier),
            )
            answer = files.sync(sandbox, request)
            if not answer.contested:
                merge.save_record()
                _report_outcome(sandbox, merge, answer, report)
                changes = [
                    FileChange(path=path, status="conflict" if path in merge.marked else status)
                    for status, path in answer.changes
                ]
                return SyncOutcome(changes, answer.stale_setup)
            if contested.issuperset(answer.contested) and snapshot.is_current():
                clash = Conflict("a file on one side, and a folder on the other")
                raise merge.failure(dict.fromkeys(answer.contested, clash))
            contested.update(answer.contested)
    raise Failure(
        "Nothing was synced, as the agent keeps changing the files that you changed.", "tool_failed"
    )


def _report_outcome(sandbox: str, merge: SyncMerge, answer: SyncAnswer, report: Report) -> None:
    """Tell the user what became of their commits, and of applied work that their folder lacks."""
    if answer.commits:
        report(answer.commits)
    if merge.lacking and merge.choices.drop:
        report(f"dropped the applied work that your folder lacks, in {name_some(merge.lacking)}")
    elif merge.lacking:
        report(
            f"your folder lacks work that was applied to it, in {name_some(merge.lacking)}, "
            "and the "
            f"sandbox keeps that; `fumehood apply {sandbox} --again` brings it back, and "
            f"`fumehood sync {sandbox} --drop` drops it"
        )
    if merge.replaced:
        report(f"your edits took the place of applied work in {name_some(merge.replaced)}")
