"""Sorts a batch's results into verdicts, and estimates pass@k from them."""

import collections
import functools
import math
import statistics
from collections.abc import Iterable
from typing import Literal, get_args

from typing_extensions import TypedDict

from fumehood.orchestrator.api.replies import RunDetails
from fumehood.tools.result import Json

# Each result has one of these. "refused" is for a task that could not start, by its own fault.
Verdict = Literal["passed", "failed", "out_of_budget", "broken_check", "unchecked", "refused"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
_Z_FOR_95_PERCENT = statistics.NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    """A mean over tasks, with its 95% interval."""

    value: float
    low: float
    high: float


def verdict_of(details: RunDetails) -> Verdict:
    """Return the verdict on a run that has reached its own end."""
    check = details.check
    assert details.end
    if check and not check["error"]:
        return "passed"
    if check and check.get("is_broken"):
        return "broken_check"
    if details.end["status"] == "stopped":
        return "out_of_budget"
    return "failed" if details.end["exit_code"] else "unchecked"


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that at least one passed, of `k` that are drawn from a task's samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def estimate(values: list[float]) -> Estimate:
    """Return the mean of one value from 0 to 1 for each task, with Wilson's interval.

    That takes the largest variance which such values can have, so it errs on the wide side, and
    never shrinks to nothing when all tasks agree.
    """
    count = len(values)
    mean = statistics.fmean(values)
    weight = _Z_FOR_95_PERCENT**2 / count
    centre = (mean + weight / 2) / (1 + weight)
    spread = _Z_FOR_95_PERCENT * math.sqrt(max(mean * (1 - mean), 0) / count + weight / 4 / count)
    half_width = spread / (1 + weight)
    low, high = max(centre - half_width, 0), min(centre + half_width, 1)
    return Estimate(value=round(mean, 6), low=round(low, 6), high=round(high, 6))


def summarise(results: Iterable[Json], samples: int) -> Json:
    """Return the count of each verdict, and pass@k and the mean score over the `scored_tasks`.

    Those are the tasks that have a check, and a result for every sample. Any sample of theirs that
    did not pass counts against them, whatever the reason.
    """
    counts: dict[str, int] = dict.fromkeys(VERDICTS, 0)
    by_task = collections.defaultdict(list)
    for result in results:
        counts[result["verdict"]] += 1
        if result.get("check"):
            by_task[result["id"]].append(result)
    whole = [rows for rows in by_task.values() if len(rows) == samples]
    passes = [sum(row["verdict"] == "passed" for row in rows) for rows in whole]
    chance = functools.cache(pass_at)
    pass_at_k = {
        str(k): estimate([chance(k, samples, passed) for passed in passes])
        for k in (_reported_ks(samples) if whole else ())
    }
    means = [statistics.fmean(row["score"] or 0 for row in rows) for rows in whole]
    score = estimate(means) if whole else None
    return counts | {"scored_tasks": len(whole), "pass_at_k": pass_at_k, "score": score}


def _reported_ks(samples: int) -> list[int]:
    """Return each k for which pass@k is given: all up to ten, and above that the usual ones."""
    usual = (*range(1, 11), 16, 20, 32, 50, 64, 100, 128, 200, 256, 500, 512)
    return [*(k for k in usual if k < samples), samples]
