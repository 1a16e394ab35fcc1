"""The list of runs, a run's timeline, and the tree of its children and forks."""

from collections.abc import Iterator
from typing import NamedTuple

from fumehood.orchestrator.agents.agent import DEFAULT_MODEL
from fumehood.orchestrator.agents.team import parent_of
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.events import Approval, Event, fingerprint_of
from fumehood.orchestrator.api.replies import STATUSES, RunInfo
from fumehood.orchestrator.drawing.run_steps import RunStep, checkpoint_of, steps_of
from fumehood.orchestrator.server.console.view_door import ViewRequest
from fumehood.orchestrator.service.run_service import RunService

_ROWS_IN_A_PAGE = 25
_MAX_AWAITING = 50
_TURNS_AT_FIRST = 12
_MAX_TURNS_AT_ONCE = 200
_MAX_RUNS_IN_A_TREE = 200
# A journal is read backwards in slices, of which the first has this many events.
_FIRST_SLICE = 32
# A journal's "start" is among so many of its first events.
_OPENING_EVENTS = 6


class AwaitedCall(NamedTuple):
    """A run, and the event of its call that waits for a person."""

    run: RunInfo
    call: Approval

    @property
    def fingerprint(self) -> str:
        """Return what ties an answer to the very call that is shown."""
        return fingerprint_of(self.call["tool"], self.call["input"])


def list_runs(request: ViewRequest) -> str:
    """Draw the calls that wait for approval, and then a page of the runs that match the filters."""
    runs = request.service.runs
    filters = {name: request.text(name) for name in ("search", "creator", "project")}
    query = requests.RunQuery.parse(
        {
            **filters,
            "statuses": request.text("status").split(),
            "labels": request.text("label").split(),
            "after": request.text("after") or None,
            "limit": _ROWS_IN_A_PAGE + 1,
        }
    )
    rows = runs.query(query)
    approvals = (_approval_of(runs, row) for row in runs.awaiting(_MAX_AWAITING))
    return request.draw(
        "runs.html",
        approvals=list(filter(None, approvals)),
        rows=rows[:_ROWS_IN_A_PAGE],
        has_more=len(rows) > _ROWS_IN_A_PAGE,
        filters=filters | {name: request.text(name) for name in ("status", "label")},
        statuses=STATUSES,
    )


def new_run(request: ViewRequest) -> str:
    """Draw the form that starts a run."""
    named = request.service.sandboxes.list_named(requests.SandboxQuery(limit=100))
    recent = request.service.runs.query(requests.RunQuery(limit=_ROWS_IN_A_PAGE))
    return request.draw("new_run.html", named=named, recent=recent, default_model=DEFAULT_MODEL)


def show_run(request: ViewRequest) -> str:
    """Draw a run with its turns from `first` to `last`, or around `turn`, or else its latest."""
    runs = request.service.runs
    info = request.run()
    turn = min(request.number("turn", info["turns"]), info["turns"])
    if request.text("turn"):
        first, last = max(turn - 1, 0), turn + _TURNS_AT_FIRST
    else:
        first = min(request.number("first", max(turn - _TURNS_AT_FIRST + 1, 0)), turn)
        last = min(request.number("last", turn), first + _MAX_TURNS_AT_ONCE)
    opening = runs.events_between(info["id"], 0, _OPENING_EVENTS)
    return request.draw(
        "run.html",
        run=info,
        start=next((event for event in opening if event["type"] == "start"), None),
        steps=read_steps(runs, info, first, last),
        approval=_approval_of(runs, info),
        source=info["forked_from"] or parent_of(info["id"]),
    )


def _newest_first(runs: RunService, info: RunInfo) -> Iterator[Event]:
    """Yield the events that a run's row counts, from the last, in slices that double in size."""
    end, size = info["events"], _FIRST_SLICE
    while end > 0:
        yield from reversed(runs.events_between(info["id"], max(end - size, 0), end))
        end, size = end - size, 2 * size


def read_steps(runs: RunService, info: RunInfo, first: int, last: int) -> list[RunStep]:
    """Return a run's steps from `first` to `last`. Earlier events are not read."""
    events = []
    number = info["turns"]
    for event in _newest_first(runs, info):
        if number <= last:
            events.append(event)
        if event["type"] == "turn":
            number -= 1
        elif number < first and checkpoint_of(event) is not None:
            break  # This is the checkpoint that the first step's changes start from.
    return [step for step in steps_of(reversed(events), number) if step.number >= first]


def _approval_of(runs: RunService, info: RunInfo) -> AwaitedCall | None:
    """Return the call of a run that waits for approval, if one does."""
    if not info["awaiting"]:
        return None
    asked = (event for event in _newest_first(runs, info) if event["type"] == "approval")
    call = next(asked, None)
    return AwaitedCall(info, call) if call else None


def show_tree(request: ViewRequest) -> str:
    """Draw all the runs that a run is related to, as a child or as a fork."""
    runs = request.service.runs
    info = root = request.run()
    seen = {root["id"]}
    while (source := root["forked_from"] or parent_of(root["id"])) and source not in seen:
        seen.add(source)
        root = runs.find(source) or root
    below: dict[str, list[RunInfo]] = {}
    queue = [root]
    listed = {root["id"]}
    while queue and len(below) < _MAX_RUNS_IN_A_TREE:
        run_id = queue.pop(0)["id"]
        below[run_id] = [each for each in runs.offshoots(run_id) if each["id"] not in listed]
        listed.update(each["id"] for each in below[run_id])
        queue += below[run_id]
    return request.draw("tree.html", run=info, root=root, below=below)
