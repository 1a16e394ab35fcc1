"""Runs a file of tasks, some at a time. The same command after a crash goes on where it stopped."""

import concurrent.futures
import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.run import Outcome, Run
from fumehood.orchestrator.evals.task_file import Item
from fumehood.orchestrator.model.messages_api import Model
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.runs import lifecycle
from fumehood.orchestrator.runs.run_state import Spending
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.config.settings import NO_KEY, has_model_key
from fumehood.sandbox.contract.records import check_version
from fumehood.tools.result import Failure, InvalidInput, Json

VERSION = 1  # of batch.json and result.json
_CAPPED = "The batch's --max-cost ran out."


def _save(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    partial.replace(path)


def _load(path: Path, cure: str, **kinds: Any) -> Json:
    """A file that an earlier batch wrote, with these fields. Raises `InvalidInput`."""
    try:
        stored = userfiles.parse_json(userfiles.read_text(path, 256 * MIB))
        if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
            raise InvalidInput("it has no version")
        check_version(stored["version"], VERSION, str(path))
        for name, kind in kinds.items():
            if name not in stored or not isinstance(stored[name], kind):
                raise InvalidInput(f"it has no {name}")
    except InvalidInput as error:
        raise InvalidInput(f"{path} is damaged ({error}). {cure}") from None
    return stored


def _lines(rows: Sequence[object]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class Batch:
    """Tasks and their folder of results. Raises `Failure` if there is no model key."""

    def __init__(
        self,
        client: Client,
        tasks: list[Item],
        out: Path,
        cap: float | None,
        with_secrets: Secrets = False,
    ) -> None:
        for task in tasks:
            task.agent.check_cap(cap)
        if not has_model_key():
            raise Failure(NO_KEY)
        self._backend, self._drivers = client.backend, client.drivers
        self._tasks, self._out, self._cap = tasks, out, cap
        self._with_secrets = with_secrets
        self._model = Model()  # one for all, so that they back off together
        self._costs: dict[str, float] = {}
        self._halt = threading.Event()
        self._trouble: Failure | None = None
        self._in_a_row = 0
        self._stuck: set[str] = set()  # tasks that could not go on last time
        self.results: dict[str, Json] = {}

    @property
    def cost(self) -> float:
        return sum(list(self._costs.values()))

    def run(self, jobs: int, progress: Callable[[Json], None]) -> None:
        """Raises if the infrastructure failed a task. That task then waits for the next time."""
        with self._opened(), concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            try:
                todo = [task for task in self._tasks if task.id not in self.results]
                todo.sort(key=lambda task: task.id in self._stuck)
                for future in concurrent.futures.as_completed(
                    [pool.submit(self._do, task) for task in todo]
                ):
                    if result := future.result():
                        progress(result)
            finally:
                self._halt.set()
                pool.shutdown(cancel_futures=True)
                rows = [self.results[task.id] for task in self._tasks if task.id in self.results]
                _save(self._out / "results.jsonl", _lines(rows))
        if self._trouble:
            raise self._trouble

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        try:
            self._out.mkdir(parents=True, exist_ok=True)
            lock = os.open(self._out, os.O_RDONLY)
        except OSError as error:
            raise InvalidInput(f"cannot use {self._out}: {error.strerror}") from None
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidInput(f"another batch is writing to {self._out}") from None
            self._recall()
            yield
        finally:
            os.close(lock)

    def _recall(self) -> None:
        marker = self._out / "batch.json"
        if not marker.exists():
            _save(marker, _lines([{"version": VERSION, "id": secrets.token_hex(8)}]))
        self._id = _load(marker, "Restore it, or use a new --out.", id=str)["id"]
        for task in self._tasks:
            run, path = self._run_id(task), self._out / task.id / "result.json"
            if path.exists():
                result = self.results[task.id] = _load(
                    path,
                    "Delete it to have it made again.",
                    run=str,
                    exit_code=int,
                    cost=int | float | None,
                )
                if result["run"] != run:
                    raise InvalidInput(
                        f"{path} is the result of another task; give tasks ids, or use a new --out"
                    )
                self._costs[run] = result["cost"] or 0
                if result["exit_code"] == 2:  # it never began, and may have been mended since
                    del self.results[task.id]
            elif info := self._backend.runs.info(run):
                self._costs[run] = info["cost"] or 0
                if info["status"] == "failed":
                    self._stuck.add(task.id)

    def _run_id(self, task: Item) -> str:
        return hashlib.sha256(f"{self._id} {task.id} {task.fingerprint}".encode()).hexdigest()[:12]

    @property
    def _is_capped(self) -> bool:
        return bool(self._cap and self.cost >= self._cap)

    def _veto(self, run: str, spent: Spending) -> str | None:
        self._costs[run] = spent.cost
        return _CAPPED if self._is_capped else None

    def _do(self, task: Item) -> Json | None:
        run = Run(self._backend, self._drivers, self._run_id(task))
        info = self._backend.runs.info(run.id)
        if info and not info["tokens"]:  # afresh, so that mended options count
            run.remove()
            info = None
        if not info or not _is_final(run):
            if self._halt.is_set() or self._is_capped:
                return None
            try:
                self._drive(run.id, task, exists=bool(info))
            except InvalidInput as error:  # this task's own fault, such as too large an input
                failed = {"status": "failed", "reason": str(error), "exit_code": 2, "cost": 0}
                return self._write(task, {"run": run.id, **failed})
        outcome = run.outcome()
        self._costs[run.id] = outcome.cost or 0
        self._in_a_row = self._in_a_row + 1 if outcome.exit_code == 125 else 0
        if outcome.exit_code == 125:
            self._trouble = Failure(f"The task {task.id} could not go on. {outcome.reason}")
            if self._in_a_row >= 3:  # so it is not this task's fault
                raise self._trouble
        return self._finish(task, run, outcome) if _is_final(run) else None

    def _drive(self, run_id: str, task: Item, exists: bool) -> None:
        backend = self._backend
        if exists:
            try:
                lease = lifecycle.claim(backend, run_id)
            except InvalidInput:
                raise Failure(
                    f"The run {run_id} of the task {task.id} has another owner."
                ) from None
            owned = lifecycle.reopen(backend, lease, fresh=False)
        else:
            backend.sandboxes.remove(run_id)  # a crash may have left a sandbox without its run
            owned = lifecycle.create(
                backend,
                run_id,
                task.task,
                task.agent,
                task.inputs,
                self._with_secrets,
                check_inputs=task.check_inputs,
            )
        run = Run.launch(owned, self._drivers, detach=False, model=self._model, veto=self._veto)
        while not run.join(0.1):
            if self._halt.is_set():
                run.interrupt()

    def _finish(self, task: Item, run: Run, outcome: Outcome) -> Json:
        fields = asdict(outcome)
        result, patch = {"run": fields.pop("id"), **fields}, b""
        try:
            if run.state().checkpoint:
                with run.sandbox.changes() as changes:
                    patch = changes.patch()
        except Failure as failure:
            if failure.code == "unavailable":
                raise
            result |= {"status": "failed", "reason": f"No patch: {failure}", "exit_code": 1}
        return self._write(task, result, patch, list(run.events(follow=False)))

    def _write(
        self, task: Item, fields: Json, patch: bytes = b"", events: Sequence[object] = ()
    ) -> Json:
        folder, result = self._out / task.id, {"version": VERSION, "id": task.id, **fields}
        folder.mkdir(exist_ok=True)
        _save(folder / "patch.diff", patch)
        _save(folder / "transcript.jsonl", _lines(events))
        _save(folder / "result.json", _lines([result]))  # last: it marks the task as finished
        self.results[task.id] = result
        return result


def _is_final(run: Run) -> bool:
    """Whether a run came to its own end, rather than being stopped from outside."""
    end = run.state().end
    return bool(
        end
        and end["status"] != "interrupted"
        and end["exit_code"] != 125
        and not end["reason"].endswith(_CAPPED)
    )
