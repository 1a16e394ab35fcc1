"""Turns what someone else's agent asks and is told into its run's journal and checkpoints."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Iterator
from typing import NamedTuple

from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.api import events, requests
from fumehood.orchestrator.api.exit_codes import OUT_OF_BUDGET
from fumehood.orchestrator.model import prices, request_guard
from fumehood.orchestrator.model.formats.model_format import ModelReply, RequestNews, ToolOutput
from fumehood.orchestrator.model.usage import WEB_SEARCHES, estimate_tokens, only_tokens
from fumehood.orchestrator.project.diff.comparison import summary_of_rows
from fumehood.orchestrator.runs import run_metrics
from fumehood.orchestrator.runs.budget import Budget
from fumehood.orchestrator.runs.ending import Ending
from fumehood.orchestrator.runs.hosted.port_connection import PortConnection
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.sandbox.contract import protocol
from fumehood.tools.result import NO_OUTPUT, Error, Failure, Json, Result
from fumehood.tools.text import clip, one_line

# This waits up to two seconds for a line that matches $1 in the folder $2 below the home folder.
_WAIT_FOR_LINE = (
    "for _ in 1 2 3 4 5 6 7 8; do for _ in 1 2 3 4 5 6 7 8 9 10; do "
    'grep -rqsE -e "$1" "$HOME/$2" && exit; sleep 0.025; done; done'
)
_MAX_CHANGES = 200
_MAX_TEXT = 100_000
_NO_RESULT = Result.failed("outcome_unknown", "The agent never gave the model this call's result.")


class ModelQuestion(NamedTuple):
    """A request to the model, as it is sent on."""

    body: Json
    model: str
    news: RequestNews
    # If false, the request is a sub-agent's, or one on the side, as for a title.
    is_turn: bool


class Recorder:
    """Writes the journal of a run whose turns someone else's agent takes. Threads may share it."""

    def __init__(self, run: OwnedRun, budget: Budget) -> None:
        assert run.agent.program
        self._run = run
        self._program = run.agent.program
        self._budget = budget
        # This is held for every write to the journal.
        self.lock = threading.RLock()
        self._is_closed = False
        # These texts are journaled already, and may come again in a request that is repeated.
        self._known_texts: set[str] = set()

    def close(self) -> None:
        """Write nothing more for requests, since the run's own thread takes the journal back."""
        with self.lock:
            self._is_closed = True

    def expect(self, text: str) -> None:
        """Take note of a journaled message that the program is being given."""
        self._known_texts.add(text.strip())

    def check_budget(self) -> None:
        """Raise `Ending` if a budget has run out."""
        if spent := self._budget.find_spent():
            raise Ending("stopped", spent.reason, OUT_OF_BUDGET, spent.kind)

    def before_request(self, question: ModelQuestion, connection: PortConnection) -> None:
        """Take a checkpoint, and journal the results and the user's words that a request has.

        Raises `Ending` if a budget has run out, and `Failure` if the program's container is gone.
        """
        run = self._run
        outputs = question.news.outputs if question.is_turn else {}
        with self.lock:
            if self._is_closed:
                raise Failure("The run is ending.")
            saved = self._save(self._program.saved_result, next(reversed(outputs), ""))
            record = run.backend.sandboxes.get(run.id)
            if connection.is_broken or record.token != connection.lease_token:
                raise Failure("The checkpoint is that of a new container.")
            if question.is_turn:
                # The checkpoint has these words, so it is no part of the turn before them.
                self._write_typed(question.news.user_texts)
                self._write_results(outputs, saved)
            else:
                self._write_save(saved)
            self.check_budget()

    @contextlib.contextmanager
    def recording(self, question: ModelQuestion, reply: ModelReply) -> Iterator[None]:
        """Journal a reply, and hold up other requests for a block that gives it to the program.

        If the reply is an answer, a checkpoint follows once the program has kept it.
        """
        with self.lock:
            is_turn = question.is_turn and bool(reply.stop_reason)
            if self._is_closed:
                raise Failure("The run is ending.")
            self._write_reply(question, reply, is_turn)
            yield
            if is_turn and not self._run.state.uses and self._program.saved_reply:
                self._write_save(self._save(self._program.saved_reply, reply.id))

    def write_exit(self, exit_code: int | None, output: str) -> None:
        """Take a checkpoint after the program has ended, or with None was stopped or lost."""
        with self.lock:
            saved = self._write_results({}, self._save(None, ""), with_save=False)
            event = _as_event(saved)
            if exit_code is not None:
                event["exit_code"] = exit_code
            if output:
                event["output"] = output
            self._run.write(event)

    def _save(self, pattern: str | None, line_id: str) -> Result:
        """Take a checkpoint once the program's own record has a line with an id, if it keeps one.

        The result has the checkpoint, the changes since the journal's last, and the hosts tried.
        """
        run = self._run
        request: protocol.Request = protocol.Save(label="the agent's step")
        if pattern and self._program.sessions and re.fullmatch(r"(?a)[\w-]{1,200}", line_id):
            wanted = pattern.replace("{id}", line_id)
            argv = ["sh", "-c", _WAIT_FOR_LINE, "sh", wanted, self._program.sessions]
            request = protocol.Exec(argv=argv, env={}, cwd=None, label="the agent's step")
        result = run.backend.calls.call(run.id, protocol.Call(request))
        if result.checkpoint is None or (result.error and result.error.code != "exit_status"):
            result.checked()
        checkpoint = result.checkpoint or 0
        changes = self._changes_up_to(checkpoint)
        return Result("", None, None, result.network, changes, checkpoint)

    def _changes_up_to(self, checkpoint: int) -> list[list[str]]:
        """Return how the workspace at a checkpoint differs from the journal's last checkpoint."""
        run = self._run
        if checkpoint == run.state.checkpoint:
            return []
        earlier = requests.FileView(checkpoint=run.state.checkpoint)
        view = requests.FileView(checkpoint=checkpoint, since=earlier)
        rows, _ = run.files.list_changes(run.id, view)
        changes = summary_of_rows(rows)[:_MAX_CHANGES]
        return [[change["status"], one_line(change["path"], 500)] for change in changes]

    def _write_results(
        self, outputs: dict[str, ToolOutput], saved: Result, with_save: bool = True
    ) -> Result:
        """Journal a result for each open call. The last has all that was `saved`.

        If no call is open, the save is journaled by itself, or else returned for the caller to.
        """
        run = self._run
        uses = run.state.open_uses
        for use in uses:
            output = outputs.get(use.block_id)
            result = _as_result(output) if output else _NO_RESULT
            if use is uses[-1]:
                result = dataclasses.replace(saved, content=result.content, error=result.error)
            seconds = round(run.seconds_since_last_event, 3)
            run.write_result(use.call, use.name, dataclasses.replace(result, seconds=seconds))
        if uses:
            return Result("", checkpoint=saved.checkpoint)
        if with_save:
            self._write_save(saved)
        return saved

    def _write_save(self, saved: Result) -> None:
        """Journal a checkpoint that no result has named, unless nothing has happened."""
        if saved.checkpoint != self._run.state.checkpoint or saved.network:
            self._run.write(_as_event(saved))

    def _write_typed(self, texts: list[str]) -> None:
        """Journal what the user has typed into the program's terminal, if it has one."""
        if not self._run.setup.terminal:
            return
        for text in map(str.strip, texts):
            is_programs_own = text.startswith(self._program.own_prefixes)
            if text and not is_programs_own and text not in self._known_texts:
                self._known_texts.add(text)
                self._run.write(events.User(type="user", text=clip(text, _MAX_TEXT), is_typed=True))

    def _write_reply(self, question: ModelQuestion, reply: ModelReply, is_turn: bool) -> None:
        """Journal a reply as the next turn, or else as tokens that were spent beside the turns."""
        run = self._run
        counted = _counted_usage(question, reply)
        cost = prices.cost(question.model, counted, run.agent.prices)
        usage = only_tokens(counted)
        run_metrics.record_usage(run.agent.model or self._program.title, usage, cost)
        if not is_turn:
            spent = events.Spent(type="spent", why="the reply broke off", usage=usage, cost=cost)
            if reply.stop_reason:
                spent.update({"why": "aside", "turns": 1, "text": _in_one_line(reply.content)})
            run.write(spent)
            return
        # Another conversation of the same program may have left its calls open.
        self._write_results({}, Result(""), with_save=False)
        self._known_texts.clear()
        uses = [block for block in reply.content if block["type"] == "tool_use"]
        number = run.state.turns + 1
        turn = events.Turn(
            type="turn",
            content=reply.content,
            stop_reason=reply.stop_reason,
            calls=[run.call_id(number, place) for place in range(1, len(uses) + 1)],
            then=None,
            usage=usage,
            cost=cost,
            model=one_line(question.model, 200),
        )
        run.write(turn)


