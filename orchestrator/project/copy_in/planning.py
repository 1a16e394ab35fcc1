"""Chooses what of the user's folder or file goes into a sandbox."""

import collections
import os
import stat
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from fumehood.orchestrator.project.copy_in import git_secrets, hidden_tests, secret_files
from fumehood.orchestrator.project.copy_in.input_plan import EarlierCopy, Plan
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.git import position, repository
from fumehood.orchestrator.project.git.command import (
    PATHS_AT_ONCE,
    for_paths,
    git,
    scratch_repository,
    split_names,
)
from fumehood.tools.result import InvalidInput

_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


def make_plan(
    path: Path,
    secrets: Secrets,
    earlier: Mapping[Path, EarlierCopy] = {},
    hidden: frozenset[str] = frozenset(),
) -> Plan:
    """Return the plan of what goes into a sandbox from one folder or file.

    `secrets` says which secrets to let in, and `hidden` which real paths to keep out. `earlier` has
    the repositories that the sandbox has been given before, by folder. Raises `OSError` if the path
    cannot be read, and `InvalidInput` if it is a special file, a single file that looks like a
    secret, or hidden as a whole.
    """
    real = path.resolve(strict=True)
    if str(real) in hidden:
        raise InvalidInput(f"{path} is both an input and hidden from the model; give it only once")
    root = real if real.is_dir() else real.parent
    if not isinstance(secrets, bool):
        secrets = _existing_below(root, secrets)
    plan = Plan(root, real.is_dir(), secrets)
    if plan.is_folder:
        inside = os.path.join(root, "")
        plan.hidden = frozenset(
            name.removeprefix(inside) for name in hidden if name.startswith(inside)
        )
        if repository.is_in_repository(root):
            _note_repository(plan, earlier.get(root))
        _walk(plan)
        git_secrets.withhold_unsafe(plan)
        hidden_tests.withhold_history(plan)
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


def _note_repository(plan: Plan, earlier: EarlierCopy | None) -> None:
    """Record where the root's repository stands, and which paths git says may have changed."""
    plan.repositories.append("")
    stands_alone = repository.stands_alone(plan.root)
    if not stands_alone:
        plan.stand_ins.append("")
    with_all_refs = earlier.position.has_all_refs if earlier else stands_alone
    plan.position = position.read(plan.root, with_all_refs)
    plan.earlier = earlier
    if not earlier or earlier.source.get("secrets", False) != (plan.secrets or False):
        return
    scope = position.paths_to_look_at(plan.root, earlier.position, plan.position)
    # A Mac's disk may spell an accent otherwise than git does.
    is_spelled_alike = sys.platform != "darwin" or all(map(str.isascii, scope or ()))
    if scope is not None and ".gitmodules" not in scope and is_spelled_alike:
        plan.scope = scope if isinstance(plan.secrets, bool) else scope | set(plan.secrets)


def _ways_to(scope: set[str]) -> dict[str, set[str]]:
    """Return the names that lead to the paths of a scope, by the prefix of the folder with each."""
    ways: dict[str, set[str]] = collections.defaultdict(set, {"": set()})
    for path in scope:
        names = path.split("/")
        prefixes = ["".join(f"{name}/" for name in names[:depth]) for depth in range(len(names))]
        if scope.isdisjoint(prefix[:-1] for prefix in prefixes):
            for prefix, name in zip(prefixes, names, strict=True):
                ways[prefix].add(name)
    return dict(ways)


def _walk(plan: Plan) -> None:
    """Walk a plan's root folder, and record in the plan what goes in and what stays out."""
    ignored = _ignored_paths(plan.root, "", bool(plan.position), plan.scope)
    ways = {} if plan.scope is None else _ways_to(plan.scope)
    # Of a .git that the sandbox has already, only the submodules' repositories are still copied.
    has_modules = os.path.isdir(plan.root / ".git/modules")
    skips_git = "" in plan.stand_ins or bool(plan.earlier and not has_modules)
    let_in = [] if isinstance(plan.secrets, bool) else [f"{path}/" for path in plan.secrets]
    root_name = plan.root.name
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        entries = sorted(os.scandir(f"{plan.root}/{prefix}"), key=lambda entry: entry.name)
        if prefix in ways:
            entries = [entry for entry in entries if entry.name in ways[prefix]]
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
            if name == ".git" and skips_git:
                continue
            if plan.hidden and hidden_tests.is_hidden(plan, name):
                plan.leave_out(shown, "hidden from the model")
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
        for name in (prefix + name for name in sorted(ways.get(prefix, ()))):
            is_only_on_the_way = f"{name}/" in ways and f"{name}/" in pending_prefixes
            if not is_only_on_the_way:
                plan.replaced.append(name)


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


def _ignored_paths(
    folder: Path, prefix: str, is_tracked: bool, scope: set[str] | None = None
) -> set[str]:
    """Return the paths that git ignores in a folder, each after `prefix`. Folders end in "/".

    `is_tracked` says that the folder is in a repository, where a tracked file is never ignored.
    Otherwise, only the folder's own .gitignore files count. Paths outside `scope` may be left out.
    """
    if scope is not None and len(scope) <= PATHS_AT_ONCE:
        found = split_names(for_paths(folder, *_LIST_IGNORED, paths=sorted(scope)))
    elif is_tracked:
        found = split_names(git(folder, *_LIST_IGNORED))
    else:
        with scratch_repository() as variables:
            found = split_names(
                git(folder, *_LIST_IGNORED, env=variables | {"GIT_WORK_TREE": str(folder)})
            )
    return {_composed(prefix + name) for name in found}
