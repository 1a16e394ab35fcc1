"""Requests that read or fill the store. They need no container, no image and no free slot."""

import itertools
import json
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from typing import assert_never

from fumehood.sandbox.checkpoints import editor, reading, syncing
from fumehood.sandbox.checkpoints.builder import Allowance
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, ref_of
from fumehood.sandbox.contract import filestream, protocol
from fumehood.sandbox.contract.filestream import FILE, FOLDER, META, SYMLINK, Record
from fumehood.sandbox.contract.protocol import Changed
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers import receive_upload, run_histories, upkeep
from fumehood.tools.result import Failure, Result

_CHANGES_PER_MESSAGE = 1000
_FILES_PER_STORE_READ = 20_000
# This takes the place of an input's number if a path could belong to several inputs.
_SEVERAL_INPUTS = -1


def execute(attempt: Attempt, request: protocol.OnStore) -> Result:
    """Carry out a request that uses only the checkpoint store, and return its result.

    Raises `Failure` if the store fails, or if the files cannot be transferred.
    """
    lane = attempt.sandbox
    facilities = attempt.facilities
    record = facilities.ledger.record(lane.name.partition("/")[0])
    trees = facilities.trees(lane.name, lane.token, record.store if record else None)
    try:
        match request:
            case protocol.StoreInput():
                onto = _load_state(trees, request.onto).workspace
                tree = receive_upload.store_input(attempt, trees, request.folder, onto)
                return Result("Done.", tree)
            case protocol.ListChanges() | protocol.ReadFiles() | protocol.ExportFiles():
                state = _load_state(trees, request.state)
                if isinstance(request, protocol.ListChanges):
                    _list_changes(attempt, trees, state)
                elif isinstance(request, protocol.ReadFiles):
                    _read_files(attempt, trees, state, request.content)
                else:
                    _export_files(attempt, trees, state)
                return Result("Done.", [source for source, _ in state.inputs])
            case protocol.CollectGarbage():
                return Result("Done.", upkeep.collect_garbage(attempt, trees))
            case protocol.VerifyStore():
                return Result("Done.", upkeep.verify(attempt, trees))
            case protocol.MeasureRoom():
                return Result("Done.", upkeep.measure(attempt, trees))
            case protocol.StoreHistory():
                return Result("Done.", run_histories.store(attempt, trees))
            case protocol.FetchHistory():
                run_histories.fetch(attempt, trees)
                return Result("Done.")
            case _:
                assert_never(request)
    except Failure:
        facilities.store_of(lane.name).ids.forget()
        raise
    except ValueError as error:
        raise result_text.transfer_failure(error) from None
    finally:
        trees.blocks.discard()


def _load_state(trees: Trees, name: str) -> State:
    """Return the stored state that a request names.

    A name that starts with `protocol.TREE` or `protocol.INPUT` gives a state whose workspace is
    just that uploaded tree, or that input. If there is no such input, the workspace is empty. One
    that starts with `protocol.PAIR` gives a state with another one's workspace as its base.
    """
    if name.startswith(protocol.PAIR):
        earlier, later = json.loads(name.removeprefix(protocol.PAIR))
        return _load_state(trees, later)._replace(base=_load_state(trees, earlier).workspace)
    if name.startswith(protocol.TREE):
        return State().with_workspace(bytes.fromhex(name.removeprefix(protocol.TREE)))
    if not name.startswith(protocol.INPUT):
        return State.load(trees.blocks, name)
    state_name, source = json.loads(name.removeprefix(protocol.INPUT))
    state = State.load(trees.blocks, state_name)
    index = syncing.earlier_input_index(state, source)
    if index is None:
        return State().with_workspace(b"")
    _, input_tree = state.inputs[index]
    return State().with_workspace(input_tree)


def _receive_paths(attempt: Attempt) -> list[bytes]:
    """Read the caller's stream to its end, and return the paths in it, which NULs separate."""
    received = b"".join(attempt.caller.stream())
    return [path for path in received.split(b"\0") if path]


