"""Describes what the user asks to copy in, and which files of each input are to go in."""

import collections
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.api.requests import FileView
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import git
from fumehood.orchestrator.project.git.position import GitPosition
from fumehood.sandbox.contract.records import Source

# A tmpfs gives out room in pages of this many bytes.
_PAGE = 4096


class Inputs(NamedTuple):
    """The folders and files that a user asks to copy into a sandbox."""

    paths: tuple[str, ...] = ()
    secrets: Secrets = False
    # If true, each input's files are counted in a report. What is left out is always reported.
    is_announced: bool = True
    # The model must not see what is at these real, absolute paths, such as hidden tests.
    hidden: frozenset[str] = frozenset()


class EarlierCopy(NamedTuple):
    """The last copy of a repository that a sandbox was given."""

    source: Source
    view: FileView
    position: GitPosition


@dataclass
class Plan:
    """Which files of one input are to go into a sandbox, and which stay out."""

    # This is the input if it is a folder, and else the folder that it is in. Names start here.
    root: Path
    is_folder: bool
    secrets: Secrets
    # These files, links and folders are to go in.
    entries: dict[str, os.stat_result] = field(default_factory=dict)
    # These names stay out, by reason. Each inner dict is an ordered set, so that a name counts once
    # even if the upload starts over.
    left_out: dict[str, dict[str, None]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    # These names stay out because they look like secrets.
    withheld: dict[str, None] = field(default_factory=dict)
    # These are the prefixes of the input's git work trees. Each ends in "/", or is "" for the root.
    repositories: list[str] = field(default_factory=list)
    # These repositories get a made-up .git, since their own cannot go in.
    stand_ins: list[str] = field(default_factory=list)
    # These are the prefixes of the folders whose .git is not a folder, but points to one.
    git_links: list[str] = field(default_factory=list)
    # This is where the root's repository stood before any file was read, if it is in one.
    position: GitPosition | None = None
    # If the sandbox has this repository already, only its new commits go in, and not its .git.
    earlier: EarlierCopy | None = None
    # If this is given, only these paths were looked at, and all else is as in the earlier copy.
    scope: set[str] | None = None
    # With a scope, what the earlier copy has at these names gives way to the entries, if any.
    replaced: list[str] = field(default_factory=list)
    # These names stay out, now and at every sync, because the model must not see them.
    hidden: frozenset[str] = frozenset()

    @property
    def size(self) -> int:
        """Return how many bytes the entries need on a tmpfs.

        Each counts as at least one page, since a tmpfs also allows only one file for each page.
        """
        pages = sum(max(math.ceil(info.st_size / _PAGE), 1) for info in self.entries.values())
        return pages * _PAGE

    def leave_out(self, name: str, reason: str) -> None:
        """Take a name out of the entries, and record the reason to show the user."""
        self.left_out[reason][name] = None
        self.entries.pop(name, None)

    def is_let_in(self, name: str) -> bool:
        """Return whether the user has let a path in, though it may be a secret."""
        if isinstance(self.secrets, bool):
            return self.secrets
        return any(f"{name}/".startswith(f"{path}/") for path in self.secrets)

    def withhold(self, name: str, reason: str | None) -> bool:
        """Leave a name out as a secret, unless the user has let it in. Return whether it is out.

        `reason` says why it looks like a secret. If that is None, nothing is done.
        """
        if not reason or self.is_let_in(name):
            return False
        self.leave_out(name, reason)
        self.withheld[name] = None
        return True

    def covers(self, path: str) -> bool:
        """Return whether the copy shows what the user has at a path, even if that is nothing.

        It does not if the path or a folder above it was left out, or if the input is another file.
        """
        if not self.is_folder:
            return path in self.entries
        for name in (path, *map(str, Path(path).parents[:-1])):
            if any(name in names or f"{name}/" in names for names in self.left_out.values()):
                return False
        return True

    def is_committed(self, path: str) -> bool:
        """Return whether git is known to have a path in HEAD just as the folder has it."""
        uncommitted = self.position.uncommitted if self.position else None
        if uncommitted is None:
            return False
        return not f"{path}/".startswith(tuple(f"{name}/" for name in uncommitted))

    def source(self) -> Source:
        """Return the record of where the input comes from, with its place in a git repository."""
        folder = self.root
        source = Source(folder=str(folder), is_whole=self.is_folder, prefix="", rules={})
        if self.secrets:
            source["secrets"] = True if self.secrets is True else list(self.secrets)
        if self.hidden:
            source["hidden"] = sorted(self.hidden)
        if not repository.is_in_repository(folder):
            return source
        prefix = _rev_parse(folder, "--show-prefix")
        rules = _outer_ignore_rules(folder, prefix)
        return {**source, "prefix": prefix, "rules": rules, "head": repository.head_commit(folder)}


def _rev_parse(folder: Path, *arguments: str) -> str:
    """Run `git rev-parse` in a folder, and return the line that it prints."""
    return os.fsdecode(git(folder, "rev-parse", *arguments).removesuffix(b"\n"))


def _outer_ignore_rules(folder: Path, prefix: str) -> dict[str, str]:
    """Return the text of each ignore file that applies to a folder from outside it.

    `prefix` is the folder's path in its repository. A .gitignore above the folder is keyed by its
    own path in the repository, and the repository's info/exclude by "exclude".
    """
    above = zip(Path(prefix).parents, folder.parents, strict=False)
    files = {str(name / ".gitignore"): place / ".gitignore" for name, place in above}
    files["exclude"] = folder / _rev_parse(folder, "--git-path", "info/exclude")
    return {name: os.fsdecode(file.read_bytes()) for name, file in files.items() if file.is_file()}
