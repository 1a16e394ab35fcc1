"""Gives a folder a .git that works in a sandbox, where the user's settings and filters are not."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.orchestrator.project.git.command import (
    NO_USER_SETTINGS,
    PATHS_AT_ONCE,
    NotARepository,
    ask,
    git,
    is_repository,
    split_names,
)

# These decide whether a file counts as changed, and may come from the user's global settings.
_COMPARING_SETTINGS = ("core.autocrlf", "core.eol", "core.filemode")
# This much of a staged or stashed file is read, to be searched for secrets.
_SNIFFED_BYTES = 65536
# This keeps a partial clone from fetching the objects that it lacks.
_OFFLINE = {"GIT_NO_LAZY_FETCH": "1"}
# This much is read of a .git file, which holds only the path of a git folder.
_GIT_LINK_BYTES = 4096
# git's mode of a regular file starts with these digits, whether or not the file is executable.
_REGULAR_FILE = "100"
_BLOBS_AT_ONCE = 500
# A stand-in has this branch if the user is on none.
STAND_IN_BRANCH = "refs/heads/main"


class GitFolder(NamedTuple):
    """The folder that holds a repository, and that repository's work tree."""

    path: Path
    # A submodule that is not checked out has none, and gives its git folder here too.
    work_tree: Path

    def run(self, *arguments: str, **options: Any) -> bytes:
        """Run git on exactly this repository, without fetching, and return what it printed.

        `options` are those of `git`. Raises `Failure` if git fails.
        """
        where = {"GIT_DIR": str(self.path), "GIT_WORK_TREE": str(self.work_tree)}
        return git(self.work_tree, *arguments, env=_OFFLINE | where, **options)


def is_readable(git_folder: GitFolder) -> bool:
    """Return whether git takes a folder for a repository. Raises `Failure` if it refuses one."""
    try:
        git_folder.run("rev-parse", "--git-dir")
    except NotARepository:
        return False
    return True


def follow_git_link(dot_git: Path) -> Path | None:
    """Return the real path of the git folder that a .git folder, link or file stands for.

    Returns None for a .git file whose target is not a valid relative path.
    """
    if not dot_git.is_file():
        return Path(os.path.realpath(dot_git))
    with open(dot_git, "rb") as file:
        target = os.fsdecode(file.read(_GIT_LINK_BYTES).removeprefix(b"gitdir:").strip())
    if os.path.isabs(target) or "\0" in target:
        return None
    return Path(os.path.realpath(dot_git.parent / target))


def outside_sparse_checkout(folder: Path) -> set[str]:
    """Return the tracked files below a folder that git has left off the disk on purpose."""
    rows = split_names(git(folder, "ls-files", "-z", "-t", env=_OFFLINE))
    skipped = (row.removeprefix("S ") for row in rows if row.startswith("S "))
    return {path for path in skipped if not os.path.lexists(folder / path)}


def head_commit(folder: Path) -> str:
    """Return the id of the commit that a folder has checked out, or "" if there is none."""
    return ask(folder, "rev-parse", "--verify", "--quiet", "HEAD")


def is_in_repository(folder: Path) -> bool:
    """Return whether a folder is in a git repository and not ignored by it. Raises `Failure`."""
    return is_repository(folder) and not git(folder, "check-ignore", ".", ok=(0, 1, 128))


def stands_alone(folder: Path) -> bool:
    """Return whether a folder has a .git folder with the whole repository, which any git can read.

    The git of most images cannot read refs that are kept in a reftable.
    """
    own = folder / ".git"
    if not own.is_dir() or own.is_symlink():
        return False
    return not (own / "objects/info/alternates").exists() and not (own / "reftable").exists()


def comparing_settings(folder: Path) -> bytes:
    """Return a folder's settings for line endings and modes, as a section of git's configuration.

    Returns b"" if none is set.
    """
    lines = []
    for key in _COMPARING_SETTINGS:
        value = ask(folder, "config", "--get", key).lower()
        if value.isalnum():
            lines.append(f"\t{key.removeprefix('core.')} = {value}\n")
    return "".join(["[core]\n", *lines]).encode() if lines else b""


