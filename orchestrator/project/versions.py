"""Where a sandbox's input came from, and the versions of a file that `diff` and `apply` compare."""

import hashlib
import os
import stat
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, PLAIN
from fumehood.sandbox.contract.records import Source


@dataclass
class Version:
    """One state of a file."""

    # This is one of git's modes: PLAIN, EXECUTABLE or LINK.
    mode: str
    # This is the SHA-256 of the content, or of a link's target.
    digest: str
    # This local file has the content. For a link, it has the target's name, or is the link itself.
    file: Path

    def matches(self, other: "Version | None") -> bool:
        """Return whether another version exists, and has the same mode and content as this one."""
        return other is not None and (self.mode, self.digest) == (other.mode, other.digest)


def is_same(one: Version | None, other: Version | None) -> bool:
    """Return whether two versions have the same mode and content, or are both absent (None)."""
    return one.matches(other) if one else other is None


def digest_of(path: str | Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_on_disk(path: Path) -> bool:
    """Return whether a path is a regular file or a link, the only kinds that git tracks."""
    return path.is_symlink() or path.is_file()


def without_case(path: str) -> str:
    """Return a path in the form that is the same for all names that a Mac's disk takes for one."""
    return unicodedata.normalize("NFC", path).casefold()


def is_one_file(one: Path, other: Path) -> bool:
    """Return whether two paths exist and name the same file, link or folder."""
    try:
        return os.path.samestat(os.lstat(one), os.lstat(other))
    except OSError:
        return False


def version_on_disk(path: Path) -> Version | None:
    """Return the version of the file or link at a path, or None if neither is there."""
    if not is_on_disk(path):
        return None
    if path.is_symlink():
        return Version(LINK, hashlib.sha256(os.readlink(bytes(path))).hexdigest(), path)
    return Version(
        EXECUTABLE if path.stat().st_mode & stat.S_IXUSR else PLAIN, digest_of(path), path
    )


@dataclass
class Origin:
    """The main place that a sandbox's files came from. Its fields are those of a `Source`.

    It is the first folder that went in, or else the folder of the first single file. If nothing
    went in, `folder` is None.
    """

    folder: Path | None = None
    is_whole: bool = False
    prefix: str = ""
    rules: dict[str, str] = field(default_factory=dict)
    head: str = ""

    @classmethod
    def of(cls, sources: list[Source]) -> Self:
        """Return the origin of a sandbox whose inputs had these sources, oldest first."""
        if not sources:
            return cls()
        main = max(sources, key=lambda source: source["is_whole"])
        return cls(
            Path(main["folder"]),
            main["is_whole"],
            main["prefix"],
            main["rules"],
            main.get("head", ""),
        )
