"""Where a sandbox's input came from, and the versions of a file that `diff` and `apply` compare."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fumehood.sandbox.contract.protocol import EXECUTABLE, LINK, PLAIN
from fumehood.sandbox.contract.records import Source


@dataclass
class Version:
    """One state of a file."""

    mode: str  # git's
    digest: str  # SHA-256
    file: Path  # a local copy; for a link, of its target's name

    def matches(self, other: "Version | None") -> bool:
        return other is not None and (self.mode, self.digest) == (other.mode, other.digest)


def is_same(one: Version | None, other: Version | None) -> bool:
    """None stands for a file's absence."""
    return one.matches(other) if one else other is None


def digest_of(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_on_disk(path: Path) -> bool:
    """As a file or a link, which are all that git knows."""
    return path.is_symlink() or path.is_file()


def version_on_disk(path: Path) -> Version | None:
    if not is_on_disk(path):
        return None
    if path.is_symlink():
        return Version(LINK, hashlib.sha256(os.readlink(bytes(path))).hexdigest(), path)
    return Version(EXECUTABLE if path.stat().st_mode & 0o100 else PLAIN, digest_of(path), path)


@dataclass
class Origin:
    """The first folder that went in, or else the folder of the first file. See `Source`."""

    folder: Path | None = None
    is_whole: bool = False
    prefix: str = ""
    rules: dict[str, str] = field(default_factory=dict)
    head: str = ""

    @classmethod
    def of(cls, sources: list[Source]) -> Self:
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
