"""Decides which of a sandbox's paths must not be written to the user's disk."""

import itertools
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from fumehood.orchestrator.project.git.command import NotARepository, git
from fumehood.sandbox.config.settings import POLICY_FILE

# Some file system takes each of these for ".git", by case, short names or ignored characters.
_GIT_NAME = re.compile(r"(\.git|git~\d|\.gitconfig)[. ]*([:\\].*)?", re.IGNORECASE | re.DOTALL)
# A Mac's HFS+ ignores these characters in a name.
_INVISIBLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
# git obeys the entries with these names, in any folder that has a HEAD.
_OBEYED_NAMES = ("config", "hooks", "commondir")
_GIT_FILES_REASON = "git's own files"

# Editors, agents, shells and CI run or obey these by themselves. Each counts at any depth, with
# all that is below it.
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
# A link in place of one of these folders, such as .github, could supply a self-running file.
_SELF_RUNNING_PARENTS = {pattern.partition("/")[0] for pattern in _SELF_RUNNING if "/" in pattern}
_SETTINGS_THAT_NAME_PATHS = r"^(core\.hookspath|include(if\..*)?\.path)$"


def objection(path: str, link: str | None = None, beside: Collection[str] = ()) -> str | None:
    """Return why a relative path must not be written into any folder, or None if it may be.

    `link` is its target if it is a link. `beside` has the paths of the files that come with it, in
    lower case, since a HEAD among those could make git take a folder for a repository.
    """
    parts = path.split("/")
    if "\0" in path or any(part in ("", ".", "..") for part in parts):
        return "not a plain relative path"
    for depth, part in enumerate(parts):
        if _GIT_NAME.fullmatch(_INVISIBLE.sub("", part)):
            return _GIT_FILES_REASON
        if part.lower() in _OBEYED_NAMES and "/".join([*parts[:depth], "head"]).lower() in beside:
            return _GIT_FILES_REASON
    if link is None:
        return None
    return _link_objection(link, depth=len(parts) - 1)


def _link_objection(target: str, depth: int) -> str | None:
    """Return why a link `depth` folders deep must not point to `target`, or None if it may."""
    steps = [step for step in target.split("/") if step not in ("", ".")]
    leading_ups = next((index for index, step in enumerate(steps) if step != ".."), len(steps))
    is_relative = target[:1] not in ("", "/") and "\0" not in target
    # A ".." further on could climb out through another link.
    if not is_relative or leading_ups > depth or ".." in steps[leading_ups:]:
        return "link out of the folder"
    if any(_GIT_NAME.fullmatch(_INVISIBLE.sub("", step)) for step in steps):
        return _GIT_FILES_REASON
    return None


def heads_above(path: str) -> list[str]:
    """Return the paths at which a HEAD file would make git obey `path`, in every mix of case.

    These are the files that `objection` looks for in `beside`.
    """
    parts = path.split("/")
    folders = [parts[:depth] for depth, part in enumerate(parts) if part.lower() in _OBEYED_NAMES]
    if not folders:
        return []
    spellings = map("".join, itertools.product("hH", "eE", "aA", "dD"))
    return ["/".join([*folder, head]) for head in spellings for folder in folders]


class Objection(NamedTuple):
    """Why a path must not be written."""

    # A "policy" file may only be written unchanged, and `--accept` lifts "needs_consent".
    kind: Literal["forbidden", "policy", "needs_consent"]
    reason: str


