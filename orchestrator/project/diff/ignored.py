"""Finds the new paths that stay out of a diff: those git would ignore, __pycache__ and venvs."""

import io
import os
import posixpath
import tempfile
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import git, scratch_repository, split_names
from fumehood.orchestrator.project.guard import objection
from fumehood.orchestrator.project.versions import Version
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import LINK, NOW


def ignored_paths(snapshot: Snapshot, files: Collection[str], folders: Collection[str]) -> set[str]:
    """Return which of a sandbox's files and folders stay out of a diff, given that none went in.

    The .gitignore files that the sandbox has now decide, with the user's rules from above the
    input. Python's caches and virtual environments stay out too.
    """
    files = [path for path in files if not objection(path)]
    folders = [path for path in folders if not objection(path)]
    if not files and not folders:
        return set()
    origin = snapshot.origin
    parents = _all_parents([*files, *folders])
    wanted = [posixpath.join(folder, ".gitignore") for folder in parents]
    wanted += (f"{folder}/pyvenv.cfg" for folder in {*folders, *parents} if folder)
    with tempfile.TemporaryDirectory() as scratch, scratch_repository() as variables:
        fetched = snapshot.fetch(((NOW, path) for path in wanted), Path(scratch))
        found = {path: version for (_, path), version in fetched.items()}
        environments = {
            posixpath.dirname(path) for path in (*files, *found) if path.endswith("/pyvenv.cfg")
        }
        rules = dict(origin.rules)
        exclude = f"__pycache__/\n{rules.pop('exclude', '')}"
        Path(variables["GIT_DIR"], "info").mkdir()
        Path(variables["GIT_DIR"], "info/exclude").write_bytes(os.fsencode(exclude))
        rules |= {f"{origin.prefix}{folder}/.gitignore": "*" for folder in environments}
        tree = Path(scratch, "tree")
        _write_rule_tree(tree, origin.prefix, found, rules, folders)
        variables["GIT_WORK_TREE"] = str(tree)
        start = f"./{origin.prefix}"
        asked = b"".join(os.fsencode(start + path) + b"\0" for path in (*files, *folders))
        command = ("check-ignore", "--no-index", "--stdin", "-z")
        ignored = git(tree, *command, stdin=asked, ok=(0, 1), env=variables)
    return {path.removeprefix(start) for path in split_names(ignored)} | environments


def _all_parents(paths: list[str]) -> set[str]:
    """Return every folder above any of the relative paths, with "" for the top."""
    parents = set()
    for path in paths:
        while path:
            path = posixpath.dirname(path)
            if path in parents:
                break
            parents.add(path)
    return parents


def _write_rule_tree(
    tree: Path,
    prefix: str,
    sandbox_files: dict[str, Version],
    rules: dict[str, str],
    folders: Collection[str],
) -> None:
    """Write a work tree with only ignore files and empty folders, for `git check-ignore` to read.

    The .gitignore files among `sandbox_files`, and the `folders`, go below `prefix`. `rules` has
    the text of further ignore files, by their path from the top of the tree.
    """
    with Writer(tree, refuses_case_clashes=False) as writer:
        for path, version in sandbox_files.items():
            if path.endswith(".gitignore") and version.mode != LINK:
                writer.move(prefix + path, version.file)
        for path, text in rules.items():
            writer.file(path, io.BytesIO(os.fsencode(text)))
        # Some rules match only a folder, so git must see which paths are folders.
        for folder in folders:
            writer.folder(prefix + folder)
