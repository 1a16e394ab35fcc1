"""Runs a file of tasks, some at a time. The same command after a crash goes on where it stopped."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import hashlib
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.events import INFRASTRUCTURE, was_cut_short
from fumehood.orchestrator.client.run_plan import RunPlan
from fumehood.orchestrator.evals.results_folder import ResultsFolder
from fumehood.orchestrator.evals.shared_starts import SharedStarts
from fumehood.orchestrator.evals.task_file import BatchTask
from fumehood.tools.result import Failure, InvalidInput, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client
    from fumehood.orchestrator.client.run import Outcome, Run

_BAD_USAGE_EXIT_CODE = 2
# When the infrastructure fails so many tasks in a row, it is not the fault of any one of them.
_MAX_OUTAGES_IN_A_ROW = 3


class Batch:
    """Tasks, their folder of results, and a cap in dollars on what they may cost together."""

    def __init__(
        self, client: Client, tasks: list[BatchTask], out: Path, cap: float | None
    ) -> None:
        """Check every task, and start none. `out` is for the results, and `cap` is in dollars.

        Raises `Failure` if a task could not start, as without a model key or a known price.
        """
        self._client = client
        self._tasks = tasks
        self._folder = ResultsFolder(out)
        self._cap = cap
        self._batch_id = ""
        self._cost_by_run: dict[str, float] = {}
        self._driving = self._driving_with_cap()
        self._halt = threading.Event()
        self._outage: Failure | None = None
        self._outages_in_a_row = 0
        # These tasks could not go on last time, so they are tried after the others.
        self._stuck_task_ids: set[str] = set()
        self.results: dict[str, Json] = {}
        for task in tasks:
            client.check(self._plan_of(task))

    @property
    def cost(self) -> float:
        """Return what the tasks have cost, as of when each last came to rest."""
        # The values are copied first, since other threads add to them.
        return sum(list(self._cost_by_run.values()))

    def run(self, jobs: int, on_result: Callable[[Json], None]) -> None:
        """Run the unfinished tasks, `jobs` at a time, and pass each result to `on_result`.

        Raises `Failure` if the infrastructure failed a task. That task waits for the next time.
        """
        with self._folder.locked(), concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            self._load_earlier_results()
            self._driving = self._driving_with_cap()
            unfinished = [task for task in self._tasks if task.id not in self.results]
            unfinished.sort(key=lambda task: task.id in self._stuck_task_ids)
            starts = SharedStarts(self._client, (task.plan for task in unfinished))
            try:
                futures = [pool.submit(self._run_task, task, starts) for task in unfinished]
                for future in concurrent.futures.as_completed(futures):
                    if result := future.result():
                        on_result(result)
            finally:
                self._halt.set()
                pool.shutdown(cancel_futures=True)
                finished = (task for task in self._tasks if task.id in self.results)
                self._folder.write_summary(self.results[task.id] for task in finished)
                starts.close()
        if self._outage:
            raise self._outage

    def _driving_with_cap(self) -> requests.Driving:
        """Return how the runs are to be driven: with a new shared budget, if there is a cap."""
        if not self._cap:
            return requests.Driving()
        budget = requests.SharedBudget(
            id=secrets.token_hex(8), max_cost=self._cap, spent_before=self.cost
        )
        return requests.Driving(shared_budget=budget)

    def _load_earlier_results(self) -> None:
        """Learn from the folder and the runs which tasks are finished, and what all have cost."""
        self._batch_id = self._folder.batch_id()
        for task in self._tasks:
            run_id = self._run_id(task)
            if result := self._folder.read_result(task.id, run_id):
                self._cost_by_run[run_id] = result["cost"] or 0
                # A task that was refused never began, and may have been mended since.
                if result["exit_code"] != _BAD_USAGE_EXIT_CODE:
                    self.results[task.id] = result
            elif run := self._client.run_by_id(run_id):
                info = run.info()
                self._cost_by_run[run_id] = info["cost"] or 0
                if info["status"] == "failed":
                    self._stuck_task_ids.add(task.id)

    def _run_id(self, task: BatchTask) -> str:
        """Return the id of a task's run, which is the same each time that the batch is run."""
        identity = f"{self._batch_id} {task.id} {task.fingerprint}"
        return hashlib.sha256(identity.encode()).hexdigest()[:12]

    def _plan_of(self, task: BatchTask) -> RunPlan:
        """Return a task's plan, with its run's id and the batch's budget."""
        return dataclasses.replace(
            task.plan, id=self._run_id(task), is_id_generated=True, driving=self._driving
        )

    def _launch(self, task: BatchTask, starts: SharedStarts) -> Run:
        """Begin a task's run, from the files that it shares with other tasks if there are such."""
        with starts.applied_to(self._plan_of(task)) as plan:
            return self._client.launch(plan)

    def _run_task(self, task: BatchTask, starts: SharedStarts) -> Json | None:
        """Run a task to its end, and return its result, or None if it is left for next time."""
        run_id = self._run_id(task)
        run = self._client.run_by_id(run_id)
        if run and not run.info()["tokens"]:
            run.remove()  # It starts afresh, so that options which were mended count.
            run = None
        if not run or not _has_reached_own_end(run):
            if self._halt.is_set() or (self._cap and self.cost >= self._cap):
                return None
            try:
                run = self._resume(task, run) if run else self._launch(task, starts)
            except InvalidInput as error:  # This is the task's own fault, as with a huge input.
                refusal = {
                    "status": "failed",
                    "reason": str(error),
                    "exit_code": _BAD_USAGE_EXIT_CODE,
                }
                return self._record(task, {"run": run_id, **refusal, "cost": 0})
        try:
            outcome = run.wait(stop=self._halt)
        except TimeoutError:
            run.interrupt()
            return None
        self._cost_by_run[run_id] = outcome.cost or 0
        self._count_outage(task, outcome)
        return self._record_run(task, run, outcome) if _has_reached_own_end(run) else None

    def _resume(self, task: BatchTask, run: Run) -> Run:
        """Take up a task's run, without new budgets. Raises `Failure` if it has another owner."""
        try:
            return run.resume_as(requests.ResumeRun(driving=self._driving, keeps_budgets=True))
        except InvalidInput as error:
            raise Failure(f"The task {task.id} cannot go on: {error}") from None

    def _count_outage(self, task: BatchTask, outcome: Outcome) -> None:
        """Record whether the infrastructure failed a task. Raises `Failure` if it keeps failing."""
        if outcome.exit_code != INFRASTRUCTURE:
            self._outages_in_a_row = 0
            return
        self._outages_in_a_row += 1
        self._outage = Failure(f"The task {task.id} could not go on. {outcome.reason}")
        if self._outages_in_a_row >= _MAX_OUTAGES_IN_A_ROW:
            raise self._outage

    def _record_run(self, task: BatchTask, run: Run, outcome: Outcome) -> Json:
        """Write a finished run's outcome, patch and transcript as its task's result."""
        fields = dataclasses.asdict(outcome)
        run_id = fields.pop("id")
        fields = {"run": run_id, **fields}
        patch = b""
        try:
            if run.details().checkpoint:
                with run.sandbox.changes() as changes:
                    patch = changes.patch()
        except Failure as failure:
            if failure.code == "unavailable":
                raise
            fields |= {"status": "failed", "reason": f"No patch: {failure}", "exit_code": 1}
        return self._record(task, fields, patch, list(run.events(follow=False)))

    def _record(
        self, task: BatchTask, fields: Json, patch: bytes = b"", events: list[object] | None = None
    ) -> Json:
        """Write a task's result to the folder, mark the task as finished, and return the result."""
        self.results[task.id] = self._folder.write_result(task.id, fields, patch, events or ())
        return self.results[task.id]


def _has_reached_own_end(run: Run) -> bool:
    """Return whether a run ended by itself, and not by Ctrl-C, an outage or the batch's cap."""
    end = run.details().end
    if not end or was_cut_short(end):
        return False
    # A stop from before 0.3.0 does not name its budget. Resuming that run finds out which it was.
    return end["status"] != "stopped" or end.get("budget") == "own"
