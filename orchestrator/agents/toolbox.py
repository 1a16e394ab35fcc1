"""The tools that a caller or a model may use, and how a use of one becomes a request."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fumehood.orchestrator.agents import mcp_file
from fumehood.sandbox.config import options, settings, userfiles
from fumehood.sandbox.config.options import MIB, Option, number, option, quoted, switch, words
from fumehood.sandbox.contract.protocol import Call, DescribeServer, DescribeTools, UseTool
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

if TYPE_CHECKING:
    from fumehood.orchestrator.service.backend.backend import Backend

MAX_INPUT = 32 * MIB
_seconds = number(0.001, MAX_TIMEOUT)


def parse_timeout(value: Any) -> float:
    """A call's time limit in seconds. Raises `InvalidInput`."""
    return float(_seconds(value, "timeout"))


def _tools(value: Any, name: str) -> tuple[str, ...]:
    if not (found := words(value, name)) and value != ():
        raise InvalidInput('tools is empty; for a model that only thinks, write ["think"]')
    for word in found:
        if not is_file(word) and word.lower() not in BUILTIN:
            raise InvalidInput(
                f"{quoted(word)} is neither a .py file nor one of {', '.join(BUILTIN)}"
            )
    return found


def is_file(word: str) -> bool:
    """Whether a word of `tools` is a user's file, rather than a built-in tool."""
    return word.lower().endswith(".py")


def _search(value: Any, name: str) -> str:
    backend = options.text(value, name).strip()
    if backend.lower().startswith(("http://", "https://")):
        return backend
    if backend.lower() not in ("duckduckgo", "brave"):
        raise InvalidInput(
            f"search must be duckduckgo, brave or a SearXNG URL, not {quoted(backend)}"
        )
    return backend.lower()


@dataclass(frozen=True)
class ToolChoice:
    """What was asked for. Users' files are read here, but only a sandbox looks into them."""

    builtin: Iterable[str] = WORKSPACE_TOOLS
    sources: dict[str, str] = field(default_factory=dict)
    servers: dict[str, Json] = field(default_factory=dict)  # of MCP
    guarded: Iterable[str] = ()  # those that an agent above this one needs approval for
    search: str = option(_search, "duckduckgo", "BACKEND", "duckduckgo, brave, or a SearXNG URL.")
    approve: Iterable[str] = option(words, (), "TOOL", "Make a tool wait for approval.")
    timeout: float | None = option(
        _seconds,
        None,
        "SECONDS",
        "The longest that a call may run.",
        shown=f"{DEFAULT_TIMEOUT:g}",
    )
    max_output: int = option(number(4000, 100_000, whole=True), MAX_OUTPUT, "CHARS", "Of a result.")

    @classmethod
    def parse(cls, given: Json) -> ToolChoice:
        """From the keys of `OPTIONS`. Raises `InvalidInput`, also for a file it cannot read."""
        search = given.get("search") or settings.get("FUMEHOOD_SEARCH")
        chosen = options.parse(OPTIONS, given | {"search": search})
        asked, web = chosen.pop("tools", ()), WEB_TOOLS * chosen.pop("web", False)
        names = [word.lower() for word in asked if not is_file(word)] or WORKSPACE_TOOLS
        files = filter(is_file, asked)
        sources = {file: userfiles.read_text(Path(os.path.expanduser(file))) for file in files}
        servers = mcp_file.read(chosen.pop("mcp", ()))
        return cls(list(dict.fromkeys([*names, *web])), sources, servers, **chosen)

    @property
    def needs_a_sandbox(self) -> bool:
        """To learn what the tools are."""
        return bool(self.sources or self.servers)

    def specs(self, users: Iterable[Spec] = ()) -> dict[str, Spec]:
        """The chosen tools with the user's. Raises `InvalidInput` for a clash or a wrong name."""
        specs = {name: BUILTIN[name] for name in self.builtin}
        for spec in users:
            if specs.setdefault(spec.name, spec) is not spec:
                raise InvalidInput(f"two tools are called {spec.name}")
        if unknown := [name for name in self.approve if name not in specs]:
            raise InvalidInput(f"cannot approve {unknown[0]!r}: the tools are {', '.join(specs)}")
        careful = specs.keys() & {*self.approve, *self.guarded}
        return specs | {name: replace(specs[name], irreversible=True) for name in careful}


