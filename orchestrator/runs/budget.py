"""Whether a run may ask the model again. What its children spend counts as its own."""

from fumehood.orchestrator.runs.owned_run import OwnedRun, Veto
from fumehood.orchestrator.runs.run_state import Spending


class Budget:
    """`veto` is the budget above: a parent's, or a batch's."""

    def __init__(self, run: OwnedRun, veto: Veto) -> None:
        self._run, self._veto = run, veto
        self._children: dict[str, Spending] = {}  # as each last said

    def objection(self) -> str | None:
        state, budgets = self._run.state, self._run.agent.budgets
        more = Spending()
        for child, spent in list(self._children.items()):
            more += spent - state.counted.get(child, Spending())
        now = state.spent + more
        for flag, used, limit in (
            ("--max-turns", now.turns, budgets.max_turns),
            ("--max-tokens", now.tokens, budgets.max_tokens),
            ("--max-cost", now.cost, budgets.max_cost),
        ):
            if limit and used >= limit:
                return f"The budget ran out: {flag} {limit:.12g}."
        return self._veto(self._run.id, state.total + more)

    def for_child(self, child: str, spent: Spending) -> str | None:
        """The `Veto` of this run's children."""
        self._children[child] = spent
        return self.objection()

    def forget(self, child: str) -> None:
        """Once all that it spent is in the journal."""
        self._children.pop(child, None)
