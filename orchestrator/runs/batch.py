"""Runs a file of tasks, some at a time. The same command after a crash goes on where it stopped."""

import concurrent.futures
import contextlib
import fcntl
import hashlib
import json
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from fumehood.orchestrator.client import Client
from fumehood.orchestrator.local import has_model_key
from fumehood.orchestrator.runs import launch
from fumehood.orchestrator.runs.agent import Agent
from fumehood.orchestrator.runs.handle import Outcome, Run
from fumehood.sandbox import settings
from fumehood.sandbox.ledger import check_version
from fumehood.sandbox.policy import MIB, layered, parse_list
from fumehood.tools.result import Failure, InvalidInput, Json

VERSION = 1  # of batch.json and result.json
_CAPPED = "The batch's --max-cost ran out."


@dataclass(frozen=True)
class Task:
    id: str
    text: str
    agent: Agent
    inputs: list[Path]
    fingerprint: str


def read_tasks(path: Path, options: Json, defaults: Json) -> list[Task]:
    """Every line is checked before anything runs. Its keys win over `options`; lists add up."""
    tasks: dict[str, Task] = {}
    for number, line in enumerate(settings.read_text(path, 256 * MIB).split("\n"), 1):
        if line.strip():
            try:
                task = _parse(line, f"{len(tasks) + 1:04}", path.parent, options, defaults)
                if tasks.setdefault(task.id.lower(), task) is not task:
                    raise InvalidInput(f"the id {task.id} is used twice")
            except InvalidInput as error:
                raise InvalidInput(f"{path}, line {number}: {error}") from None
    if not tasks:
        raise InvalidInput(f"{path} holds no task")
    return list(tasks.values())


def _parse(line: str, default_id: str, folder: Path, options: Json, defaults: Json) -> Task:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})"
        ) from None
    if not isinstance(given, dict):
        raise InvalidInput('write each line as an object, such as {"task": "..."}')
    given = {key: value for key, value in settings.normal_keys(given).items() if value is not None}
    task_id = str(given.pop("id", default_id))
    if not re.fullmatch(r"\w[\w.-]{0,99}", task_id, re.ASCII) or task_id.endswith(
        (".json", ".jsonl")
    ):
        raise InvalidInput(
            f"the id {task_id!r} must be up to 100 letters, digits, '_', '.' and '-'"
        )
    if "task" not in given:
        raise InvalidInput('the key "task" is missing')
    text, own = launch.check_text(given.pop("task"), "task"), given.pop("in", None)
    own = [own] if isinstance(own, str) else own or []
    if not isinstance(own, list) or not all(isinstance(path, str) for path in own):
        raise InvalidInput('"in" must be a path or a list of paths')
    options = dict(options)
    inputs = [folder / path for path in own] + [Path(path) for path in options.pop("inputs", ())]
    if missing := [path for path in inputs if not path.exists()]:
        raise InvalidInput(f"the input {missing[0]} does not exist")
    if "tools" in given:
        given["tools"] = [
            str(folder / w) if w.endswith(".py") else w for w in parse_list(given["tools"], "tools")
        ]
    if str(given.get("agent")).lower().endswith(".toml"):
        given["agent"] = folder / given["agent"]
    fingerprint = hashlib.sha256(json.dumps([text, own]).encode()).hexdigest()[:16]
    return Task(task_id, text, Agent.parse(layered(options, given), defaults), inputs, fingerprint)


def _save(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    partial.replace(path)


def _lines(rows: list[Json]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class Batch:
    def __init__(
        self,
        client: Client,
        tasks: list[Task],
        out: Path,
        cap: float | None,
        with_secrets: bool = False,
    ) -> None:
        for task in tasks:
            task.agent.check_cap(cap)
        if not has_model_key():
            raise Failure(launch.NO_KEY)
        from fumehood.orchestrator.runs.model import Model

        self._client, self._tasks, self._out, self._cap = client, tasks, out, cap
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
        stored = json.loads(marker.read_text())
        check_version(stored["version"], VERSION, str(marker))
        self._id = stored["id"]
        for task in self._tasks:
            run, path = self._run_id(task), self._out / task.id / "result.json"
            if path.exists():
                result = self.results[task.id] = json.loads(path.read_text())
                if result["run"] != run:
                    raise InvalidInput(
                        f"{path} is the result of another task; give tasks ids, or use a new --out"
                    )
                self._costs[run] = result["cost"] or 0
                if result["exit_code"] == 2:  # it never began, and may have been mended since
                    del self.results[task.id]
            elif info := self._client.journal.info(run):
                self._costs[run] = info["cost"] or 0
                if info["status"] == "failed":
                    self._stuck.add(task.id)

    def _run_id(self, task: Task) -> str:
        return hashlib.sha256(f"{self._id} {task.id} {task.fingerprint}".encode()).hexdigest()[:12]

    def _veto(self, run: str, cost: float) -> str | None:
        self._costs[run] = cost
        return _CAPPED if self._cap and self.cost >= self._cap else None

    def _do(self, task: Task) -> Json | None:
        run = Run(self._client, self._run_id(task))
        info = self._client.journal.info(run.id)
        if info and not info["tokens"]:  # afresh, so that mended options count
            run.remove()
            info = None
        if not info or not _is_final(run):
            if self._halt.is_set() or self._veto(run.id, self._costs.get(run.id, 0)):
                return None
            try:
                self._drive(run, task, exists=bool(info))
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

    def _drive(self, run: Run, task: Task, exists: bool) -> None:
        client = self._client
        client.need_worker()
        if not exists:
            client.ledger.remove(run.id)  # a crash may have left a sandbox without its run
            record = launch.create(
                client, run.id, task.text, task.agent, task.inputs, self._with_secrets
            )
        elif lease := launch.claim(client, run.id):
            record = launch.reopen(lease, fresh=False)
        else:
            raise Failure(f"The run {run.id} of the task {task.id} has another owner.")
        run.drive(record, self._model, veto=self._veto)
        while not run.join(0.1):
            if self._halt.is_set():
                run.interrupt()

    def _finish(self, task: Task, run: Run, outcome: Outcome) -> Json:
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
        self, task: Task, fields: Json, patch: bytes = b"", events: list[Json] | None = None
    ) -> Json:
        folder, result = self._out / task.id, {"version": VERSION, "id": task.id, **fields}
        folder.mkdir(exist_ok=True)
        _save(folder / "patch.diff", patch)
        _save(folder / "transcript.jsonl", _lines(events or []))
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
        and end["reason"] != _CAPPED
    )
