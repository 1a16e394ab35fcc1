"""Chooses what of the user's folder or file goes into a sandbox."""

import collections
import operator
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.orchestrator.project.copy_in import secret_files
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import git, is_repository, names, scratch_repository
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import InvalidInput

_PAGE = 4096
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


@dataclass
class Plan:
    """What of one path is to go in."""

    root: Path
    is_folder: bool
    secrets: Secrets
    entries: dict[str, os.stat_result] = field(default_factory=dict)
    # Names by reason. An upload may start over, so each counts once.
    left_out: dict[str, dict[str, None]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    held_back: dict[str, None] = field(default_factory=dict)  # those of them that are secrets
    repositories: list[str] = field(default_factory=list)  # each with "/" at its end, or empty
    needs_stand_in: bool = False  # for its .git

    @property
    def size(self) -> int:
        """The room that it needs on a tmpfs, which also allows one file for each page."""
        return sum(max(-(-info.st_size // _PAGE), 1) * _PAGE for info in self.entries.values())

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out[reason][name] = None
        self.entries.pop(name, None)

    def hold_back(self, name: str, reason: str | None) -> bool:
        """Leave a secret out, if there is a reason and the user has not let it in."""
        if not reason or self.secrets is True:
            return False
        if any(name.startswith(f"{path}/") or name == path for path in self.secrets or ()):
            return False
        self.leave_out(name, reason)
        self.held_back[name] = None
        return True

    def covers(self, path: str) -> bool:
        """Whether the copy says what the user has there, even if that is nothing."""
        if not self.is_folder:
            return path in self.entries
        steps = [path, *map(str, Path(path).parents[:-1])]
        return not any(
            s in found or f"{s}/" in found for s in steps for found in self.left_out.values()
        )

    def source(self) -> Source:
        folder = self.root
        source = Source(folder=str(folder), is_whole=self.is_folder, prefix="", rules={})
        if self.secrets:
            source["secrets"] = self.secrets is True or list(self.secrets)
        if not _is_tracked_ground(folder):
            return source
        prefix, exclude = (
            os.fsdecode(git(folder, "rev-parse", *question).removesuffix(b"\n"))
            for question in (["--show-prefix"], ["--git-path", "info/exclude"])
        )
        above = zip(Path(prefix).parents, folder.parents, strict=False)
        files = {str(name / ".gitignore"): place / ".gitignore" for name, place in above}
        files["exclude"] = folder / exclude
        rules = {name: os.fsdecode(f.read_bytes()) for name, f in files.items() if f.is_file()}
        return {**source, "prefix": prefix, "rules": rules, "head": repository.head(folder)}


def make(path: Path, secrets: Secrets) -> Plan:
    """Raises `InvalidInput` and `OSError`."""
    real = path.resolve(strict=True)
    root = real if real.is_dir() else real.parent
    if not isinstance(secrets, bool):  # each is named from the current folder, or from the input
        whole = [Path(os.path.abspath(name)) for name in secrets] + [
            root / name for name in secrets
        ]
        whole = [place.parent.resolve() / place.name for place in whole if os.path.lexists(place)]
        secrets = sorted({str(p.relative_to(root)) for p in whole if p.is_relative_to(root)})
    plan = Plan(root, real.is_dir(), secrets)
    if plan.is_folder:
        _walk(plan)
        if _has_secrets_in_git(plan):
            _walk(plan := Plan(root, True, secrets, needs_stand_in=True))
            plan.left_out["git has an uncommitted secret"][".git, but for HEAD's history"] = None
    elif not real.is_file():
        raise InvalidInput(f"{path} is neither a folder nor a regular file")
    elif plan.hold_back(
        real.name, why := secret_files.by_name(str(real), False) or secret_files.by_content(real)
    ):
        raise InvalidInput(f"{path} looks like a secret ({why}); add --in-secrets to copy it in")
    else:
        plan.entries[real.name] = real.stat()
    return plan


def _walk(plan: Plan) -> None:
    is_tracked = _is_tracked_ground(plan.root)
    plan.needs_stand_in |= is_tracked and not repository.stands_alone(plan.root)
    plan.repositories += [""] * is_tracked
    folders, ignored = [""], _ignored(plan.root, "", is_tracked)
    wanted = [] if isinstance(plan.secrets, bool) else [f"{path}/" for path in plan.secrets]
    top = plan.root.name
    while folders:
        prefix = folders.pop()
        entries = sorted(os.scandir(f"{plan.root}/{prefix}"), key=operator.attrgetter("name"))
        if prefix and os.path.lexists(f"{plan.root}/{prefix}.git"):  # it has its own rules
            ignored |= _ignored(plan.root / prefix, prefix, _is_tracked_ground(plan.root / prefix))
        for entry in entries:
            name, info = prefix + entry.name, entry.stat(follow_symlinks=False)
            is_folder, is_link = stat.S_ISDIR(info.st_mode), stat.S_ISLNK(info.st_mode)
            shown = name + "/" * is_folder
            secret = secret_files.by_name(f"{top}/{name}", is_folder)
            if name == ".git" and plan.needs_stand_in:
                continue
            if wanted and any(path.startswith(f"{name}/") for path in wanted):
                if is_folder and f"{name}/" not in wanted and (secret or shown in ignored):
                    inside = os.listdir(entry.path)  # of these, only the way to it goes in
                    ignored |= {f"{name}/{other}{end}" for other in inside for end in ("", "/")}
            elif secret and plan.hold_back(name, secret):
                continue
            elif shown in ignored:
                plan.leave_out(shown, "ignored by git")
                continue
            if is_link and not Path(os.path.realpath(entry.path)).is_relative_to(plan.root):
                plan.leave_out(name, "link out of the folder")
            elif not (is_folder or is_link or stat.S_ISREG(info.st_mode)):
                plan.leave_out(name, "not a regular file")
            elif entry.name == ".git" and not is_folder and not _points_inside(plan, name):
                plan.leave_out(name, "points to a repository elsewhere")
            elif plan.secrets is True or not secret_files.is_git_trace(plan.root, name):
                plan.entries[name] = info
                folders += [name + "/"] * is_folder
                plan.repositories += [prefix] * bool(prefix and entry.name == ".git")


def _has_secrets_in_git(plan: Plan) -> bool:
    """Whether one was staged or stashed. Copying .git as it is would then let it in."""
    if plan.secrets is True or plan.needs_stand_in or "" not in plan.repositories:
        return False
    trial = Plan(plan.root, True, plan.secrets)
    for path, blob in repository.uncommitted(plan.root):
        why = secret_files.by_name(f"{plan.root.name}/{path}", False) or secret_files.by_start(
            path, blob
        )
        is_below = any(str(up) in plan.held_back for up in Path(path).parents)
        if is_below or trial.hold_back(path, why):
            return True
    return repository.has_stored(plan.root, list(plan.held_back))


def _points_inside(plan: Plan, name: str) -> bool:
    """As a submodule's .git does, when the repository around it goes in whole."""
    with open(path := plan.root / name, "rb") as file:
        target = os.fsdecode(file.read(4096).removeprefix(b"gitdir:").strip())
    is_there = not os.path.isabs(target) and "\0" not in target and not plan.needs_stand_in
    return is_there and (path.parent / target).resolve().is_relative_to(plan.root / ".git")


def _ignored(folder: Path, prefix: str, is_tracked: bool) -> set[str]:
    """What git ignores here. In a repository, a tracked file is never ignored."""
    if is_tracked:
        found = names(git(folder, *_LIST_IGNORED))
    else:
        with scratch_repository() as variables:
            found = names(
                git(folder, *_LIST_IGNORED, env=variables | {"GIT_WORK_TREE": str(folder)})
            )
    return {prefix + name for name in found}


def _is_tracked_ground(folder: Path) -> bool:
    """A folder that its repository ignores was still asked for, so it stands alone."""
    return is_repository(folder) and not git(folder, "check-ignore", ".", ok=(0, 1, 128))
