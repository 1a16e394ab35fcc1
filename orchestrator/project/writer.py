"""The one way by which a sandbox's files reach the user's disk: guarded, and all or nothing."""

import collections
import contextlib
import errno
import functools
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple, Self

from fumehood.orchestrator.project.guard import objection
from fumehood.orchestrator.project.versions import is_one_file, without_case
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


_Action = Literal["file", "link", "folder", "delete"]
# These functions, called in reverse order, take back the changes that have been made so far.
_UndoLog = list[Callable[[], None]]


class _StagedChange(NamedTuple):
    """One change that a `Writer` is to make."""

    action: _Action
    path: str
    # A new file or link waits under this name in the staging folder.
    staged_name: str


class Writer:
    """Stages changes under `root`, and makes them all on leaving the block, or none.

    Every folder on the way is opened without following links, so nothing lands outside. Paths are
    relative to `root`. Methods raise `Failure` if a path must not or cannot be written.
    """

    def __init__(
        self, root: Path, refuses_case_clashes: bool = True, is_users_own: bool = False
    ) -> None:
        """Prepare to write under `root`, which need not exist yet.

        With `refuses_case_clashes`, it is a failure to write two paths that the disk takes for one.
        What `is_users_own` comes from their own disk, and keeps its links and permissions.
        """
        self._is_users_own = is_users_own
        self.stage = root / f".fumehood-{secrets.token_hex(4)}"
        self._root = root
        self._refuses_case_clashes = refuses_case_clashes
        # The spellings of the paths that have been written and of their folders, by `without_case`.
        self._spellings: dict[str, set[str]] = collections.defaultdict(set)
        self._changes: list[_StagedChange] = []

    def __enter__(self) -> Self:
        """Create the root if it is missing, and a private staging folder in it."""
        self._made_root = not self._root.exists()
        with self._explaining_os_errors(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
            self.stage.mkdir(0o700)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Make the staged changes unless the block raised, and undo them all if one fails."""
        undo: _UndoLog = []
        try:
            if failure is None:
                self._make_all(undo)
                undo.clear()
        finally:
            for action in reversed(undo):
                # If this fails, the old files stay in the staging folder.
                action()
            shutil.rmtree(self.stage)
            if self._made_root and (failure or undo):
                self._root.rmdir()

    def _make_all(self, undo: _UndoLog) -> None:
        """Make every staged change, deletions first, and add to `undo` what takes each back."""
        deletions = [change for change in self._changes if change.action == "delete"]
        additions = [change for change in self._changes if change.action != "delete"]
        for change in deletions:
            with self._explaining_os_errors(self._root / change.path):
                self._make_change(change, undo)
        if deletions:
            deleted = [change.path for change in deletions]
            added = [change.path for change in additions]
            with self._explaining_os_errors(self._root):
                self._drop_respelled_folders(deleted, added, undo)
        for change in additions:
            if self._refuses_case_clashes:
                self._refuse_case_clash(change.path)
            with self._explaining_os_errors(self._root / change.path):
                self._make_change(change, undo)

    def _drop_respelled_folders(self, deleted: list[str], added: list[str], undo: _UndoLog) -> None:
        """Remove each folder that the deletions emptied, if an added path spells it in other case.

        Otherwise, a disk that ignores case would keep the old spelling.
        """
        new_folders = {folder for path in added for folder in _folders_above(path)}
        new_names = set(map(without_case, new_folders))
        old_folders = {folder for path in deleted for folder in _folders_above(path)}
        for folder in sorted(old_folders - new_folders, reverse=True):
            place = self._root / folder
            if without_case(folder) in new_names and not os.listdir(place):
                mode = place.stat().st_mode
                place.rmdir()
                undo.append(functools.partial(place.mkdir, mode))

    def _refuse_case_clash(self, path: str) -> None:
        """Raise `Failure` if the disk takes a path, or a folder above it, for one just written.

        Otherwise, remember how the path and its folders are spelled.
        """
        for name in (*_folders_above(path), path):
            spellings = self._spellings[without_case(name)]
            for other in spellings - {name}:
                if is_one_file(self._root / name, self._root / other):
                    raise Failure(
                        f"Cannot write both {one_line(other, 200)} and {one_line(name, 200)}: the "
                        f"disk of {self._root} ignores case. Rename one. Nothing was changed.",
                        "tool_failed",
                    )
            spellings.add(name)

    def file(self, path: str, source: IO[bytes], mode: int = 0o666) -> None:
        """Stage a file with the content of `source`. Its owner can always read and write it."""
        staged = self._add("file", path)
        with self._explaining_os_errors(self._root / path):
            fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777 | 0o600)
            with open(fd, "wb") as file:
                shutil.copyfileobj(source, file)
                if self._is_users_own:
                    os.fchmod(fd, mode)

    def move(self, path: str, source: Path) -> None:
        """Stage a file by renaming `source`, which must be on the same file system as the root."""
        with self._explaining_os_errors(self._root / path):
            source.rename(self._add("file", path))

    def link(self, path: str, target: str) -> None:
        """Stage a symbolic link to `target`."""
        with self._explaining_os_errors(self._root / path):
            self._add("link", path, target).symlink_to(target)

    def folder(self, path: str) -> None:
        """Stage a folder, which may exist already."""
        self._add("folder", path)

    def delete(self, path: str) -> None:
        """Stage the deletion of a file or a link."""
        self._add("delete", path)

    def _add(self, action: _Action, path: str, link: str | None = None) -> Path:
        """Record a change, and return where in the staging folder its new file or link belongs.

        `link` is the target of a new link. Raises `Failure` if the path must never be written.
        """
        if reason := objection(path, None if self._is_users_own else link):
            raise Failure(f"Refused to write {path}: {reason}. Nothing was changed.", "denied")
        staged_name = str(len(self._changes))
        self._changes.append(_StagedChange(action, path, staged_name))
        return self.stage / staged_name

    @contextlib.contextmanager
    def _explaining_os_errors(self, path: Path) -> Iterator[None]:
        """Turn an `OSError` in the block into a `Failure` that says why `path` is not written."""
        try:
            yield
        except OSError as error:
            blocked = error.errno in (errno.ELOOP, errno.ENOTDIR)
            reason = "a link or a file is in the way" if blocked else error.strerror
            raise Failure(
                f"Cannot write {path}: {reason}. Nothing was changed.", "tool_failed"
            ) from None

    @contextlib.contextmanager
    def _open_folder(self, parts: list[str], undo: _UndoLog | None = None) -> Iterator[int]:
        """Yield a descriptor of the folder at the path `parts` below the root, following no link.

        With `undo`, missing folders are created, and their removal is added to it.
        """
        fd = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for depth, part in enumerate(parts, 1):
                if undo is not None:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(part, dir_fd=fd)
                        undo.append(self._root.joinpath(*parts[:depth]).rmdir)
                outer = fd
                fd = os.open(part, _OPEN_FOLDER, dir_fd=outer)
                os.close(outer)
            yield fd
        finally:
            os.close(fd)

    def _make_change(self, change: _StagedChange, undo: _UndoLog) -> None:
        """Make one staged change on the disk, and add to `undo` what takes it back.

        Whatever is replaced or deleted moves to the staging folder. Raises `OSError`.
        """
        parts = change.path.split("/")
        with self._open_folder(parts if change.action == "folder" else parts[:-1], undo) as folder:
            if change.action == "folder":
                return
            name = parts[-1]
            target = self._root / change.path
            staged = self.stage / change.staged_name
            backup = self.stage / f"{change.staged_name}.old"
            with contextlib.suppress(FileNotFoundError):
                old = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISDIR(old.st_mode) and _holds_more_than_folders(target):
                    raise IsADirectoryError(errno.EISDIR, "a folder is in the way")
                if change.action == "file" and stat.S_ISREG(old.st_mode) and not self._is_users_own:
                    _keep_permissions(staged, old.st_mode)
                os.rename(name, backup, src_dir_fd=folder)
                undo.append(lambda: os.rename(backup, target))
            if change.action != "delete":
                os.rename(staged, name, dst_dir_fd=folder)
                undo.append(target.unlink)


def _holds_more_than_folders(folder: Path) -> bool:
    """Return whether there is any file or link in a folder, at any depth."""
    return any(path.is_symlink() or not path.is_dir() for path in folder.rglob("*"))


def _keep_permissions(new_file: Path, old_mode: int) -> None:
    """Give a file the read and write permissions of the one it replaces, so private stays private.

    If the new file is executable, all who may read it may also run it.
    """
    mode = old_mode & 0o666
    if new_file.stat().st_mode & stat.S_IXUSR:
        read_bits = mode & 0o444
        # Each execute bit lies two places below its read bit.
        mode |= read_bits >> 2
    new_file.chmod(mode)


def _folders_above(path: str) -> list[str]:
    """Return the folders on the way to a relative path, outermost first."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]
