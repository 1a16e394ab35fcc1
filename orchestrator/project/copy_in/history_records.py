"""The files by which a copy tells the next one, and the sandbox's git, where a repository stood."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fumehood.orchestrator.project.copy_in.input_plan import EarlierCopy, Plan
from fumehood.orchestrator.project.git import position
from fumehood.orchestrator.project.git.position import POSITION_FILE, GitPosition
from fumehood.sandbox.guest.wire import INCOMING_COMMITS

# With more uncommitted paths than this, the next copy looks at every file.
_MAX_UNCOMMITTED = 20_000
# A position names the commit of the first copy, and those of this many of the latest.
_MAX_EARLIER_COMMITS = 20


def files_of(plan: Plan) -> Iterator[tuple[str, bytes | Path]]:
    """Yield the name and the content of each such file. Call this once all files have been read.

    A path is that of a temporary file, which lasts until the next item is asked for.
    """
    new = plan.position
    if not new or "" not in plan.repositories:
        return
    old = plan.earlier.position if plan.earlier else None
    if not old and "" in plan.stand_ins:
        new = new.with_branch_only().replace(staged=[])
    recorded = _for_next_copy(plan, new)
    if plan.earlier:
        recorded = _with_earlier(recorded, plan.earlier)
    yield POSITION_FILE, json.dumps(vars(recorded)).encode()
    if not old or old.has_same_history(new):
        return
    stem = f"{INCOMING_COMMITS}/{time.time_ns()}"
    yield f"{stem}.json", position.describe_move(plan.root, old, new)
    with tempfile.NamedTemporaryFile() as pack:
        position.write_new_objects(plan.root, old, new, pack)
        if Path(pack.name).stat().st_size > position.MAX_EMPTY_PACK_BYTES:
            yield f"{stem}.pack", Path(pack.name)


def _with_earlier(now: GitPosition, earlier: EarlierCopy) -> GitPosition:
    """Return a position that remembers the earlier copies, for `apply` to compare with."""
    old = earlier.position
    commits = list(dict.fromkeys([*old.earlier_commits, earlier.source.get("head", "")]))
    del commits[1:-_MAX_EARLIER_COMMITS]
    paths = list(dict.fromkeys([*old.earlier_uncommitted, *(old.uncommitted or ())]))
    return now.replace(earlier_commits=commits, earlier_uncommitted=paths[-_MAX_UNCOMMITTED:])


def _for_next_copy(plan: Plan, now: GitPosition) -> GitPosition:
    """Return a position without the names of secrets, and with no claim that git cannot back.

    `git status` shows nothing of nested repositories, or of what a filter has checked out anew.
    """
    attributes = plan.root / ".gitattributes"
    has_filter = attributes.is_file() and b"filter=" in attributes.read_bytes()
    is_nested = len(plan.repositories) > 1 or plan.git_links not in ([], [""])
    uncommitted = now.uncommitted
    if uncommitted is None or has_filter or is_nested or len(uncommitted) > _MAX_UNCOMMITTED:
        return now.replace(uncommitted=None)
    return now.replace(uncommitted=[path for path in uncommitted if path not in plan.withheld])
