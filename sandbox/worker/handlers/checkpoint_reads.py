"""Requests that read or fill the store. They need no container, no image and no free slot."""

import itertools
import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import assert_never

from fumehood.sandbox.checkpoints import editor, reading, syncing
from fumehood.sandbox.checkpoints.builder import Allowance
from fumehood.sandbox.checkpoints.gc import Collector
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, ref_of
from fumehood.sandbox.contract import filestream, protocol
from fumehood.sandbox.contract.filestream import FILE, FOLDER, META, SYMLINK, Record
from fumehood.sandbox.contract.protocol import Changed
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers import receive_upload
from fumehood.tools.result import Failure, Result

_ROWS, _FILES = 1000, 20_000  # in one message, and in one read of the store


def execute(attempt: Attempt, request: protocol.OnStore) -> Result:
    """Raises `Failure`."""
    lane, services = attempt.sandbox, attempt.services
    record = services.ledger.record(lane.name.partition("/")[0])
    trees = services.trees(lane.name, lane.token, record.store if record else None)
    try:
        match request:
            case protocol.StoreInput():
                return Result("Done.", receive_upload.store(attempt, trees, request.folder))
            case protocol.ListChanges() | protocol.ReadFiles() | protocol.ExportFiles():
                state = _load(trees, request.state)
                if isinstance(request, protocol.ListChanges):
                    _list_changes(attempt, trees, state)
                elif isinstance(request, protocol.ReadFiles):
                    _read_files(attempt, trees, state, request.content)
                else:
                    _export(attempt, trees, state, os.fsdecode(b"".join(attempt.caller.stream())))
                return Result("Done.", [source for source, _ in state.inputs])
            case protocol.CollectGarbage():
                tick = lane.progress("looking for blocks that nothing needs")
                collector = Collector(
                    services.ledger, services.catalog, services.store, trees, tick
                )
                return Result("Done.", collector.collect())
            case _:
                assert_never(request)
    except Failure:
        services.store_ids.doubt()
        raise
    except ValueError as error:
        raise result_text.malformed_transfer(error) from None
    finally:
        trees.blocks.discard()


def _load(trees: Trees, name: str) -> State:
    if name.startswith(protocol.TREE):
        return State().with_workspace(bytes.fromhex(name.removeprefix(protocol.TREE)))
    if not name.startswith(protocol.INPUT):
        return State.load(trees.blocks, name)
    name, source = json.loads(name.removeprefix(protocol.INPUT))
    index = syncing.earlier(state := State.load(trees.blocks, name), source)
    return State().with_workspace(b"" if index is None else state.inputs[index][1])


def _asked_paths(attempt: Attempt) -> list[bytes]:
    return list(filter(None, b"".join(attempt.caller.stream()).split(b"\0")))


def _reply(attempt: Attempt, messages: Iterable[bytes]) -> None:
    stream = attempt.caller.stream()
    for message in messages:
        stream.send(message)
    stream.end()


def _is_gits(difference: Difference) -> bool:
    return difference[0].endswith(b"/.git")


def _git_mode(entry: bytes | None) -> str:
    if entry and entry[0] == FILE:
        return protocol.EXECUTABLE if filestream.fields(entry).mode & 0o100 else protocol.PLAIN
    return {FOLDER: protocol.FOLDER, SYMLINK: protocol.LINK}.get(entry[0], "") if entry else ""


def _content(entry: bytes) -> tuple[int, bytes]:
    """The size counts too, as a hole at the end has no block."""
    return filestream.fields(entry).size, ref_of(entry)


def _below(trees: Trees, path: bytes, entry: bytes | None) -> Iterator[Difference]:
    return trees.differences(path, b"", folder_ref(entry), lambda found: not _is_gits(found))


def _input_of(trees: Trees, state: State, path: bytes) -> int:
    """The input that had a file, or else the only one that had the nearest folder above it."""
    inputs = list(enumerate(state.inputs))[::-1]
    for number, (_, ref) in inputs:
        if trees.find(ref, path):
            return number
    while path:
        path = path.rpartition(b"/")[0]
        having = {
            source["folder"]: number
            for number, (source, ref) in inputs
            if source["is_whole"] and (not path or trees.find(ref, path))
        }
        if having:
            return having.popitem()[1] if len(having) == 1 else -1
    return 0


def _list_changes(attempt: Attempt, trees: Trees, state: State) -> None:
    allowance = Allowance(attempt.policy, times=4)
    found = trees.differences(
        b"",
        state.base,
        state.workspace,
        lambda d: _git_mode(d[1]) == protocol.FOLDER and not _is_gits(d),
    )
    if folders := _asked_paths(attempt):
        each = (_below(trees, b"/" + f, trees.find(state.workspace, f)) for f in folders)
        found = itertools.chain.from_iterable(each)

    def rows() -> Iterator[Changed]:
        for difference in itertools.filterfalse(_is_gits, found):
            allowance.spend(0, 1)
            path, old, new = difference[0][1:], *difference[1:]
            before, after = _git_mode(old), _git_mode(new)
            if before != after or (
                old and new and old[0] != FOLDER and _content(old) != _content(new)
            ):
                came_with = _input_of(trees, state, path) if len(state.inputs) > 1 else 0
                yield Changed(
                    os.fsdecode(path), before, after, came_with, _content(new)[0] if new else 0
                )

    waiting = rows()
    pages = iter(lambda: list(itertools.islice(waiting, _ROWS)), [])
    _reply(attempt, (json.dumps(page).encode() for page in pages))


def _read_files(attempt: Attempt, trees: Trees, state: State, with_content: bool) -> None:
    sides = {protocol.NOW: state.workspace, protocol.BASE: state.base}
    entries = ((path, trees.find(sides[path[:1]], path[1:])) for path in _asked_paths(attempt))
    files = [(path, entry) for path, entry in entries if entry and entry[0] in (FILE, SYMLINK)]
    records: Iterable[Record] = ((entry[: META.size], path, b"") for path, entry in files)
    if with_content:
        records = reading.with_content(trees, files, Allowance(attempt.policy, times=2), None)
    _reply(attempt, filestream.encoded(records))


def _export(attempt: Attempt, trees: Trees, state: State, path: str) -> None:
    allowance = Allowance(attempt.policy)
    if not (entry := _exported(trees, state, path)):
        _reply(attempt, ())
        return

    def records() -> Iterator[Record]:
        below = itertools.filterfalse(_is_gits, _below(trees, b"", entry))
        files = []
        for path, _, found in itertools.chain([(b"", None, entry)], below):
            allowance.spend(0, 1)
            if found and found[0] == FOLDER:
                yield found[: META.size], path[1:], b""
            elif found:
                files.append((path[1:], found))
            if len(files) == _FILES:
                yield from reading.with_content(trees, files, allowance, None)
                files = []
        yield from reading.with_content(trees, files, allowance, None)

    _reply(attempt, filestream.encoded(records()))


def _exported(trees: Trees, state: State, path: str) -> bytes | None:
    """The entry of a path. None if it is outside the checkpoint, or behind a link."""
    try:
        full = posixpath.normpath(posixpath.join(state.workdir, os.fsencode(path)))
        root, rest = editor.locate(state.roots, full)
    except ValueError:
        return None
    entry = state.roots[root]
    for name in rest.split(b"/") if rest else ():
        if entry[0] == SYMLINK:
            return None
        if not (inner := trees.lookup(folder_ref(entry), name)):
            why = f"Cannot copy from the sandbox: No such file or directory: {path}."
            raise Failure(why, "tool_failed")
        entry = inner
    return entry