OPTIONS = {
    "tools": Option(_tools, (), "FILE.py|NAMES", "Add your own tools, or pick built-in ones."),
    "mcp": Option(mcp_file.sources, (), "FILE.json", "Add the tools of the MCP servers in it."),
    "web": Option(switch, False, "", "Add web_fetch and web_search."),
    **options.declared(ToolChoice),
}


class Toolbox(NamedTuple):
    """A choice of tools, with the description of each."""

    choice: ToolChoice
    specs: Mapping[str, Spec]

    def request(self, name: str, arguments: Any, timeout: float | None = None) -> UseTool:
        """The request for a use of a tool. Raises `Failure` if there can be none."""
        spec = self.specs.get(name) if isinstance(name, str) else None
        if not (spec := spec or (BUILTIN[name] if name == "think" else None)):  # it does no harm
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
        return UseTool(
            name=name,
            input=arguments,
            timeout=self._timeout(spec, arguments, timeout),
            limit=self.choice.max_output,
            label=f"{name} {summary(arguments, 60)}",
            spec=None if spec.source is None and not spec.server else vars(spec),
            once=spec.irreversible,
            search=self.choice.search if name == "web_search" else "",
        )

    def _timeout(self, spec: Spec, arguments: Any, given: float | None) -> float:
        """A caller's timeout is a ceiling; without one, the call's or the tool's own applies."""
        ceiling = self.choice.timeout if given is None else parse_timeout(given)
        is_bash = spec.name == "bash" and isinstance(arguments, dict)
        asked = arguments.get("timeout_ms") if is_bash else 0
        own = asked / 1000 if isinstance(asked, int | float) and 0 < asked < 1e9 else spec.timeout
        return min(filter(None, (ceiling, own)), default=DEFAULT_TIMEOUT)


def load(
    backend: Backend,
    sandbox: str,
    choice: ToolChoice,
    run: str = "",
    stop: threading.Event | None = None,
    more: Iterable[Spec] = (),
    report: Callable[[str], None] | None = None,
) -> Toolbox:
    """Users' files are loaded beside the sandbox, never on this machine. Raises `Failure`."""
    found = list(more)
    for file, source in choice.sources.items():
        call = Call(DescribeTools(source=source, timeout=60, run=run))
        try:
            described = backend.calls.call(sandbox, call, stop=stop).checked().data
        except InvalidInput as error:
            raise InvalidInput(f"Cannot load {file}: {error}") from None
        found += [Spec(**{**fields, "source": source}) for fields in described]
    for name, server in choice.servers.items():
        server = server | {"name": name}
        call = Call(DescribeServer(server=server, timeout=DEFAULT_TIMEOUT, run=run))
        if (result := backend.calls.call(sandbox, call, stop=stop)).error:
            flags = [attempt["flag"] for attempt in result.network if attempt["flag"]]
            cause = result.error.message.partition(" It starts afresh")[0]
            raise Failure(cause + "".join(f" Add {flag}." for flag in flags[:1]), result.error.code)
        found += _of_server(server, result.data, {s.name for s in found}, report or backend.report)
    return Toolbox(choice, choice.specs(found))


def _of_server(
    server: Json, described: Json, taken: set[str], report: Callable[[str], None]
) -> Iterator[Spec]:
    left_out = list(described["left_out"])
    for own, fields in described["tools"].items():
        if (name := mcp_file.plain_name(f"{server['name']}__{own}")[:64]) in taken:
            left_out.append(f"{one_line(own, 80)} (its name is too much like another's)")
        else:
            taken.add(name)
            yield Spec(name, **fields, server=server | {"tool": own})
    for note in left_out[:20]:
        report(f"left out a tool of the MCP server {server['name']}: {note}")


def summary(arguments: Any, limit: int) -> str:
    """A call's input in one line."""
    if isinstance(arguments, dict):
        for key in (
            "command",
            "file_path",
            "pattern",
            "url",
            "query",
            "thought",
            "task",
            "summary",
        ):
            if isinstance(arguments.get(key), str):
                return one_line(arguments[key], limit)
    return one_line(json.dumps(arguments, ensure_ascii=False), limit)
