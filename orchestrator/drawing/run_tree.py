"""Orders runs as a tree, with each child below its parent."""

import collections
from collections.abc import Iterator

from fumehood.orchestrator.agents.team import parent_of
from fumehood.orchestrator.api.replies import RunInfo
from fumehood.tools.text import one_line


def with_depths(runs: list[RunInfo]) -> list[tuple[int, RunInfo]]:
    """Return each run with its depth. Children follow their parent, oldest first.

    A run whose parent is not in the list has the depth 0, and keeps its place.
    """
    ids = {run["id"] for run in runs}
    children = collections.defaultdict(list)
    for run in sorted(runs, key=lambda run: run["created"]):
        children[parent_of(run["id"])].append(run)

    def walk(run: RunInfo, depth: int) -> Iterator[tuple[int, RunInfo]]:
        """Yield a run, and then all that are below it."""
        yield depth, run
        for child in children[run["id"]]:
            yield from walk(child, depth + 1)

    roots = (run for run in runs if parent_of(run["id"]) not in ids)
    return [pair for root in roots for pair in walk(root, 0)]


def outline(runs: list[RunInfo]) -> str:
    """Return runs as indented lines, each with its id, its status and the start of its task."""
    return "\n".join(
        f"{'  ' * depth}{run['id']} {run['status']} · {one_line(run['task'], 70)}"
        for depth, run in with_depths(runs)
    )
