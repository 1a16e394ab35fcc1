"""The conditions under which a task is run. Scores are comparable only if those are the same."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fumehood.orchestrator.client.run_plan import RunPlan, commit_of, files_going_in
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

_PLAIN_SETTINGS = ("effort", "max_reply", "context_window", "review", "no_instructions", "remember")
_OUTPUT_DESCRIPTORS = (1, 2)


def _digest(value: object) -> str:
    """Return a short hash of a value that is too long to record, or that may hold a secret."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Conditions:
    """Describes tasks, by their inputs and hidden tests as they were when each was first read."""

    def __init__(self, task_file: Path) -> None:
        """Take the batch's own file, which may lie in an input and still be added to."""
        self._task_file = task_file.resolve()
        self._first_hashes = functools.cache(self._read_hashes)
        self._digest_of = functools.cache(lambda *source: _digest(self._first_hashes(*source)))
        self._commit_of = functools.cache(commit_of)

    def _read_hashes(self, path: str, hidden: frozenset[str]) -> dict[str, str]:
        """Return the hash of each file that goes in from a folder or a file, by its name there."""
        top = Path(path).expanduser()
        if not top.is_dir():
            return _hashes_of(top, [top])
        with _explaining_os_errors():
            files = files_going_in(top, hidden)
        counted = (file for file in files if file != self._task_file and not _is_own_output(file))
        return _hashes_of(top.resolve(), counted)

    def changed_file(self, paths: Iterable[str], hidden: frozenset[str] = frozenset()) -> str:
        """Return a file of some inputs or hidden tests that has changed since `of`, or else "".

        A log does not count, since it may be the batch's own, written by `tee`.
        """
        for path in paths:
            first, now = self._first_hashes(path, hidden), self._read_hashes(path, hidden)
            for name, _ in sorted(first.items() ^ now.items()):
                if not name.endswith(".log"):
                    return str(Path(path, name))
        return ""

    def of(self, plan: RunPlan) -> Json:
        """Return a task's `model`, `options`, `input`, `check` and `hidden_tests`."""
        agent = plan.agent
        options = {name: getattr(agent, name) for name in _PLAIN_SETTINGS}
        options |= agent.budgets.model_dump() | agent.policy.in_words()
        options |= {
            "model_options": agent.extra_fields,
            "check_live": agent.check_live,
            "agent": agent.program.title if agent.program else agent.name,
            "program": agent.program and _digest(agent.program.model_dump(mode="json")),
            "tools": list(agent.tools.builtin),
            "system": agent.system and _digest(agent.system),
            "variables": agent.policy.env and _digest(agent.policy.env),
            "tool_settings": _digest(agent.tools.model_dump(mode="json", exclude={"builtin"})),
            "team": agent.team and _digest(agent.model_dump(mode="json", include={"team"})),
        }
        return {
            "model": agent.model,
            "options": {name: value for name, value in options.items() if value},
            "input": [
                {
                    "path": os.path.realpath(path),
                    "commit": self._commit_of(path),
                    "content": self._digest_of(path, plan.inputs.hidden),
                }
                for path in plan.inputs.paths
            ],
            "check": agent.check,
            "hidden_tests": [self._digest_of(path, frozenset()) for path in plan.check_inputs],
        }


def _is_own_output(file: Path) -> bool:
    """Return whether this process prints into a file, such as nohup.out in the input's folder."""
    with contextlib.suppress(OSError):
        found = file.stat()
        return any(os.path.samestat(found, os.fstat(fd)) for fd in _OUTPUT_DESCRIPTORS)
    return False


def _hashes_of(top: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return the hash of each of some files by its name below `top`, less git's and caches."""
    hashes = {}
    with _explaining_os_errors():
        for file in files:
            name = file.relative_to(top)
            if {".git", "__pycache__", ".pytest_cache"}.isdisjoint(name.parts):
                with open(file, "rb") as content:
                    hashes[str(name)] = hashlib.file_digest(content, "sha256").hexdigest()
    return hashes


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """Turn an `OSError` in the block into an `InvalidInput` that names the file."""
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None


def differences(earlier: Json, now: Json) -> list[str]:
    """Return a clause for each condition that differs. What `earlier` lacks is not compared."""
    old, new = _flattened(earlier), _flattened(now)
    # An option that is not set is left out, and so counts even if `earlier` lacks it.
    names = old.keys() | now["options"].keys() if "options" in earlier else old.keys()
    return [
        f"{name} was {_shown(old.get(name))} and is now {_shown(new.get(name))}"
        for name in sorted(names)
        if old.get(name) != new.get(name)
    ]


def _flattened(conditions: Json) -> Json:
    """Return each condition by its name. An input counts by its name, so that it can be moved."""
    flat = {name: value for name, value in conditions.items() if name != "options"}
    if "input" in flat:
        flat["input"] = [
            f"{Path(each['path']).name} {each['commit'] or ''} with content {each.get('content')}"
            for each in flat["input"]
        ]
    return flat | dict(conditions.get("options", {}))


def _shown(value: object) -> str:
    """Return a condition's value in words."""
    if not value:
        return "none"
    return one_line(value if isinstance(value, str) else json.dumps(value), 120)
