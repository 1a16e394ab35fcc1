"""Has git compare versions of files that are in no repository: for a patch, or to find renames."""

import os
from collections.abc import Mapping
from pathlib import Path

from fumehood.orchestrator.project.git.command import git, scratch_repository, split_names
from fumehood.orchestrator.project.versions import Version
from fumehood.sandbox.contract.protocol import LINK

Files = Mapping[str, Version]


def diff(old: Files, new: Files, *options: str, hash_format: str = "sha1") -> bytes:
    """Return what `git diff` prints with these options for two sets of files, each by its path."""
    with scratch_repository(hash_format) as variables:
        script = _import_script(variables, b"old", old) + _import_script(variables, b"new", new)
        scratch = Path(variables["GIT_DIR"])
        git(scratch, "fast-import", "--quiet", stdin=script, env=variables)
        return git(scratch, "diff", "--no-ext-diff", *options, "old", "new", "--", env=variables)


def find_renames(gone: Files, added: Files) -> dict[str, str]:
    """Return the new path of each file that is `gone`, if git takes an `added` one for it."""
    sources, targets = (
        {
            path: file
            for path, file in side.items()
            if file.mode != LINK and file.file.stat().st_size
        }
        for side in (gone, added)
    )
    if not sources or not targets:
        return {}
    options = ("-z", "--name-status", "--find-renames", "-l7000", "--diff-filter=R")
    # Each rename is a status, the old path and the new one.
    fields = split_names(diff(sources, targets, *options))
    return dict(zip(fields[1::3], fields[2::3], strict=True))


def _import_script(variables: dict[str, str], branch: bytes, files: Files) -> bytes:
    """Store files as blobs, and return a `git fast-import` script that commits them to a branch."""
    listing = b"".join(
        b'"%s"\n' % _octal_escaped(str(each.file.absolute())) for each in files.values()
    )
    store = ("hash-object", "-w", "--no-filters", "--stdin-paths")
    blobs = git(Path(variables["GIT_DIR"]), *store, stdin=listing, env=variables)
    lines = [b"commit refs/heads/%s\ncommitter - <-> 0 +0000\ndata 0\n" % branch]
    for (path, version), blob in zip(files.items(), blobs.split(), strict=True):
        lines.append(b'M %s %s "%s"\n' % (version.mode.encode(), blob, _octal_escaped(path)))
    return b"".join(lines)


def _octal_escaped(path: str) -> bytes:
    """Return a path with every byte as an octal escape, so that git can read any name in quotes."""
    return b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
