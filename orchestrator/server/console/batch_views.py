"""Batches, as their runs' labels show them: a list, and a grid of tasks and samples."""

import collections
import dataclasses
import statistics

from fumehood.orchestrator.agents.team import parent_of
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.replies import ACTIVE, RunInfo
from fumehood.orchestrator.server.console.view_door import ViewRequest
from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import Missing

_MAX_TASKS_SHOWN = 500


@dataclasses.dataclass
class Tally:
    """The runs of a batch, or of one of its tasks."""

    runs: list[RunInfo] = dataclasses.field(default_factory=list)

    @property
    def scores(self) -> list[float]:
        """Return the score of each run that has been checked."""
        return [run["score"] for run in self.runs if run["score"] is not None]

    @property
    def passed(self) -> int:
        """Return how many runs have the full score."""
        return self.scores.count(1)

    @property
    def mean_score(self) -> float | None:
        """Return the mean of the scores, or None if no run has one."""
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def active(self) -> int:
        """Return how many runs are going on."""
        return sum(run["status"] in ACTIVE for run in self.runs)

    @property
    def cost(self) -> float | None:
        """Return what the runs have cost, or None if a price is not known."""
        if any(run["cost"] is None and run["tokens"] for run in self.runs):
            return None
        return sum(run["cost"] or 0 for run in self.runs)

    @property
    def in_order(self) -> list[RunInfo]:
        """Return the runs by the numbers of their samples."""
        return sorted(self.runs, key=lambda run: run["labels"].get("sample", "").zfill(4))

    def by_label(self, name: str) -> dict[str, "Tally"]:
        """Return the runs, grouped by the value of one of their labels."""
        groups: dict[str, Tally] = collections.defaultdict(Tally)
        for run in self.runs:
            groups[run["labels"].get(name, "")].runs.append(run)
        return dict(groups)


def _batches(request: ViewRequest) -> dict[str, Tally]:
    """Return every batch by its name, the newest first. Children and forks are no samples."""
    runs = request.service.runs.query(requests.RunQuery(labels=("batch", "task")))
    samples = [run for run in runs if not run["forked_from"] and not parent_of(run["id"])]
    return Tally(samples).by_label("batch")


def list_batches(request: ViewRequest) -> str:
    """Draw each batch with its totals."""
    return request.draw("batches.html", batches=_batches(request))


def show_batch(request: ViewRequest) -> str:
    """Draw the grid of the batch `name`, and that of the batch `beside` next to it."""
    batches = _batches(request)
    names = [request.text("name"), *filter(None, [request.text("beside")])]
    for name in names:
        if name not in batches:
            raise Missing(f"there is no batch {quoted(name)}")
    grids = {name: batches[name].by_label("task") for name in names}
    tasks = sorted({task for grid in grids.values() for task in grid})
    return request.draw(
        "batch.html",
        batches=batches,
        grids=grids,
        tasks=tasks[:_MAX_TASKS_SHOWN],
        more=max(len(tasks) - _MAX_TASKS_SHOWN, 0),
    )
