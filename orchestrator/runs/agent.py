"""An agent: its prompt, model, tools, policy and budgets, from a TOML file and from options."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fumehood.orchestrator.model import prices
from fumehood.orchestrator.runs import toolbox
from fumehood.orchestrator.runs.toolbox import ToolChoice
from fumehood.sandbox import options, policy, settings, userfiles
from fumehood.sandbox.options import Option, duration, number, option, quoted, switch, text
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import WEB_TOOLS
from fumehood.tools.text import one_line

_SHIPPED = Path(__file__).parent


def _dollars(value: Any, name: str) -> float:
    amount = value.removeprefix("$") if isinstance(value, str) else value
    return float(number(0.000001, 10**6)(amount, name))


def _model(value: Any, name: str) -> str:
    return text(value, name).strip()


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
    context_window: int = option(
        number(1000, 10**8, whole=True), 200_000, "TOKENS", "Compact at 75% of this."
    )
    max_reply: int = option(number(1, 10**6, whole=True), 32_000, "TOKENS", "Of one model turn.")
    no_instructions: bool = option(
        switch, False, "", "Do not give the model the project's AGENTS.md or CLAUDE.md."
    )
    prices: list[float] | None = None  # from settings; otherwise the library's
    tools: ToolChoice = field(default_factory=ToolChoice)
    policy: Json = field(default_factory=dict)
    budgets: Budgets = field(default_factory=Budgets)

    @classmethod
    def parse(cls, given: Json, defaults: Json | None = None) -> "Agent":
        """Options win over the file named by `agent`, and that over `defaults`. Lists add up.

        Raises `InvalidInput`, which names the file if the fault is there.
        """
        given, merged = dict(given), defaults or {}
        if (file := given.pop("agent", None)) is not None:
            merged = options.layered(_FILE_OPTIONS, merged, _read(_file(file, "agent")))
        merged = options.layered(_FILE_OPTIONS, merged, given)
        merged["model"] = merged.get("model") or settings.get("FUMEHOOD_MODEL")
        agent = cls(
            **options.parse(_OWN, options.pick(_OWN, merged)),
            prices=prices.from_settings(),
            tools=ToolChoice.parse(options.pick(toolbox.OPTIONS, merged)),
            policy=policy.parse_policy(options.pick(policy.OPTIONS, merged)),
            budgets=Budgets(**options.parse(_BUDGETS, options.pick(_BUDGETS, merged))),
        )
        if set(WEB_TOOLS) & set(agent.tools.builtin) and not agent.policy.get("allow"):
            raise InvalidInput(
                "the web tools reach only allowed hosts: add --allow HOST, "
                "or --allow '*' for every public one"
            )
        if not agent.tools.sources:
            agent.tools.specs()  # checks `approve` now, where no sandbox is needed for that
        agent.check_cap(agent.budgets.max_cost)
        return agent

    def changed(self, given: Json) -> "Agent":
        """With other values for the keys of `CHANGEABLE`. Raises `InvalidInput`."""
        chosen = options.parse(CHANGEABLE, given)
        model = chosen.pop("model", self.model)
        wider = options.layered(policy.OPTIONS, self.policy, {"allow": chosen.pop("allow", None)})
        agent = replace(self, model=model, policy=wider, budgets=replace(self.budgets, **chosen))
        agent.check_cap(agent.budgets.max_cost)
        return agent

    def check_cap(self, cap: float | None) -> None:
        """Raises `InvalidInput` if there is a cap on cost, and the model's price is unknown."""
        if cap and prices.cost(self.model, {}, self.prices) is None:
            raise InvalidInput(
                f"the price of {self.model} is not known, so --max-cost cannot be kept; set "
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
CHANGEABLE = {"model": _OWN["model"], **_BUDGETS, "allow": policy.OPTIONS["allow"]}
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
    return keys


def _read(name: str) -> Json:
    shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
    path = shipped.get(name.lower()) or Path(os.path.expanduser(name))
    if not os.path.exists(path):
        raise InvalidInput(
            f"the agent {one_line(name, 300)} is neither a file nor one of: {', '.join(shipped)}"
        )
    table = userfiles.read_toml(path, "policy", "budgets")
    with userfiles.naming(path):
        return relative_to(path.parent, options.named(_FILE_OPTIONS, table))
