"""A run's requests to the model, and what is done about each kind of reply."""

import contextlib
import time

from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.exit_codes import FAILED
from fumehood.orchestrator.model import compaction, prices
from fumehood.orchestrator.model.api_errors import TooLong, Unsendable
from fumehood.orchestrator.model.messages_api import ModelClient, OnText, Response, always_thinks
from fumehood.orchestrator.model.usage import only_tokens
from fumehood.orchestrator.runs import model_text, run_metrics
from fumehood.orchestrator.runs.ending import Ending
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.runs.run_state import FINAL_STOPS
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

# A run bears this many bad replies in a row, and ends at this many turns in a row of an outage.
MAX_SETBACKS = 3
# A reply may take up one part in this many of the context window.
_REPLIES_IN_A_WINDOW = 4
# The smallest context window that is guessed, in tokens, if the API does not name its own.
_MIN_GUESSED_WINDOW = 1000
# A reply with one of these stop reasons becomes a turn. Any other is thrown away.
_KEPT_STOPS = (*FINAL_STOPS, "max_tokens", "pause_turn", "compaction")
_TOO_SHORT = (
    "its replies keep hitting the length limit (max_tokens); go on with "
    "`fumehood resume {run} --max-reply {more}`"
)


class TurnTaker:
    """Asks the model for a run's turns, and compacts the conversation when it is full.

    Its methods raise `Ending` when the model cannot go on, and `Stopped` when the run is to stop.
    """

    def __init__(self, run: OwnedRun, model: ModelClient) -> None:
        self._run = run
        self._state = run.state
        self._model = model
        # This many requests in a row have gone badly.
        self._setbacks = 0
        # The last reply spent all of its tokens on thinking.
        self._ran_out_while_thinking = False

    def step(self) -> None:
        """Journal the model's next turn, or compact the conversation if that must come first.

        A reply that is thrown away gives no turn either, so the caller steps again.
        """
        state = self._state
        if state.context > self._window * compaction.THRESHOLD and state.has_reply:
            self._compact(self._window)
            return
        try:
            self._take_turn()
        except TooLong as refusal:
            self._count_setback("the conversation does not fit the model's context window")
            window = refusal.window or max(state.context, _MIN_GUESSED_WINDOW)
            self._compact(min(window, self._window))
        except Unsendable as refusal:  # A fresh conversation sheds whatever the API refused.
            self._count_setback(f"the API keeps refusing the conversation ({refusal})")
            self._compact(self._window, f"The API refused your context ({refusal})")

    @property
    def _window(self) -> int:
        """Return the context window in tokens: the one learned, or the agent's, or the model's."""
        agent = self._run.agent
        return self._state.window or agent.context_window or prices.window(agent.model)

    def _take_turn(self) -> None:
        """Ask the model once, and journal its reply as a turn, or as tokens that were wasted.

        Raises `Unsendable` if the API refuses the conversation.
        """
        state = self._state
        max_tokens = min(self._run.agent.max_reply, self._window // _REPLIES_IN_A_WINDOW)
        request = {
            "system": state.system,
            "tools": [spec.for_model() for spec in state.specs.values()],
            "messages": state.messages,
            "max_tokens": max_tokens,
        }
        reply = self._ask(request, self._ran_out_while_thinking, self._announce_text)
        reason = reply.stop_reason
        is_empty = not reply.content
        self._ran_out_while_thinking = is_empty and reason == "max_tokens"
        too_short = _TOO_SHORT.format(run=self._run.id, more=2 * max_tokens)
        if self._ran_out_while_thinking:
            self._journal_spending(reply.usage, "it ran out of room while thinking")
            self._count_setback(too_short)
            return
        if reason not in _KEPT_STOPS:
            self._discard(reply)
            return
        is_silent = is_empty and reason in FINAL_STOPS and not state.has_half_an_answer
        self._journal_turn(reply, is_silent)
        if is_silent:
            self._count_setback("its replies keep coming back empty")
        elif reason == "max_tokens":
            self._count_setback(too_short)
        else:
            self._setbacks = 0

    def _journal_turn(self, reply: Response, is_silent: bool) -> None:
        """Journal a reply as the next turn, with an id for each of its calls.

        The model is told to go on if its text was cut off, or if it `is_silent`: it gave no answer.
        """
        uses = [block for block in reply.content if block["type"] == "tool_use"]
        number = self._state.turns + 1
        follow_up = None
        if is_silent:
            follow_up = model_text.WAS_EMPTY
        elif reply.stop_reason == "max_tokens" and not uses:
            follow_up = model_text.GO_ON
        turn = events.Turn(
            type="turn",
            content=reply.content,
            stop_reason=reply.stop_reason,
            calls=[self._run.call_id(number, place) for place in range(1, len(uses) + 1)],
            then=follow_up,
            usage=only_tokens(reply.usage),
            cost=self._price_and_meter(reply.usage),
        )
        self._run.write(turn)

    def _discard(self, reply: Response) -> None:
        """Journal the tokens of a reply that cannot be a turn, and act on why it stopped.

        Raises `TooLong` if the context window is full, and `Ending` for a refusal or an unknown
        reason. A reply that broke its schema only counts as a setback.
        """
        reason = reply.stop_reason
        self._journal_spending(reply.usage, reason, reply.stop_details)
        if reason == "model_context_window_exceeded":
            tokens = sum(only_tokens(reply.usage).values())
            self._state.context = max(self._state.context, tokens)
            raise TooLong(None)
        if reason == "refusal":
            raise Ending("failed", _describe_refusal(reply.stop_details), FAILED)
        if reason != "schema_enforcement_failed":
            raise Ending("failed", f"The model stopped for an unknown reason: {reason}.", FAILED)
        self._count_setback("its replies keep breaking their schema (schema_enforcement_failed)")

    def _count_setback(self, why: str) -> None:
        """Count a request that went badly. Raises `Ending` with `why` after too many in a row."""
        self._setbacks += 1
        if self._setbacks > MAX_SETBACKS:
            raise Ending("failed", f"The model cannot go on: {why}.", FAILED)

    def _ask(self, request: Json, is_hurried: bool, show: OnText | None = None) -> Response:
        """Send a request to the agent's model, and return the reply.

        If it `is_hurried`, a model that has levels of effort is asked for the lowest. `show` gets
        the reply's text as it comes.
        """
        agent = self._run.agent
        began = time.monotonic()
        has_effort = agent.effort or always_thinks(agent.model)
        effort = "low" if is_hurried and has_effort else agent.effort
        if effort:
            request = request | {"output_config": {"effort": effort}}
        if agent.model_options:
            request = request | {"extra_body": agent.extra_fields}
        reply = self._model.ask(
            {"model": agent.model, **request}, self._run.stop, self._journal_spending, show
        )
        run_metrics.record_reply_time(agent.model, time.monotonic() - began)
        return reply

    def _announce_text(self, offset: int | None, text: str) -> None:
        """Show followers the reply's text from `offset` on, or with None the model's thinking."""
        with contextlib.suppress(Failure):  # The reply is worth keeping even if Redis is away.
            if offset is None:
                self._run.announce(events.Thinking(type="thinking", text=text))
            else:
                self._run.announce(events.Text(type="text", offset=offset, text=text))

    def _price_and_meter(self, usage: events.Usage) -> float | None:
        """Add tokens to the metrics, and return their cost in dollars, or None if unknown."""
        agent = self._run.agent
        cost = prices.cost(agent.model, usage, agent.prices)
        run_metrics.record_usage(agent.model, only_tokens(usage), cost)
        return cost

    def _journal_spending(self, usage: events.Usage, why: str, details: Json | None = None) -> None:
        """Journal the tokens of a request that gave no turn, with the reply's stop `details`."""
        cost = self._price_and_meter(usage)
        event = events.Spent(type="spent", why=why, usage=only_tokens(usage), cost=cost)
        if details:
            event["stop_details"] = details
        self._run.write(event)

    def _compact(self, window: int, why: str = "Your context was full") -> None:
        """Replace the conversation with a summary for a context of `window` tokens.

        The model is told `why`. Raises `Ending` if even the task alone does not fit.
        """

        def summarise(request: Json) -> Response:
            """Ask the model for a summary, and journal the tokens that it took."""
            reply = self._ask(request, is_hurried=True)
            self._journal_spending(reply.usage, "summary")
            return reply

        state = self._state
        too_long = Ending("failed", "The task does not fit the model's context window.", FAILED)
        if not state.turns:
            raise too_long
        try:
            text = compaction.summary_message(
                state.messages, state.requests, window, why, summarise
            )
        except Unsendable:
            raise too_long from None
        self._run.write(events.Compact(type="compact", text=text, window=window))


def _describe_refusal(details: Json) -> str:
    """Return what the user is told of the model's refusal, from the reply's stop details."""
    category = one_line(f": {details.get('category') or ''}", 80).removesuffix(":")
    sentences = [f"The model refused to go on (refusal{category})."]
    if explanation := details.get("explanation"):
        sentences.append(one_line(str(explanation), 600))
    sentences.append("Reword the task, `fumehood fork` an earlier turn, or try another --model.")
    return " ".join(sentences)