def _counted_usage(question: ModelQuestion, reply: ModelReply) -> events.Usage:
    """Return a reply's usage. Its tokens are estimated if it broke off before it said how many."""
    usage = dict(reply.usage)
    if not any(only_tokens(usage).values()):
        usage["input_tokens"] = estimate_tokens(question.body)
    if not reply.stop_reason or not usage.get("output_tokens"):
        estimate = estimate_tokens(reply.streamed or reply.content)
        usage["output_tokens"] = max(usage.get("output_tokens", 0), estimate)
    if request_guard.always_searches(question.body):  # No reply reports such a search.
        usage[WEB_SEARCHES] = 1
    return usage


def _as_result(output: ToolOutput) -> Result:
    """Return what the program has told the model of a call, as that call's result."""
    text = clip(output.text, _MAX_TEXT) or NO_OUTPUT
    first_line = one_line(text.strip().partition("\n")[0], 300)
    return Result(text, error=Error("tool_failed", first_line) if output.is_error else None)


def _as_event(saved: Result) -> events.FilesSaved:
    """Return the event for a checkpoint, with the changes and the hosts that led up to it."""
    return events.FilesSaved(
        type="saved", checkpoint=saved.checkpoint or 0, changes=saved.changes, network=saved.network
    )


def _in_one_line(content: list[Json]) -> str:
    """Return the start of a reply's words and calls."""
    parts = (
        f"{block['name']} {summary(block['input'], 200)}" if "input" in block else block.get("text")
        for block in content
    )
    return one_line(" · ".join(filter(None, parts)), 1000)
