"""Makes an agent and its tools from a user's options, by reading the files that those name.

This opens any path that it is given, so it runs in the client, and never sees a request.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from fumehood.orchestrator.agents import mcp_file
from fumehood.orchestrator.agents.agent import (
    DEFAULT_MODEL,
    MAX_TEAM,
    Agent,
    AgentSettings,
    Budgets,
    parse_name_or_path,
)
from fumehood.orchestrator.agents.toolbox import ToolChoice, ToolSettings
from fumehood.sandbox.config import settings, userfiles
from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import quoted, switch, words
from fumehood.sandbox.contract import policy
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import BUILTIN, WEB_TOOLS, WORKSPACE_TOOLS
from fumehood.tools.text import one_line

# An agent's name is cut to this length, as it becomes part of a tool's name.
_MAX_NAME_LENGTH = 50


def _is_python_file(word: str) -> bool:
    """Return whether a word of `tools` is a user's file, rather than a built-in tool."""
    return word.lower().endswith(".py")


def _parse_tools(value: Any, name: str) -> tuple[str, ...]:
    """Return the names of built-in tools and the paths of users' files. Raises `InvalidInput`."""
    found = words(value, name)
    if not found and value != ():
        raise InvalidInput('tools is empty; for a model that only thinks, write ["think"]')
    for word in found:
        if not _is_python_file(word) and word.lower() not in BUILTIN:
            raise InvalidInput(
                f"{quoted(word)} is neither a .py file nor one of {', '.join(BUILTIN)}"
            )
    return found


class ToolOptions(ToolSettings):
    """The tools as a user chooses them, by names and by paths."""

    tools: Annotated[
        tuple[str, ...],
        Option(_parse_tools, "FILE.py|NAMES", "Add your own tools, or pick built-in ones."),
    ] = ()
    mcp: Annotated[
        tuple[Any, ...],
        Option(
            mcp_file.parse_sources,
            "FILE.json",
            "Add the tools of the MCP servers in it.",
            keyword_type="Strings | Json | Sequence[Json]",
        ),
    ] = ()
    web: Annotated[bool, Option(switch, "", "Add web_fetch and web_search.")] = False

    def read_tools(self) -> ToolChoice:
        """Return the choice with its files read. Raises `InvalidInput`, which names the file."""
        builtin = [word.lower() for word in self.tools if not _is_python_file(word)]
        builtin = builtin or list(WORKSPACE_TOOLS)
        if self.web:
            builtin += WEB_TOOLS
        files = filter(_is_python_file, self.tools)
        fields = {
            "builtin": list(dict.fromkeys(builtin)),
            "sources": {
                path: userfiles.read_text(Path(os.path.expanduser(path))) for path in files
            },
            "servers": mcp_file.read(self.mcp),
        }
        if search := settings.get("FUMEHOOD_SEARCH"):
            fields["search"] = search
        return ToolChoice.parse(fields | self.part(ToolSettings).given())


class AgentFile(Policy, ToolOptions, Budgets, AgentSettings):
    """The keys of an agent's TOML file."""

    @classmethod
    def load_from(cls, folder: Path, keys: Json) -> Self:
        """Make the options from the keys of a file in `folder`, joining relative paths onto it."""
        loaded = cls.load(policy.with_paths_from(folder, keys))
        return loaded.replace(**loaded._paths_joined_to(folder))

    def _paths_joined_to(self, folder: Path) -> Json:
        """Return the given options that name files, with relative paths joined onto `folder`."""
        tools = [_path_from(folder, word) if _is_python_file(word) else word for word in self.tools]
        joined = {
            "tools": tuple(tools),
            "mcp": tuple(_path_from(folder, source) for source in self.mcp),
            "subagents": tuple(_path_from(folder, name) for name in self.subagents),
            "handoffs": tuple(_path_from(folder, name) for name in self.handoffs),
            "reviewer": self.reviewer and _path_from(folder, self.reviewer),
        }
        return {name: value for name, value in joined.items() if value}


class _AgentChoice(Options):
    """The option that names an agent. It is a class of its own so that it is the first flag."""

    agent: Annotated[
        str | None,
        Option(parse_name_or_path, "NAME|FILE", "`research`, `claude`, `codex`, or a TOML file."),
    ] = None


