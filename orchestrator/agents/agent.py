"""An agent: its prompt, model, tools, policy and budgets.

It holds the content of the user's files, never their paths, so it can travel to another process.
`agent_files.py` makes one from flags, keywords and TOML files.
"""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from fumehood.orchestrator.agents import loop_tools
from fumehood.orchestrator.agents.agent_program import AgentProgram, parse_program
from fumehood.orchestrator.agents.toolbox import ToolChoice
from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import duration, number, quoted, strings, switch, text
from fumehood.sandbox.contract.policy import LIMITS, Hosts, Policy
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import WEB_TOOLS, Spec

DEFAULT_MODEL = "claude-sonnet-5-6"
MAX_TEAM = 32
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
# The loop sets these fields of a request itself, or they would give the model tools outside.
_OWN_FIELDS = (
    *("model", "messages", "system", "stream", "max_tokens"),
    *("tools", "mcp_servers", "container"),
)


def parse_dollars(value: Any, name: str) -> float:
    """Return an amount of dollars, given with or without its sign. Raises `InvalidInput`."""
    amount = value.removeprefix("$") if isinstance(value, str) else value
    return float(number(0.000001, 10**6)(amount, name))


def parse_name_or_path(value: Any, name: str) -> str:
    """Return the name of an agent, or the path of its file, as text. Raises `InvalidInput`."""
    if not isinstance(value, str | os.PathLike):
        raise InvalidInput(f"{name} must be a name or a file's path, not {quoted(value)}")
    return str(value)


def _parse_model(value: Any, name: str) -> str:
    """Return a model's name without the space around it. Raises `InvalidInput`."""
    return text(value, name).strip()


def _parse_effort(value: Any, name: str) -> str:
    """Return one of the levels of effort, in lower case. Raises `InvalidInput`."""
    level = text(value, name).strip().lower()
    if level not in _EFFORTS:
        raise InvalidInput(f"{name} must be one of {', '.join(_EFFORTS)}, not {quoted(value)}")
    return level


def _parse_model_options(value: Any, name: str) -> tuple[str, ...]:
    """Return fields of a request as KEY=JSON strings, from a mapping or from KEY=VALUE strings.

    A VALUE that is not JSON is text. Raises `InvalidInput`, also for a field that is not free.
    """
    fields = dict(value) if isinstance(value, Mapping) else {}
    for option in () if isinstance(value, Mapping) else strings(value, name):
        key, has_value, written = option.partition("=")
        if not has_value:
            raise InvalidInput(f"write {name} as KEY=VALUE, not {quoted(option)}")
        try:
            fields[key.strip()] = json.loads(written)
        except (ValueError, RecursionError):
            fields[key.strip()] = written
    options = []
    for key, field in fields.items():
        if not isinstance(key, str) or not key.isidentifier() or key in _OWN_FIELDS:
            raise InvalidInput(f"{name} cannot set the field {quoted(key)}")
        try:
            options.append(f"{key}={json.dumps(field, allow_nan=False)}")
        except (TypeError, ValueError, RecursionError):
            raise InvalidInput(f"the {name} {key} must be a value that JSON can hold") from None
    return tuple(options)


class Budgets(Options):
    """What a run may use before it stops."""

    max_turns: Annotated[
        int, Option(number(1, 10**6, whole=True), "N", "Replies of the model.")
    ] = 500
    max_tokens: Annotated[
        int | None,
        Option(number(1, 10**12, whole=True), "N", "All tokens of the run, cached ones too."),
    ] = None
    max_time: Annotated[float | None, Option(duration, "TIME", "Such as 90s, 30m or 2h.")] = None
    max_cost: Annotated[
        float | None, Option(parse_dollars, "DOLLARS", "Refused if the model's price is not known.")
    ] = None


class ModelSettings(Options):
    """Which model is asked, and how."""

    # In a run's team, an empty name stands for the model of the agent above.
    model: Annotated[str, Option(_parse_model, "NAME", "The model to ask.")] = DEFAULT_MODEL
    effort: Annotated[
        str | None, Option(_parse_effort, "LEVEL", f"{', '.join(_EFFORTS)}.", "the model's own")
    ] = None
    max_reply: Annotated[
        int, Option(number(1, 10**6, whole=True), "TOKENS", "Of one model turn, thinking included.")
    ] = 32_000
    model_options: Annotated[
        tuple[str, ...],
        Option(
            _parse_model_options,
            "KEY=VALUE",
            "A field for the model's server, such as temperature=0.7.",
            alias="model_option",
            keyword_type="Strings | Mapping[str, object]",
        ),
    ] = ()

    @property
    def extra_fields(self) -> Json:
        """Return the value of each of the `model_options`, by its key."""
        pairs = (option.split("=", 1) for option in self.model_options)
        return {key: json.loads(value) for key, value in pairs}


class CheckSettings(Options):
    """How a run is checked."""

    check: Annotated[
        str | None,
        Option(text, "COMMAND", "Run in a fork at the end, for up to 30 min; sets the exit code."),
    ] = None
    check_live: Annotated[
        bool, Option(switch, "", "Check in the agent's own container, beside its processes.")
    ] = False


class AgentChanges(Budgets, ModelSettings):
    """What can be changed when a run is resumed or forked."""

    allow: Hosts = ()


