"""Which of a sandbox's new paths stay out of a diff: what git would ignore, and Python's litter."""

import io
import os
import posixpath
import tempfile
from collections.abc import Collection
from pathlib import Path

from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import git, names, scratch_repository
from fumehood.orchestrator.project.guard import objection
from fumehood.orchestrator.project.writer import Writer
from fumehood.sandbox.contract.protocol import LINK, NOW


def among(snapshot: Snapshot, files: Collection[str], folders: Collection[str]) -> set[str]:
    """Of new files and new folders, by the ignore rules that the sandbox has now."""
    files, folders = ([path for path in paths if not objection(path)] for paths in (files, folders))
    if not files and not folders:
        return set()
    origin, above = snapshot.origin, set()
    for path in (*files, *folders):
        while path and (path := posixpath.dirname(path)) not in above:
            above.add(path)
    wanted = [posixpath.join(folder, ".gitignore") for folder in above]
    wanted += (f"{folder}/pyvenv.cfg" for folder in folders)
    with tempfile.TemporaryDirectory() as scratch, scratch_repository() as variables:
        found = snapshot.fetch(((NOW, path) for path in wanted), Path(scratch))
        marks = [path for path in (*files, *(p for _, p in found)) if path.endswith("/pyvenv.cfg")]
        environments = {posixpath.dirname(path) for path in marks}
        outer, tree = dict(origin.rules), Path(scratch, "tree")
        Path(variables["GIT_DIR"], "info").mkdir()
        exclude = f"__pycache__/\n{outer.pop('exclude', '')}"
        Path(variables["GIT_DIR"], "info/exclude").write_bytes(os.fsencode(exclude))
        outer |= {f"{origin.prefix}{folder}/.gitignore": "*" for folder in environments}
        with Writer(tree) as writer:
            for (_, path), version in found.items():
                if path.endswith(".gitignore") and version.mode != LINK:
                    writer.move(origin.prefix + path, version.file)
            for path, text in outer.items():
                writer.file(path, io.BytesIO(os.fsencode(text)))
            for folder in folders:  # some rules hold only for a folder
                writer.folder(origin.prefix + folder)
        start, variables["GIT_WORK_TREE"] = f"./{origin.prefix}", str(tree)
        asked = b"".join(os.fsencode(start + path) + b"\0" for path in (*files, *folders))
        command = ("check-ignore", "--no-index", "--stdin", "-z")
        ignored = git(tree, *command, stdin=asked, ok=(0, 1), env=variables)
    return {path.removeprefix(start) for path in names(ignored)} | environments
