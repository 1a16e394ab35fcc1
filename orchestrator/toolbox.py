"""The tools that a caller or a model may use, and how a use of one becomes a request."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fumehood.orchestrator.dispatch import Ticket, new_call_id
from fumehood.sandbox import settings
from fumehood.sandbox.policy import MIB, parse_list, parse_number
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.spec import (
    BUILTIN,
    DEFAULT_TIMEOUT,
    MAX_OUTPUT,
    MAX_TIMEOUT,
    WEB_TOOLS,
    WORKSPACE_TOOLS,
    Spec,
)
from fumehood.tools.text import one_line

MAX_INPUT = 32 * MIB
KEYS = ["tools", "web", "search", "approve", "timeout", "max_output"]


def parse_timeout(value: Any) -> float:
    return float(parse_number(value, "timeout", 0.001, MAX_TIMEOUT))


@dataclass(frozen=True)
class ToolChoice:
    """What was asked for. Users' files are read here, but only a sandbox looks into them."""

    builtin: list[str] = field(default_factory=lambda: [*WORKSPACE_TOOLS, "think"])
    sources: dict[str, str] = field(default_factory=dict)
    search: str = "duckduckgo"
    approve: list[str] = field(default_factory=list)
    timeout: float | None = None
    max_output: int = MAX_OUTPUT

    @classmethod
    def parse(cls, given: Json) -> "ToolChoice":
        """`tools` holds .py files, which add to the built-in tools, and names, which pick them."""
        words = parse_list(given.get("tools") or [], "tools")
        if not words and given.get("tools") not in (None, ()):
            raise InvalidInput('tools is empty; for a model that only thinks, write ["think"]')
        if not isinstance(given.get("web"), bool | None):
            raise InvalidInput(f"web must be true or false, not {given['web']!r}")
        files = [word for word in words if word.lower().endswith(".py")]
        names = [word.lower() for word in words if word not in files] or cls().builtin
        if unknown := [name for name in names if name not in BUILTIN]:
            raise InvalidInput(
                f"{unknown[0]!r} is neither a .py file nor one of {', '.join(BUILTIN)}"
            )
        search = str(given.get("search") or settings.get("FUMEHOOD_SEARCH") or cls.search).strip()
        if not search.lower().startswith(("http://", "https://")):
            search = search.lower()
            if search not in ("duckduckgo", "brave"):
                raise InvalidInput(
                    f"search must be duckduckgo, brave or a SearXNG URL, not {search!r}"
                )
        timeout, limit = given.get("timeout"), given.get("max_output")
        return cls(
            list(dict.fromkeys([*names, *WEB_TOOLS] if given.get("web") else names)),
            {file: settings.read_text(Path(file).expanduser()) for file in files},
            search,
            parse_list(given.get("approve") or [], "approve"),
            None if timeout is None else parse_timeout(timeout),
            MAX_OUTPUT if limit is None else parse_number(limit, "max_output", 4000, 100_000, True),
        )

    def specs(self, users: Iterable[Spec]) -> dict[str, Spec]:
        specs = {name: BUILTIN[name] for name in self.builtin}
        for spec in users:
            if specs.setdefault(spec.name, spec) is not spec:
                raise InvalidInput(f"two tools are called {spec.name}")
        if unknown := [name for name in self.approve if name not in specs]:
            raise InvalidInput(f"cannot approve {unknown[0]!r}: the tools are {', '.join(specs)}")
        return specs | {name: replace(specs[name], irreversible=True) for name in self.approve}


@dataclass(frozen=True)
class Toolbox:
    choice: ToolChoice
    specs: Mapping[str, Spec]

    def ticket(
        self, name: str, arguments: Any, timeout: float | None = None, call_id: str = ""
    ) -> Ticket:
        """The request for a call. The worker checks the input against the tool's schema."""
        if not (spec := self.specs.get(name) if isinstance(name, str) else None):
            off = " It is off; turn it on with --web." * (name in WEB_TOOLS)
            raise Failure(
                f"There is no tool '{one_line(str(name), 80)}'.{off} "
                f"The tools are: {', '.join(self.specs)}.",
                "unknown_tool",
            )
        try:
            size = len(json.dumps(arguments, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"The input for {name} is not JSON: {error}.") from None
        if size > MAX_INPUT:
            raise InvalidInput(f"The input for {name} is over the limit of 32 MiB.")
        request = {
            "op": "tool",
            "name": name,
            "input": arguments,
            "timeout": self._timeout(spec, arguments, timeout),
            "limit": self.choice.max_output,
            "label": f"{name} {summary(arguments, 60)}",
        }
        if spec.source is not None:
            request["spec"] = vars(spec)
        if spec.irreversible:
            request["once"] = True
        if name == "web_search":
            request["search"] = self.choice.search
        return Ticket(request, call_id or new_call_id(), spec.stateless)

    def _timeout(self, spec: Spec, arguments: Any, given: float | None) -> float:
        """A caller's timeout is a ceiling; without one, the call's or the tool's own applies."""
        ceiling = self.choice.timeout if given is None else parse_timeout(given)
        asked = (
            arguments.get("timeout_ms")
            if spec.name == "bash" and isinstance(arguments, dict)
            else 0
        )
        own = asked / 1000 if isinstance(asked, int | float) and 0 < asked < 1e9 else spec.timeout
        return min(filter(None, (ceiling, own)), default=DEFAULT_TIMEOUT)


def summary(arguments: Any, limit: int) -> str:
    """A call's input in one line."""
    if isinstance(arguments, dict):
        for key in ("command", "file_path", "pattern", "url", "query", "thought"):
            if isinstance(arguments.get(key), str):
                return one_line(arguments[key], limit)
    return one_line(json.dumps(arguments, ensure_ascii=False), limit)
