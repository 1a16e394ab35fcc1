"""A run as one self-contained HTML page."""

import json
import time
from pathlib import Path

import jinja2

from fumehood.orchestrator.runs.handle import Run
from fumehood.orchestrator.runs.prices import KINDS, dollars
from fumehood.orchestrator.toolbox import summary
from fumehood.tools.result import Json, Result
from fumehood.tools.text import clip, printable


def render(run: Run) -> str:
    events = list(run.events(follow=False))
    results = {e["call"]: Result.from_json(e) for e in events if e["type"] in ("result", "check")}
    decisions = {event["call"]: event for event in events if event["type"] == "decision"}
    turns = [event for event in events if event["type"] == "turn"]
    for number, turn in enumerate(turns, 1):
        uses = [block for block in turn["content"] if block["type"] == "tool_use"]
        for block, call in zip(uses, turn["calls"], strict=True):
            block |= {"result": results.get(call), "decision": decisions.get(call)}
        turn |= {"number": number, "tokens": sum(turn["usage"].get(kind, 0) for kind in KINDS)}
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
        model=next((event["model"] for event in events if event["type"] == "start"), ""),
        events=events,
        results=results,
        state=run.state(),
    )


def _fields(arguments: Json) -> list[tuple[str, str]]:
    shown = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for k, v in arguments.items()
    }
    return [(name, clip(text, 100_000)) for name, text in shown.items()]
