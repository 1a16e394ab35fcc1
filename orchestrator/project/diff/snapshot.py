"""One checkpoint of a sandbox, read from the store by way of a worker."""

import copy
import os
import stat
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import FileApi, RecordSource, Report
from fumehood.orchestrator.api.meter import Meter
from fumehood.orchestrator.project.versions import Origin, Version, digest_of
from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK, FILE, SYMLINK, Meta
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import BASE, EXECUTABLE, FOLDER, LINK, NOW, PLAIN, Changed
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

# A key is a side and a path in the workspace. The side is NOW, or BASE for the file as it went in.
Key = tuple[bytes, str]


class Received(NamedTuple):
    """A file, link or folder received from a sandbox.

    The local file at `copy` has a file's content, or a link's target.
    """

    name: str
    meta: Meta
    copy: str


class Snapshot:
    """The sandbox as it is now, whatever its calls do later. Methods raise `Failure`."""

    def __init__(self, files: FileApi, sandbox: str, report: Report = lambda _: None) -> None:
        """Save what the sandbox's background jobs have written, and pin its latest checkpoint."""
        self._files = files
        self._report = report
        self.sandbox = sandbox
        info = files.save(sandbox)
        self.identity = info.identity
        self.checkpoint = info.checkpoint
        self._view = requests.FileView(checkpoint=info.checkpoint)
        self._policy = Policy(disk=info.policy.disk)
        self._sources: list[Source] = []

    def at(self, checkpoint: int) -> "Snapshot":
        """Return a snapshot of another of the sandbox's checkpoints."""
        other = self._viewing(checkpoint=checkpoint)
        other.checkpoint = checkpoint
        return other

    def of_tree(self, tree: str) -> "Snapshot":
        """Return a snapshot that reads an uploaded tree in place of the sandbox's workspace."""
        return self._viewing(tree=tree)

    def since_input(self, source: Source) -> "Snapshot":
        """Return a snapshot of the same files, with the changes since an input's last copy."""
        return self._since(requests.FileView(checkpoint=self.checkpoint, input=source))

    def since_checkpoint(self, checkpoint: int) -> "Snapshot":
        """Return a snapshot of the same files, whose changes are those since a checkpoint."""
        return self._since(requests.FileView(checkpoint=checkpoint))

    def _since(self, earlier: requests.FileView) -> "Snapshot":
        """Return a snapshot of the same files that compares them with those of another view."""
        other = copy.copy(self)
        other._view = self._view.replace(since=earlier)
        return other

    def added_files(self, spool: Path) -> dict[str, Version]:
        """Copy below `spool` every file that is new among the changes, and return them by path."""
        rows = self.changed()
        if folders := [row.path for row in rows if row.new == FOLDER]:
            rows += self.changed(folders)
        added = ((NOW, row.path) for row in rows if row.old in ("", FOLDER))
        return {path: version for (_, path), version in self.fetch(added, spool).items()}

    def _viewing(self, **view: object) -> "Snapshot":
        """Return a snapshot of the same checkpoint that reads the files of another `FileView`."""
        other = copy.copy(self)
        other._view = requests.FileView.parse({"checkpoint": self.checkpoint, **view})
        return other

    def is_current(self) -> bool:
        """Return whether this snapshot's checkpoint is still the sandbox's latest."""
        return self._files.save(self.sandbox).checkpoint == self.checkpoint

    def upload(self, records: RecordSource) -> str:
        """Store files for the sandbox, outside its workspace, and return the ref of their tree."""
        tree = self._files.upload(self.sandbox, requests.Upload(folder=self.sandbox), records)
        assert tree is not None, "only an upload that may fill the workspace has no tree"
        return tree

    def applied_to(self, target: str) -> Json | None:
        """Return the record of what a folder or a branch has been given, or None if it has none."""
        return self._files.applied(self.sandbox, target)

    def set_applied(self, target: str, record: Json) -> None:
        """Replace the record of what a folder or a branch has been given from the sandbox."""
        self._files.set_applied(self.sandbox, target, record)

    def sources(self) -> list[Source]:
        """Fetch and return where each of the sandbox's inputs came from, oldest first."""
        _, self._sources = self._files.read(self.sandbox, self._view, [], list, with_content=False)
        return list(self._sources)

    def _of_input(self, source: Source) -> "Snapshot":
        """Return a snapshot that reads the last copy of an input in place of the workspace."""
        return self._viewing(input=source)

    def from_input(self, source: Source, paths: Iterable[str], spool: Path) -> dict[str, Version]:
        """Return the version that each path had in the last copy of an input, if it was there.

        The files are copied below `spool`.
        """
        found = self._of_input(source).fetch(((NOW, path) for path in paths), spool)
        return {path: version for (_, path), version in found.items()}

    def names_from(self, source: Source) -> list[str]:
        """Return the names of the single files that went in from a source's folder."""
        return [row.path for row in self._of_input(source).changed()]

    @property
    def disk(self) -> int:
        """Return the size of the sandbox's disk, in bytes."""
        return self._policy.disk

    @property
    def origin(self) -> Origin:
        """Return the main place that the sandbox's files came from.

        It is empty until `sources`, `changed` or `tree` has been called.
        """
        return Origin.of(self._sources)

    def folder_of(self, row: Changed) -> Path | None:
        """Return the user's folder that a changed file went in from, or belongs in.

        Returns None if nothing went in, or if it could be one of several folders.
        """
        if not self._sources or row.input < 0:
            return None
        return Path(self._sources[row.input]["folder"])

    def changed(self, folders: Sequence[str] = ()) -> list[Changed]:
        """Return a row for each path that differs from the input, less the content of new folders.

        With `folders`, return instead a row for everything in those folders.
        """
        asked = [os.fsencode(folder) for folder in folders]
        rows, self._sources = self._files.list_changes(self.sandbox, self._view, asked)
        return rows

    def present(self, keys: Iterable[Key]) -> set[Key]:
        """Return the keys at which there is a file or a link, without reading any content."""
        asked = [side + os.fsencode(path) for side, path in keys]
        if not asked:
            return set()
        found, _ = self._files.read(
            self.sandbox,
            self._view,
            asked,
            lambda chunks: list(filestream.decoded(chunks)),
            with_content=False,
        )
        return {(path[:1], os.fsdecode(path[1:])) for _, path, _ in found}

    def fetch(self, keys: Iterable[Key], spool: Path) -> dict[Key, Version]:
        """Copy the file or link at each key below `spool`, and return the versions by key.

        A key with neither a file nor a link is left out.
        """
        asked = [side + os.fsencode(path) for side, path in keys]
        if not asked:
            return {}
        found, _ = self._files.read(
            self.sandbox,
            self._view,
            asked,
            lambda chunks: self._receive(chunks, spool, "reading the changed files"),
        )
        return {
            (name[0].encode(), name[1:]): Version(_git_mode(meta), digest_of(file), Path(file))
            for name, meta, file in found
        }

    def went_in(self, paths: Iterable[str], spool: Path) -> dict[str, Version]:
        """Return the version that each path had when it went in, if it came with an input.

        The files are copied below `spool`.
        """
        found = self.fetch(((BASE, path) for path in paths), spool)
        return {path: version for (_, path), version in found.items()}

    def tree(self, path: str, spool: Path) -> list[Received]:
        """Copy a path of the sandbox, and all below it, to `spool`, and return what was received.

        The path itself comes first, with the name "". The other names are relative to it.
        """
        found, self._sources = self._files.export(
            self.sandbox,
            self.checkpoint,
            path,
            lambda chunks: self._receive(chunks, spool, f"copying out {path}"),
        )
        return found

    def _receive(self, chunks: Iterable[bytes], spool: Path, activity: str) -> list[Received]:
        """Unpack a file stream from the sandbox into copies below `spool`, and return its entries.

        The stream may be hostile, so copies get numbers for names. `activity` labels the progress
        reports. Raises `Failure` if the stream is malformed or too large, or cannot be written.
        """
        # A stream may have two versions of each file, so the sandbox's limits count twice.
        room = 2 * self._policy.room
        meter = Meter(self._report, activity)
        found: list[Received] = []
        fd = -1
        try:
            folder = tempfile.mkdtemp(dir=spool)
            for packed, path, data in filestream.decoded(chunks):
                meta = filestream.fields(packed)
                if meta.kind == BLOCK:
                    # In a block's record, `size` is the block's offset in its file.
                    if fd < 0 or meta.size + len(data) > found[-1].meta.size:
                        raise ValueError("a block is out of place")
                    _write(fd, data, meta.size)
                    meter.add(len(data))
                    continue
                if fd >= 0:
                    # The descriptor is forgotten first, so that it is never closed twice.
                    finished = fd
                    fd = -1
                    os.close(finished)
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
    """Write all of `data` to an open file at `offset`."""
    while data:
        written = os.pwrite(fd, data, offset)
        data = data[written:]
        offset += written


def _git_mode(meta: Meta) -> str:
    """Return git's mode for a received file or link."""
    if meta.kind == SYMLINK:
        return LINK
    return EXECUTABLE if meta.mode & stat.S_IXUSR else PLAIN
