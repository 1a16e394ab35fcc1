"""A run's requests to the model, and what is done about each kind of reply."""

import contextlib
import time

from fumehood.orchestrator.api import events
from fumehood.orchestrator.model import compaction, prices
from fumehood.orchestrator.model.api_errors import TooLong, Unsendable
from fumehood.orchestrator.model.messages_api import Model, OnText, Response, always_thinks
from fumehood.orchestrator.runs import model_text, run_metrics
from fumehood.orchestrator.runs.ending import Ending
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import FINAL_STOPS
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

PATIENCE = 3  # with anything that should not keep happening
_KEPT_STOPS = (*FINAL_STOPS, "max_tokens", "pause_turn", "compaction")
_TOO_SHORT = (
    "its replies keep hitting the length limit (max_tokens); go on with "
    "`fumehood resume {run} --max-reply {more}`"
)


class Asker:
    """Raises `Ending` when the model cannot go on, and `Stopped` when the run is to stop."""

    def __init__(self, run: OwnedRun, model: Model) -> None:
        self._run, self._state, self._model = run, run.state, model
        self._setbacks = 0
        self._has_overthought = False  # the last reply spent all its room on thinking

    def step(self) -> None:
        """Journal the model's next turn, or else clear the way for that."""
        state = self._state
        has_history = any(message["role"] == "assistant" for message in state.messages)
        if state.context > self._window * compaction.THRESHOLD and has_history:
            self._compact(self._window)
            return
        try:
            self._take_turn()
        except TooLong as refusal:
            self._setback("the conversation does not fit the model's context window")
            self._compact(min(refusal.window or max(state.context, 1000), self._window))
        except Unsendable as refusal:  # a fresh conversation sheds it
            self._setback(f"the API keeps refusing the conversation ({refusal})")
            self._compact(self._window, f"The API refused your context ({refusal})")

    @property
    def _window(self) -> int:
        agent = self._run.agent
        return self._state.window or agent.context_window or prices.window(agent.model)

    def _take_turn(self) -> None:
        state, agent = self._state, self._run.agent
        room = min(agent.max_reply, self._window // 4)
        request = {
            "system": state.system,
            "tools": [spec.for_model() for spec in state.specs.values()],
            "messages": state.messages,
            "max_tokens": room,
        }
        reply = self._ask(request, self._has_overthought, self._show)
        reason, is_empty = reply.stop_reason, not reply.content
        self._has_overthought = is_empty and reason == "max_tokens"
        too_short = _TOO_SHORT.format(run=self._run.id, more=2 * room)
        if self._has_overthought:
            self._spend(reply.usage, "it ran out of room while thinking")
            self._setback(too_short)
            return
        if reason not in _KEPT_STOPS:
            self._discard(reply)
            return
        uses = sum(block["type"] == "tool_use" for block in reply.content)
        is_silent = is_empty and reason in FINAL_STOPS and not state.has_half_an_answer
        then = model_text.GO_ON if reason == "max_tokens" and not uses else None
        turn = events.Turn(
            type="turn",
            content=reply.content,
            stop_reason=reason,
            calls=[self._run.call_id(state.turns + 1, place) for place in range(1, uses + 1)],
            then=model_text.WAS_EMPTY if is_silent else then,
            usage=reply.usage,
            cost=self._priced(reply.usage),
        )
        self._run.write(turn)
        if reason == "max_tokens" or is_silent:
            self._setback("its replies keep coming back empty" if is_silent else too_short)
        else:
            self._setbacks = 0

    def _discard(self, reply: Response) -> None:
        reason, details = reply.stop_reason, reply.stop_details
        self._spend(reply.usage, reason, details)
        if reason == "model_context_window_exceeded":
            self._state.context = max(self._state.context, sum(reply.usage.values()))
            raise TooLong(None)
        if reason == "refusal":
            category = one_line(f": {details.get('category') or ''}", 80).removesuffix(":")
            raise Ending(
                "failed",
                f"The model refused to go on (refusal{category}). "
                + one_line(f"{details.get('explanation') or ''} ", 600).rstrip()
                + " " * bool(details.get("explanation"))
                + "Reword the task, `fumehood fork` an earlier turn, or try another --model.",
                1,
            )
        if reason != "schema_enforcement_failed":
            raise Ending("failed", f"The model stopped for an unknown reason: {reason}.", 1)
        self._setback("its replies keep breaking their schema (schema_enforcement_failed)")

    def _setback(self, why: str) -> None:
        self._setbacks += 1
        if self._setbacks > PATIENCE:
            raise Ending("failed", f"The model cannot go on: {why}.", 1)

    def _ask(self, request: Json, is_hurried: bool, show: OnText | None = None) -> Response:
        agent, began = self._run.agent, time.monotonic()
        has_effort = agent.effort or always_thinks(agent.model)
        if effort := "low" if is_hurried and has_effort else agent.effort:
            request = request | {"output_config": {"effort": effort}}
        reply = self._model.ask(
            {"model": agent.model, **request}, self._run.stop, self._spend, show
        )
        run_metrics.answered(agent.model, time.monotonic() - began)
        return reply

    def _show(self, offset: int | None, text: str) -> None:
        with contextlib.suppress(Failure):  # Redis is away, and the reply is worth keeping
            if offset is None:
                self._run.announce(events.Thinking(type="thinking", text=text))
            else:
                self._run.announce(events.Text(type="text", offset=offset, text=text))

    def _priced(self, usage: events.Usage) -> float | None:
        agent = self._run.agent
        run_metrics.spent(agent.model, usage, cost := prices.cost(agent.model, usage, agent.prices))
        return cost

    def _spend(self, usage: events.Usage, why: str, details: Json | None = None) -> None:
        event = events.Spent(type="spent", why=why, usage=usage, cost=self._priced(usage))
        if details:
            event["stop_details"] = details
        self._run.write(event)

    def _compact(self, window: int, why: str = "Your context was full") -> None:
        def summarise(request: Json) -> Response:
            reply = self._ask(request, is_hurried=True)
            self._spend(reply.usage, "summary")
            return reply

        too_long = Ending("failed", "The task does not fit the model's context window.", 1)
        if not (state := self._state).turns:
            raise too_long
        try:
            text = compaction.opening(state.messages, state.requests, window, why, summarise)
        except Unsendable:
            raise too_long from None
        self._run.write(events.Compact(type="compact", text=text, window=window))
