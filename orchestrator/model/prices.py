"""What a request costs: from FUMEHOOD_PRICES, or from the genai-prices library."""

import functools
import re
from typing import Any

from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api.events import TOKEN_KINDS
from fumehood.orchestrator.model.usage import HOUR_CACHE_WRITES, WEB_SEARCHES
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.values import number
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

# These are the API's usual prices for reading and writing the cache, as multiples of the input's.
_CACHE_READ_FACTOR = 0.1
_CACHE_WRITE_FACTOR = 1.25
_HOUR_CACHE_WRITE_FACTOR = 2
# Anthropic and OpenAI both ask this for a search. It is used where no price of a search is listed.
_USUAL_DOLLARS_A_SEARCH = 0.01
_USUAL_WINDOW = 200_000
_OF_OPENAI = re.compile(r"gpt-(?!oss)|codex-|o\d")
# With any other value than these, such a field of a request may cost more than the listed price.
_USUAL_TERMS = {
    "speed": ("standard",),
    "service_tier": ("auto", "default", "flex", "standard_only"),
    "inference_geo": ("global",),
}


def from_settings() -> list[float] | None:
    """Return the prices in FUMEHOOD_PRICES, or None if that is not set. Raises `InvalidInput`.

    They are dollars per million tokens of input, output, cache reads and cache writes.
    """
    text = settings.get("FUMEHOOD_PRICES")
    if not text:
        return None
    prices = [number(0, 10**6)(part, "each of FUMEHOOD_PRICES") for part in text.split(",")]
    if len(prices) not in (2, 4):
        raise InvalidInput(
            "FUMEHOOD_PRICES must be input,output or input,output,cache read,cache write"
        )
    if len(prices) == 2:
        input_price = prices[0]
        prices += [input_price * _CACHE_READ_FACTOR, input_price * _CACHE_WRITE_FACTOR]
    return prices


def check_priced(model: str, fields: Json, prices: list[float] | None, cap: str) -> None:
    """Raise `InvalidInput` if the cost of a model, or of a request's `fields`, is not known.

    `cap` names the limit that could then not be kept. An empty `model` is not checked.
    """
    if model and cost(model, {}, prices) is None:
        raise InvalidInput(
            f"the price of {one_line(model, 200)} is not known, so {cap} cannot be kept; set "
            "FUMEHOOD_PRICES to its dollars per million tokens, as input,output"
        )
    for name, usual in _USUAL_TERMS.items():
        if fields.get(name) not in (None, *usual):
            raise InvalidInput(f"the price of this {name} is not known, so {cap} cannot be kept")


def with_own_prices(agent: Agent) -> Agent:
    """Return an agent and its team with this process's prices, in place of any that they had."""
    prices = from_settings()
    members = {name: member.replace(prices=prices) for name, member in agent.team.items()}
    return agent.replace(prices=prices, team=members)


def _hour_cache_writes(usage: Json) -> int:
    """Return how many of the tokens that were written to the cache are kept for an hour."""
    return int(min(usage.get(HOUR_CACHE_WRITES, 0), usage.get("cache_creation_input_tokens", 0)))


def _look_up(model: str, usage: Json) -> Any:
    """Return what genai-prices calculates for a model's `usage`, or None for an unknown model."""
    import genai_prices

    plain, output, read, written = (usage.get(kind, 0) for kind in TOKEN_KINDS)
    counted = genai_prices.Usage(
        input_tokens=plain + read + written,  # The library's input includes the cache's share.
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=_hour_cache_writes(usage),
        web_searches=usage.get(WEB_SEARCHES, 0),
    )
    if model.startswith("arn:"):  # Bedrock's id of the model or of its profile comes last.
        model = model.rpartition("/")[2]
    # Only Bedrock has "anthropic." in the names of its models.
    seller = "aws" if "anthropic." in model else "anthropic"
    if _OF_OPENAI.match(model):
        seller = "openai"
    try:
        return genai_prices.calc_price(counted, model, provider_id=seller)
    except LookupError:
        return None


def cost(model: str, usage: Json, prices: list[float] | None) -> float | None:
    """Return what a request's `usage` costs in dollars, or None if the price is not known.

    `prices` are dollars per million tokens of each kind. Without them, the model's are looked up.
    """
    usual_for_searches: float = usage.get(WEB_SEARCHES, 0) * _USUAL_DOLLARS_A_SEARCH
    if prices:
        counts = [usage.get(kind, 0) for kind in TOKEN_KINDS]
        millionths = sum(count * price for count, price in zip(counts, prices, strict=True))
        *_, write_price = prices
        hour_price = write_price * _HOUR_CACHE_WRITE_FACTOR / _CACHE_WRITE_FACTOR
        millionths += _hour_cache_writes(usage) * (hour_price - write_price)
        return float(millionths / 1e6 + usual_for_searches)
    found = _look_up(model, usage)
    if not found:
        return None
    if found.model_price.web_searches_kcount is None:
        return float(found.total_price) + usual_for_searches
    return float(found.total_price)


@functools.cache
def window(model: str) -> int:
    """Return a model's context window in tokens, or a usual one if it is not known."""
    found = _look_up(model, {})
    if found and found.model.context_window:
        return int(found.model.context_window)
    return _USUAL_WINDOW
