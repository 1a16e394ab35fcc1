"""Runs a file of tasks, some at a time. The same command after a crash goes on where it stopped."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.events import was_cut_short
from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE, OUTAGE_CODES
from fumehood.orchestrator.api.replies import RunDetails
from fumehood.orchestrator.client.run_plan import RunPlan
from fumehood.orchestrator.evals import conditions, run_records, scores
from fumehood.orchestrator.evals.results_folder import ResultsFolder
from fumehood.orchestrator.evals.shared_starts import SharedStarts
from fumehood.orchestrator.evals.task_file import MAX_TASKS, BatchTask
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client
    from fumehood.orchestrator.client.run import Outcome, Run

# When the infrastructure fails so many runs in a row, it is not the fault of any one of them.
_MAX_OUTAGES_IN_A_ROW = 3
_TICK_SECONDS = 0.5
_CONDITIONS_OF_WORK = ("model", "options", "input")
_CONDITIONS = (*_CONDITIONS_OF_WORK, "check", "hidden_tests")


class _Sample(NamedTuple):
    """One try of a task. They are counted from 1."""

    task: BatchTask
    number: int
    # This is the same each time that the batch is run.
    run_id: str


class Batch:
    """Tasks, their folder of results, and a cap in dollars on what they may cost together."""

    def __init__(
        self,
        client: Client,
        task_file: Path,
        tasks: list[BatchTask],
        out: Path,
        cap: float | None,
        samples: int = 1,
    ) -> None:
        """Check every task, and start none. Each is to be tried `samples` times.

        Raises `Failure` if a task could not start, as without a model key or a known price.
        """
        self.samples = samples
        self.size = len(tasks) * samples
        if self.size > MAX_TASKS:
            raise InvalidInput(f"{self.size:,} runs are over the limit of {MAX_TASKS:,} in a batch")
        self._client = client
        self._tasks = tasks
        self._folder = ResultsFolder(out)
        self._cap = cap
        self._name = ""
        self._cost_by_run: dict[str, float] = {}
        self._driving = self._driving_with_cap()
        self._halt = threading.Event()
        self._outages: list[Failure] = []
        self._outages_in_a_row = 0
        # These runs could not go on last time, so they are tried after the others.
        self._stuck_runs: set[str] = set()
        self._running: set[str] = set()
        self._began_at: float | None = None
        self._finished_before = 0
        # These are keyed by the id of each sample's run.
        self.results: dict[str, Json] = {}
        self._describer = conditions.Conditions(task_file)
        self._conditions = {task.id: self._describer.of(task.plan) for task in tasks}
        self._recorded_tasks: set[str] = set()
        self._recording_lock = threading.Lock()
        for task in tasks:
            client.check(dataclasses.replace(task.plan, driving=self._driving))

    @property
    def cost(self) -> float:
        """Return what the runs have cost, as of when each last came to rest."""
        # The values are copied first, since other threads add to them.
        return sum(list(self._cost_by_run.values()))

    @property
    def has_begun(self) -> bool:
        """Return whether the folder has been found fit, so that runs could start."""
        return self._began_at is not None

    @property
    def running(self) -> int:
        """Return how many samples are being worked on."""
        return len(self._running)

    @property
    def seconds_left(self) -> float | None:
        """Return about how long the rest will take, or None if no sample has finished yet."""
        finished = len(self.results) - self._finished_before
        if not finished or self._began_at is None:
            return None
        return (time.monotonic() - self._began_at) / finished * (self.size - len(self.results))

    def summary(self) -> Json:
        """Return the counts, the scores and the cost of the batch as it stands."""
        results = list(self.results.values())
        return {
            "tasks": len(self._tasks),
            "samples": self.samples,
            "done": sum(not result["exit_code"] for result in results),
            **scores.summarise(results, self.samples),
            "outages": len(self._outages),
            "left": self.size - len(results) - len(self._outages),
            "cost": self.cost,
        }

    def run(
        self,
        jobs: int,
        on_result: Callable[[Json], None],
        on_tick: Callable[[], None] = lambda: None,
        regrade: bool = False,
    ) -> None:
        """Run the unfinished samples, `jobs` at a time, and pass each result to `on_result`.

        `on_tick` is called twice a second. Raises `InvalidInput` if the folder has results from
        other conditions, and `Failure` if the infrastructure failed a run. That one waits for the
        next time. With `regrade`, finished samples first get today's check and hidden tests.
        """
        with self._folder.locked(), concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            samples = self._all_samples(self._folder.batch_id())
            self._check_no_sample_is_dropped()
            self._check_is_not_another_batchs()
            if regrade:
                list(pool.map(self._regrade, samples))
            for sample in samples:
                self._load_earlier(sample)
            self._driving = self._driving_with_cap()
            self._finished_before = len(self.results)
            self._began_at = time.monotonic()
            unfinished = [sample for sample in samples if sample.run_id not in self.results]
            unfinished.sort(key=lambda sample: sample.run_id in self._stuck_runs)
            starts = SharedStarts(self._client, (sample.task.plan for sample in unfinished))
            try:
                self._work_through(unfinished, pool, starts, on_result, on_tick)
            finally:
                self._halt.set()
                pool.shutdown(cancel_futures=True)
                finished = filter(None, (self.results.get(sample.run_id) for sample in samples))
                self._folder.write_summary(finished, self.summary())
                starts.close()
        if self._outages:
            raise self._outages[-1]

    def _work_through(
        self,
        samples: list[_Sample],
        pool: concurrent.futures.Executor,
        starts: SharedStarts,
        on_result: Callable[[Json], None],
        on_tick: Callable[[], None],
    ) -> None:
        """Run some samples in a pool, and call the functions of `run` in this thread meanwhile."""
        ended: queue.SimpleQueue[concurrent.futures.Future[Json | None]] = queue.SimpleQueue()
        for sample in samples:
            pool.submit(self._run_sample, sample, starts).add_done_callback(ended.put)
        unfinished = len(samples)
        while unfinished:
            on_tick()
            with contextlib.suppress(queue.Empty):
                result = ended.get(timeout=_TICK_SECONDS).result()
                unfinished -= 1
                if result:
                    on_result(result)

    def _all_samples(self, batch_id: str) -> list[_Sample]:
        """Return every sample, task by task, for the batch that has an id."""
        self._name = f"{one_line(self._folder.path.resolve().name, 60)}-{batch_id[:6]}"
        samples = []
        for task in self._tasks:
            for number in range(1, self.samples + 1):
                identity = f"{batch_id} {task.id} {task.fingerprint}"
                identity += f" {number}" if number > 1 else ""
                run_id = hashlib.sha256(identity.encode()).hexdigest()[:12]
                samples.append(_Sample(task, number, run_id))
        return samples

    def _driving_with_cap(self) -> requests.Driving:
        """Return how the runs are to be driven: with a new shared budget, if there is a cap."""
        if not self._cap:
            return requests.Driving()
        budget = requests.SharedBudget(
            id=secrets.token_hex(8), max_cost=self._cap, spent_before=self.cost
        )
        return requests.Driving(shared_budget=budget)

    def _place_of(self, sample: _Sample) -> Path:
        """Return the folder of a sample's result."""
        return self._folder.place_of(sample.task.id, sample.number, self.samples)

    def _check_no_sample_is_dropped(self) -> None:
        """Raise `InvalidInput` if the folder has more samples of a task than are asked for now."""
        further = self.samples + 1
        for task in self._tasks:
            if (self._folder.place_of(task.id, further, further) / "result.json").exists():
                raise InvalidInput(
                    f"{self._folder.path} has more than {self.samples} samples of the task "
                    f"{task.id}. Give the same --samples as then, or use a new --out"
                )

    def _check_is_not_another_batchs(self) -> None:
        """Raise `InvalidInput` if the folder has work on some tasks, and on none of these."""
        earlier = self._folder.started_tasks()
        if earlier and earlier.isdisjoint(task.id for task in self._tasks):
            raise InvalidInput(
                f"{self._folder.path} has the results of other tasks, such as {min(earlier)}. "
                "Use a new --out"
            )

    def _regrade(self, sample: _Sample) -> None:
        """Check a finished sample's run again, and replace its result. No model is asked."""
        task = sample.task
        result = self._folder.read_result(self._place_of(sample), sample.run_id)
        if not result or result["verdict"] == "refused" or not task.plan.agent.check:
            return
        self._check_same_conditions(
            task, {name: result[name] for name in _CONDITIONS_OF_WORK if name in result}
        )
        run = self._client.find_run(sample.run_id)
        if not task.plan.check_inputs and run.details().has_hidden_tests:
            raise InvalidInput(
                f"the task {task.id} was graded with hidden tests, which its runs keep. "
                "Name today's with check_in, or use a new --out"
            )
        self._check_are_unchanged(task.plan.check_inputs)
        error = run.check(check=task.plan.agent.check, check_in=task.plan.check_inputs)["error"]
        if error and error["code"] in OUTAGE_CODES:
            raise Failure(
                f"The task {task.id} could not be graded again, and keeps its result. "
                f"{error['message']}"
            )
        self._record_run(sample, run, run.outcome(), run.details())

    def _load_earlier(self, sample: _Sample) -> None:
        """Learn from the folder and the runs whether a sample is finished, and what it has cost."""
        run_id = sample.run_id
        if result := self._folder.read_result(self._place_of(sample), run_id):
            self._cost_by_run[run_id] = result["cost"] or 0
            # A task that was refused never began, and may have been mended since.
            if result["verdict"] != "refused":
                earlier = {name: result[name] for name in _CONDITIONS if name in result}
                self._check_same_conditions(sample.task, earlier)
                self.results[run_id] = result
        elif run := self._client.run_by_id(run_id):
            info = run.info()
            self._cost_by_run[run_id] = info["cost"] or 0
            if info["tokens"]:
                self._check_same_conditions(
                    sample.task, self._folder.read_conditions(sample.task.id)
                )
            if info["status"] == "failed":
                self._stuck_runs.add(run_id)

    def _check_same_conditions(self, task: BatchTask, earlier: Json | None) -> None:
        """Raise `InvalidInput` if a task has been worked on under other conditions than today's."""
        if differing := conditions.differences(earlier or {}, self._conditions[task.id]):
            raise InvalidInput(
                f"{self._folder.path} has work on the task {task.id} from other conditions: "
                f"{'; '.join(differing)}. Use a new --out, or the same options as then. "
                "After a change to the check alone, add --regrade"
            )

    def _check_are_unchanged(
        self, paths: Iterable[str], hidden: frozenset[str] = frozenset()
    ) -> None:
        """Raise `Failure` if some inputs or hidden tests have changed during the batch."""
        try:
            problem = self._describer.changed_file(paths, hidden)
        except InvalidInput as error:  # The task is not at fault, so it must not get a verdict.
            raise Failure(f"The batch has stopped: {error}.", "invalid_input") from None
        if problem:
            raise Failure(
                f"{one_line(problem, 300)} has changed since the batch began, so later scores "
                "would not be comparable. Put it back and run this again, or use a new --out.",
                "invalid_input",
            )

    def _plan_of(self, sample: _Sample) -> RunPlan:
        """Return a sample's plan, with its run's id and labels, and the batch's budget."""
        plan = sample.task.plan
        own = Keeping(labels=(f"batch={self._name}", f"sample={sample.number}"))
        return dataclasses.replace(
            plan,
            id=sample.run_id,
            is_id_generated=True,
            driving=self._driving,
            keeping=own.layered_with(plan.keeping),
        )

    def _launch(self, sample: _Sample, starts: SharedStarts) -> Run:
        """Begin a sample's run, from the files that it shares with others if there are such."""
        task_id = sample.task.id
        with self._recording_lock:
            if task_id not in self._recorded_tasks:
                self._folder.write_conditions(task_id, self._conditions[task_id])
                self._recorded_tasks.add(task_id)
        inputs = sample.task.plan.inputs
        # The samples that start with the batch read inputs that have only just been hashed.
        if len(self.results) > self._finished_before and not starts.has_prepared(sample.task.plan):
            self._check_are_unchanged(inputs.paths, inputs.hidden)
        with starts.applied_to(self._plan_of(sample)) as plan:
            self._check_are_unchanged(plan.check_inputs)
            return self._client.launch(plan)

    def _run_sample(self, sample: _Sample, starts: SharedStarts) -> Json | None:
        """Run a sample to its end, and return its result, or None if it is left for next time."""
        self._running.add(sample.run_id)
        try:
            return self._work_on(sample, starts)
        finally:
            self._running.discard(sample.run_id)

    def _work_on(self, sample: _Sample, starts: SharedStarts) -> Json | None:
        """Start or resume a sample's run, wait for it, and return what `_run_sample` does."""
        run = self._client.run_by_id(sample.run_id)
        if run and not run.info()["tokens"]:
            run.remove()  # It starts afresh, so that options which were mended count.
            run = None
        if not run or not _has_reached_own_end(run.details()):
            if self._halt.is_set() or (self._cap and self.cost >= self._cap):
                return None
            try:
                run = self._resume(sample, run) if run else self._launch(sample, starts)
            except InvalidInput as error:  # This is the task's own fault, as with a huge input.
                return self._record(sample, run_records.of_refusal(sample.run_id, str(error)))
        try:
            outcome = run.wait(stop=self._halt)
        except TimeoutError:
            run.interrupt()
            return None
        self._cost_by_run[run.id] = outcome.cost or 0
        self._count_outage(sample, outcome)
        details = run.details()
        if not _has_reached_own_end(details):
            return None
        return self._record_run(sample, run, outcome, details)

    def _record_run(self, sample: _Sample, run: Run, outcome: Outcome, details: RunDetails) -> Json:
        """Record and return the result of a sample's run, which has reached its own end."""
        artifacts = self._place_of(sample) / "artifacts"
        record = run_records.of_run(run, outcome, details, sample.task.artifacts, artifacts)
        return self._record(sample, record)

    def _resume(self, sample: _Sample, run: Run) -> Run:
        """Take up a sample's run, without new budgets. Raises `Failure` if it has another owner."""
        try:
            return run.resume_as(requests.ResumeRun(driving=self._driving, keeps_budgets=True))
        except InvalidInput as error:
            raise Failure(f"The task {sample.task.id} cannot go on: {error}") from None

    def _count_outage(self, sample: _Sample, outcome: Outcome) -> None:
        """Record whether the infrastructure failed a run. Raises `Failure` if it keeps failing."""
        if outcome.exit_code != INFRASTRUCTURE:
            self._outages_in_a_row = 0
            return
        self._outages_in_a_row += 1
        outage = Failure(f"The task {sample.task.id} could not go on. {outcome.reason}")
        self._outages.append(outage)
        if self._outages_in_a_row >= _MAX_OUTAGES_IN_A_ROW:
            raise outage

    def _record(self, sample: _Sample, record: run_records.RunRecord) -> Json:
        """Write a sample's result to the folder, mark it as finished, and return the result."""
        task = sample.task
        fields = {"id": task.id, "sample": sample.number, **self._conditions[task.id]}
        fields |= record.fields | {"metadata": task.metadata}
        result = self._folder.write_result(
            self._place_of(sample), fields, record.patch, record.events, record.transcript
        )
        self.results[sample.run_id] = result
        return result


def _has_reached_own_end(details: RunDetails) -> bool:
    """Return whether a run ended by itself, and not by Ctrl-C, an outage or the batch's cap."""
    end = details.end
    if not end or was_cut_short(end):
        return False
    # A stop from before 0.3.0 does not name its budget. Resuming that run finds out which it was.
    return end["status"] != "stopped" or end.get("budget") == "own"
