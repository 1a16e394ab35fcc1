"""A run, as a program sees it: follow it, wait for it, answer it, take it up again."""

import dataclasses
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Unpack

from fumehood.orchestrator.agents.agent import AgentChanges, CheckSettings
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.events import CheckResult, End, Event, LiveEvent
from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE
from fumehood.orchestrator.api.interface import Api, Report
from fumehood.orchestrator.api.replies import ACTIVE, DecidedCall, RunDetails, RunInfo, Transcript
from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.keyword_options import ForkOptions, GradeOptions
from fumehood.orchestrator.client.keywords import ChangeKeywords, ForkKeywords, GradeKeywords
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.client.spawned_process import Process
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.tools.result import Missing


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. `exit_code` is the one that the command line would give."""

    id: str
    # This is done, failed, stopped (by a budget), interrupted, cancelled or crashed.
    status: str
    reason: str
    exit_code: int
    # The model's last words.
    text: str
    turns: int
    calls: int
    tokens: int
    # In dollars, if the model's price is known.
    cost: float | None
    usage: dict[str, int]
    # From 0 to 1, if the run was checked.
    score: float | None = None


class Run:
    """One conversation with the model, and its sandbox. It can be awaited, and iterated async.

    Any method raises `InvalidInput` if the run was removed, and `Failure` if Redis stays away.
    `first_new_event` is the index of the first event that came of the call that gave this handle.
    """

    def __init__(
        self,
        api: Api,
        report: Report,
        run_id: str,
        first_new_event: int = 0,
        was_last: bool = False,
    ) -> None:
        """Make a handle for a run that exists. Programs get theirs from a `Client`.

        `was_last` says that the run was asked for as "last".
        """
        self._api = api
        self._report = report
        self._was_last = was_last
        self.id = run_id
        self.first_new_event = first_new_event

    def info(self) -> RunInfo:
        """Return the run's row in `fumehood ps`."""
        info = self._api.runs.find(self.id)
        if not info:
            raise Missing(f"the run {self.id} was removed")
        return info

    def details(self, turn: int | None = None) -> RunDetails:
        """Return what the run's events add up to, now or after one of its turns."""
        return self._api.runs.describe(self.id, turn)

    @property
    def sandbox(self) -> Sandbox:
        """Return the run's sandbox, which lasts until the run is removed."""
        return Sandbox(self._api, self._report, self.info()["id"], was_last=self._was_last)

    def transcript(self) -> Transcript:
        """Return the conversation as a plain `system`, `tools` and `messages`."""
        return self._api.runs.transcript(self.id)

    def check(self, **keywords: Unpack[GradeKeywords]) -> CheckResult:
        """Grade a run that is at rest again, and return the check's event, with its `score`.

        A `check` or a `check_in` takes the place of the run's own from now on. Raises
        `InvalidInput` if the run has no check, or is going on.
        """
        options = GradeOptions.load(keywords)
        details = self.details()
        command = options.check or details.check_command or ""
        inputs = details.place.folders if details.place else []
        tests = intake.upload_hidden_tests(
            self._api.files, self.id, Inputs(options.check_in), inputs, command, self._report
        )
        request = requests.GradeRun(changes=options.part(CheckSettings), check_inputs=tests)
        return self._api.runs.grade(self.id, request)

    def join_terminal(self, rows: int, columns: int) -> Process:
        """Share the terminal of someone else's agent. Killing the `Process` only leaves it.

        Raises `Failure` if the run has no such terminal now.
        """
        joining = requests.JoinAgent.parse({"agent_terminal": {"rows": rows, "columns": columns}})
        return Process(self._api, self.id, joining)

    def children(self) -> list["Run"]:
        """Return the runs of this one's sub-agents and reviewers, oldest first."""
        return [Run(self._api, self._report, child) for child in self.details().children]

    def family(self) -> list[RunInfo]:
        """Return the rows of the run's children, and of theirs."""
        return self._api.runs.query(requests.RunQuery(below=self.id))

    def events(
        self, follow: bool = True, stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Event | LiveEvent]:
        """Yield the journal from its start, as the dicts of `events.py`.

        With `follow`, also yield new and live events, until the run ends or `stop` returns true.
        """
        return self._api.runs.events(self.id, follow, stop)

    def wait(self, timeout: float | None = None, stop: threading.Event | None = None) -> Outcome:
        """Wait until the run ends, and return how it ended.

        Raises `TimeoutError` if `timeout` seconds pass first, or if `stop` is set.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def should_give_up() -> bool:
            """Return whether the timeout has passed, or the caller has set `stop`."""
            return time.monotonic() > deadline or bool(stop and stop.is_set())

        for _ in self.events(stop=should_give_up):
            pass
        return self.outcome()

    def outcome(self) -> Outcome:
        """Return how the run ended. Raises `TimeoutError` if it has not."""
        status = self.info()["status"]
        if status in ACTIVE:
            raise TimeoutError(f"the run {self.id} is still {status}")
        details = self.details()
        ending = _ending_of(details.end)
        return Outcome(self.id, *ending, details.answer, **details.totals, usage=details.usage)

    def __await__(self) -> Generator[Any, None, Outcome]:
        """Wait until the run ends, and return its outcome, as `wait` does."""
        return in_thread(lambda stop: self.wait(stop=stop)).__await__()

    async def __aiter__(self) -> AsyncIterator[Event | LiveEvent]:
        """Yield the run's events until it ends, as `events` does."""
        is_abandoned = threading.Event()
        events = self.events(stop=is_abandoned.is_set)
        try:
            while event := await in_thread(lambda _: next(events, None)):
                yield event
        finally:
            is_abandoned.set()

    def send(self, message: str) -> bool:
        """Give a run that is going on a message, with its next results. It cancels nothing.

        Returns False if the run has come to rest or is about to. Then nothing was sent; use
        `resume`.
        """
        return self._api.runs.send(self.id, requests.NewMessage.parse({"message": message}))

    def undo(self) -> str:
        """Take back the last message, with the conversation and the files that followed it.

        Returns that message. Raises `InvalidInput` if there is none, or the run is going on.
        """
        return self._api.runs.undo(self.id)

    def redo(self) -> str:
        """Take back the last `undo`, and return the message that it had taken back.

        Raises `InvalidInput` if there is none, or the run has gone on since.
        """
        return self._api.runs.redo(self.id)

    def add_note(self, text: str) -> None:
        """Leave text that the model gets with its next results or message. It prompts no turn."""
        self._api.runs.add_note(self.id, requests.NewMessage.parse({"message": text}))

    def allow(self, *hosts: str) -> None:
        """Let a run that is at rest reach more hosts. Its sandbox gets a new container for that."""
        self._api.runs.allow(self.id, requests.AllowHosts.parse({"hosts": hosts}))

    def resume(
        self,
        message: str | None = None,
        *,
        detach: bool = False,
        warm: bool = False,
        terminal: requests.TerminalSize | None = None,
        **changes: Unpack[ChangeKeywords],
    ) -> "Run":
        """Resume the run, with a further message if one is given, and return a new handle for it.

        With `detach` an orchestrator drives it, and `warm` is as for `Client.start`. A run that is
        going on gets the message by `send`, and raises `InvalidInput` for anything else. Someone
        else's agent runs headless, unless it is given the size of a `terminal`.
        """
        fields = {
            "message": message,
            "changes": AgentChanges.load(changes),
            "driving": {"detach": detach, "warm": warm, "terminal": terminal},
        }
        return self.resume_as(requests.ResumeRun.parse(fields))

    def resume_as(self, request: requests.ResumeRun) -> "Run":
        """Resume the run as a full request says, and return a new handle for it.

        `resume` makes the usual request from keywords.
        """
        started = self._api.runs.resume(self.id, request)
        return Run(self._api, self._report, started.id, started.first_new_event, self._was_last)

    def fork(
        self,
        at: int | None = None,
        message: str | None = None,
        *,
        detach: bool = False,
        terminal: requests.TerminalSize | None = None,
        **changes: Unpack[ForkKeywords],
    ) -> "Run":
        """Start a new run from the conversation and the files after a turn, by default the last.

        The other arguments are those of `resume`, and `labels` and `ttl`. Raises `InvalidInput` for
        an unfinished turn.
        """
        options = ForkOptions.load(changes)
        fields = {
            "turn": at,
            "message": message,
            "changes": options.part(AgentChanges),
            "keeping": options.part(Keeping),
            "driving": {"detach": detach, "terminal": terminal},
        }
        started = self._api.runs.fork(self.id, requests.ForkRun.parse(fields))
        return Run(self._api, self._report, started.id, started.first_new_event)

    def interrupt(self) -> None:
        """Stop the run if its loop is in this process, and kill its call. It can be resumed."""
        self._api.runs.stop(self.id, "interrupt")

    def cancel(self) -> None:
        """End the run, its calls and its children, whoever drives it. It can be resumed."""
        self._api.runs.stop(self.id, "cancel")

    def decide(self, approved: bool, reason: str = "", call: str | None = None) -> DecidedCall:
        """Answer the call that waits for approval, and return its `call`, `tool` and `input`.

        Naming the `call` guards against answering another. Raises `InvalidInput` if none waits,
        or if someone gave the opposite answer first.
        """
        request = requests.Decide.parse({"approved": approved, "reason": reason, "call": call})
        return self._api.runs.decide(self.id, request)

    def remove(self) -> None:
        """Delete the run, its sandbox and its children. One that is active is cancelled first."""
        self._api.runs.remove(self.id)


def _ending_of(end: End | None) -> tuple[str, str, int]:
    """Return a run's status, reason and exit code. One that rests with no end has crashed."""
    if end:
        return end["status"], end["reason"], end["exit_code"]
    return "crashed", "The process that drove the run died.", INFRASTRUCTURE