def make_stand_in(folder: Path, stand_in: Path) -> None:
    """Create a git folder at `stand_in` for a work tree whose own cannot go into a sandbox.

    `folder` may be a linked worktree, a submodule or a subfolder of a repository. The stand-in has
    the history of HEAD. For a subfolder it has one commit, so that nothing from outside is in it.
    """
    variables = NO_USER_SETTINGS | {"GIT_DIR": str(stand_in)}
    _init_stand_in(folder, stand_in, variables)
    is_subfolder = bool(ask(folder, "rev-parse", "--show-prefix"))
    # For a subfolder, this is the id of a tree until a commit has been made of it.
    tip = ask(folder, "rev-parse", "--verify", "--quiet", "HEAD:./" if is_subfolder else "HEAD")
    if not tip:
        return
    _copy_objects(folder, tip, stand_in, variables)
    if is_subfolder:
        store = ("hash-object", "-t", "commit", "-w", "--stdin")
        commit = subfolder_commit(folder, tip).encode()
        tip = git(stand_in, *store, stdin=commit, env=variables).decode().strip()
    else:
        shallow = folder / ask(folder, "rev-parse", "--git-path", "shallow")
        if shallow.is_file():
            shutil.copy(shallow, stand_in)
    git(stand_in, "-c", "core.logAllRefUpdates=false", "update-ref", "HEAD", tip, env=variables)
    git(stand_in, "read-tree", tip, env=variables)


def _init_stand_in(folder: Path, stand_in: Path, variables: dict[str, str]) -> None:
    """Create an empty git folder with the hash format, branch, user and line endings of `folder`.

    `variables` point git at the new git folder, `stand_in`.
    """
    hash_format = ask(folder, "rev-parse", "--show-object-format")
    init = ("init", "-q", "--template=", f"--object-format={hash_format}", str(stand_in.parent))
    git(stand_in.parent, *init, env=NO_USER_SETTINGS)
    branch = ask(folder, "symbolic-ref", "--quiet", "HEAD") or STAND_IN_BRANCH
    git(stand_in, "symbolic-ref", "HEAD", branch, env=variables)
    for key in ("user.name", "user.email"):
        if value := ask(folder, "config", "--local", "--get", key):
            git(stand_in, "config", key, value, env=variables)
    with open(stand_in / "config", "ab") as config:
        config.write(comparing_settings(folder))


def _copy_objects(folder: Path, tip: str, stand_in: Path, variables: dict[str, str]) -> None:
    """Copy a commit or tree, with all that it reaches, from a folder's repository to `stand_in`.

    `variables` point git at the git folder `stand_in`.
    """
    pack = stand_in.parent / "pack"
    with open(pack, "wb") as file:
        command = ("pack-objects", "--revs", "--stdout", "--quiet", "--missing=allow-any")
        git(folder, *command, stdin=f"{tip}\n".encode(), env=_OFFLINE, stdout=file)
    pack = pack.rename(stand_in / "objects/pack" / f"pack-{tip}.pack")
    git(stand_in, "index-pack", str(pack), env=variables)


def subfolder_commit(folder: Path, tree: str) -> str:
    """Return the text of a root commit with a subfolder's tree, dated as its last change."""
    date = ask(folder, "log", "-1", "--no-show-signature", "--format=%ct", "--", ".")
    person = f"fumehood <fumehood@example.com> {date or 0} +0000"
    return f"tree {tree}\nauthor {person}\ncommitter {person}\n\nThe folder as committed\n"


def files_with_a_filter(folder: Path) -> set[str]:
    """Return the tracked files below a folder that pass through a filter, such as Git LFS's."""
    with_a_filter = (".", ":(attr:!filter,exclude)*", ":(attr:-filter,exclude)*")
    return set(split_names(git(folder, "ls-files", "-z", "--", *with_a_filter)))


def mark_as_unchanged(folder: Path, index: Path, is_stand_in: bool) -> bool:
    """Mark the files that git in a sandbox would wrongly see as changed, in a copy of an index.

    Without its filter, such as Git LFS's, a file would look changed, and a stash or a reset would
    replace it with what is committed. In a stand-in's new index, the files outside a sparse
    checkout would look deleted. Returns whether there are any such files.
    """
    paths = files_with_a_filter(folder)
    variables = {"GIT_INDEX_FILE": str(index)}
    if is_stand_in:
        paths |= outside_sparse_checkout(folder)
        variables |= {"GIT_DIR": str(index.parent), "GIT_WORK_TREE": str(folder)}
    if paths:
        in_index = paths.intersection(split_names(git(folder, "ls-files", "-z", env=variables)))
        listing = b"".join(os.fsencode(path) + b"\0" for path in in_index)
        git(
            folder, "update-index", "--skip-worktree", "-z", "--stdin", stdin=listing, env=variables
        )
    return bool(paths)


def committed_files(folder: Path, paths: list[str]) -> dict[str, tuple[int, bytes]]:
    """Return the permissions and content in HEAD of each regular file at or below the paths."""
    if not head_commit(folder):
        return {}
    found = {}
    for start in range(0, len(paths), PATHS_AT_ONCE):
        literal = [f":(literal){path}" for path in paths[start : start + PATHS_AT_ONCE]]
        for row in split_names(git(folder, "ls-tree", "-r", "-z", "HEAD", "--", *literal)):
            fields, _, path = row.partition("\t")
            mode, _, blob = fields.split()
            if mode.startswith(_REGULAR_FILE):
                data = git(folder, "cat-file", "blob", blob, env=_OFFLINE)
                found[path] = (int(mode, 8) & 0o777, data)
    return found


