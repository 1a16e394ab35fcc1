"""The one way by which a sandbox's files reach the user's disk: guarded, and all or nothing."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from fumehood.orchestrator.project.guard import objection
from fumehood.tools.result import Failure

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Writer:
    """Stages changes under `root`, and makes them all on leaving the block, or none.

    Every folder on the way is opened without following links, so nothing lands outside.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._steps: list[tuple[str, str, str]] = []  # what, path, staged name

    def __enter__(self) -> Self:
        self._made_root = not self._root.exists()
        with self._explained(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
            self._stage = self._root / f".fumehood-{secrets.token_hex(4)}"
            self._stage.mkdir(0o700)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        undo: list[Callable[[], None]] = []
        try:
            if failure is None:
                for step in sorted(self._steps, key=lambda step: step[0] != "delete"):
                    with self._explained(self._root / step[1]):
                        self._make(*step, undo)
                undo.clear()
        finally:
            for action in reversed(undo):
                action()  # if this fails, the old files stay in the staging folder
            shutil.rmtree(self._stage)
            if self._made_root and (failure or undo):
                self._root.rmdir()

    def file(self, path: str, source: IO[bytes], mode: int = 0o666) -> None:
        staged = self._add("file", path)
        with self._explained(self._root / path):
            fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777 | 0o600)
            with open(fd, "wb") as file:
                shutil.copyfileobj(source, file)

    def move(self, path: str, source: Path) -> None:
        """As `file`, for one that is on the same file system already."""
        with self._explained(self._root / path):
            source.rename(self._add("file", path))

    def link(self, path: str, target: str) -> None:
        with self._explained(self._root / path):
            self._add("link", path, target).symlink_to(target)

    def folder(self, path: str) -> None:
        self._add("folder", path)

    def delete(self, path: str) -> None:
        self._add("delete", path)

    def _add(self, what: str, path: str, link: str | None = None) -> Path:
        if reason := objection(path, link):
            raise Failure(f"Refused to write {path}: {reason}. Nothing was changed.", "denied")
        self._steps.append((what, path, str(len(self._steps))))
        return self._stage / self._steps[-1][2]

    @contextlib.contextmanager
    def _explained(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            blocked = error.errno in (errno.ELOOP, errno.ENOTDIR)
            reason = "a link or a file is in the way" if blocked else error.strerror
            raise Failure(
                f"Cannot write {path}: {reason}. Nothing was changed.", "tool_failed"
            ) from None

    @contextlib.contextmanager
    def _opened(
        self, parts: list[str], undo: list[Callable[[], None]] | None = None
    ) -> Iterator[int]:
        """A folder's descriptor. With `undo`, missing folders are made."""
        fd = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for depth, part in enumerate(parts, 1):
                if undo is not None:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(part, dir_fd=fd)
                        undo.append(self._root.joinpath(*parts[:depth]).rmdir)
                outer, fd = fd, os.open(part, _FOLDER, dir_fd=fd)
                os.close(outer)
            yield fd
        finally:
            os.close(fd)

    def _make(self, what: str, path: str, staged_name: str, undo: list[Callable[[], None]]) -> None:
        parts = path.split("/")
        with self._opened(parts if what == "folder" else parts[:-1], undo) as folder:
            if what == "folder":
                return
            name, target = parts[-1], self._root / path
            staged, backup = self._stage / staged_name, self._stage / f"{staged_name}.old"
            with contextlib.suppress(FileNotFoundError):
                old = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISDIR(old.st_mode) and any(not p.is_dir() for p in target.rglob("*")):
                    raise IsADirectoryError(errno.EISDIR, "a folder is in the way")
                if what == "file" and stat.S_ISREG(old.st_mode):  # a private file stays private
                    kept = old.st_mode & 0o666
                    staged.chmod(kept | (kept >> 2 & 0o111 if staged.stat().st_mode & 0o100 else 0))
                os.rename(name, backup, src_dir_fd=folder)
                undo.append(lambda: os.rename(backup, target))
            if what != "delete":
                os.rename(staged, name, dst_dir_fd=folder)
                undo.append(target.unlink)
