"""One checkpoint of a sandbox, read from the store by way of a worker."""

import contextlib
import copy
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.versions import Origin, Version, digest_of
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.transfers import Meter
from fumehood.sandbox.config.options import show_size
from fumehood.sandbox.contract import filestream, protocol
from fumehood.sandbox.contract.filestream import BLOCK, FILE, SYMLINK, Meta
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import BASE, EXECUTABLE, LINK, NOW, PLAIN, Changed
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

Key = tuple[bytes, str]  # protocol.NOW or BASE, and a path in the workspace


class Received(NamedTuple):
    """Something from a sandbox. A file's content, or a link's target, is in `copy`."""

    name: str
    meta: Meta
    copy: str


class Snapshot:
    """The sandbox as it is now, whatever its calls do later. Methods raise `Failure`."""

    def __init__(self, backend: Backend, sandbox: str) -> None:
        self.backend, self.sandbox = backend, sandbox
        record = backend.sandboxes.settled(sandbox)
        self._head, self.state = record.head, backend.sandboxes.state_of(record)
        self._policy = Policy(disk=record.policy.get("disk", Policy.disk))
        self._sources: list[Source] = []

    def of_tree(self, tree: str) -> "Snapshot":
        """One whose workspace is a tree that was stored for the sandbox."""
        return self._of(protocol.TREE + tree)

    def _of(self, state: str) -> "Snapshot":
        other = copy.copy(self)
        other.state = state
        return other

    def is_current(self) -> bool:
        return self.backend.sandboxes.get(self.sandbox).head == self._head

    def copy(self) -> contextlib.AbstractContextManager[str]:
        """A sandbox with these files, so that one at work is neither held up nor changed."""
        return self.backend.sandboxes.temporary({}, (self.sandbox, self._head))

    def applied_to(self, target: str) -> Json | None:
        return self.backend.sandboxes.applied(self.sandbox, target)

    def set_applied(self, target: str, record: Json) -> None:
        self.backend.sandboxes.set_applied(self.sandbox, target, record)

    def sources(self) -> list[Source]:
        """Of the inputs, oldest first."""
        request = protocol.ReadFiles(state=self.state, content=False)
        self._sources, _ = self.backend.transfers.ask(self.sandbox, request, [], list)
        return list(self._sources)

    def _input(self, source: Source) -> "Snapshot":
        return self._of(f"{protocol.INPUT}{json.dumps([self.state, source])}")

    def from_input(self, source: Source, paths: Iterable[str], spool: Path) -> dict[str, Version]:
        """Those of these files that the last copy of an input had."""
        found = self._input(source).fetch(((NOW, path) for path in paths), spool)
        return {path: version for (_, path), version in found.items()}

    def names_from(self, source: Source) -> list[str]:
        """The single files that came from a folder."""
        return [row.path for row in self._input(source).changed()]

    @property
    def disk(self) -> int:
        return self._policy.disk

    @property
    def origin(self) -> Origin:
        """Known after `changed` or `tree`."""
        return Origin.of(self._sources)

    def folder_of(self, row: Changed) -> Path | None:
        """The folder that a file went in from, or belongs in. None if that could be several."""
        return (
            Path(self._sources[row.input]["folder"]) if self._sources and row.input >= 0 else None
        )

    def changed(self, folders: Sequence[str] = ()) -> list[Changed]:
        """What differs from the input, less the content of new folders; or else all in those."""
        asked = [os.fsencode(folder) for folder in folders]
        rows, self._sources = self.backend.transfers.list_changes(self.sandbox, self.state, asked)
        return rows

    def present(self, keys: Iterable[Key]) -> set[Key]:
        """Those that are files or links."""
        if not (asked := [side + os.fsencode(path) for side, path in keys]):
            return set()
        request = protocol.ReadFiles(state=self.state, content=False)
        _, found = self.backend.transfers.ask(
            self.sandbox, request, asked, lambda chunks: list(filestream.decoded(chunks))
        )
        return {(path[:1], os.fsdecode(path[1:])) for _, path, _ in found}

    def fetch(self, keys: Iterable[Key], spool: Path) -> dict[Key, Version]:
        """The same, each with a copy below `spool`."""
        if not (asked := [side + os.fsencode(path) for side, path in keys]):
            return {}
        _, found = self.backend.transfers.ask(
            self.sandbox,
            protocol.ReadFiles(state=self.state),
            asked,
            lambda chunks: self._receive(chunks, spool, "reading the changed files"),
        )
        return {
            (name[0].encode(), name[1:]): Version(_git_mode(meta), digest_of(file), Path(file))
            for name, meta, file in found
        }

    def went_in(self, paths: Iterable[str], spool: Path) -> dict[str, Version]:
        """Those that came with an input, as they were then."""
        found = self.fetch(((BASE, path) for path in paths), spool)
        return {path: version for (_, path), version in found.items()}

    def tree(self, path: str, spool: Path) -> list[Received]:
        """A path, named "", and all below it. What no checkpoint holds comes from a container."""
        backend, doing = self.backend, f"copying out {path}"
        request = protocol.ExportFiles(state=self.state)
        self._sources, found = backend.transfers.ask(
            self.sandbox,
            request,
            [os.fsencode(path)],
            lambda chunks: self._receive(chunks, spool, doing),
        )
        if found:
            return found
        if f"{path}/".startswith("/dev/shm/"):
            raise Failure("/dev/shm is not saved, so move the file elsewhere first.", "tool_failed")
        with self.copy() as sandbox:
            result, received = backend.transfers.pipe(
                sandbox,
                protocol.ReadTree(path=path, timeout=protocol.TRANSFER_SECONDS),
                lambda pieces: self._receive((data for _, data in pieces), spool, doing),
            )
        if result.error and result.error.code == "tool_failed":
            raise Failure(f"Cannot copy from the sandbox: {result.error.message}.", "tool_failed")
        result.checked()
        return received or []

    def _receive(self, chunks: Iterable[bytes], spool: Path, doing: str) -> list[Received]:
        """The stream may be hostile, so copies get numbers for names."""
        room, meter = 2 * self._policy.room, Meter(self.backend.report, doing)
        found: list[Received] = []
        fd = -1
        try:
            folder = tempfile.mkdtemp(dir=spool)
            for packed, path, data in filestream.decoded(chunks):
                meta = filestream.fields(packed)
                if meta.kind == BLOCK:
                    if fd < 0 or meta.size + len(data) > found[-1].meta.size:
                        raise ValueError("a block is out of place")
                    _write(fd, data, meta.size)
                    meter.add(len(data))
                    continue
                if fd >= 0:
                    fd, done = -1, fd
                    os.close(done)
                room -= meta.size
                if room < 0 or len(found) > 2 * self._policy.max_files:
                    name = one_line(os.fsdecode(path), 200) or "it"
                    limit = show_size(2 * self._policy.room)
                    raise ValueError(f"with {name}, the files are larger than the limit of {limit}")
                found.append(Received(os.fsdecode(path), meta, f"{folder}/{len(found)}"))
                if meta.kind in (FILE, SYMLINK):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    fd = os.open(found[-1].copy, flags, meta.mode & 0o777 | 0o600)
                    os.ftruncate(fd, meta.size if meta.kind == FILE else 0)
                    _write(fd, data if meta.kind == SYMLINK else b"", 0)
        except ValueError as error:
            raise Failure(f"Cannot copy from the sandbox: {error}.", "tool_failed") from None
        except OSError as error:
            why = f"Cannot write to {spool.parent}: {error.strerror}. Nothing was changed."
            raise Failure(why, "tool_failed") from None
        finally:
            if fd >= 0:
                os.close(fd)
        return found


def _write(fd: int, data: bytes, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def _git_mode(meta: Meta) -> str:
    return LINK if meta.kind == SYMLINK else EXECUTABLE if meta.mode & 0o100 else PLAIN
