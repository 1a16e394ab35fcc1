"""Gathers all that a batch keeps of one run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fumehood.orchestrator.api.exit_codes import BAD_USAGE
from fumehood.orchestrator.api.replies import RunDetails, Transcript
from fumehood.orchestrator.evals import scores
from fumehood.tools.result import Failure, Json, Result

if TYPE_CHECKING:
    from fumehood.orchestrator.client.run import Outcome, Run


class RunRecord(NamedTuple):
    """The fields of a result, and the files that go beside it."""

    fields: Json
    patch: bytes = b""
    events: Sequence[object] = ()
    transcript: Transcript | None = None


def of_refusal(run_id: str, reason: str) -> RunRecord:
    """Return the record of a run that could not start, by its task's own fault."""
    ending = {"status": "failed", "reason": reason, "exit_code": BAD_USAGE}
    return RunRecord({"run": run_id, "verdict": "refused", **ending, "score": None, "cost": 0})


def of_run(
    run: Run, outcome: Outcome, details: RunDetails, artifacts: Sequence[str], target: Path
) -> RunRecord:
    """Return the record of a run that has reached its own end, and export `artifacts` to `target`.

    What cannot be read of its files is named in the field `problems`, and leaves its verdict as it
    is. Raises `Failure` in an outage.
    """
    journal = list(run.events(follow=False))
    fields = dataclasses.asdict(outcome)
    is_refused = outcome.exit_code == BAD_USAGE
    fields = {
        "run": fields.pop("id"),
        "verdict": "refused" if is_refused else scores.verdict_of(details),
        **fields,
        "check": details.check_command,
        "check_output": Result.from_json(details.check).text if details.check else None,
        "image": details.image,
        "started": journal[0].get("at"),
        "seconds": details.seconds,
        "problems": [],
    }
    if asked := [
        event["model"] for event in journal if event["type"] == "turn" and "model" in event
    ]:
        fields["models_asked"] = sorted(set(asked))
    patch = b""
    with _noting_failure(fields["problems"], "No patch"):
        if details.checkpoint:
            with run.sandbox.changes() as changes:
                patch = changes.patch()
    for path in artifacts:
        with _noting_failure(fields["problems"], f"No artifact {path}"):
            place = target / path.lstrip("/")
            place.parent.mkdir(parents=True, exist_ok=True)
            fields["problems"] += run.sandbox.export(place, path)
    return RunRecord(fields, patch, journal, run.transcript())


@contextlib.contextmanager
def _noting_failure(problems: list[str], heading: str) -> Iterator[None]:
    """Add the block's `Failure` to `problems` under a heading, unless it is an outage."""
    try:
        yield
    except Failure as failure:
        if failure.code == "unavailable":
            raise
        problems.append(f"{heading}: {failure}")