class AgentOptions(AgentFile, _AgentChoice):
    """All that a user can say of an agent. The other options win over the file in `agent`."""

    def _paths_joined_to(self, folder: Path) -> Json:
        """Return the options that name files, `agent` too, with paths joined onto `folder`."""
        joined = super()._paths_joined_to(folder)
        if self.agent and self.agent.lower().endswith(".toml"):
            joined["agent"] = _path_from(folder, self.agent)
        return joined

    def read_agent(self, defaults: Policy | None = None) -> Agent:
        """Return the agent with its team, and with all of their files read.

        The agent's file wins over `defaults`, and lists add up. Raises `InvalidInput`, which names
        the file if the fault is there.
        """
        path = None if self.agent is None else _find_file(self.agent)
        chosen = AgentFile().layered_with(defaults or Policy())
        if path:
            chosen = chosen.layered_with(_read_file(path))
        first = _agent_without_team(chosen.layered_with(self.part(AgentFile)), path)
        if first.program:  # It has a default model of its own.
            steps = first.program.install
            if steps:
                setup = (*steps, *first.policy.setup)
                installing = first.policy.replace(setup=setup, install_steps=len(steps))
                first = first.replace(policy=installing)
        elif not first.model:
            first = first.replace(model=settings.get("FUMEHOOD_MODEL") or DEFAULT_MODEL)
        first = _TeamReader(first, path).first_with_team()
        first.check_consistent()
        return first


def _agent_without_team(chosen: AgentFile, path: Path | None) -> Agent:
    """Make an agent that still names others by their files. Its model is empty unless chosen."""
    own = {"model": ""} | chosen.part(AgentSettings).given()
    if chosen.reviewer is not None:
        own["review"] = True
    parts = {
        "name": _name_of(path) if path else "",
        "tools": chosen.read_tools(),
        "policy": chosen.part(Policy),
        "budgets": chosen.part(Budgets),
    }
    return Agent.parse(own | parts)


class _TeamReader:
    """Reads the agents that a run's first one names. Files may name one another in a circle."""

    def __init__(self, first: Agent, path: Path | None) -> None:
        """Start from the agent `first`, whose file is at `path` if it has one."""
        self._first = first
        self._paths = {first.name: path.resolve()} if path else {}
        self._team: dict[str, Agent] = {}

    def first_with_team(self) -> Agent:
        """Return the first agent, with every agent that it may come to use in its `team`."""
        first = self._read_named_agents(self._first)
        if first.name and (first.subagents or first.handoffs or first.reviewer):
            self._team[first.name] = first.replace(model="", check=None, review=False)
        return first.replace(team=self._team)

    def _read_named_agents(self, agent: Agent) -> Agent:
        """Read the files that `agent` names into the team. Return it with names for those files."""
        return agent.replace(
            subagents=tuple(dict.fromkeys(map(self._add_member, agent.subagents))),
            handoffs=tuple(dict.fromkeys(map(self._add_member, agent.handoffs))),
            reviewer=agent.reviewer and self._add_member(agent.reviewer),
        )

    def _add_member(self, file: str) -> str:
        """Read an agent's file into the team, unless it has been read. Return the agent's name."""
        path = _find_file(file)
        name = _name_of(path)
        if name in self._paths:
            if self._paths[name] != path.resolve():
                raise InvalidInput(f"two agents are called {name}: {self._paths[name]} and {path}")
            return name
        self._paths[name] = path.resolve()
        if len(self._paths) > MAX_TEAM:
            raise InvalidInput(f"there are more than {MAX_TEAM} agents")
        self._team[name] = self._read_named_agents(_agent_without_team(_read_file(path), path))
        return name


def _shipped_agents() -> dict[str, Path]:
    """Return the files of the agents that come with fumehood, by name."""
    return {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


def _path_from(folder: Path, file: Any) -> Any:
    """Join a relative path onto `folder`. A shipped agent's name or an MCP file's content stays."""
    if isinstance(file, dict) or file.lower() in _shipped_agents():
        return file
    return str(folder / os.path.expanduser(file))


def _find_file(name: str) -> Path:
    """Return the file of an agent that is given by name or by path. Raises `InvalidInput`."""
    shipped = _shipped_agents()
    path = shipped.get(name.lower()) or Path(os.path.expanduser(name))
    if not os.path.exists(path):
        raise InvalidInput(
            f"the agent {one_line(name, 300)} is neither a file nor one of: {', '.join(shipped)}"
        )
    return path


def _name_of(path: Path) -> str:
    """Return the name of the agent in a file, in a form that can be part of a tool's name."""
    return mcp_file.plain_name(path.stem)[:_MAX_NAME_LENGTH]


def _read_file(path: Path) -> AgentFile:
    """Return the keys of an agent's file. Raises `InvalidInput` that names the file."""
    table = userfiles.read_toml(path, "policy", "budgets")
    with userfiles.naming(path):
        return AgentFile.load_from(path.parent, table)