class Guard:
    """Decides which paths may be written into one folder of the user's.

    Beyond the rules for all folders, it knows what this one already has, and where its project
    keeps hooks and settings.
    """

    def __init__(self, folder: Path, accepted: Collection[str] = ()) -> None:
        """Inspect a folder and its repository. `accepted` has the paths named with `--accept`.

        Raises `Failure` if the folder is in a repository, and git is missing or refuses it.
        """
        self._folder = folder.resolve()
        self._accepted = tuple(f"{os.path.normpath(path)}/" for path in accepted)
        # git runs or reads what is at these absolute paths, which are in lower case.
        self._obeyed: tuple[str, ...] = ()
        # This is put before each path, since the folder may itself be a self-running one.
        self._prefix = f"{self._folder.parent.name}/{self._folder.name}/"
        top = self._folder
        if repository_top := _top_of(self._folder):
            top = repository_top
            self._obeyed = tuple(f"{place}/".lower() for place in _obeyed_by_git(top))
            self._prefix = f"{self._folder.relative_to(top)}/"
        links = (
            path for pattern in _SELF_RUNNING for path in top.glob(pattern) if path.is_symlink()
        )
        # Where a self-running path is a link, its target runs by itself too.
        self._link_targets = tuple(f"{os.path.realpath(link)}/".lower() for link in links)

    def _runs_itself(self, path: str, absolute: str, is_link: bool) -> bool:
        """Return whether an editor, an agent, a shell or CI would run or obey a path by itself.

        `absolute` is the same path from the root, in lower case and with a "/" at its end.
        """
        plain = _INVISIBLE.sub("", f"{self._prefix}{path}").lower()
        if is_link and plain.rpartition("/")[2] in _SELF_RUNNING_PARENTS:
            return True
        return bool(_RUNS_ITSELF.search(f"{plain}/")) or absolute.startswith(self._link_targets)

    def is_accepted(self, path: str) -> bool:
        """Return whether the user has named a path, or a folder above it, with `--accept`."""
        return f"{path}/".startswith(self._accepted)

    def objection(
        self, path: str, link: str | None, beside: Collection[str] = ()
    ) -> Objection | None:
        """Return why a path must not be written into this folder, or None if it may be.

        `link` is its target if it is a link. `beside` has the other new files, in lower case.
        """
        if reason := objection(path, link, beside):
            return Objection("forbidden", reason)
        if self._would_make_a_repository(path):
            return Objection("forbidden", _GIT_FILES_REASON)
        if path.rpartition("/")[2].lower() == POLICY_FILE:
            return Objection("policy", "the policy of later sandboxes")
        absolute = f"{os.path.join(self._folder, path)}/".lower()
        # Husky's hooks are part of the project, so the user may accept them.
        if absolute.startswith(self._obeyed) and "/.husky/" not in absolute:
            return Objection("forbidden", "git's hooks or configuration")
        if self._runs_itself(path, absolute, link is not None) and not self.is_accepted(path):
            advice = f"read it, then add --accept {shlex.quote(path)}"
            return Objection("needs_consent", f"tools run it by themselves; {advice}")
        return None

    def _would_make_a_repository(self, path: str) -> bool:
        """Return whether a path, with the files on the disk, would look like part of a git folder.

        That takes a HEAD beside a name that git obeys, such as "config" or "hooks".
        """
        parts = path.split("/")
        for depth, part in enumerate(parts):
            head = self._folder.joinpath(*parts[:depth], "HEAD")
            if part.lower() in _OBEYED_NAMES and os.path.isfile(head):
                return True
        siblings = (self._folder.joinpath(*parts[:-1], name) for name in _OBEYED_NAMES)
        return parts[-1] == "HEAD" and any(map(os.path.lexists, siblings))


def _top_of(folder: Path) -> Path | None:
    """Return the top of the work tree that a folder is or will be in, or None if there is none.

    Raises `Failure` if git is missing or refuses the repository, whose hooks are then unknown.
    """
    existing = [place for place in (folder, *folder.parents) if place.is_dir()]
    if not any(os.path.lexists(place / ".git") for place in existing):
        return None
    try:
        return Path(os.fsdecode(git(existing[0], "rev-parse", "--show-toplevel").rstrip(b"\n")))
    except NotARepository:
        return None


def _obeyed_by_git(top: Path) -> list[Path]:
    """Return the paths of the hooks and the configuration that git obeys in the work tree `top`."""
    found = [top / ".git", *(hook.resolve() for hook in (top / ".git/hooks").glob("*"))]
    question = ("-z", "--show-origin", "--type=path", "--get-regexp", _SETTINGS_THAT_NAME_PATHS)
    fields = os.fsdecode(git(top, "config", *question, ok=(0, 1))).split("\0")
    for origin, setting in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = setting.partition("\n")
        if key == "core.hookspath":
            hooks = (top / value).resolve()
            # Husky points git at .husky/_, whose scripts run those in the folder above.
            found.append(hooks.parent if hooks.name == "_" else hooks)
        else:  # An included file's path starts beside the file that includes it.
            including_file = top / origin.removeprefix("file:")
            found.append((including_file.parent / value).resolve())
    return found
