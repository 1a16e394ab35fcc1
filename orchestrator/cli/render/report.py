"""A run as one self-contained HTML page."""

import itertools
import json
import time
from pathlib import Path

import jinja2
import markupsafe
from markdown_it import MarkdownIt

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.cli.render import edits
from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.model.prices import KINDS, dollars
from fumehood.sandbox.contract import policy
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.text import clip, printable

_PATCH_LINES, _FILE_LINES, _EDIT_LINES = 20_000, 2000, 300
_FEW_TURNS = 30  # with more, calls start folded


class _Markdown(MarkdownIt):
    """With no raw HTML and no images, so a page loads nothing."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"]).disable("image")

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://"))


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
                lines = _bounded(edits.lines_of(block["name"], block["input"]), _EDIT_LINES)
                block |= {
                    "result": results.get(call),
                    "decision": decisions.get(call),
                    "diff": lines,
                }
            tokens = sum(event["usage"].get(kind, 0) for kind in KINDS)
            shown |= {"number": next(numbers), "tokens": tokens}
    pages = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    markdown = _Markdown()
    pages.filters |= {
        "summary": summary,
        "fields": _fields,
        "dollars": dollars,
        "markdown": lambda text: markupsafe.Markup(markdown.render(printable(text))),
    }
    info, start = run.info(), next((event for event in journal if event["type"] == "start"), None)
    files, no_patch = _patch(run) if start else ([], "The sandbox never opened.")
    return pages.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        info=info,
        task=run.backend.runs.setup(run.id)["task"],
        began=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["created"])),
        model=start["model"] if start else "",
        policy=_policy(run, start["policy"]) if start else [],
        files=files,
        no_patch=no_patch,
        events=events,
        results=results,
        state=state,
        family=team.tree([info, *run.backend.runs.family(run.id)])[1:] if state.children else [],
        is_short=state.turns <= _FEW_TURNS,
    )


def _policy(run: Run, granted: Json) -> list[tuple[str, str]]:
    """As it was granted at the start, with the hosts that were allowed later."""
    now = run.backend.sandboxes.find(run.id)
    keys = policy.parse_policy(
        granted | {"allow": now.policy.get("allow", ()) if now else granted["allow"]}
    )
    shown = [name for name, value in keys.items() if value or name in ("allow", "root")]
    pairs = (policy.described({name: keys[name]}).partition(" ") for name in shown)
    return [(name, value) for name, _, value in pairs]


def _patch(run: Run) -> tuple[list[Json], str]:
    """Each changed file with its lines, or why those cannot be shown."""
    try:
        with run.sandbox.changes() as changes:
            listed, patch = changes.summary(), changes.patch().decode(errors="replace")
    except Failure as failure:
        return [], f"The patch could not be read. {failure}"
    files, room = [], _PATCH_LINES
    for part in f"\n{patch}".split("\ndiff --git ")[1:]:
        heading, _, body = part.removesuffix("\n").partition("\n@@")
        lines = f"@@{body}".replace("\r\n", "\n").split("\n") if body else []
        counts = {sign: sum(line.startswith(sign) for line in lines) for sign in "+-"}
        shown = _bounded(lines, max(min(_FILE_LINES, room), 0)) or _bounded(
            heading.split("\n")[1:3], 2
        )
        files.append(
            {"name": _name(heading), "added": counts["+"], "removed": counts["-"], "lines": shown}
        )
        room -= len(shown)
    return files, "" if listed else "No file was changed."


def _name(heading: str) -> str:
    """Git names a file twice, as a/NAME b/NAME."""
    both = heading.partition("\n")[0]
    name = both[: len(both) // 2]
    if name.startswith('"'):
        name = (
            name[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
        )
    return name.removeprefix("a/")


def _bounded(lines: list[str], most: int) -> list[str]:
    left_out = [f"@@ {len(lines) - most:,} more lines are left out"] * (len(lines) > most)
    return [line[:2000] for line in lines[:most]] + left_out


def _fields(arguments: Json) -> list[tuple[str, str]]:
    shown = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for k, v in arguments.items()
    }
    return [(name, clip(text, 100_000)) for name, text in shown.items()]
