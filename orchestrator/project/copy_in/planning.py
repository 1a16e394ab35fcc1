"""Chooses what of the user's folder or file goes into a sandbox."""

import operator
import os
import stat
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from fumehood.orchestrator.project.copy_in import git_secrets, secret_files
from fumehood.orchestrator.project.copy_in.input_plan import Plan
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import git, scratch_repository, split_names
from fumehood.tools.result import InvalidInput

_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


def make_plan(path: Path, secrets: Secrets) -> Plan:
    """Return the plan of what goes into a sandbox from one folder or file.

    `secrets` says which secrets to let in. Raises `OSError` if the path cannot be read, and
    `InvalidInput` if it is a special file, or a single file that looks like a secret.
    """
    real = path.resolve(strict=True)
    root = real if real.is_dir() else real.parent
    if not isinstance(secrets, bool):
        secrets = _existing_below(root, secrets)
    plan = Plan(root, real.is_dir(), secrets)
    if plan.is_folder:
        _walk(plan)
        git_secrets.withhold_unsafe(plan)
        return plan
    if not real.is_file():
        raise InvalidInput(f"{path} is neither a folder nor a regular file")
    reason = secret_files.secret_kind_by_name(
        str(real), is_folder=False
    ) or secret_files.secret_kind_by_content(real)
    if plan.withhold(real.name, reason):
        raise InvalidInput(f"{path} looks like a secret ({reason}); add --in-secrets to copy it in")
    plan.entries[real.name] = real.stat()
    return plan


def _existing_below(root: Path, paths: Sequence[str]) -> list[str]:
    """Return those of the paths that exist below `root`, sorted and relative to it.

    Each path is tried both from the current folder and from `root`.
    """
    candidates = [Path(os.path.abspath(path)) for path in paths]
    candidates += [root / path for path in paths]
    places = [path.parent.resolve() / path.name for path in candidates if os.path.lexists(path)]
    return sorted({str(place.relative_to(root)) for place in places if place.is_relative_to(root)})


def _walk(plan: Plan) -> None:
    """Walk a plan's root folder, and record in the plan what goes in and what stays out."""
    is_tracked = repository.is_in_repository(plan.root)
    if is_tracked:
        plan.repositories.append("")
        if not repository.stands_alone(plan.root):
            plan.stand_ins.append("")
    ignored = _ignored_paths(plan.root, "", is_tracked)
    let_in = [] if isinstance(plan.secrets, bool) else [f"{path}/" for path in plan.secrets]
    root_name = plan.root.name
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        entries = sorted(os.scandir(f"{plan.root}/{prefix}"), key=operator.attrgetter("name"))
        if prefix and os.path.lexists(f"{plan.root}/{prefix}.git"):
            # A nested repository has its own ignore rules.
            nested = plan.root / prefix
            ignored |= _ignored_paths(nested, prefix, repository.is_in_repository(nested))
        for entry in entries:
            name = prefix + entry.name
            info = entry.stat(follow_symlinks=False)
            is_folder = stat.S_ISDIR(info.st_mode)
            shown = f"{name}/" if is_folder else name
            secret = secret_files.secret_kind_by_name(f"{root_name}/{name}", is_folder)
            if entry.name == ".git" and not is_folder:
                plan.git_links.append(prefix)
            if name == ".git" and "" in plan.stand_ins:
                continue
            if let_in and any(path.startswith(f"{name}/") for path in let_in):
                is_only_on_the_way = is_folder and f"{name}/" not in let_in
                if is_only_on_the_way and (secret or _composed(shown) in ignored):
                    # This folder would stay out, so only the way to what was let in goes in.
                    for child in os.listdir(entry.path):
                        ignored.add(_composed(f"{name}/{child}"))
                        ignored.add(_composed(f"{name}/{child}/"))
            elif secret and plan.withhold(name, secret):
                continue
            elif _composed(shown) in ignored:
                plan.leave_out(shown, "ignored by git")
                continue
            if reason := _why_not_copyable(plan, name, entry, info.st_mode):
                plan.leave_out(name, reason)
            elif plan.secrets is True or not secret_files.is_git_trace(plan.root, name):
                plan.entries[name] = info
                if is_folder:
                    pending_prefixes.append(f"{name}/")
                if prefix and entry.name == ".git":
                    plan.repositories.append(prefix)


def _why_not_copyable(plan: Plan, name: str, entry: os.DirEntry[str], mode: int) -> str | None:
    """Return why an entry is a special file or leads out of the input, or None if it can go in.

    `name` is its path below the plan's root, and `mode` is from its `lstat`.
    """
    if stat.S_ISDIR(mode):
        return None
    if stat.S_ISLNK(mode):
        if not Path(os.path.realpath(entry.path)).is_relative_to(plan.root):
            return "link out of the folder"
    elif not stat.S_ISREG(mode):
        return "not a regular file"
    if entry.name == ".git" and not _points_inside(plan, name):
        return "points to a repository elsewhere"
    return None


def _points_inside(plan: Plan, name: str) -> bool:
    """Return whether a .git file leads to a git folder that goes in too, as a submodule's may."""
    target = repository.follow_git_link(plan.root / name)
    if not target or not target.is_relative_to(plan.root):
        return False
    parts = target.relative_to(plan.root).parts
    return ".git" in parts and not (parts[0] == ".git" and "" in plan.stand_ins)


def _composed(name: str) -> str:
    """Return a name with its accents composed, as git on macOS gives it, unlike the disk."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _ignored_paths(folder: Path, prefix: str, is_tracked: bool) -> set[str]:
    """Return the paths that git ignores in a folder, each after `prefix`. Folders end in "/".

    `is_tracked` says that the folder is in a repository, where a tracked file is never ignored.
    Otherwise, only the folder's own .gitignore files count.
    """
    if is_tracked:
        found = split_names(git(folder, *_LIST_IGNORED))
    else:
        with scratch_repository() as variables:
            found = split_names(
                git(folder, *_LIST_IGNORED, env=variables | {"GIT_WORK_TREE": str(folder)})
            )
    return {_composed(prefix + name) for name in found}