def _send_all(attempt: Attempt, messages: Iterable[bytes]) -> None:
    """Send `messages` to the caller, and then end the stream."""
    stream = attempt.caller.stream()
    for message in messages:
        stream.send(message)
    stream.end()


def _is_dot_git(difference: Difference) -> bool:
    """Return whether a difference is that of a file or folder named .git."""
    return difference[0].endswith(b"/.git")


def _git_mode(entry: bytes | None) -> str:
    """Return git's mode for a tree's entry, or "" if it is absent or of a kind that git lacks."""
    if not entry:
        return ""
    kind = entry[0]
    if kind == FILE:
        is_executable = filestream.fields(entry).mode & stat.S_IXUSR
        return protocol.EXECUTABLE if is_executable else protocol.PLAIN
    return {FOLDER: protocol.FOLDER, SYMLINK: protocol.LINK}.get(kind, "")


def _differ_in_content(old: bytes | None, new: bytes | None) -> bool:
    """Return whether two entries differ in content. It is False for a folder or a missing entry."""
    if not old or not new or old[0] == FOLDER:
        return False
    # The size counts too, since a hole at the end of a file has no block.
    return filestream.fields(old).size != filestream.fields(new).size or ref_of(old) != ref_of(new)


def _walk_folder(trees: Trees, path: bytes, entry: bytes | None) -> Iterator[Difference]:
    """Yield all that is below a folder's `entry` as additions, whose paths start with `path`.

    A folder named .git is yielded, but not entered.
    """
    return trees.differences(path, b"", folder_ref(entry), lambda found: not _is_dot_git(found))


def _input_number_of(trees: Trees, state: State, path: bytes) -> int:
    """Return the index in `state.inputs` of the input that a workspace's path belongs to.

    That is the latest input that had the path, or else the only one that had the nearest folder
    above it. Returns -1 if several had that folder, and 0 if no input is a whole folder.
    """
    latest_first = list(enumerate(state.inputs))[::-1]
    for number, (_, ref) in latest_first:
        if trees.find(ref, path):
            return number
    while path:
        path = path.rpartition(b"/")[0]
        number_by_source = {}
        for number, (source, ref) in latest_first:
            if source["is_whole"] and (not path or trees.find(ref, path)):
                number_by_source[source["folder"]] = number
        if len(number_by_source) > 1:
            return _SEVERAL_INPUTS
        if number_by_source:
            return next(iter(number_by_source.values()))
    return 0


def _list_changes(attempt: Attempt, trees: Trees, state: State) -> None:
    """Stream to the caller, as JSON lists of `Changed`, how a workspace differs from its base.

    What is inside new folders is left out. If the caller streams the paths of some folders, it
    gets all that is in those folders instead.
    """
    differences: Iterable[Difference]
    if folders := _receive_paths(attempt):
        differences = itertools.chain.from_iterable(
            _walk_folder(trees, b"/" + folder, trees.find(state.workspace, folder))
            for folder in folders
        )
    else:
        differences = trees.differences(b"", state.base, state.workspace, _is_old_non_git_folder)
    changes = _changes_for_git(trees, state, differences, Allowance(attempt.policy, times=4))
    _send_all(attempt, _json_pages(changes))


def _is_old_non_git_folder(difference: Difference) -> bool:
    """Return whether a difference's path was a folder on the old side, and is not named .git."""
    _, old, _ = difference
    return _git_mode(old) == protocol.FOLDER and not _is_dot_git(difference)


