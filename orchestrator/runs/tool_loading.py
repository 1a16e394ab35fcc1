"""Has a sandbox describe the tools in a user's files and MCP servers. None runs in this process."""

import threading
from collections.abc import Iterable

from fumehood.orchestrator.agents import mcp_file
from fumehood.orchestrator.agents.toolbox import Toolbox, ToolChoice
from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract.protocol import Call, DescribeServer, DescribeTools
from fumehood.tools.result import Failure, InvalidInput, Json, Result
from fumehood.tools.spec import DEFAULT_TIMEOUT, McpServer, Spec
from fumehood.tools.text import one_line

_LOAD_SECONDS = 60
_LONGEST_NAME = 64
_MOST_NOTES = 20


def load(
    backend: Backend,
    sandbox: str,
    choice: ToolChoice,
    report: Report,
    run: str = "",
    stop: threading.Event | None = None,
    loop_tools: Iterable[Spec] = (),
) -> Toolbox:
    """Return the toolbox for a choice of tools, after `sandbox` has described the user's own.

    `run` is the id of the run that asks, if any, and `loop_tools` are the tools that its loop
    answers. `report` hears of each tool that is left out. Setting `stop` ends the wait. Raises
    `Failure`.
    """
    specs = list(loop_tools)
    for file, source in choice.sources.items():
        call = Call(DescribeTools(source=source, timeout=_LOAD_SECONDS, run=run))
        try:
            described = backend.calls.call(sandbox, call, stop=stop).checked().data
        except InvalidInput as error:
            raise InvalidInput(f"Cannot load {file}: {error}") from None
        specs += [Spec(**fields | {"source": source}) for fields in described]
    instructions = {}
    for name, unnamed in choice.servers.items():
        server = unnamed | McpServer(name=name)
        call = Call(DescribeServer(server=server, timeout=DEFAULT_TIMEOUT, run=run))
        described = _checked_with_advice(backend.calls.call(sandbox, call, stop=stop))
        specs += _server_tools(server, described, {spec.name for spec in specs}, report)
        if described.get("instructions"):
            instructions[name] = described["instructions"]
    return Toolbox(choice=choice, specs=choice.specs(specs), instructions=instructions)


def _checked_with_advice(result: Result) -> Json:
    """Return an MCP server's description of itself, from the result of `DescribeServer`.

    Raises `Failure` if the call failed. If a host was blocked, that names the flag which allows it.
    """
    if not result.error:
        return dict(result.data)
    flags = [attempt["flag"] for attempt in result.network if attempt["flag"]]
    advice = f" Add {flags[0]}." if flags else ""
    raise Failure(result.error.message + advice, result.error.code)


def _server_tools(
    server: McpServer, described: Json, taken: set[str], report: Report
) -> list[Spec]:
    """Return a server's tools, named SERVER__TOOL, and report each that is left out.

    `taken` has the names that other tools have, and gets these too.
    """
    specs = []
    left_out = list(described["left_out"])
    for own_name, fields in described["tools"].items():
        name = mcp_file.plain_name(f"{server['name']}__{own_name}")[:_LONGEST_NAME]
        if name in taken:
            left_out.append(f"{one_line(own_name, 80)} (its name is too much like another's)")
        else:
            taken.add(name)
            specs.append(Spec(name, **fields, server=server | McpServer(tool=own_name)))
    for note in left_out[:_MOST_NOTES]:
        report(f"left out a tool of the MCP server {server['name']}: {note}")
    return specs
