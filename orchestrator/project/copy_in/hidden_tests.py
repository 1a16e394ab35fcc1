"""Keeps hidden tests out of an input that holds them, and plans their own copy for the check."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from fumehood.orchestrator.project.copy_in import git_secrets
from fumehood.orchestrator.project.copy_in.input_plan import Plan
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import for_paths
from fumehood.tools.result import InvalidInput

_MAX_SCRIPT_BYTES = 100_000


def real_path(path: str) -> Path:
    """Return a path that a user gave, as an absolute one without links."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_hidden(plan: Plan, name: str) -> bool:
    """Return whether a path of an input is hidden, or is Python's compiled copy of one that is."""
    source = re.sub(r"(?<![^/])__pycache__/([^./]+)\.[^/]*pyc$", r"\1.py", name)
    return name in plan.hidden or source in plan.hidden


def _check_score_is_passed_on(plan: Plan, command: str) -> None:
    """Raise `InvalidInput` if a hidden test wants $SCORE_FILE, and the check does not give it."""
    if "SCORE_FILE" in command:
        return
    for name, info in plan.entries.items():
        is_script = stat.S_ISREG(info.st_mode) and info.st_size < _MAX_SCRIPT_BYTES
        if is_script and b"SCORE_FILE" in (plan.root / name).read_bytes():
            raise InvalidInput(
                f"{name} uses SCORE_FILE, which only the check's own line has. Pass it on, as in "
                "--check 'SCORE_FILE=$SCORE_FILE sh judge.sh'"
            )


def withhold_history(plan: Plan) -> None:
    """Take out of a plan each repository from which git could give back one of its hidden paths."""
    for prefix in list(plan.repositories):
        own = [name.removeprefix(prefix) for name in plan.hidden if name.startswith(prefix)]
        if prefix in plan.repositories and own and _does_git_hold(plan.root / prefix, own):
            git_secrets.take_out_repository(plan, prefix)
            plan.left_out["git has what the model must not see"][f"{prefix}.git/"] = None


def _does_git_hold(work_tree: Path, paths: list[str]) -> bool:
    """Return whether a repository has any version of some paths, or their content by any name."""
    in_history = ("rev-list", "--all", "--reflog", "--full-history", "--max-count=1")
    if for_paths(work_tree, "ls-files", "-z", paths=paths):
        return True
    if repository.head_commit(work_tree) and for_paths(work_tree, *in_history, paths=paths):
        return True
    return repository.stores_uncommitted_copy(work_tree, list(_files_at(work_tree, paths)))


def _files_at(root: Path, paths: list[str]) -> Iterator[str]:
    """Yield some paths below `root`, and the paths of the files in those that are folders."""
    for path in paths:
        yield path
        for folder, _, names in os.walk(root / path):
            yield from (os.path.relpath(os.path.join(folder, name), root) for name in names)


def placed(plan: Plan, inputs: Sequence[str], command: str) -> list[Plan]:
    """Return the plans that put hidden tests where the check's `command` looks for them.

    Tests from inside one of the `inputs` go back to their own place. Others go to the top of the
    workspace, as an input would, and so do those that the command names there.
    """
    _check_score_is_passed_on(plan, command)
    files = {name: info for name, info in plan.entries.items() if ".git" not in name.split("/")}
    at_the_top = Plan(plan.root, False, plan.secrets, files, plan.left_out)
    roots = (real_path(path) for path in inputs)
    root = next((root for root in roots if plan.root.is_relative_to(root)), plan.root)
    if root == plan.root:
        return [at_the_top]
    place = plan.root.relative_to(root)
    folders = (*reversed(place.parents[:-1]), place)
    entries = {str(folder): (root / folder).stat() for folder in folders}
    entries |= {f"{place}/{name}": info for name, info in files.items()}
    in_own_place = Plan(root, False, plan.secrets is True, entries, plan.left_out)
    words = {word.removeprefix("./") for word in re.findall(r"[\w./-]+", command)}
    is_named_at_the_top = any(
        name in words and not stat.S_ISDIR(info.st_mode) for name, info in files.items()
    )
    return [in_own_place, at_the_top] if is_named_at_the_top else [in_own_place]