class AgentSettings(CheckSettings, ModelSettings):
    """An agent's own options, apart from its tools, its policy and its budgets."""

    context_window: Annotated[
        int | None,
        Option(
            number(1000, 10**8, whole=True),
            "TOKENS",
            "Compact at 75% of this.",
            "the model's own, or 200,000 if that is not known",
        ),
    ] = None
    system: Annotated[
        str | None, Option(text, "TEXT", "The agent's role, in place of the default.")
    ] = None
    remember: Annotated[
        str | None, Option(text, "NAME", "Share summaries with other runs of this name.")
    ] = None
    review: Annotated[
        bool, Option(switch, "", "Have a second agent check the change at the end.")
    ] = False
    reviewer: Annotated[
        str | None, Option(parse_name_or_path, "FILE", "That agent's file. It turns --review on.")
    ] = None
    review_rounds: Annotated[
        int, Option(number(1, 20, whole=True), "N", "Reviews before the run fails.")
    ] = 3
    subagents: Annotated[
        tuple[str, ...], Option(strings, "FILE", "An agent that the model can call.")
    ] = ()
    handoffs: Annotated[
        tuple[str, ...], Option(strings, "FILE", "An agent that it can pass the run to.")
    ] = ()
    description: Annotated[
        str | None,
        Option(text, "TEXT", "What other agents are told of this one.", in_file_only=True),
    ] = None
    no_instructions: Annotated[
        bool, Option(switch, "", "Do not give the model the project's AGENTS.md or CLAUDE.md.")
    ] = False
    program: Annotated[
        AgentProgram | None,
        Option(
            parse_program,
            "TABLE",
            "Someone else's agent, to run in place of our loop.",
            in_file_only=True,
            keyword_type="Mapping[str, object]",
        ),
    ] = None


class Agent(AgentSettings):
    """All that decides how a run behaves. It is stored with the run.

    Here `subagents`, `handoffs` and `reviewer` hold the names of members of `team`.
    """

    # This is the name of the agent's file, without its extension.
    name: str = ""
    # The team has every agent that the run may come to use, by name.
    team: dict[str, "Agent"] = pydantic.Field(default_factory=dict)
    # Prices are dollars per million tokens of each kind. The service overwrites a caller's.
    prices: list[float] | None = None
    tools: ToolChoice = pydantic.Field(default_factory=ToolChoice)
    policy: Policy = pydantic.Field(default_factory=Policy)
    budgets: Budgets = pydantic.Field(default_factory=Budgets)

    def check_consistent(self) -> None:
        """Raise `InvalidInput` if the parts of a run's first agent and its team do not agree."""
        if len(self.team) > MAX_TEAM:
            raise InvalidInput(f"there are more than {MAX_TEAM} agents")
        if self.check_live and not self.check:
            raise InvalidInput("--check-live needs --check")
        self._check_program_is_alone()
        for agent in (self, *self.team.values()):
            for name in filter(None, (*agent.subagents, *agent.handoffs, agent.reviewer)):
                if name not in self.team:
                    raise InvalidInput(f"the agent {quoted(name)} is not in the run's team")
            self._check_shares_sandbox(agent)
            if set(WEB_TOOLS) & set(agent.tools.builtin) and not self.policy.allow:
                raise InvalidInput(
                    "the web tools reach only allowed hosts: add --allow HOST, "
                    "or --allow '*' for every public one"
                )
            # The names in `approve` can be checked now, unless a sandbox must list the tools.
            if not agent.tools.needs_a_sandbox:
                with_team = agent.replace(team=self.team)
                agent.tools.specs(with_team.loop_tools(may_have_children=True, can_recall=True))

    def _check_program_is_alone(self) -> None:
        """Raise `InvalidInput` if someone else's agent is given what only our own loop can heed."""
        if any(member.program for member in self.team.values()):
            raise InvalidInput("someone else's agent cannot be part of a team")
        if not self.program:
            return
        of_our_loop = {
            "--approve": self.tools.approve,
            "--tools": self.tools.sources or self.tools.builtin != ToolChoice().builtin,
            "--mcp": self.tools.servers,
            "--system": self.system,
            "--effort": self.effort,
            "--context-window": self.context_window,
            "--review": self.review,
            "--remember": self.remember,
        }
        for flag, value in of_our_loop.items():
            if value:
                raise InvalidInput(
                    f"{flag} is for fumehood's own loop, and {self.program.title} would not heed "
                    "it; pass the program's own options after --"
                )

    def _check_shares_sandbox(self, member: "Agent") -> None:
        """Raise `InvalidInput` if a member's policy differs in more than its limits and hosts."""
        for name, value in member.policy.given().items():
            if name not in (*LIMITS, "allow") and value != getattr(self.policy, name):
                key = Policy.fields()[name].key if name in Policy.fields() else name
                raise InvalidInput(
                    f"the agent {member.name} works on the first agent's sandbox, so it cannot "
                    f"have its own {key}; give that to the run"
                )

    def loop_tools(self, may_have_children: bool, can_recall: bool) -> list[Spec]:
        """Return the tools that the run's loop answers: sub-agents, handoffs and `recall`."""
        subagents = self.subagents if may_have_children else ()
        return loop_tools.specs(
            subagents={name: self.team[name].introduction for name in subagents},
            handoffs={name: self.team[name].introduction for name in self.handoffs},
            has_recall=can_recall and bool(self.remember),
        )

    @property
    def introduction(self) -> str:
        """Return what other agents are told of this one: its description, or its role's start."""
        return (self.description or (self.system or "")[:300]).strip()

    def with_changes(self, changes: AgentChanges) -> "Agent":
        """Return the agent with another model, other budgets or more hosts.

        Its team keeps its models, and gets the other settings of the model too.
        """
        settings = changes.part(ModelSettings)
        if settings.model_options:
            both = (*self.model_options, *settings.model_options)
            settings = settings.replace(model_options=_parse_model_options(both, "model_option"))
        for_team = settings.without("model").given()
        return self.replace(
            **settings.given(),
            team={name: member.replace(**for_team) for name, member in self.team.items()},
            policy=self.policy.layered_with(changes.part(Policy)),
            budgets=self.budgets.layered_with(changes.part(Budgets)),
        )
