"""Moves the history of a run that has ended from Redis to the store, and back.

A stored history is lines of JSON. The first has this format's version and the run's `RunHead`, and
each other is an event of the journal, exactly as Redis had it.
"""

import json
from collections.abc import Iterator

from fumehood.sandbox.checkpoints import lone_files
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.contract import records
from fumehood.sandbox.queue.histories import Histories, RunHead
from fumehood.sandbox.worker.attempt import Attempt

VERSION = 1


def store(attempt: Attempt, trees: Trees) -> bool:
    """Move the history of the attempt's run to the store. Return False if it stays in Redis."""
    run = attempt.sandbox.name.partition("/")[0]
    histories = Histories(attempt.facilities.db)
    head = histories.head(run)
    if not head:
        return False
    children = []

    def lines() -> Iterator[bytes]:
        """Yield the lines of the history, and note the children that its events name."""
        yield json.dumps({"version": VERSION, "run": head._asdict()}).encode() + b"\n"
        for event in histories.events(run, length=head.length):
            if child := records.child_named_by(event):
                children.append(child)
            yield event + b"\n"

    tree = lone_files.put(trees, lines()).hex()
    attempt.facilities.catalog.stage(trees.blocks.account, tree=tree)
    return histories.move_out(run, tree=tree, head=head, children=children)


def fetch(attempt: Attempt, trees: Trees) -> None:
    """Bring the history of the attempt's run back into Redis, if it is in the store."""
    run = attempt.sandbox.name.partition("/")[0]
    histories = Histories(attempt.facilities.db)
    tree = histories.stored_tree(run)
    if not tree:
        return
    head = None
    count = 0
    unfinished_line = b""
    for chunk in lone_files.read(trees, bytes.fromhex(tree)):
        *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
        if lines and not head:
            first = json.loads(lines.pop(0))
            records.check_version(first["version"], VERSION, f"The history of {run}")
            head = RunHead(**first["run"])
        histories.put_back(run, tree=tree, start=count, events=lines)
        count += len(lines)
    assert head
    histories.move_in(run, tree=tree, head=head)
