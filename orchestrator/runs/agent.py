"""An agent: its prompt, model, tools, policy and budgets, from a TOML file and from options."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from fumehood.orchestrator import toolbox
from fumehood.orchestrator.runs import prices
from fumehood.orchestrator.toolbox import ToolChoice
from fumehood.sandbox import policy, settings
from fumehood.sandbox.policy import parse_list, parse_number, parse_policy
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import WEB_TOOLS

DEFAULT_MODEL = "claude-sonnet-5-6"
_SHIPPED = Path(__file__).parent
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Budgets:
    max_turns: int = 500
    max_tokens: int | None = None
    max_time: float | None = None
    max_cost: float | None = None

    def changed(self, given: Json) -> "Budgets":
        parsers: dict[str, Any] = {
            "max_turns": lambda value: parse_number(value, "max_turns", 1, 10**6, True),
            "max_tokens": lambda value: parse_number(value, "max_tokens", 1, 10**12, True),
            "max_time": _duration,
            "max_cost": parse_cost,
        }
        settings.refuse_unknown(given, list(parsers))
        return Budgets(**vars(self) | {k: parsers[k](v) for k, v in given.items() if v is not None})


def parse_cost(value: Any) -> float:
    return float(parse_number(str(value).removeprefix("$"), "max_cost", 0.000001, 10**6))


def _duration(value: Any) -> float:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", str(value).strip().lower())
    if not parts or not float(parts[1]):
        raise InvalidInput(f"max_time must be a duration such as 90s, 30m or 2h, not {value!r}")
    return float(parts[1]) * _SECONDS[parts[2]]


BUDGET_KEYS = [budget.name for budget in fields(Budgets)]
_TEXT_KEYS = ["system", "model", "remember", "check"]
KEYS = [*_TEXT_KEYS, "context_window", "max_reply", *toolbox.KEYS, *policy.KEYS, *BUDGET_KEYS]


@dataclass(frozen=True)
class Agent:
    model: str
    system: str | None = None
    remember: str | None = None
    check: str | None = None
    context_window: int = 200_000
    max_reply: int = 32_000
    prices: list[float] | None = None  # from settings; otherwise the library's
    tools: ToolChoice = field(default_factory=ToolChoice)
    policy: Json = field(default_factory=dict)
    budgets: Budgets = field(default_factory=Budgets)

    @classmethod
    def parse(cls, options: Json, defaults: Json | None = None) -> "Agent":
        """Options win over the file named by `agent`, and that over `defaults`. Lists add up."""
        options, given = dict(options), dict(defaults or {})
        file = options.pop("agent", None)
        for layer in (_read(file) if file else {}, options):
            settings.refuse_unknown(layer, KEYS)
            given = policy.layered(given, layer)
        for key in _TEXT_KEYS:
            if not isinstance(given.get(key, ""), str):
                raise InvalidInput(f"{key} must be a string")
        model = (given.get("model") or settings.get("FUMEHOOD_MODEL") or DEFAULT_MODEL).strip()
        window = given.get("context_window", cls.context_window)
        agent = cls(
            model,
            system=given.get("system"),
            remember=given.get("remember"),
            check=given.get("check"),
            context_window=parse_number(window, "context_window", 1000, 10**8, True),
            max_reply=parse_number(
                given.get("max_reply", cls.max_reply), "max_reply", 1, 10**6, True
            ),
            prices=prices.from_settings(),
            tools=ToolChoice.parse(given),
            policy=parse_policy({key: given[key] for key in policy.KEYS if key in given}),
            budgets=Budgets().changed({key: given[key] for key in BUDGET_KEYS if key in given}),
        )
        if set(WEB_TOOLS) & set(agent.tools.builtin) and not agent.policy.get("allow"):
            raise InvalidInput(
                "the web tools reach only allowed hosts: add --allow HOST, "
                "or --allow '*' for every public one"
            )
        if not agent.tools.sources:
            agent.tools.specs([])  # checks `approve` now, where no sandbox is needed for that
        agent.check_cap(agent.budgets.max_cost)
        return agent

    def check_cap(self, cap: float | None) -> None:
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


def _read(name: str | Path) -> Json:
    shipped = {path.stem: path for path in _SHIPPED.glob("*.toml")}
    path = shipped.get(str(name).lower()) or Path(name).expanduser()
    if not path.exists():
        raise InvalidInput(f"the agent {name} is neither a file nor one of: {', '.join(shipped)}")
    table = settings.read_toml(path)
    try:
        for section in ("policy", "budgets"):
            if isinstance(table.get(section), dict):
                table |= settings.normal_keys(table.pop(section))
        settings.refuse_unknown(table, KEYS)
        if "tools" in table:
            words = parse_list(table["tools"], "tools")
            table["tools"] = [
                str(path.parent / w) if w.lower().endswith(".py") else w for w in words
            ]
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    return table
