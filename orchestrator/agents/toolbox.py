"""The tools that a caller or a model may use, and how a use of one becomes a request."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Annotated, Any

import pydantic

from fumehood.sandbox.config import values
from fumehood.sandbox.config.models import Model, Option, Options
from fumehood.sandbox.config.values import MIB, number, quoted, words
from fumehood.sandbox.contract.protocol import UseTool
from fumehood.tools.result import Failure, InvalidInput
from fumehood.tools.spec import (
    BUILTIN,
    DEFAULT_TIMEOUT,
    MAX_OUTPUT,
    MAX_TIMEOUT,
    REPLACEABLE,
    WEB_TOOLS,
    WORKSPACE_TOOLS,
    McpServer,
    Spec,
)
from fumehood.tools.text import one_line

MAX_INPUT = 32 * MIB
MAX_SERVERS = 32
# A `timeout_ms` of a built-in tool is ignored from this size on.
_ABSURD_TIMEOUT_MS = 1e9
# The first of these that a call's input has says best what the call does.
_TELLING_KEYS = (
    "command",
    "cmd",
    "code",
    "file_path",
    "pattern",
    "url",
    "query",
    "thought",
    "task",
    "summary",
)

parse_timeout = number(0.001, MAX_TIMEOUT)


def _parse_search(value: Any, name: str) -> str:
    """Return the name or the URL of a search service. Raises `InvalidInput`."""
    service = values.text(value, name).strip()
    if service.lower().startswith(("http://", "https://")):
        return service
    if service.lower() not in ("duckduckgo", "brave"):
        raise InvalidInput(
            f"search must be duckduckgo, brave or a SearXNG URL, not {quoted(service)}"
        )
    return service.lower()


class ToolSettings(Options):
    """How the calls of all tools are made."""

    search: Annotated[
        str, Option(_parse_search, "BACKEND", "duckduckgo, brave, or a SearXNG URL.")
    ] = "duckduckgo"
    approve: Annotated[
        tuple[str, ...], Option(words, "TOOL", "Make a tool wait for approval.")
    ] = ()
    timeout: Annotated[
        float | None,
        Option(
            parse_timeout, "SECONDS", "The longest that a call may run.", f"{DEFAULT_TIMEOUT:g}"
        ),
    ] = None
    max_output: Annotated[
        int, Option(number(4000, 100_000, whole=True), "CHARS", "Of a result.")
    ] = MAX_OUTPUT


class ToolChoice(ToolSettings):
    """The chosen tools, with the text of the user's files, which only a sandbox runs."""

    builtin: tuple[str, ...] = WORKSPACE_TOOLS
    # This has the text of each of the user's files of tools, by its path.
    sources: dict[str, str] = pydantic.Field(default_factory=dict)
    servers: dict[str, McpServer] = pydantic.Field(default_factory=dict)
    # These tools need approval because an agent above this one needs it for them.
    guarded: tuple[str, ...] = ()

    @pydantic.model_validator(mode="after")
    def _check_names_and_count(self) -> "ToolChoice":
        """Refuse an unknown built-in tool, and too many MCP servers."""
        for name in self.builtin:
            if name not in BUILTIN:
                raise InvalidInput(f"{quoted(name)} is not one of {', '.join(BUILTIN)}")
        if len(self.servers) > MAX_SERVERS:
            raise InvalidInput(f"there are more than {MAX_SERVERS} MCP servers")
        return self

    @property
    def needs_a_sandbox(self) -> bool:
        """Return whether a sandbox must load files or servers to learn what the tools are."""
        return bool(self.sources or self.servers)

    def specs(self, others: Iterable[Spec] = ()) -> dict[str, Spec]:
        """Return the chosen built-in tools and the `others` by name, marked if they need approval.

        Raises `InvalidInput` if two have the same name, or if `approve` names a tool that is not
        among them.
        """
        specs = {name: BUILTIN[name] for name in self.builtin}
        for spec in others:
            is_replaceable = spec.name in REPLACEABLE and specs.get(spec.name) is BUILTIN[spec.name]
            if spec.name in specs and not is_replaceable:
                raise InvalidInput(f"two tools are called {spec.name}")
            specs[spec.name] = spec
        for name in self.approve:
            if name not in specs:
                raise InvalidInput(f"cannot approve {name!r}: the tools are {', '.join(specs)}")
        need_approval = {*self.approve, *self.guarded}
        if "bash" in need_approval:  # These tools can run any command too.
            need_approval |= {n for n in ("python", "service") if specs.get(n) is BUILTIN[n]}
        for name in specs.keys() & need_approval:
            specs[name] = dataclasses.replace(specs[name], irreversible=True)
        return specs


