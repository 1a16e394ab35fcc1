"""What tokens cost: from FUMEHOOD_PRICES, or from the genai-prices library."""

import functools
from typing import Any

from fumehood.sandbox.config import settings
from fumehood.sandbox.config.options import number
from fumehood.tools.result import InvalidInput, Json

KINDS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def from_settings() -> list[float] | None:
    if not (text := settings.get("FUMEHOOD_PRICES")):
        return None
    prices = [number(0, 10**6)(part, "each of FUMEHOOD_PRICES") for part in text.split(",")]
    if len(prices) not in (2, 4):
        raise InvalidInput(
            "FUMEHOOD_PRICES must be input,output or input,output,cache read,cache write"
        )
    # The API's usual multipliers for reading and writing the cache.
    return prices if len(prices) == 4 else [*prices, prices[0] * 0.1, prices[0] * 1.25]


def _look_up(model: str, usage: Json) -> Any:
    import genai_prices

    plain, output, read, written = (usage.get(kind, 0) for kind in KINDS)
    counted = genai_prices.Usage(
        input_tokens=plain + read + written,  # the library's input includes the cache's share
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )
    try:
        seller = "aws" if "anthropic." in model else "anthropic"  # as Bedrock names its models
        return genai_prices.calc_price(counted, model, provider_id=seller)
    except LookupError:
        return None


def cost(model: str, usage: Json, prices: list[float] | None) -> float | None:
    if prices:
        return float(sum(usage.get(k, 0) * p for k, p in zip(KINDS, prices, strict=True)) / 1e6)
    return float(found.total_price) if (found := _look_up(model, usage)) else None


@functools.cache
def window(model: str) -> int:
    """A model's context window, or a usual one if it is not known."""
    return int(((found := _look_up(model, {})) and found.model.context_window) or 200_000)


def dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:,.4f}" if cost < 1 else f"${cost:,.2f}"
