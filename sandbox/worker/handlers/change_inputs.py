"""Requests that put the user's files into a workspace: an input, later edits, or merged files."""

import os
from collections.abc import Callable

from fumehood.sandbox.checkpoints import syncing, version1
from fumehood.sandbox.checkpoints.state import State, overlay_inputs
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import Transfer
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers.json_tasks import run_json_task
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.setups import reads
from fumehood.tools.result import InvalidInput, Result
from fumehood.tools.text import one_line


def _load_merges(
    trees: Trees, seen_state: str, merge_tree: str, paths: list[str]
) -> dict[bytes, syncing.Merged]:
    """Return the caller's merge of each of `paths`, with the entry that it saw when it merged.

    `seen_state` names the state that the caller saw. `merge_tree` is the hex ref of the tree that
    it uploaded, in which the Nth path's new version is named vN, and its new base bN.
    """
    seen_workspace = State.load(trees.blocks, seen_state).workspace
    merge_ref = bytes.fromhex(merge_tree)
    merges = {}
    for number, path in enumerate(map(os.fsencode, paths)):
        merges[path] = syncing.Merged(
            workspace=trees.find(merge_ref, b"v%d" % number),
            base=trees.find(merge_ref, b"b%d" % number),
            seen=trees.find(seen_workspace, path),
        )
    return merges


def _apply_merge(
    workspace: Workspace, merge: Callable[[State, Trees], syncing.Synced]
) -> syncing.Synced:
    """Give a workspace the state that `merge` makes of its own, and return the merge's outcome.

    If the merge leaves any path contested, the workspace stays as it is.
    """
    outcomes = []

    def merged_state(state: State, trees: Trees) -> State:
        """Run the merge, and return its new state, or the old `state` if a path is contested."""
        outcome = merge(state, trees)
        outcomes.append(outcome)
        return state if outcome.contested else outcome.state

    workspace.change_files(merged_state)
    return outcomes[0]


def sync(attempt: Attempt, request: protocol.SyncInput) -> protocol.SyncAnswer:
    """Bring the user's edits and commits into the workspace, and tell the model if asked to.

    Returns what changed, or else the contested paths, which the caller must merge first.
    """
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)

    def merge_edits(state: State, trees: Trees) -> syncing.Synced:
        """Merge the input's new tree into `state`. Raises `InvalidInput` if it lacks that input."""
        if syncing.earlier_input_index(state, request.source) is None:
            raise InvalidInput("the sandbox was rewound to before that input went in")
        merges = _load_merges(trees, request.state, request.merged, request.paths)
        new_tree = bytes.fromhex(request.tree)
        spared = set(map(os.fsencode, request.spared))
        source = request.source
        return syncing.sync(trees, state, source, new_tree, merges, spared, request.carries_history)

    outcome = _apply_merge(workspace, merge_edits)
    if outcome.contested:
        return protocol.SyncAnswer(contested=list(map(os.fsdecode, outcome.contested)))
    trees = workspace.history.trees()
    state = outcome.state
    stale = reads.why_stale(trees, state, overlay_inputs(trees, state.inputs), must_be_sure=False)
    has_incoming = trees.find(state.workspace, wire.INCOMING_COMMITS.encode())
    commits = _bring_commits(attempt) if has_incoming else ""
    changes = [(verb, os.fsdecode(path)) for verb, path in outcome.changes]
    news = result_text.sync_note(changes, commits, stale)
    if news and request.tells:
        workspace.news.tell_model(news)
    return protocol.SyncAnswer(changes=changes, news=news, commits=commits, stale_setup=stale)


def _bring_commits(attempt: Attempt) -> str:
    """Have the sandbox's git take the commits that wait. Return a sentence on that, or ""."""
    answer = run_json_task(attempt, Transfer(op="transfer", name="bring_commits", arguments={}))
    if answer.failure:
        return f"The new commits wait for a later sync: {one_line(str(answer.failure), 300)}"
    return one_line(str(answer.fields.get("note", "")), 500)


def put_files(attempt: Attempt, request: protocol.PutFiles) -> Result:
    """Replace or delete files in the workspace, unless one has changed since the caller saw it."""
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)

    def merge_files(state: State, trees: Trees) -> syncing.Synced:
        """Merge the caller's versions of the files into the workspace of `state`."""
        merges = _load_merges(trees, request.state, request.tree, request.paths)
        return syncing.put(trees, state, merges)

    outcome = _apply_merge(workspace, merge_files)
    changes = [(verb, os.fsdecode(path)) for verb, path in outcome.changes]
    contested = list(map(os.fsdecode, outcome.contested))
    return result_text.put_files_result(changes, request.marked, contested)


def state_with_input(
    attempt: Attempt, request: protocol.LayInput, state: State, trees: Trees
) -> State:
    """Return `state` with the input of a `LayInput` request laid over its workspace.

    The input is one stored tree, or a list of trees that release 0.2.0 queued to replace earlier
    inputs, or a tar that release 0.1.0 left in Redis.
    """
    if request.fresh:
        fresh = [(stored["source"], bytes.fromhex(stored["tree"])) for stored in request.fresh]
        return state.refreshed(trees, fresh)
    if request.source:
        return state.with_input(trees, request.source, bytes.fromhex(request.tree))
    ledger = attempt.facilities.ledger
    chunks = (
        ledger.archive_v1(attempt.call_id, chunk=number) or b"" for number in range(request.archive)
    )
    record = ledger.inputs_v1(attempt.sandbox.name)[attempt.call_id]
    source, tree = version1.queued_input(trees, chunks, record)
    return state.with_input(trees, source, tree)
