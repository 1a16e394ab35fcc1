"""A run as one self-contained HTML page."""

import itertools
import json
import time
from pathlib import Path

import jinja2
import markupsafe
from markdown_it import MarkdownIt

from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.api.events import TOKEN_KINDS, Event, LiveEvent
from fumehood.orchestrator.cli.render import edits, run_tree
from fumehood.orchestrator.cli.render.terminal import dollars
from fumehood.orchestrator.client.run import Run
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.text import clip, printable

# The page shows at most so many lines of the whole patch, of one file, and of one edit.
_PATCH_LINES = 20_000
_FILE_LINES = 2000
_EDIT_LINES = 300
# A line of a diff, and a field of a call's input, are cut to so many characters.
_MAX_LINE_LENGTH = 2000
_MAX_FIELD_LENGTH = 100_000
# In a run with more turns than this, the calls start folded.
_FEW_TURNS = 30


class _Markdown(MarkdownIt):
    """Renders Markdown with no raw HTML and no images, so that the page loads nothing."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"]).disable("image")

    def validateLink(self, url: str) -> bool:
        """Return whether a URL may become a link. Only those of the web may."""
        return url.lower().startswith(("http://", "https://"))


def render(run: Run) -> str:
    """Return the page of a run: its task, its answer, its patch, its policy and every step."""
    info = run.info()
    details = run.details()
    journal = list(run.events(follow=False))
    results = {
        event["call"]: Result.from_json(event)
        for event in journal
        if event["type"] == "result" or event["type"] == "check"
    }
    start = next((event for event in journal if event["type"] == "start"), None)
    if start:
        files, no_patch = _changed_files(run)
    else:
        files = []
        no_patch = "The sandbox never opened."
    family = run_tree.with_depths([info, *run.family()]) if details.children else []
    return _template().render(
        info=info,
        details=details,
        began=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(info["created"])),
        model=start["model"] if start else "",
        policy=_policy_in_words(run, start["policy"]) if start else [],
        files=files,
        no_patch=no_patch,
        events=_with_results(journal, results),
        results=results,
        family=family[1:],
        is_short=details.totals["turns"] <= _FEW_TURNS,
    )


def _template() -> jinja2.Template:
    """Return the page's template, which escapes all that it is given."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    markdown = _Markdown()
    environment.filters |= {
        "summary": summary,
        "fields": _input_fields,
        "dollars": dollars,
        "markdown": lambda text: markupsafe.Markup(markdown.render(printable(text))),
    }
    return environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))


def _with_results(journal: list[Event | LiveEvent], results: dict[str, Result]) -> list[Json]:
    """Return the events, with each turn numbered and each of its calls given its outcome."""
    decisions = {event["call"]: event for event in journal if event["type"] == "decision"}
    turn_numbers = itertools.count(1)
    shown: list[Json] = []
    for event in journal:
        shown.append(dict(event))
        if event["type"] != "turn":
            continue
        shown[-1]["number"] = next(turn_numbers)
        shown[-1]["tokens"] = sum(event["usage"].get(kind, 0) for kind in TOKEN_KINDS)
        uses = [block for block in event["content"] if block["type"] == "tool_use"]
        for block, call in zip(uses, event["calls"], strict=True):
            block["result"] = results.get(call)
            block["decision"] = decisions.get(call)
            block["diff"] = _first_lines(
                edits.diff_lines(block["name"], block["input"]), _EDIT_LINES
            )
    return shown


def _policy_in_words(run: Run, granted: Json) -> list[tuple[str, str]]:
    """Return the options that were granted at the start, with the hosts that were allowed later."""
    policy = Policy.parse(granted).replace(allow=run.sandbox.info().policy.allow)
    unused = [name for name, value in policy.given().items() if not value]
    always_shown = ("allow", "root")
    return list(policy.without(*set(unused).difference(always_shown)).in_words().items())


def _changed_files(run: Run) -> tuple[list[Json], str]:
    """Return the run's changed files, and a sentence that says why there are none, or else "".

    Each file has its name, its counts of added and removed lines, and its lines of the patch.
    """
    try:
        with run.sandbox.changes() as changes:
            patch = changes.patch().decode(errors="replace")
            has_changes = bool(changes.summary())
    except Failure as failure:
        return [], f"The patch could not be read. {failure}"
    files = []
    room = _PATCH_LINES
    for part in f"\n{patch}".split("\ndiff --git ")[1:]:
        heading, _, hunks = part.removesuffix("\n").partition("\n@@")
        lines = f"@@{hunks}".replace("\r\n", "\n").split("\n") if hunks else []
        if lines:
            shown = _first_lines(lines, max(min(_FILE_LINES, room), 0))
        else:  # A binary file or a change of mode has only a heading.
            shown = _first_lines(heading.split("\n")[1:3], 2)
        files.append(
            {
                "name": _file_name(heading),
                "added": sum(line.startswith("+") for line in lines),
                "removed": sum(line.startswith("-") for line in lines),
                "lines": shown,
            }
        )
        room -= len(shown)
    return files, "" if has_changes else "No file was changed."


def _file_name(heading: str) -> str:
    """Return the path in the heading of a file's diff, where git writes it as a/PATH b/PATH."""
    both = heading.partition("\n")[0]
    name = both[: len(both) // 2]
    if name.startswith('"'):  # Git quotes an unusual name, and escapes its bytes as C does.
        one_character_per_byte = name[1:-1].encode().decode("unicode_escape")
        name = one_character_per_byte.encode("latin-1").decode(errors="replace")
    return name.removeprefix("a/")


def _first_lines(lines: list[str], most: int) -> list[str]:
    """Return a diff's first `most` lines, each cut to length, and a line that counts the rest."""
    shown = [line[:_MAX_LINE_LENGTH] for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"@@ {len(lines) - most:,} more lines are left out")
    return shown


def _input_fields(arguments: Json) -> list[tuple[str, str]]:
    """Return each field of a call's input, with its value as text of a bounded length."""
    fields = []
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        fields.append((name, clip(text, _MAX_FIELD_LENGTH)))
    return fields
