"""An agent: its prompt, model, tools, policy and budgets, from a TOML file and from options."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fumehood.orchestrator.agents import loop_tools, mcp_file, toolbox
from fumehood.orchestrator.agents.toolbox import ToolChoice
from fumehood.orchestrator.model import prices
from fumehood.sandbox.config import options, settings, userfiles
from fumehood.sandbox.config.options import (
    Option,
    duration,
    number,
    option,
    quoted,
    strings,
    switch,
    text,
)
from fumehood.sandbox.contract import policy
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import WEB_TOOLS, Spec
from fumehood.tools.text import one_line

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MAX_TEAM = 32


def _dollars(value: Any, name: str) -> float:
    amount = value.removeprefix("$") if isinstance(value, str) else value
    return float(number(0.000001, 10**6)(amount, name))


def _model(value: Any, name: str) -> str:
    return text(value, name).strip()


def _effort(value: Any, name: str) -> str:
    if (level := text(value, name).strip().lower()) not in _EFFORTS:
        raise InvalidInput(f"{name} must be one of {', '.join(_EFFORTS)}, not {quoted(value)}")
    return level


def _file(value: Any, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InvalidInput(f"{name} must be a name or a file's path, not {quoted(value)}")
    return str(value)


@dataclass(frozen=True)
class Budgets:
    """What a run may use before it stops."""

    max_turns: int = option(number(1, 10**6, whole=True), 500, "N", "Replies of the model.")
    max_tokens: int | None = option(
        number(1, 10**12, whole=True), None, "N", "All tokens of the run, cached ones too."
    )
    max_time: float | None = option(duration, None, "TIME", "Such as 90s, 30m or 2h.")
    max_cost: float | None = option(
        _dollars, None, "DOLLARS", "Refused if the model's price is not known."
    )


@dataclass(frozen=True)
class Agent:
    """All that decides how a run behaves. It is stored with the run."""

    model: str = option(_model, "claude-sonnet-5-6", "NAME", "The model to ask.")
    system: str | None = option(text, None, "TEXT", "The agent's role, in place of the default.")
    remember: str | None = option(
        text, None, "NAME", "Share summaries with other runs of this name."
    )
    check: str | None = option(
        text, None, "COMMAND", "Run after the model ends, for up to 30 min; sets the exit code."
    )
    review: bool = option(switch, False, "", "Have a second agent check the change at the end.")
    reviewer: str | None = option(_file, None, "FILE", "That agent's file. It turns --review on.")
    review_rounds: int = option(number(1, 20, whole=True), 3, "N", "Reviews before the run fails.")
    subagents: Iterable[str] = option(strings, (), "FILE", "An agent that the model can call.")
    handoffs: Iterable[str] = option(strings, (), "FILE", "An agent that it can pass the run to.")
    description: str | None = option(
        text, None, "TEXT", "What other agents are told of this one.", in_file_only=True
    )
    effort: str | None = option(
        _effort, None, "LEVEL", f"{', '.join(_EFFORTS)}.", shown="the model's own"
    )
    context_window: int | None = option(
        number(1000, 10**8, whole=True),
        None,
        "TOKENS",
        "Compact at 75% of this.",
        shown="the model's own, or 200,000 if that is not known",
    )
    max_reply: int = option(
        number(1, 10**6, whole=True), 32_000, "TOKENS", "Of one model turn, thinking included."
    )
    no_instructions: bool = option(
        switch, False, "", "Do not give the model the project's AGENTS.md or CLAUDE.md."
    )
    name: str = ""  # of its file
    team: dict[str, Json] = field(default_factory=dict)  # every agent that it may come to use
    prices: list[float] | None = None  # from settings; otherwise the library's
    tools: ToolChoice = field(default_factory=ToolChoice)
    policy: Json = field(default_factory=dict)
    budgets: Budgets = field(default_factory=Budgets)

    @classmethod
    def parse(cls, given: Json, defaults: Json | None = None) -> "Agent":
        """Options win over the file named by `agent`, and that over `defaults`. Lists add up.

        Raises `InvalidInput`, which names the file if the fault is there.
        """
        root = cls._alone(given, defaults)
        root = replace(root, model=root.model or settings.get("FUMEHOOD_MODEL") or cls.model)
        root = root._with_team(given.get("agent"))
        for agent in (root, *map(cls.from_json, root.team.values())):
            if set(WEB_TOOLS) & set(agent.tools.builtin) and not root.policy.get("allow"):
                raise InvalidInput(
                    "the web tools reach only allowed hosts: add --allow HOST, "
                    "or --allow '*' for every public one"
                )
            if not agent.tools.needs_a_sandbox:  # then `approve` can be checked now
                agent.tools.specs(replace(agent, team=root.team).own_tools(True, True))
        root.check_cap(root.budgets.max_cost)
        return root

    @classmethod
    def _alone(cls, given: Json, defaults: Json | None = None) -> "Agent":
        """It has no model unless one is named, and it names other agents by their files."""
        given, merged, name = dict(given), defaults or {}, ""
        if (file := given.pop("agent", None)) is not None:
            name = _name(path := _path(_file(file, "agent")))
            keys = _read(path)
            no_hosts = {"allow": ()} if keys.get("allow") == () else {}  # not those of its parent
            merged = no_hosts | options.layered(_FILE_OPTIONS, merged, keys)
        merged = options.layered(_FILE_OPTIONS, merged, given)
        own = {"model": "", **options.parse(_OWN, options.pick(_OWN, merged))}
        own["review"] = own.get("review") or "reviewer" in own
        return cls(
            **own,
            name=name,
            prices=prices.from_settings(),
            tools=ToolChoice.parse(options.pick(toolbox.OPTIONS, merged)),
            policy=policy.parse_policy(options.pick(policy.OPTIONS, merged)),
            budgets=Budgets(**options.parse(_BUDGETS, options.pick(_BUDGETS, merged))),
        )

    def _with_team(self, own_file: Any) -> "Agent":
        """Files may name one another in a circle, so each is read once, and then goes by name."""
        paths = {self.name: _path(str(own_file)).resolve()} if own_file else {}
        team: dict[str, Json] = {}

        def enlist(file: str) -> str:
            is_new = (name := _name(path := _path(file))) not in paths
            if paths.setdefault(name, path.resolve()) != path.resolve():
                raise InvalidInput(f"two agents are called {name}: {paths[name]} and {path}")
            if len(paths) > _MAX_TEAM:
                raise InvalidInput(f"there are more than {_MAX_TEAM} agents")
            if is_new:
                member = self._alone({"agent": path})
                for key in member.policy.keys() - {*policy.LIMITS, "allow"}:
                    if member.policy[key] != self.policy.get(key, policy.OPTIONS[key].default):
                        raise InvalidInput(
                            f"{path}: it works on the first agent's sandbox, so it cannot have its "
                            f"own {policy.OPTIONS[key].alias or key}; give that to the run"
                        )
                team[name] = by_name(member).to_json()
            return name

        def by_name(agent: Agent) -> Agent:
            return replace(
                agent,
                subagents=list(dict.fromkeys(map(enlist, agent.subagents))),
                handoffs=list(dict.fromkeys(map(enlist, agent.handoffs))),
                reviewer=agent.reviewer and enlist(agent.reviewer),
            )

        root = by_name(self)
        if root.name and (root.subagents or root.handoffs or root.reviewer):
            team[root.name] = replace(root, model="", check=None, review=False).to_json()
        return replace(root, team=team)

    def own_tools(self, has_children: bool, recalls: bool) -> list[Spec]:
        """Those that the loop answers itself."""
        subagents, handoffs = list(self.subagents) * has_children, list(self.handoffs)
        return loop_tools.specs(self.team, subagents, handoffs, recalls and bool(self.remember))

    def changed(self, given: Json) -> "Agent":
        """With other values for the keys of `CHANGEABLE`. Raises `InvalidInput`."""
        chosen = options.parse(CHANGEABLE, given)
        own = {name: chosen.pop(name) for name in list(chosen) if name in _OWN}
        for_all = {name: value for name, value in own.items() if name != "model"}
        own["team"] = {name: member | for_all for name, member in self.team.items()}
        wider = options.layered(policy.OPTIONS, self.policy, {"allow": chosen.pop("allow", None)})
        agent = replace(self, **own, policy=wider, budgets=replace(self.budgets, **chosen))
        agent.check_cap(agent.budgets.max_cost)
        return agent

    def check_cap(self, cap: float | None) -> None:
        """Raises `InvalidInput` if there is a cap on cost, and the model's price is unknown."""
        for model in filter(None, (self.model, *(other["model"] for other in self.team.values()))):
            if cap and prices.cost(model, {}, self.prices) is None:
                raise InvalidInput(
                    f"the price of {model} is not known, so --max-cost cannot be kept; set "
                    "FUMEHOOD_PRICES to its dollars per million tokens, as input,output"
                )

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Json) -> "Agent":
        parts: Json = {
            "tools": ToolChoice(**stored["tools"]),
            "budgets": Budgets(**stored["budgets"]),
        }
        return cls(**stored | parts)


