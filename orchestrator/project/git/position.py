"""Where the user's repository stands when a copy is made, and what is new in it since the last."""

import concurrent.futures
import json
import os
import re
from pathlib import Path
from typing import IO

import pydantic

from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.project.git.command import (
    ONLY_LOOK,
    ask,
    existing_objects,
    git,
    split_names,
)
from fumehood.sandbox.config.models import Model

# Each copy of a repository has its position as JSON in this file. A position of a later version
# than this counts as unknown.
POSITION_FILE = ".git/fumehood/copy.json"
VERSION = 1
# A pack of this many bytes has only a header and a checksum.
MAX_EMPTY_PACK_BYTES = 44
_SHARED_REFS = ("refs/heads", "refs/remotes", "refs/tags")
# In the output of `ls-files -v`, this matches a file whose changes `git status` does not show.
_UNWATCHED_FILE = re.compile(rb"\0[a-zS] ([^\0]+)")


class GitPosition(Model):
    """The commits and the uncommitted paths of a folder. Paths are relative to that folder."""

    version: int = VERSION
    # This is HEAD's commit, or for a subfolder of a repository its tree there. It may be "".
    root: str = ""
    # In the sandbox, HEAD's commit has this id. For a subfolder it is made up, with this text.
    head: str = ""
    made_up_commit: str = ""
    # This is the full name of the branch that is checked out, or "".
    branch: str = ""
    # The sandbox gets these refs, with their ids. Unless it has all refs, it gets only the branch.
    has_all_refs: bool = False
    refs: dict[str, str] = pydantic.Field(default_factory=dict)
    staged: list[str] = pydantic.Field(default_factory=list)
    # Only these files and folders may differ from `root`. None means that any may.
    uncommitted: list[str] | None = None
    # Earlier copies into the same sandbox were of these commits, and had these uncommitted paths.
    earlier_commits: list[str] = pydantic.Field(default_factory=list)
    earlier_uncommitted: list[str] = pydantic.Field(default_factory=list)

    def has_same_history(self, other: "GitPosition") -> bool:
        """Return whether a sandbox's git has nothing to do to get from this position to another."""
        fields = {"head", "branch", "refs", "staged"}
        return all(getattr(self, name) == getattr(other, name) for name in fields)

    def with_branch_only(self) -> "GitPosition":
        """Return the position as a stand-in has it, which has no ref but the branch."""
        branch = self.branch or repository.STAND_IN_BRANCH
        refs = {branch: self.head} if self.head else {}
        return self.replace(branch=branch, refs=refs, has_all_refs=False)


def read(folder: Path, with_all_refs: bool) -> GitPosition:
    """Return the position of a folder that is in a repository. Raises `Failure` if git fails."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        # Both of these read the whole index, so they run side by side.
        tagged = pool.submit(git, folder, "ls-files", "-z", "-v", env=ONLY_LOOK)
        prefix = ask(folder, "rev-parse", "--show-prefix")
        root = ask(folder, "rev-parse", "--verify", "--quiet", "HEAD:./" if prefix else "HEAD")
        options = ("--no-renames", "--untracked-files=normal", "--ignore-submodules=all")
        status = git(folder, "status", "--porcelain", "-z", *options, "--", ".", env=ONLY_LOOK)
    staged = []
    uncommitted = list(map(os.fsdecode, _UNWATCHED_FILE.findall(b"\0" + tagged.result())))
    for row in split_names(status):
        # A row has a letter for the index, a letter for the working file, a space and the path.
        path = row[3:].removeprefix(prefix).rstrip("/") if row[3:].startswith(prefix) else ""
        uncommitted.append(path)
        if row[0] not in " ?":
            staged.append(path)
    position = GitPosition(root=root, head=root, branch=ask(folder, "symbolic-ref", "-q", "HEAD"))
    # The empty path means that the whole folder is untracked.
    position = position.replace(
        staged=staged, uncommitted=None if "" in uncommitted else uncommitted
    )
    if prefix and root:
        commit = repository.subfolder_commit(folder, root)
        head = git(folder, "hash-object", "-t", "commit", "--stdin", stdin=commit.encode())
        position = position.replace(head=head.decode().strip(), made_up_commit=commit)
    if prefix or not with_all_refs:
        return position.with_branch_only()
    listing = ask(
        folder, "for-each-ref", "--format=%(refname) %(objectname) %(symref)", *_SHARED_REFS
    )
    rows = (line.split(" ") for line in listing.split("\n") if line)
    refs = {name: object_id for name, object_id, target in rows if not target}
    return position.replace(refs=refs, has_all_refs=True)


def parse(content: bytes) -> GitPosition | None:
    """Return the position in a `POSITION_FILE`, or None if a later release has written it."""
    fields = json.loads(content)
    return GitPosition.parse(fields) if fields.get("version") == VERSION else None


def paths_to_look_at(folder: Path, old: GitPosition, new: GitPosition) -> set[str] | None:
    """Return the paths that may have changed between two positions, or None if any may have."""
    if old.uncommitted is None or new.uncommitted is None:
        return None
    paths = {*old.uncommitted, *new.uncommitted}
    if old.root != new.root:
        if not (old.root and new.root and existing_objects(folder, [old.root])):
            return None
        # From the top of the repository, git takes the two trees as they are.
        top = folder / ask(folder, "rev-parse", "--show-cdup")
        compare = ("diff-tree", "-r", "-z", "--name-only", "--no-renames", old.root, new.root)
        paths.update(split_names(git(top, *compare, env=ONLY_LOOK)))
    return paths


def write_new_objects(folder: Path, old: GitPosition, new: GitPosition, pack: IO[bytes]) -> None:
    """Write a pack of the objects that a sandbox at the `old` position needs for the `new` one."""

    def tips_of(position: GitPosition) -> set[str]:
        """Return the ids from which all that a sandbox gets of a position can be reached."""
        refs = position.refs.values() if position.has_all_refs else ()
        return {position.root, *refs} - {""}

    known = existing_objects(folder, tips_of(old))
    revisions = [*(tips_of(new) - known), *(f"^{tip}" for tip in known)]
    command = ("pack-objects", "--revs", "--stdout", "--quiet", "--missing=allow-any")
    listing = "".join(f"{revision}\n" for revision in revisions).encode()
    git(folder, *command, stdin=listing, env=ONLY_LOOK, stdout=pack)


def describe_move(folder: Path, old: GitPosition, new: GitPosition) -> bytes:
    """Return the JSON from which a sandbox's guest moves its repository. See carry_commits.py."""
    shallow = folder / ask(folder, "rev-parse", "--git-path", "shallow")
    is_shallow = shallow.is_file() and not new.made_up_commit
    # Without its filter, or outside a sparse checkout, a file would wrongly look changed there.
    unchanged = repository.files_with_a_filter(folder) | repository.outside_sparse_checkout(folder)
    move = {
        "old": vars(old.replace(uncommitted=None)),
        "new": vars(new.replace(uncommitted=None)) | {"unchanged": sorted(unchanged)},
        "shallow": shallow.read_text() if is_shallow else "",
    }
    return json.dumps(move).encode()
