"""A run as one self-contained HTML page."""

import itertools
import json
import time
from pathlib import Path

import jinja2

from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.model.prices import KINDS, dollars
from fumehood.orchestrator.runs.toolbox import summary
from fumehood.tools.result import Json, Result
from fumehood.tools.text import clip, printable


def render(run: Run) -> str:
    state, journal = run.state(), run.backend.runs.events(run.id)
    results = {
        event["call"]: Result.from_json(event)
        for event in journal
        if event["type"] == "result" or event["type"] == "check"
    }
    decisions = {event["call"]: event for event in journal if event["type"] == "decision"}
    numbers, events = itertools.count(1), [dict(event) for event in journal]
    for event, shown in zip(journal, events, strict=True):
        if event["type"] == "turn":
            uses = [block for block in event["content"] if block["type"] == "tool_use"]
            for block, call in zip(uses, event["calls"], strict=True):
                block |= {"result": results.get(call), "decision": decisions.get(call)}
            tokens = sum(event["usage"].get(kind, 0) for kind in KINDS)
            shown |= {"number": next(numbers), "tokens": tokens}
    pages = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters |= {"summary": summary, "fields": _fields, "dollars": dollars}
    info = run.info()
    return pages.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        info=info,
        began=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["created"])),
        model=next((event["model"] for event in journal if event["type"] == "start"), ""),
        events=events,
        results=results,
        state=state,
    )


def _fields(arguments: Json) -> list[tuple[str, str]]:
    shown = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for k, v in arguments.items()
    }
    return [(name, clip(text, 100_000)) for name, text in shown.items()]
