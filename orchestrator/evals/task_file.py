"""Reads a batch's file of tasks."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.agents import agent
from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.project.start_options import INPUTS
from fumehood.orchestrator.runs import lifecycle
from fumehood.sandbox.config import options, userfiles
from fumehood.sandbox.config.options import MIB, quoted
from fumehood.tools.result import InvalidInput, Json


class Item(NamedTuple):
    """One line of the file."""

    id: str
    task: str
    agent: Agent
    inputs: list[str]
    check_inputs: list[str]
    fingerprint: str  # tells a changed line from the one that an earlier result answers


def read_items(path: Path, flags: Json, defaults: Json) -> list[Item]:
    """Every line is checked before anything runs. Its keys win over `flags`; lists add up."""
    items: dict[str, Item] = {}
    for number, line in enumerate(userfiles.read_text(path, 256 * MIB, pipes=True).split("\n"), 1):
        if line.strip():
            with userfiles.naming(f"{path}, line {number}"):
                item = _parse(line, f"{len(items) + 1:04}", path.parent, flags, defaults)
                if items.setdefault(item.id.lower(), item) is not item:
                    raise InvalidInput(f"the id {item.id} is used twice")
    if not items:
        raise InvalidInput(f"{path} holds no task")
    return list(items.values())


def _parse(line: str, default_id: str, folder: Path, flags: Json, defaults: Json) -> Item:
    if not isinstance(given := userfiles.parse_json(line), dict):
        raise InvalidInput('write each line as an object, such as {"task": "..."}')
    given = {key: value for key, value in userfiles.normal_keys(given).items() if value is not None}
    name = str(given.pop("id", default_id))
    if not re.fullmatch(r"(?a)\w[\w.-]{0,99}", name) or name.endswith((".json", ".jsonl")):
        raise InvalidInput(
            f"the id {quoted(name)} must be up to 100 letters, digits, '_', '.' and '-'"
        )
    if "task" not in given:
        raise InvalidInput('the key "task" is missing')
    task = lifecycle.check_text(given.pop("task"), "task")
    own, flags = list(INPUTS["inputs"].parse(given.pop("in", ()), '"in"')), dict(flags)
    inputs = [*(str(folder / path) for path in own), *flags.pop("inputs", ())]
    hidden = INPUTS["inputs"].parse(given.pop("check_in", ()), '"check_in"')
    check_inputs = [*(str(folder / path) for path in hidden), *flags.pop("check_in", ())]
    if missing := [path for path in (*inputs, *check_inputs) if not os.path.exists(path)]:
        raise InvalidInput(f"the input {missing[0]} does not exist")
    chosen = options.layered(agent.OPTIONS, flags, agent.relative_to(folder, given))
    fingerprint = hashlib.sha256(json.dumps([task, own]).encode()).hexdigest()[:16]
    parsed = Agent.parse(chosen, defaults)
    if check_inputs and not parsed.check:
        raise InvalidInput('"check_in" needs "check"')
    return Item(name, task, parsed, inputs, check_inputs, fingerprint)