_OWN, _BUDGETS = options.declared(Agent), options.declared(Budgets)
_FILE_OPTIONS = {**_OWN, **_BUDGETS, **toolbox.OPTIONS, **policy.OPTIONS}
# When a run is resumed or forked
CHANGEABLE = {
    **{name: _OWN[name] for name in ("model", "effort", "max_reply")},
    **_BUDGETS,
    "allow": policy.OPTIONS["allow"],
}
OPTIONS = {
    "agent": Option(_file, None, "NAME|FILE", "`research`, or an agent's TOML file."),
    **_FILE_OPTIONS,
}


def relative_to(folder: Path, keys: Json) -> Json:
    """The keys of a file in `folder`, checked, and with their paths made to start there."""
    keys = options.parse(OPTIONS, policy.relative_to(folder, keys))
    if "tools" in keys:
        keys["tools"] = [str(folder / w) if toolbox.is_file(w) else w for w in keys["tools"]]
    if keys.get("agent", "").lower().endswith(".toml"):
        keys["agent"] = str(folder / keys["agent"])

    def found(file: Any) -> Any:
        is_named = isinstance(file, dict) or file.lower() in _shipped()
        return file if is_named else str(folder / os.path.expanduser(file))

    for name in keys.keys() & {"subagents", "handoffs", "mcp", "reviewer"}:
        keys[name] = found(keys[name]) if name == "reviewer" else list(map(found, keys[name]))
    return keys


def _path(name: str) -> Path:
    shipped = _shipped()
    path = shipped.get(name.lower()) or Path(os.path.expanduser(name))
    if not os.path.exists(path):
        raise InvalidInput(
            f"the agent {one_line(name, 300)} is neither a file nor one of: {', '.join(shipped)}"
        )
    return path


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in Path(__file__).parent.glob("*.toml")}


def _name(path: Path) -> str:
    return mcp_file.plain_name(path.stem)[:50]


def _read(path: Path) -> Json:
    table = userfiles.read_toml(path, "policy", "budgets")
    with userfiles.naming(path):
        return relative_to(path.parent, options.named(_FILE_OPTIONS, table))
