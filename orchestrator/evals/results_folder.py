"""The folder of a batch's results. Each file in it is written whole, or not at all."""

import contextlib
import fcntl
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.disk import flush_to_disk
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract.records import check_version
from fumehood.tools.result import InvalidInput, Json

# The format version of batch.json and result.json.
VERSION = 1
_MAX_RECORD_BYTES = 256 * MIB


class ResultsFolder:
    """A batch's `--out`, with a folder for each finished task."""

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

    def read_result(self, task_id: str, run_id: str) -> Json | None:
        """Return a task's stored result, or None if it has none.

        Raises `InvalidInput` if the result is damaged, or is that of another run than `run_id`.
        """
        path = self.path / task_id / "result.json"
        if not path.exists():
            return None
        advice = "Delete it to have it made again."
        result = _read_record(path, advice, run=str, exit_code=int, cost=int | float | None)
        if result["run"] != run_id:
            raise InvalidInput(
                f"{path} is the result of another task; give tasks ids, or use a new --out"
            )
        return result

    def write_result(
        self, task_id: str, fields: Json, patch: bytes = b"", events: Iterable[object] = ()
    ) -> Json:
        """Write a task's patch, transcript and result, and return the result as it is stored."""
        result = {"version": VERSION, "id": task_id, **fields}
        folder = self.path / task_id
        folder.mkdir(exist_ok=True)
        _write_atomically(folder / "patch.diff", patch)
        _write_atomically(folder / "transcript.jsonl", _json_lines(events))
        # This comes last, since it marks the task as finished.
        _write_atomically(folder / "result.json", _json_lines([result]))
        return result

    def write_summary(self, results: Iterable[Json]) -> None:
        """Write results.jsonl, with a line for each finished task."""
        _write_atomically(self.path / "results.jsonl", _json_lines(results))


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
