"""A run as one self-contained HTML page."""

import time
from pathlib import Path
from typing import cast

import markupsafe

from fumehood.orchestrator.api.events import Event
from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.drawing import patches, run_tree, templating
from fumehood.orchestrator.drawing.run_steps import steps_of
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Failure, Json

# In a run with more turns than this, the calls start folded.
_FEW_TURNS = 30


def render(run: Run) -> str:
    """Return the page of a run: its task, its answer, its patch, its policy and every step."""
    info = run.info()
    details = run.details()
    journal = cast(list[Event], list(run.events(follow=False)))
    start = next((event for event in journal if event["type"] == "start"), None)
    files, no_patch = _changed_files(run) if start else ([], "The sandbox never opened.")
    family = run_tree.with_depths([info, *run.family()]) if details.children else []
    template = templating.environment(Path(__file__).parent).get_template("report.html")
    return template.render(
        style=markupsafe.Markup(templating.STYLE_OF_STEPS.read_text("utf-8")),
        info=info,
        details=details,
        began=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["created"])),
        model=start["model"] if start else "",
        policy=_policy_in_words(run, start["policy"]) if start else [],
        files=files,
        no_patch=no_patch,
        steps=steps_of(journal),
        family=family[1:],
        is_short=details.totals["turns"] <= _FEW_TURNS,
    )


def _policy_in_words(run: Run, granted: Json) -> list[tuple[str, str]]:
    """Return the options that were granted at the start, with the hosts that were allowed later."""
    policy = Policy.parse(granted).replace(allow=run.sandbox.info().policy.allow)
    unused = [name for name, value in policy.given().items() if not value]
    always_shown = ("allow", "root")
    return list(policy.without(*set(unused).difference(always_shown)).in_words().items())


def _changed_files(run: Run) -> tuple[list[patches.ShownFile], str]:
    """Return the run's changed files, and a sentence that says why there are none, or else ""."""
    try:
        with run.sandbox.changes() as changes:
            files = patches.files_of(changes.patch())
    except Failure as failure:
        return [], f"The patch could not be read. {failure}"
    return files, "" if files else "No file was changed."
