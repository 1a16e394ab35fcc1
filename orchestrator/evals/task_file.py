"""Reads a batch's file of tasks."""

import collections
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from fumehood.orchestrator.agents.agent_files import AgentOptions
from fumehood.orchestrator.api.requests import parse_message
from fumehood.orchestrator.client.keyword_options import CheckInputOptions, InputOptions
from fumehood.orchestrator.client.run_plan import RunPlan, real_paths
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.models import Option
from fumehood.sandbox.config.values import MIB, quoted, strings
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput, Json

MAX_TASKS = 100_000
MAX_SAMPLES = 1000
_MAX_FILE_BYTES = 256 * MIB
# This skips any amount of blank lines in one step, and then takes the rest of a line.
_NEXT_LINE = re.compile(r"[ \t\r\n]*+([^\n]*+)")


class BatchOptions(Keeping, CheckInputOptions, AgentOptions, InputOptions):
    """The options that hold for every task of a batch, unless its line says otherwise."""

    artifacts: Annotated[
        tuple[str, ...],
        Option(strings, "PATH", "Export this file or folder of each sandbox.", alias="artifact"),
    ] = ()


class BatchTask(NamedTuple):
    """One line of the file."""

    id: str
    plan: RunPlan
    # This tells a changed line from the one that an earlier result answers.
    fingerprint: str
    # These paths of the sandbox are exported beside each result.
    artifacts: tuple[str, ...]
    # This is passed through to each result.
    metadata: Any


def read_tasks(path: Path, shared: BatchOptions, defaults: Policy, out: Path) -> list[BatchTask]:
    """Return the tasks in a JSON Lines file. Raises `InvalidInput` that names a wrong line.

    A line's keys win over `shared`, which wins over `defaults`. Lists add up. No input brings in
    any task's hidden tests, or the results in `out`, or this file if it has checks or metadata.
    """
    text = userfiles.read_text(path, _MAX_FILE_BYTES, pipes=True)
    lines = []
    for count, (number, line) in enumerate(_numbered_lines(text), 1):
        if count > MAX_TASKS:
            raise InvalidInput(f"{path} has more lines than the limit of {MAX_TASKS:,}")
        if line.strip():
            lines.append((number, line))
    if not lines:
        raise InvalidInput(f"{path} holds no task")
    # Each id names a folder, so two that differ only by case would collide on some disks.
    by_folded_id: dict[str, BatchTask] = {}
    for position, (number, line) in enumerate(lines, 1):
        with userfiles.naming(f"{path}, line {number}"):
            task = _parse_task(_keys_of(line), f"{position:04}", path.parent, shared, defaults)
            if task.id.lower() in by_folded_id:
                raise InvalidInput(f"the id {task.id} is used twice")
            by_folded_id[task.id.lower()] = task
    tasks = list(by_folded_id.values())
    private = {str(out), *(test for task in tasks for test in task.plan.check_inputs)}
    if any(task.plan.agent.check != shared.check or task.metadata is not None for task in tasks):
        private.add(str(path))
    for folder in {folder for task in tasks for folder in task.plan.inputs.paths}:
        private.update(_earlier_results_in(Path(folder)))
    return _hiding(tasks, real_paths(private))


def _earlier_results_in(folder: Path) -> Iterator[str]:
    """Yield the folders of other batches' results that are up to three levels below a folder."""
    for depth in range(1, 4):
        for marker in folder.glob("*/" * depth + "batch.json"):
            if marker.with_name("results.jsonl").exists():
                yield str(marker.parent)


def _hiding(tasks: list[BatchTask], private: frozenset[str]) -> list[BatchTask]:
    """Return the tasks, each with those real paths hidden that lie in one of its inputs."""
    below = collections.defaultdict(set)
    for path in private:
        for folder in (path, *map(str, Path(path).parents)):
            below[folder].add(path)

    @functools.cache
    def within(inputs: tuple[str, ...]) -> frozenset[str]:
        """Return the private paths that some inputs hold."""
        return frozenset().union(*(below.get(real, ()) for real in real_paths(inputs)))

    return [task._replace(plan=task.plan.hiding(within(task.plan.inputs.paths))) for task in tasks]


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that has more than ASCII space, with its number."""
    number = 1
    for found in _NEXT_LINE.finditer(text):
        number += text.count("\n", found.start(), found.start(1))
        if found[1]:
            yield number, found[1]


def _keys_of(line: str) -> Json:
    """Return a line's keys in their usual spelling, without those that are null."""
    given = userfiles.parse_json(line)
    if not isinstance(given, dict):
        raise InvalidInput('write each line as an object, such as {"task": "..."}')
    return {key: value for key, value in userfiles.normal_keys(given).items() if value is not None}


def _parse_task(
    keys: Json, default_id: str, folder: Path, shared: BatchOptions, defaults: Policy
) -> BatchTask:
    """Make a task from a line's keys, joining its paths onto `folder`. Raises `InvalidInput`."""
    task_id = str(keys.pop("id", default_id))
    if not re.fullmatch(r"(?a)\w[\w.-]{0,99}", task_id) or task_id.endswith((".json", ".jsonl")):
        raise InvalidInput(
            f"the id {quoted(task_id)} must be up to 100 letters, digits, '_', '.' and '-'"
        )
    if "task" not in keys:
        raise InvalidInput('the key "task" is missing')
    text = parse_message(keys.pop("task"), "task")
    own_inputs = strings(keys.pop("in", ()), '"in"')
    inputs = _existing_paths(folder, own_inputs, shared.inputs)
    own_check_inputs = strings(keys.pop("check_in", ()), '"check_in"')
    check_inputs = _existing_paths(folder, own_check_inputs, shared.check_in)
    own_artifacts = strings(keys.pop("artifacts", ()), '"artifacts"')
    artifacts = tuple(dict.fromkeys((*shared.artifacts, *own_artifacts)))
    for artifact in artifacts:
        if ".." in Path(artifact).parts or not Path(artifact).name:
            raise InvalidInput(f"the artifact {quoted(artifact)} must be a path without ..")
    metadata = keys.pop("metadata", None)
    own_keeping = Keeping.load({key: keys.pop(key) for key in ("labels", "ttl") if key in keys})
    keeping = Keeping(labels=(f"task={task_id}",)).layered_with(shared.part(Keeping))
    options = shared.part(AgentOptions).layered_with(AgentOptions.load_from(folder, keys))
    agent = options.read_agent(defaults)
    if check_inputs and not agent.check:
        raise InvalidInput('"check_in" needs "check"')
    chosen_inputs = shared.chosen_inputs()._replace(paths=inputs, is_announced=False)
    fingerprint = hashlib.sha256(json.dumps([text, own_inputs]).encode()).hexdigest()[:16]
    plan = RunPlan(
        text, agent, chosen_inputs, check_inputs, keeping=keeping.layered_with(own_keeping)
    )
    return BatchTask(task_id, plan, fingerprint, artifacts, metadata)


def _existing_paths(folder: Path, own: tuple[str, ...], shared: tuple[str, ...]) -> tuple[str, ...]:
    """Return a line's paths, joined onto `folder`, and then those of the whole batch.

    Raises `InvalidInput` if one does not exist.
    """
    paths = (*(str(folder / path) for path in own), *shared)
    for path in paths:
        if not os.path.exists(path):
            raise InvalidInput(f"the input {path} does not exist")
    return paths
