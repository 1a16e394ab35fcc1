"""Copies inputs into a sandbox. One that went in before brings only the user's later edits."""

import contextlib
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.plan import Plan
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.diff import applied
from fumehood.orchestrator.project.diff.applied import Shared
from fumehood.orchestrator.project.diff.merging import Conflict, can_be_marked, listed, merge
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import BASE, NOW, Call
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line

_TRIES = 6  # an agent at work may change a file between the merge and its use


def copy_in(
    backend: Backend, sandbox: str, paths: Sequence[str], secrets: Secrets, markers: bool = False
) -> list[Json]:
    """Returns the `path` and `status` of each file that a later copy changed. Raises `Failure`."""
    changes: list[Json] = []
    record = backend.sandboxes.get(sandbox)
    known = (
        [(s["folder"], s["is_whole"]) for s in Snapshot(backend, sandbox).sources()]
        if record.head
        else []
    )
    for plan, tree, source in intake.stored(backend, sandbox, paths, secrets, may_fill=True):
        if (source["folder"], source["is_whole"]) in known:
            changes += _bring(backend, sandbox, plan, tree, source, markers)
            continue
        if record.head:
            backend.report(
                f"copying over what is there; `fumehood rewind {sandbox} {record.head}` undoes that"
            )
        backend.calls.call(sandbox, Call(protocol.LayInput(tree=tree, source=source))).checked()
    return changes


def sync(backend: Backend, sandbox: str, markers: bool) -> list[Json]:
    """`copy_in` of all that went in, with the same secrets as then."""
    snapshot, changes = Snapshot(backend, sandbox), []
    sources = {(source["folder"], source["is_whole"]): source for source in snapshot.sources()}
    if not sources:
        raise InvalidInput(f"nothing was copied into {sandbox}, so there is nothing to sync")
    for (folder, is_whole), source in sources.items():
        secrets: Secrets = source.get("secrets", False)
        paths = (
            [folder] if is_whole else [f"{folder}/{name}" for name in snapshot.names_from(source)]
        )
        changes += copy_in(
            backend, sandbox, [p for p in paths if is_whole or Path(p).exists()], secrets, markers
        )
    return changes


def _bring(
    backend: Backend, sandbox: str, plan: Plan, tree: str, source: Source, markers: bool
) -> list[Json]:
    is_run, contested = bool(backend.runs.info(sandbox)), set[str]()
    for _ in range(_TRIES):
        with tempfile.TemporaryDirectory() as folder:
            spool, snapshot = Path(folder), Snapshot(backend, sandbox)
            record = applied.load(snapshot, plan.root, spool)
            # A file that was applied may stay out, as a secret does. The user has not deleted it.
            paths = sorted(contested | {path for path in record if plan.covers(path)})
            merged, shared, marked = _merge(snapshot, source, tree, record, paths, spool, markers)
            request = protocol.SyncInput(
                tree=tree,
                source=source,
                state=snapshot.state,
                paths=paths,
                merged=applied.store(backend, sandbox, merged),
                spared=[name.rstrip("/") for names in plan.left_out.values() for name in names],
                tells=not is_run,
            )
            answer = backend.calls.call(sandbox, Call(request)).checked().data
            if not answer["contested"]:
                if shared:
                    applied.save(backend, sandbox, plan.root, record | shared)
                if is_run and answer["news"]:
                    backend.runs.post(sandbox, answer["news"] + _to_resolve(marked), is_quiet=True)
                return [
                    {"path": path, "status": "conflict" if path in marked else status}
                    for status, path in answer["changes"]
                ]
            if contested.issuperset(answer["contested"]) and snapshot.is_current():
                clash = Conflict("a file on one side, and a folder on the other")
                raise _refusal(source, dict.fromkeys(answer["contested"], clash))
            contested.update(answer["contested"])
    raise Failure(
        "Nothing was synced, as the agent keeps changing the files that you changed.", "tool_failed"
    )


def _merge(
    snapshot: Snapshot,
    source: Source,
    tree: str,
    record: dict[str, Shared],
    paths: list[str],
    spool: Path,
    markers: bool,
) -> tuple[list[Shared], dict[str, Shared], list[str]]:
    """Each path's new base and file, what the folder then shares, and the paths with markers."""
    ours = snapshot.fetch(((side, path) for path in paths for side in (BASE, NOW)), spool)
    theirs = snapshot.of_tree(tree).fetch(((NOW, path) for path in paths), spool)
    went_in = snapshot.from_input(source, [path for path in paths if path not in record], spool)
    merged, shared, marked, conflicts = [], {}, [], {}
    for path in paths:
        base, users = ours.get((BASE, path)), theirs.get((NOW, path))
        ancestor = record[path].on(base, spool) if path in record else went_in.get(path)
        try:
            version = merge(ancestor, ours.get((NOW, path)), users, spool)
        except Conflict as conflict:
            if not (markers and conflict.marked):
                conflicts[path] = conflict
            version = conflict.marked
            marked.append(path)
        new_base = users
        with contextlib.suppress(Conflict):  # then the user has made the agent's lines their own
            new_base = merge(ancestor, base, users, spool)
        merged.append(Shared(new_base, version))
        if path in record:
            shared[path] = Shared(new_base, users)
    if conflicts:
        raise _refusal(source, conflicts)
    return merged, shared, marked


def _refusal(source: Source, conflicts: dict[str, Conflict]) -> Failure:
    way_out = ", or with `fumehood sync --markers` let the agent resolve it"
    return Failure(
        f"Nothing was synced from {source['folder']}, because of {listed(conflicts)}. Change one "
        f"side{way_out * can_be_marked(conflicts)}.",
        "tool_failed",
    )


def _to_resolve(marked: Collection[str]) -> str:
    named = one_line(", ".join(marked), 1000)
    return f" Your edits and theirs conflict in {named}. Resolve the markers there." * bool(marked)
