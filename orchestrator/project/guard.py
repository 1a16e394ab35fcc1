"""Which of a sandbox's paths must never be written to the user's disk."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.project.git.command import git
from fumehood.sandbox.config.settings import POLICY_FILE
from fumehood.tools.result import Failure

# Spellings that some file system takes for ".git": case, short names, ignored characters.
_GIT_NAME = re.compile(r"(\.git|git~\d|\.gitconfig)[. ]*([:\\].*)?", re.IGNORECASE | re.DOTALL)
_INVISIBLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_OBEYED = ("config", "hooks", "commondir")  # by git, in any folder that has a HEAD
POLICY = "the policy of later sandboxes"
_GITS = "git's own files"

# What editors, agents, shells and CI run or obey by themselves, at any depth, with all below it.
_PATTERNS = """
    .claude .mcp.json .cursor .codex .gemini .continue .windsurf .roo .kiro .zed .amazonq .opencode
    opencode.json* .aider.conf.yml .vscode *.code-workspace .idea .run .devcontainer
    .devcontainer.json .gitpod.yml .replit .envrc .autoenv* .mise mise.toml mise.*.toml .mise.toml
    .mise.*.toml .config/mise .rtx.toml .husky .huskyrc* .githooks .pre-commit-config.y*ml
    lefthook*.y*ml lefthook*.toml .lefthook* .lintstagedrc* lint-staged.config.* .overcommit.yml
    .simple-git-hooks* .gitmodules .exrc .nvim.lua .nvimrc .vimrc .lazy.lua .dir-locals*.el .gdbinit
    .lldbinit .rprofile .bashrc .bash_profile .profile .zshrc .zshenv .zprofile .npmrc .yarnrc*
    .pnpmfile.cjs .cargo/config* .github/workflows .github/actions .github/hooks .gitea/workflows
    .forgejo/workflows .gitlab-ci.y*ml .gitlab/ci .circleci .buildkite .travis.yml .drone.yml
    .woodpecker* .cirrus.yml azure-pipelines*.y*ml bitbucket-pipelines.yml appveyor.yml jenkinsfile
    cloudbuild.y*ml .readthedocs.y*ml .tekton
"""
_SELF_RUNNING = _PATTERNS.split()
_RUNS_ITSELF = re.compile(
    "(^|/)({})/".format("|".join(re.escape(p).replace(r"\*", "[^/]*") for p in _SELF_RUNNING))
)
# A link in place of one of these could supply what is below it.
_ABOVE_THOSE = {pattern.partition("/")[0] for pattern in _SELF_RUNNING if "/" in pattern}
NEEDS_CONSENT = "tools run it by themselves; read it, then add --accept"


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

    def __init__(self, folder: Path, accepted: Collection[str] = ()) -> None:
        self._folder = top = folder.resolve()
        self._accepted = tuple(f"{os.path.normpath(path)}/" for path in accepted)
        self._obeyed: tuple[str, ...] = ()
        self._prefix = f"{top.parent.name}/{top.name}/"
        with contextlib.suppress(Failure):  # there is no repository, or no git
            top = _top_of(self._folder)
            self._obeyed = tuple(f"{place}/".lower() for place in _obeyed_by_git(top))
            self._prefix = f"{self._folder.relative_to(top)}/"
        links = (
            path for pattern in _SELF_RUNNING for path in top.glob(pattern) if path.is_symlink()
        )
        self._linked = tuple(f"{os.path.realpath(link)}/".lower() for link in links)

    def _runs_itself(self, path: str, full: str, is_link: bool) -> bool:
        plain = _INVISIBLE.sub("", f"{self._prefix}{path}").lower()
        is_above = is_link and plain.rpartition("/")[2] in _ABOVE_THOSE
        return bool(_RUNS_ITSELF.search(f"{plain}/")) or is_above or full.startswith(self._linked)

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
        if full.startswith(self._obeyed) and "/.husky/" not in full:  # those can be accepted
            return "git's hooks or configuration"
        if self._runs_itself(path, full, link is not None) and not f"{path}/".startswith(
            self._accepted
        ):
            return f"{NEEDS_CONSENT} {shlex.quote(path)}"
        return None


def _top_of(folder: Path) -> Path:
    folder = next(place for place in (folder, *folder.parents) if place.is_dir())
    return Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel").rstrip(b"\n")))


def _obeyed_by_git(top: Path) -> list[Path]:
    found = [top / ".git", *(hook.resolve() for hook in (top / ".git/hooks").glob("*"))]
    for key, base in (("core.hooksPath", top), ("include.path", top / ".git")):
        values = git(top, "config", "--type=path", "--get-all", key, ok=(0, 1)).splitlines()
        places = [(base / os.fsdecode(value)).resolve() for value in values]
        found += [place.parent if place.name == "_" else place for place in places]  # husky
    return found
