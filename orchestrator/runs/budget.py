"""Whether a run may ask the model again. What its children spend counts as its own."""

from collections.abc import Callable
from typing import NamedTuple

from fumehood.orchestrator.api.events import BudgetKind
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.spending import Spending


class SpentBudget(NamedTuple):
    """A budget that has run out, and the sentence that says so."""

    kind: BudgetKind
    reason: str


# A veto takes a run's id and all that the run has spent. It returns a budget above the run's own
# that has run out, or None.
Veto = Callable[[str, Spending], SpentBudget | None]


class Budget:
    """A run's own budgets. `veto` stands for the budget above: a parent's, or a shared one."""

    def __init__(self, run: OwnedRun, veto: Veto) -> None:
        self._run = run
        self._veto = veto
        # This is what each running child last said that it had spent, by the child's id.
        self._children: dict[str, Spending] = {}

    def find_spent(self) -> SpentBudget | None:
        """Return a budget that has run out, or None if the run may take another turn."""
        state = self._run.state
        budgets = self._run.agent.budgets
        not_yet_journaled = Spending()
        for child, spent in list(self._children.items()):
            not_yet_journaled += spent - state.counted.get(child, Spending())
        now = state.spent + not_yet_journaled
        for flag, used, limit in (
            ("--max-turns", now.turns, budgets.max_turns),
            ("--max-tokens", now.tokens, budgets.max_tokens),
            ("--max-cost", now.cost, budgets.max_cost),
        ):
            if limit and used >= limit:
                return SpentBudget("own", f"The budget ran out: {flag} {limit:.12g}.")
        return self._veto(self._run.id, state.total + not_yet_journaled)

    def veto_for_child(self, child: str, spent: Spending) -> SpentBudget | None:
        """Count what a child has spent, and return a budget of this run's that has run out."""
        self._children[child] = spent
        return self.find_spent()

    def forget_child(self, child: str) -> None:
        """Stop counting a child by itself, since all that it spent is now in the journal."""
        self._children.pop(child, None)