def _changes_for_git(
    trees: Trees, state: State, differences: Iterable[Difference], allowance: Allowance
) -> Iterator[Changed]:
    """Yield a `Changed` for each difference that git would see: one of mode or of content.

    Paths named .git are skipped. Every other difference counts as one file against `allowance`.
    """
    for absolute_path, old, new in itertools.filterfalse(_is_dot_git, differences):
        allowance.spend(0, 1)
        old_mode = _git_mode(old)
        new_mode = _git_mode(new)
        if old_mode == new_mode and not _differ_in_content(old, new):
            continue
        path = absolute_path[1:]
        input_number = _input_number_of(trees, state, path) if len(state.inputs) > 1 else 0
        size = filestream.fields(new).size if new else 0
        in_inputs = (trees.find(ref, path) for _, ref in state.inputs)
        was_generated = bool(old and state.inputs) and not any(in_inputs)
        yield Changed(os.fsdecode(path), old_mode, new_mode, input_number, size, was_generated)


def _json_pages(changes: Iterator[Changed]) -> Iterator[bytes]:
    """Yield `changes` as JSON lists, each short enough for one message."""
    while page := list(itertools.islice(changes, _CHANGES_PER_MESSAGE)):
        yield json.dumps(page).encode()


def _read_files(attempt: Attempt, trees: Trees, state: State, with_content: bool) -> None:
    """Send the caller, as a `filestream`, the files and links of `state` whose paths it streams.

    Each path starts with `protocol.NOW` or `protocol.BASE`, to choose the workspace or its base.
    Missing files are left out. Without `with_content`, only the metadata is sent.
    """
    tree_by_prefix = {protocol.NOW: state.workspace, protocol.BASE: state.base}
    files = []
    for path in _receive_paths(attempt):
        entry = trees.find(tree_by_prefix[path[:1]], path[1:])
        if entry and entry[0] in (FILE, SYMLINK):
            files.append((path, entry))
    records: Iterable[Record]
    if with_content:
        records = reading.file_records(trees, files, Allowance(attempt.policy, times=2), None)
    else:
        records = ((entry[: META.size], path, b"") for path, entry in files)
    _send_all(attempt, filestream.encoded(records))


def _export_files(attempt: Attempt, trees: Trees, state: State) -> None:
    """Send the caller, as a `filestream`, the path that it streams and all below it but .git.

    Nothing is sent if only a container could find the path. Raises `Failure` if it does not exist.
    """
    path = os.fsdecode(b"".join(attempt.caller.stream()))
    entry = _find_stored_entry(trees, state, path)
    if not entry:
        _send_all(attempt, ())
        return
    records = _tree_records(trees, entry, Allowance(attempt.policy))
    _send_all(attempt, filestream.encoded(records))


def _tree_records(trees: Trees, top: bytes, allowance: Allowance) -> Iterator[Record]:
    """Yield the records of the entry `top` and all below it but .git, with paths relative to it.

    Each file and its bytes count against `allowance`.
    """
    below = itertools.filterfalse(_is_dot_git, _walk_folder(trees, b"", top))
    files = []
    for path, _, entry in itertools.chain([(b"", None, top)], below):
        allowance.spend(0, 1)
        if entry and entry[0] == FOLDER:
            yield entry[: META.size], path[1:], b""
        elif entry:
            files.append((path[1:], entry))
        if len(files) == _FILES_PER_STORE_READ:
            yield from reading.file_records(trees, files, allowance, None)
            files = []
    yield from reading.file_records(trees, files, allowance, None)


def _find_stored_entry(trees: Trees, state: State, path: str) -> bytes | None:
    """Return the entry in `state` of a path, which is absolute or relative to the workspace.

    Returns None if the path is outside the checkpoint or behind a symbolic link, so that only a
    container could find it. Raises `Failure` if it does not exist.
    """
    try:
        absolute_path = posixpath.normpath(posixpath.join(state.workdir, os.fsencode(path)))
        root, below_root = editor.locate(state.roots, absolute_path)
    except ValueError:
        return None
    entry = state.roots[root]
    names = below_root.split(b"/") if below_root else []
    for name in names:
        if entry[0] == SYMLINK:
            return None
        child = trees.lookup(folder_ref(entry), name)
        if not child:
            why = f"Cannot copy from the sandbox: No such file or directory: {path}."
            raise Failure(why, "tool_failed")
        entry = child
    return entry
