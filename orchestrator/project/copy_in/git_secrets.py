"""Keeps out the git folders that hold a secret which was staged or stashed, but never committed."""

import os
import stat
from pathlib import Path

from fumehood.orchestrator.project.copy_in import secret_files
from fumehood.orchestrator.project.copy_in.input_plan import Plan
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import git
from fumehood.orchestrator.project.git.repository import GitFolder

_MAX_SECRET_BYTES = 64 * 1024
_SHORTEST_TELLING_LINE = 8


def withhold_unsafe(plan: Plan) -> None:
    """Take each git folder that has an uncommitted secret, or that git cannot read, out of a plan.

    A work tree that loses its git folder gets a stand-in, with only the history of HEAD. Raises
    `Failure` if git fails on a repository.
    """
    if plan.secrets is True:
        return
    _take_out_renamed_git_folders(plan)
    work_trees = _work_trees(plan)
    for name in _git_folders(plan):
        if name not in plan.entries:  # It lies in a folder that has just been taken out.
            continue
        prefix = work_trees.get(name)
        work_tree = name if prefix is None else prefix
        git_folder = GitFolder(plan.root / name, plan.root / work_tree)
        if not repository.is_readable(git_folder):
            _take_out(plan, name, work_trees, has_stand_in=False)
            plan.left_out["git cannot read it"][f"{name}/"] = None
        elif _has_secret(plan, git_folder, prefix):
            _take_out(plan, name, work_trees, has_stand_in=True)
            plan.left_out["git has an uncommitted secret"][f"{name}, but for HEAD's history"] = None


def take_out_repository(plan: Plan, prefix: str) -> None:
    """Have the work tree at a prefix go in as a plain folder, with no git folder or stand-in."""
    work_trees = _work_trees(plan)
    for git_folder, its_prefix in work_trees.items():
        if its_prefix == prefix:
            _take_out(plan, git_folder, work_trees, has_stand_in=False)
    for prefixes in (plan.stand_ins, plan.repositories):
        if prefix in prefixes:
            prefixes.remove(prefix)


def _take_out_renamed_git_folders(plan: Plan) -> None:
    """Take out of a plan each git folder, such as .bare, that a work tree uses under another name.

    The links to such a folder do not go in, so it would be of no use, and could hold secrets.
    """
    for prefix in plan.git_links:
        work_tree = plan.root / prefix
        answer = git(work_tree, "rev-parse", "--git-common-dir", ok=(0, 128))
        git_folder = (work_tree / os.fsdecode(answer.removesuffix(b"\n"))).resolve()
        if answer and git_folder.is_relative_to(plan.root):
            name = git_folder.relative_to(plan.root)
            if ".git" not in name.parts and str(name) in plan.entries:
                _take_out(plan, str(name), {}, has_stand_in=False)
                plan.left_out["a git folder under another name"][f"{name}/"] = None


def _git_folders(plan: Plan) -> list[str]:
    """Return the folders in a plan that hold a repository, a submodule's too, outermost first."""
    found = []
    for name, info in plan.entries.items():
        if ".git" in name and stat.S_ISDIR(info.st_mode):
            is_module = "/.git/modules/" in f"/{name}" and f"{name}/objects" in plan.entries
            if os.path.basename(name) == ".git" or is_module:
                found.append(name)
    return sorted(found, key=len)


def _work_trees(plan: Plan) -> dict[str, str]:
    """Return the prefix of each work tree in a plan, by the name of its git folder."""
    found = {}
    for prefix in plan.repositories:
        name = f"{prefix}.git"
        if name in plan.entries:
            git_folder = repository.follow_git_link(plan.root / name)
            if git_folder and git_folder.is_relative_to(plan.root):
                found[str(git_folder.relative_to(plan.root))] = prefix
    return found


def _has_secret(plan: Plan, git_folder: GitFolder, prefix: str | None) -> bool:
    """Return whether a git folder holds a secret that the user has not committed or let in.

    `prefix` is its work tree's place in the input, or None if it has none there.
    """
    for path, start in repository.staged_or_stashed_files(git_folder):
        name = (prefix or "") + path
        file = Path(name)
        reasons = (
            secret_files.secret_kind_by_name(f"{plan.root.name}/{place}", is_folder=place != file)
            for place in (file, *file.parents[:-1])
        )
        is_secret = any(reasons) or secret_files.secret_kind_by_start(path, start)
        if is_secret and not plan.is_let_in(name):
            return True
    if prefix is None:
        return False
    own = [name.removeprefix(prefix) for name in plan.withheld if name.startswith(prefix)]
    if repository.stores_uncommitted_copy(git_folder.work_tree, own):
        return True
    # A secret that was once staged or stashed may have been edited since.
    lines = {line for name in own for line in _telling_lines(git_folder.work_tree / name)}
    blobs = repository.small_unreachable_blobs(git_folder, _MAX_SECRET_BYTES) if lines else ()
    return any(not lines.isdisjoint(blob.splitlines()) for blob in blobs)


def _telling_lines(path: Path) -> list[bytes]:
    """Return the lines of a secret file that are long enough to know it by. A folder has none."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return []
    with open(path, "rb") as file:
        lines = file.read(_MAX_SECRET_BYTES).splitlines()
    return [line for line in lines if len(line.strip()) >= _SHORTEST_TELLING_LINE]


def _take_out(plan: Plan, git_folder: str, work_trees: dict[str, str], has_stand_in: bool) -> None:
    """Take a git folder out of a plan, with the links that lead to it or into it.

    `work_trees` has the prefix of each work tree, by its git folder. A work tree that loses its git
    folder gets a stand-in if `has_stand_in` is set, and else stops counting as a repository.
    """
    inside = f"{git_folder}/"
    for name in [name for name in plan.entries if f"{name}/".startswith(inside)]:
        del plan.entries[name]
    for name, prefix in work_trees.items():
        if f"{name}/".startswith(inside):
            plan.entries.pop(f"{prefix}.git", None)
            if has_stand_in:
                plan.stand_ins.append(prefix)
            else:
                plan.repositories.remove(prefix)
