"""The folder of a batch's results. Each file in it is written whole, or not at all."""

import contextlib
import fcntl
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fumehood.orchestrator.api.events import score_of
from fumehood.orchestrator.api.exit_codes import BAD_USAGE
from fumehood.orchestrator.evals.scores import VERDICTS
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.disk import flush_to_disk
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract.records import check_version
from fumehood.tools.result import InvalidInput, Json

# This is the format version of the folder's records. A result of version 1 has no sample, verdict
# or conditions, which are found from its transcript.
VERSION = 2
_MAX_RECORD_BYTES = 256 * MIB


class ResultsFolder:
    """A batch's `--out`, with a folder for each task, and in that for each of several samples."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and lock it against other batches for a block.

        Raises `InvalidInput` if the folder cannot be used, or if another batch has the lock.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InvalidInput(f"cannot use {self.path}: {error.strerror}") from None
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidInput(f"another batch is writing to {self.path}") from None
            yield
        finally:
            os.close(lock)

    def batch_id(self) -> str:
        """Return the random id of the batch that uses this folder, which is made on first use."""
        marker = self.path / "batch.json"
        if not marker.exists():
            _write_atomically(
                marker, _json_lines([{"version": VERSION, "id": secrets.token_hex(8)}])
            )
        return str(_read_record(marker, "Restore it, or use a new --out.", id=str)["id"])

    def place_of(self, task_id: str, sample: int, samples: int) -> Path:
        """Return the folder of one of a task's `samples`. A lone one has the task's own folder."""
        own = self.path / task_id
        numbered = own / str(sample)
        if sample > 1 or (numbered / "result.json").exists():
            return numbered
        return own if samples == 1 or (own / "result.json").exists() else numbered

    def read_result(self, place: Path, run_id: str) -> Json | None:
        """Return the result that is stored in a sample's folder, or None if it has none.

        Raises `InvalidInput` if the result is damaged, or is that of another run than `run_id`.
        """
        path = place / "result.json"
        if not path.exists():
            return None
        advice = "Delete it to have it made again."
        result = _read_record(path, advice, run=str, exit_code=int, cost=int | float | None)
        if result["run"] != run_id:
            raise InvalidInput(
                f"{path} is the result of another task; give tasks ids, or use a new --out"
            )
        if result["version"] == 1:
            return _from_version_1(result, place / "transcript.jsonl")
        if result.get("verdict") not in VERDICTS:
            raise InvalidInput(f"{path} is damaged (it has no verdict). {advice}")
        return result

    def write_result(
        self,
        place: Path,
        fields: Json,
        patch: bytes = b"",
        events: Iterable[object] = (),
        transcript: object = None,
    ) -> Json:
        """Write a sample's patch, events, messages and result, and return the result as stored."""
        result = {"version": VERSION, **fields, "folder": str(place.relative_to(self.path))}
        place.mkdir(parents=True, exist_ok=True)
        _write_atomically(place / "patch.diff", patch)
        _write_atomically(place / "transcript.jsonl", _json_lines(events))
        if transcript:
            _write_atomically(place / "messages.json", _json_lines([transcript]))
        # This comes last, since it marks the sample as finished.
        _write_atomically(place / "result.json", _json_lines([result]))
        return result

    def started_tasks(self) -> set[str]:
        """Return the ids of the tasks whose conditions are stored."""
        return {path.parent.name for path in self.path.glob("*/conditions.json")}

    def read_conditions(self, task_id: str) -> Json | None:
        """Return the conditions under which a task was last started, or None if none are stored."""
        path = self.path / task_id / "conditions.json"
        if not path.exists():
            return None
        return dict(_read_record(path, "Delete it.", conditions=dict)["conditions"])

    def write_conditions(self, task_id: str, conditions: Json) -> None:
        """Store the conditions under which a task is about to start."""
        (self.path / task_id).mkdir(exist_ok=True)
        record = {"version": VERSION, "conditions": conditions}
        _write_atomically(self.path / task_id / "conditions.json", _json_lines([record]))

    def write_summary(self, results: Iterable[Json], summary: Json) -> None:
        """Write results.jsonl, with a line for each finished sample, and summary.json."""
        _write_atomically(self.path / "results.jsonl", _json_lines(results))
        _write_atomically(self.path / "summary.json", _json_lines([{"version": VERSION} | summary]))


def _from_version_1(result: Json, transcript: Path) -> Json:
    """Return a result of version 1, with what its `transcript` says of its model and its check."""
    lines = userfiles.read_text(transcript, _MAX_RECORD_BYTES) if transcript.exists() else ""
    with userfiles.naming(transcript):
        events = [userfiles.parse_json(line) for line in lines.split("\n") if line.strip()]
    last = {event["type"]: event for event in events}
    check = last.get("check")
    verdict = {0: "passed" if check else "unchecked", BAD_USAGE: "refused"}.get(
        result["exit_code"], "out_of_budget" if result.get("status") == "stopped" else "failed"
    )
    known = {"sample": 1, "verdict": verdict, "score": score_of(check) if check else None}
    if "start" in last:
        known["model"] = last["start"]["model"]
    if check or not result["exit_code"]:
        known["check"] = check and check["command"]
    return result | known


def _write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that after a crash it has either its old content or its new."""
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        flush_to_disk(file.fileno())
    partial.replace(path)


def _read_record(path: Path, advice: str, **field_types: Any) -> Json:
    """Return the object in a JSON file, after checking its version and the types of its fields.

    If the file is damaged, this raises `InvalidInput` whose message ends with `advice`.
    """
    try:
        stored = userfiles.parse_json(userfiles.read_text(path, _MAX_RECORD_BYTES))
        if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
            raise InvalidInput("it has no version")
        check_version(stored["version"], VERSION, str(path))
        for name, field_type in field_types.items():
            if name not in stored or not isinstance(stored[name], field_type):
                raise InvalidInput(f"it has no {name}")
    except InvalidInput as error:
        raise InvalidInput(f"{path} is damaged ({error}). {advice}") from None
    return stored


def _json_lines(rows: Iterable[object]) -> bytes:
    """Return values as JSON, one on each line."""
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
