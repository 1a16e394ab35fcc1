"""Gives a folder a .git that works in a sandbox, where the user's settings and filters are not."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fumehood.orchestrator.project.git.command import git, names

# These decide whether a file counts as changed, and may come from the user's global settings.
_LINE_ENDINGS = ("core.autocrlf", "core.eol")
_PLAIN = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_OFFLINE = {"GIT_NO_LAZY_FETCH": "1"}


def _ask(folder: Path, *question: str) -> str:
    return os.fsdecode(git(folder, *question, ok=(0, 1, 128))).rstrip("\n")


def head(folder: Path) -> str:
    """The commit that is checked out, or nothing."""
    return _ask(folder, "rev-parse", "--verify", "--quiet", "HEAD")


def stands_alone(folder: Path) -> bool:
    """Whether its own .git holds all of its repository."""
    own = folder / ".git"
    return own.is_dir() and not own.is_symlink() and not (own / "objects/info/alternates").exists()


def line_endings(folder: Path) -> bytes:
    """Those settings, as a part of a configuration file."""
    found = {key: _ask(folder, "config", "--get", key).lower() for key in _LINE_ENDINGS}
    lines = [f"\t{key[5:]} = {value}\n" for key, value in found.items() if value.isalnum()]
    return "".join(["[core]\n", *lines]).encode() if lines else b""


def make_stand_in(folder: Path, place: Path) -> None:
    """Make `place` the git folder of a linked worktree, a submodule or a part of a repository.

    It has the history of HEAD. For a part it has one commit, so nothing from outside is in it.
    """
    own = _PLAIN | {"GIT_DIR": str(place)}
    hashes = _ask(folder, "rev-parse", "--show-object-format")
    git(
        place.parent,
        "init",
        "-q",
        "--template=",
        f"--object-format={hashes}",
        str(place.parent),
        env=_PLAIN,
    )
    branch = _ask(folder, "symbolic-ref", "--quiet", "HEAD") or "refs/heads/main"
    git(place, "symbolic-ref", "HEAD", branch, env=own)
    for key in ("user.name", "user.email"):
        if value := _ask(folder, "config", "--local", "--get", key):
            git(place, "config", key, value, env=own)
    with open(place / "config", "ab") as config:
        config.write(line_endings(folder))
    is_part = bool(_ask(folder, "rev-parse", "--show-prefix"))
    if not (
        top := _ask(folder, "rev-parse", "--verify", "--quiet", "HEAD:./" if is_part else "HEAD")
    ):
        return
    with open(pack := place.parent / "pack", "wb") as file:
        command = ("pack-objects", "--revs", "--stdout", "--quiet", "--missing=allow-any")
        git(folder, *command, stdin=f"{top}\n".encode(), env=_OFFLINE, stdout=file)
    pack = pack.rename(place / "objects/pack" / f"pack-{top}.pack")
    git(place, "index-pack", str(pack), env=own)
    if is_part:
        date = _ask(folder, "log", "-1", "--no-show-signature", "--format=%ct", "--", ".")
        who = {"NAME": "fumehood", "EMAIL": "fumehood@example.com", "DATE": f"@{date or 0} +0000"}
        both = {f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in who.items()}
        top = (
            git(place, "commit-tree", "-m", "The folder as committed", top, env=own | both)
            .decode()
            .strip()
        )
    elif (shallow := folder / _ask(folder, "rev-parse", "--git-path", "shallow")).is_file():
        shutil.copy(shallow, place)
    git(place, "-c", "core.logAllRefUpdates=false", "update-ref", "HEAD", top, env=own)
    git(place, "read-tree", top, env=own)


def spare_filtered(folder: Path, index: Path, is_stand_in: bool) -> bool:
    """Mark the files that pass through a filter, such as Git LFS's, in a copy of an index.

    Without the filter they would look changed, and a stash or a reset would replace each with what
    is committed. Returns whether there are any.
    """
    listing = git(
        folder, "ls-files", "-z", "--", ".", ":(attr:!filter,exclude)*", ":(attr:-filter,exclude)*"
    )
    if listing:
        with_index = {"GIT_INDEX_FILE": str(index)}
        if is_stand_in:
            with_index |= {"GIT_DIR": str(index.parent), "GIT_WORK_TREE": str(folder)}
        there = set(names(git(folder, "ls-files", "-z", env=with_index)))
        wanted = b"".join(os.fsencode(name) + b"\0" for name in names(listing) if name in there)
        git(
            folder, "update-index", "--skip-worktree", "-z", "--stdin", stdin=wanted, env=with_index
        )
    return bool(listing)


def committed(folder: Path, paths: list[str]) -> dict[str, tuple[int, bytes]]:
    """The mode and content of each file at or below these paths, as HEAD has it."""
    found = {}
    for start in range(0, len(paths) if head(folder) else 0, 200):
        literal = [f":(literal){path}" for path in paths[start : start + 200]]
        for row in names(git(folder, "ls-tree", "-r", "-z", "HEAD", "--", *literal)):
            (mode, _, blob), path = row.partition("\t")[0].split(), row.partition("\t")[2]
            if mode.startswith("100"):
                found[path] = (
                    int(mode, 8) & 0o777,
                    git(folder, "cat-file", "blob", blob, env=_OFFLINE),
                )
    return found


def uncommitted(folder: Path) -> Iterator[tuple[str, bytes]]:
    """The path and the start of each file that is staged, or in one of the stashes."""
    form = ("-z", "--raw", "--no-renames", "--no-abbrev", "--diff-filter=d")
    listing = git(folder, "diff", "--cached", *form, env=_OFFLINE)
    stashes = _ask(folder, "rev-list", "--walk-reflogs", "--ignore-missing", "refs/stash").split()
    if stashes:  # each has the index as its second parent, and untracked files as its third
        commits = [f"{stash}{parent}" for stash in stashes for parent in ("", "^2", "^3")]
        shown = ("--no-walk", "--root", "-m", "--format=", "--ignore-missing", "--stdin")
        asked = "".join(f"{commit}\n" for commit in commits).encode()
        listing += git(
            folder, "log", "--no-show-signature", *shown, *form, stdin=asked, env=_OFFLINE
        )
    rows = re.findall(rb":\d+ 100\d+ \w+ (\w+) \w+\0([^\0]+)\0", listing)
    asked = b"".join(blob + b"\n" for blob, _ in rows)
    with tempfile.TemporaryFile() as blobs:
        git(folder, "cat-file", "--batch", stdin=asked, env=_OFFLINE, stdout=blobs)
        blobs.seek(0)
        for _, path in rows:
            size = int([*blobs.readline().split(), b"-1"][2])
            start = blobs.read(min(max(size, 0), 65536))
            blobs.seek(size + 1 - len(start), os.SEEK_CUR)
            yield os.fsdecode(path), start


def has_stored(folder: Path, paths: list[str]) -> bool:
    """Whether git has one of these files as it is now, and HEAD has not, as after `git add`."""
    files = [p for p in paths if "\n" not in p and os.path.isfile(folder / p)]
    if not (files := [path for path in files if os.path.getsize(folder / path)]):
        return False
    listing = b"".join(os.fsencode(f"./{path}\n") for path in files)
    now = git(folder, "hash-object", "--no-filters", "--stdin-paths", stdin=listing).split()
    asked = b"".join(
        b"%s\nHEAD:%s\n" % (b, os.fsencode(p)) for b, p in zip(now, files, strict=True)
    )
    rows = git(folder, "cat-file", "--batch-check", stdin=asked, env=_OFFLINE).split(b"\n")
    return any(a != b and b" blob " in a for a, b in zip(rows[::2], rows[1::2], strict=False))
