"""The turns, tokens, dollars and seconds that a run has used."""

from dataclasses import dataclass


@dataclass
class Spending:
    """What counts against the budgets. Waits for approval or for an owner are not time."""

    turns: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0

    def __add__(self, other: "Spending") -> "Spending":
        """Add the turns, tokens and cost. Our seconds stay, as the other's passed beside them."""
        return Spending(
            turns=self.turns + other.turns,
            tokens=self.tokens + other.tokens,
            cost=self.cost + other.cost,
            seconds=self.seconds,
        )

    def __sub__(self, other: "Spending") -> "Spending":
        """Subtract the other's turns, tokens and cost. Our seconds stay."""
        return self + Spending(-other.turns, -other.tokens, -other.cost)
