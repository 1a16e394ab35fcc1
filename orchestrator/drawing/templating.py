"""Fills in HTML templates, so that all text from a user, a model or a sandbox stays text."""

import json
from pathlib import Path
from typing import Any

import jinja2
import markupsafe
from markdown_it import MarkdownIt

from fumehood.orchestrator.agents.team import parent_of
from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.drawing import edits, patches
from fumehood.orchestrator.drawing.amounts import age, dollars
from fumehood.orchestrator.drawing.run_steps import ShownCall
from fumehood.sandbox.config.values import show_size
from fumehood.tools.result import Result
from fumehood.tools.text import clip, one_line, printable

_HERE = Path(__file__).parent
STYLE_OF_STEPS = _HERE / "steps.css"
_MAX_EDIT_LINES = 300
_MAX_FIELD_LENGTH = 100_000


class _Markdown(MarkdownIt):
    """Renders Markdown with no raw HTML and no images, so that the page loads nothing."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"]).disable("image")

    def validateLink(self, url: str) -> bool:
        """Return whether a URL may become a link. Only those of the web may."""
        return url.lower().startswith(("http://", "https://"))


def environment(folder: Path) -> jinja2.Environment:
    """Return an environment for the templates in a folder, which may import steps.html."""
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, _HERE]),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    markdown = _Markdown()
    made.filters |= {
        "age": age,
        "as_result": Result.from_json,
        "dollars": dollars,
        "edit_lines": _edit_lines,
        "fields": _input_fields,
        "markdown": lambda text: markupsafe.Markup(markdown.render(printable(text))),
        "one_line": one_line,
        "parent_of": parent_of,
        "size": show_size,
        "summary": summary,
    }
    return made


def _edit_lines(call: ShownCall) -> list[str]:
    """Return the lines of the diff that a call asks for, or none if it is no edit."""
    return patches.first_lines(edits.diff_lines(call.tool, call.input), _MAX_EDIT_LINES)


def _input_fields(arguments: Any, is_whole: bool = False) -> list[tuple[str, str]]:
    """Return the name and the text of each field of an input, cut short unless it `is_whole`."""
    fields = []
    for name, value in arguments.items() if isinstance(arguments, dict) else [("input", arguments)]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        fields.append((name, text if is_whole else clip(text, _MAX_FIELD_LENGTH)))
    return fields
