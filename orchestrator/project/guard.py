"""Which of a sandbox's paths must never be written to the user's disk."""

import contextlib
import itertools
import os
import re
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.project.git import git
from fumehood.sandbox.settings import POLICY_FILE
from fumehood.tools.result import Failure

# Spellings that some file system takes for ".git": case, short names, ignored characters.
_GIT_NAME = re.compile(r"(\.git|git~\d|\.gitconfig)[. ]*([:\\].*)?", re.IGNORECASE | re.DOTALL)
_INVISIBLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_OBEYED = ("config", "hooks", "commondir")  # by git, in any folder that has a HEAD
POLICY = "the policy of later sandboxes"
_GITS = "git's own files"


def objection(path: str, link: str | None = None, beside: Collection[str] = ()) -> str | None:
    """Why a path must not be written anywhere. `beside` holds other files, in lower case."""
    parts = path.split("/")
    if "\0" in path or any(part in ("", ".", "..") for part in parts):
        return "not a plain relative path"
    for depth, part in enumerate(parts):
        if _GIT_NAME.fullmatch(_INVISIBLE.sub("", part)):
            return _GITS
        if part.lower() in _OBEYED and "/".join([*parts[:depth], "head"]).lower() in beside:
            return _GITS
    if link is None:
        return None
    steps = [step for step in link.split("/") if step not in ("", ".")]
    ups = next((n for n, step in enumerate(steps) if step != ".."), len(steps))
    # A ".." further on could climb out through another link.
    if link[:1] in ("", "/") or "\0" in link or ups >= len(parts) or ".." in steps[ups:]:
        return "link out of the folder"
    return _GITS if any(_GIT_NAME.fullmatch(_INVISIBLE.sub("", s)) for s in steps) else None


def heads_above(path: str) -> list[str]:
    """Every spelling of the files that `objection` looks for in `beside`."""
    parts = path.split("/")
    folders = [parts[:depth] for depth, part in enumerate(parts) if part.lower() in _OBEYED]
    spellings = map("".join, itertools.product("hH", "eE", "aA", "dD")) if folders else ()
    return ["/".join([*folder, head]) for head in spellings for folder in folders]


class Guard:
    """Also knows what a folder already holds, and where its project keeps hooks and settings."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._obeyed: tuple[str, ...] = ()
        with contextlib.suppress(Failure):  # there is no repository, or no git
            self._obeyed = tuple(f"{place}/".lower() for place in _obeyed_by_git(self._folder))

    def objection(self, path: str, link: str | None, beside: Collection[str] = ()) -> str | None:
        if reason := objection(path, link, beside):
            return reason
        full, parts = f"{os.path.join(self._folder, path)}/".lower(), path.split("/")
        for depth, part in enumerate(parts):
            if part.lower() in _OBEYED and os.path.isfile(
                self._folder.joinpath(*parts[:depth], "HEAD")
            ):
                return _GITS
        if parts[-1] == "HEAD" and any(
            os.path.lexists(self._folder.joinpath(*parts[:-1], n)) for n in _OBEYED
        ):
            return _GITS
        if parts[-1].lower() == POLICY_FILE:
            return POLICY
        return "git's hooks or configuration" if full.startswith(self._obeyed) else None


def _obeyed_by_git(folder: Path) -> list[Path]:
    folder = next(place for place in (folder, *folder.parents) if place.is_dir())
    top = Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel").rstrip(b"\n")))
    found = [top / ".git", *(hook.resolve() for hook in (top / ".git/hooks").glob("*"))]
    for key, base in (("core.hooksPath", top), ("include.path", top / ".git")):
        values = git(folder, "config", "--type=path", "--get-all", key, ok=(0, 1)).splitlines()
        places = [(base / os.fsdecode(value)).resolve() for value in values]
        found += [place.parent if place.name == "_" else place for place in places]  # husky
    return found
