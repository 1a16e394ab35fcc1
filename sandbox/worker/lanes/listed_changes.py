"""Lists the files that a call has changed, for its result."""

import itertools
import os

from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.contract.filestream import FOLDER
from fumehood.tools.text import encodable

# A result lists at most this many changed files, which are taken from the first differences.
_MAX_LISTED_CHANGES = 200
_MAX_EXAMINED_DIFFERENCES = 10 * _MAX_LISTED_CHANGES
_MAX_LISTED_PATH_CHARACTERS = 500


def changed_files(trees: Trees, old: State, new: State) -> list[list[str]]:
    """Return up to 200 files that differ between two states' workspaces, sorted by path.

    Each is a pair of "added", "changed" or "deleted", and a path. Nothing in .git is listed.
    """
    differences = trees.differences(
        b"", old.workspace, new.workspace, lambda found: not found[0].endswith(b"/.git")
    )
    changes = []
    for path, old_entry, new_entry in itertools.islice(differences, _MAX_EXAMINED_DIFFERENCES):
        was_file = old_entry and old_entry[0] != FOLDER
        is_file = new_entry and new_entry[0] != FOLDER
        if was_file and is_file:
            verb = "changed"
        elif was_file:
            verb = "deleted"
        elif is_file:
            verb = "added"
        else:
            continue
        shown_path = encodable(os.fsdecode(path[1:]))[:_MAX_LISTED_PATH_CHARACTERS]
        changes.append([verb, shown_path])
    return sorted(changes, key=lambda change: change[1])[:_MAX_LISTED_CHANGES]
