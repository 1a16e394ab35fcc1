"""The model loop: ask, journal, run the calls, and again. It can be picked up after any event."""

import contextlib
import logging

from fumehood.orchestrator import events
from fumehood.orchestrator.backend.calls import Deposed
from fumehood.orchestrator.model import compaction, prices
from fumehood.orchestrator.model.api import Model, OnText, Response, Stopped, TooLong, Unsendable
from fumehood.orchestrator.project import intake
from fumehood.orchestrator.runs import memory, prompt, toolbox
from fumehood.orchestrator.runs.ending import Ending, end, stopped
from fumehood.orchestrator.runs.owned import OwnedRun, Veto
from fumehood.orchestrator.runs.state import FINAL_STOPS
from fumehood.orchestrator.runs.turn import Paused, TurnCalls
from fumehood.sandbox import protocol
from fumehood.sandbox.policy import Policy, parse_policy
from fumehood.sandbox.protocol import Call
from fumehood.tools.result import Failure, InvalidInput, Json, Result

_PATIENCE = 3  # with anything that should not keep happening
_KEPT_STOPS = (*FINAL_STOPS, "max_tokens", "pause_turn", "compaction")
_CHECK_SECONDS = 1800
log = logging.getLogger("fumehood")


class Loop:
    """With `may_leave`, a wait for approval ends this loop. `veto` is a shared budget."""

    def __init__(self, run: OwnedRun, model: Model, may_leave: bool, veto: Veto) -> None:
        self._run, self._model, self._veto = run, model, veto
        self._backend, self._state, self._agent = run.backend, run.state, run.agent
        self._calls = TurnCalls(run, may_leave)
        self._setbacks = self._outages = 0

    def run(self) -> None:
        with contextlib.suppress(Deposed, Paused):
            if ending := self._attempt():
                end(self._run, ending)

    def _attempt(self) -> Ending | None:
        try:
            return self._converse()
        except (Stopped, Failure) as error:
            if self._run.stop.is_set():
                return stopped(self._run)
            return Ending("failed", str(error), 2 if isinstance(error, InvalidInput) else 125)
        except Ending as ending:
            return ending
        except (Deposed, Paused):
            raise
        except Exception as error:  # or each orchestrator in turn would take the run and die of it
            log.exception("loop failed", extra={"run": self._run.id})
            return Ending("failed", f"fumehood failed with {error!r}.", 125)

    def _converse(self) -> Ending:
        state = self._state
        if state.system is None:
            self._prepare()
        while True:
            if state.open_uses:
                self._run_calls()
            self._run.read_mail()
            if state.finished:
                ending = self._finish()
                if self._run.lease.close_mail(unless_waiting=True):
                    return ending
                continue
            self._check_budgets()
            if state.context > self._window * compaction.THRESHOLD and self._can_compact:
                self._compact(self._window)
                continue
            try:
                self._take_turn()
            except TooLong as refusal:
                self._setback("the conversation does not fit the model's context window")
                self._compact(min(refusal.window or max(state.context, 1000), self._window))
            except Unsendable as refusal:  # a fresh conversation sheds it
                self._setback(f"the API keeps refusing the conversation ({refusal})")
                self._compact(self._window, f"The API refused your context ({refusal})")

    def _prepare(self) -> None:
        """Open the sandbox before anything is paid for. What the model is told is then fixed."""
        run, calls = self._run, self._backend.calls
        for call in intake.calls(run.setup["inputs"]):
            if self._unpacked(call).error:  # perhaps before a resume, of a fault since mended
                calls.submit_again(run.id, call, run.lease.token)
                self._unpacked(call).checked()
        survey = calls.call(run.id, Call(protocol.Survey(run=run.id)), None, run.stop, run.report)
        policy = Policy(**parse_policy(survey.checked().data["policy"]))
        tools = toolbox.load(self._backend, run.id, self._agent.tools, run.id, run.stop)
        found = [] if self._agent.no_instructions else survey.data.get("instructions", [])
        name, instructions = prompt.instructions(*found) if len(found) == 2 else ("", "")
        start = events.Start(
            type="start",
            model=self._agent.model,
            policy=policy.to_json(),
            system=prompt.system(self._agent, policy, survey.text) + instructions,
            tools=[vars(spec) for spec in tools.specs.values()],
            checkpoint=survey.checkpoint or 0,
        )
        if name:
            start["instructions"] = name
        run.write(start, answered=list(run.setup["inputs"]))

    def _unpacked(self, call: Call) -> Result:
        if result := self._backend.calls.wait(call, None, self._run.stop, self._run.report):
            return result
        raise Stopped

    def _run_calls(self) -> None:
        errors = [result.error for result in self._calls.answer_all()]
        down = all(error and error.code == "unavailable" for error in errors)
        self._outages = self._outages + 1 if down else 0
        if self._outages >= _PATIENCE and errors[-1]:
            raise Failure(errors[-1].message)  # more turns would only cost money

    def _check_budgets(self) -> None:
        if self._run.stop.is_set():
            raise Stopped
        spent, budgets = self._state.spent, self._agent.budgets
        for flag, used, limit in (
            ("--max-turns", spent.turns, budgets.max_turns),
            ("--max-tokens", spent.tokens, budgets.max_tokens),
            ("--max-cost", spent.cost, budgets.max_cost),
        ):
            if limit and used >= limit:
                raise Ending("stopped", f"The budget ran out: {flag} {limit:.12g}.", 3)
        if reason := self._veto(self._run.id, self._state.cost or 0):
            raise Ending("stopped", reason, 3)

    def _take_turn(self) -> None:
        state = self._state
        request = {
            "system": state.system,
            "tools": [spec.for_model() for spec in state.specs.values()],
            "messages": state.messages,
            "max_tokens": min(self._agent.max_reply, self._window // 4),
            "cache_control": {"type": "ephemeral"},
        }
        reply = self._ask(request, self._show)
        reason = reply.stop_reason
        if reason not in _KEPT_STOPS:
            self._discard(reply)
            return
        uses = sum(block["type"] == "tool_use" for block in reply.content)
        turn = events.Turn(
            type="turn",
            content=reply.content,
            stop_reason=reason,
            calls=[f"{self._run.id}-{state.turns + 1}-{place}" for place in range(1, uses + 1)],
            then=prompt.GO_ON if reason == "max_tokens" and not uses else None,
            usage=reply.usage,
            cost=self._cost(reply.usage),
        )
        self._run.write(turn)
        if reason == "max_tokens":
            self._setback(
                "its replies keep hitting the length limit (max_tokens); raise --max-reply"
            )
        else:
            self._setbacks = 0

    def _discard(self, reply: Response) -> None:
        self._spend(reply.usage, reply.stop_reason)
        if reply.stop_reason == "model_context_window_exceeded":
            self._state.context = max(self._state.context, sum(reply.usage.values()))
            raise TooLong(None)
        if reply.stop_reason == "refusal":
            raise Ending("failed", "The model refused to go on (refusal).", 1)
        if reply.stop_reason != "schema_enforcement_failed":
            raise Ending(
                "failed", f"The model stopped for an unknown reason: {reply.stop_reason}.", 1
            )
        self._setback("its replies keep breaking their schema (schema_enforcement_failed)")

    def _setback(self, why: str) -> None:
        self._setbacks += 1
        if self._setbacks > _PATIENCE:
            raise Ending("failed", f"The model cannot go on: {why}.", 1)

    def _ask(self, request: Json, show: OnText = lambda offset, text: None) -> Response:
        request = {"model": self._agent.model, **request}
        return self._model.ask(request, self._run.stop, self._spend, show)

    def _show(self, offset: int, text: str) -> None:
        with contextlib.suppress(Failure):  # Redis is away, and the reply is worth keeping
            self._run.announce(events.Text(type="text", offset=offset, text=text))

    def _cost(self, usage: events.Usage) -> float | None:
        return prices.cost(self._agent.model, usage, self._agent.prices)

    def _spend(self, usage: events.Usage, why: str) -> None:
        self._run.write(events.Spent(type="spent", why=why, usage=usage, cost=self._cost(usage)))

    @property
    def _window(self) -> int:
        return self._state.window or self._agent.context_window

    @property
    def _can_compact(self) -> bool:
        return any(message["role"] == "assistant" for message in self._state.messages)

    def _compact(self, window: int, why: str = "Your context was full") -> None:
        def summarise(request: Json) -> Response:
            reply = self._ask(request)
            self._spend(reply.usage, "summary")
            return reply

        too_long = Ending("failed", "The task does not fit the model's context window.", 1)
        if not self._state.turns:
            raise too_long
        state = self._state
        try:
            text = compaction.opening(state.messages, state.requests, window, why, summarise)
        except Unsendable:
            raise too_long from None
        self._run.write(events.Compact(type="compact", text=text, window=window))

    def _finish(self) -> Ending:
        run, state, agent = self._run, self._state, self._agent
        if agent.check and not state.check:
            for hidden in intake.calls(run.setup.get("check_inputs", {})):
                self._backend.calls.call(
                    run.id, Call(hidden.request), None, None, run.report
                ).checked()
            call = Call(protocol.Check(command=agent.check, timeout=_CHECK_SECONDS), run.check_call)
            run.announce(events.Checking(type="checking", command=agent.check))
            self._calls.submit([call])
            run.write_check(self._calls.wait(call, [call]))
        if run.stop.is_set() and state.check and state.check["error"]:
            raise Stopped
        if agent.remember:
            note = memory.note(run.id, run.setup["task"], state.answer)
            self._backend.memories.add(agent.remember, note)
        if state.check and (error := state.check["error"]):
            code = {"timeout": 124, "unavailable": 125}.get(error["code"], 1)
            return Ending("failed", f"The check failed. {error['message']}", code)
        return Ending("done", "", 0)