class Toolbox(Model):
    """A choice of tools, with the description of each."""

    choice: ToolChoice
    specs: dict[str, Spec]
    # This is what each MCP server wants a model to know, by the server's name.
    instructions: dict[str, str] = pydantic.Field(default_factory=dict)

    @classmethod
    def of_builtin(cls, choice: ToolChoice) -> "Toolbox":
        """Make the toolbox of a choice that needs no sandbox. Raises `InvalidInput`."""
        return cls(choice=choice, specs=choice.specs())

    def request(self, name: str, arguments: Any, timeout: float | None = None) -> UseTool:
        """Return the request for a use of a tool.

        Raises `Failure` for an unknown tool, and for input that is not JSON or is too large.
        """
        spec = self._spec(name)
        try:
            size = len(json.dumps(arguments, allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"The input for {name} is not JSON: {error}.") from None
        if size > MAX_INPUT:
            raise InvalidInput(f"The input for {name} is over the limit of 32 MiB.")
        is_builtin = spec.source is None and not spec.server and not spec.loop
        return UseTool(
            name=name,
            input=arguments,
            timeout=self._timeout(spec, arguments, timeout),
            limit=self.choice.max_output,
            label=f"{name} {summary(arguments, 60)}",
            spec=None if is_builtin and name in BUILTIN else spec,
            once=spec.irreversible,
            search=self.choice.search if name == "web_search" else "",
        )

    def _spec(self, name: str) -> Spec:
        """Return a tool's description. Raises `Failure` that lists the tools if there is none."""
        if name in self.specs:
            return self.specs[name]
        if name == "think":  # It does no harm, so it works even where it is not offered.
            return BUILTIN[name]
        advice = " It is off; turn it on with --web." if name in WEB_TOOLS else ""
        raise Failure(
            f"There is no tool '{one_line(name, 80)}'.{advice} "
            f"The tools are: {', '.join(self.specs)}.",
            "unknown_tool",
        )

    def _timeout(self, spec: Spec, arguments: Any, given: float | None) -> float:
        """Return a call's time limit in seconds: the lower of its own and the caller's ceiling.

        Its own is its `timeout_ms`, or else the tool's. The ceiling is `given`, or else the
        `timeout` setting. With neither, the default applies.
        """
        ceiling = self.choice.timeout if given is None else given
        own = spec.timeout
        is_builtin_python = spec.name == "python" and spec.source is None
        if (spec.name == "bash" or is_builtin_python) and isinstance(arguments, dict):
            milliseconds = arguments.get("timeout_ms")
            if isinstance(milliseconds, int | float) and 0 < milliseconds < _ABSURD_TIMEOUT_MS:
                own = milliseconds / 1000
        return min(filter(None, (ceiling, own)), default=DEFAULT_TIMEOUT)


def summary(arguments: Any, limit: int) -> str:
    """Return a call's input as one line of at most `limit` characters."""
    if isinstance(arguments, dict):
        for key in _TELLING_KEYS:
            if isinstance(arguments.get(key), str):
                return one_line(arguments[key], limit)
    return one_line(json.dumps(arguments, ensure_ascii=False), limit)