def staged_or_stashed_files(git_folder: GitFolder) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the first bytes of each file that is staged or stashed in a repository.

    Its linked worktrees count too, since what they stage is stored in the same git folder.
    """
    rows = _staged_or_stashed_blobs(git_folder)
    if not rows:
        return
    with tempfile.TemporaryFile() as blobs:
        asked = b"".join(blob + b"\n" for blob, _ in rows)
        git_folder.run("cat-file", "--batch", stdin=asked, stdout=blobs)
        blobs.seek(0)
        for _, path in rows:
            # git prints "ID missing", or else "ID TYPE SIZE", the content and a newline.
            header = blobs.readline().split()
            start = b""
            if header[1] != b"missing":
                size = int(header[2])
                start = blobs.read(min(size, _SNIFFED_BYTES))
                blobs.seek(size - len(start) + 1, os.SEEK_CUR)
            yield os.fsdecode(path), start


def _staged_or_stashed_blobs(git_folder: GitFolder) -> list[tuple[bytes, bytes]]:
    """Return the blob id and path of each regular file that any worktree has staged or stashed."""
    raw_diff = ("-z", "--raw", "--no-renames", "--no-abbrev", "--diff-filter=d")
    linked = [index.parent for index in git_folder.path.glob("worktrees/*/index")]
    listing = b""
    for place in (git_folder.path, *linked):
        listing += git_folder._replace(path=place).run("diff", "--cached", *raw_diff)
    stashes = git_folder.run("rev-list", "--walk-reflogs", "--ignore-missing", "refs/stash").split()
    if stashes:
        # A stash has the index as its second parent, and untracked files as its third.
        commits = b"".join(stash + end for stash in stashes for end in (b"\n", b"^2\n", b"^3\n"))
        shown = ("--no-walk", "--root", "-m", "--format=", "--ignore-missing", "--stdin")
        listing += git_folder.run("log", "--no-show-signature", *shown, *raw_diff, stdin=commits)
    # Each row is ":OLD_MODE NEW_MODE OLD_ID NEW_ID STATUS", and then the path.
    return re.findall(rb":\d+ 100\d+ \w+ (\w+) \w+\0([^\0]+)\0", listing)


def stores_uncommitted_copy(folder: Path, paths: list[str]) -> bool:
    """Return whether git stores the present content of one of the files, though HEAD lacks it.

    That is so after `git add`. Empty files do not count.
    """
    files = [path for path in paths if "\n" not in path and os.path.isfile(folder / path)]
    files = [path for path in files if os.path.getsize(folder / path)]
    if not files:
        return False
    listing = b"".join(os.fsencode(f"./{path}\n") for path in files)
    blobs = git(folder, "hash-object", "--no-filters", "--stdin-paths", stdin=listing).split()
    # git is asked about two objects for each file: its present content, and its content in HEAD.
    asked = b"".join(
        b"%s\nHEAD:%s\n" % (blob, os.fsencode(path))
        for blob, path in zip(blobs, files, strict=True)
    )
    rows = git(folder, "cat-file", "--batch-check", stdin=asked, env=_OFFLINE).split(b"\n")
    pairs = zip(rows[::2], rows[1::2], strict=False)
    return any(present != in_head and b" blob " in present for present, in_head in pairs)


def small_unreachable_blobs(git_folder: GitFolder, max_size: int) -> Iterator[bytes]:
    """Yield the content of each loose blob of up to `max_size` bytes that nothing refers to.

    Such a blob is left when a file is unstaged, or a stash is dropped.
    """
    # Each row is "ID TYPE". With --dry-run, nothing is deleted.
    rows = git_folder.run("prune", "--dry-run", "--expire=now")
    ids = re.findall(rb"(?m)^(\w+) blob$", rows)
    sizes = git_folder.run("cat-file", "--batch-check", stdin=b"".join(id + b"\n" for id in ids))
    small = [id for id, size in re.findall(rb"(\w+) blob (\d+)", sizes) if int(size) <= max_size]
    for start in range(0, len(small), _BLOBS_AT_ONCE):
        asked = b"".join(id + b"\n" for id in small[start : start + _BLOBS_AT_ONCE])
        contents = io.BytesIO(git_folder.run("cat-file", "--batch", stdin=asked))
        while header := contents.readline():
            yield contents.read(int(header.split()[2]) + 1)
