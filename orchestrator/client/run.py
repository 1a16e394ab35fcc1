"""A run, as a program sees it: follow it, wait for it, answer it, take it up again."""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fumehood.orchestrator.api.events import Event, LiveEvent
from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.runs.driver import Driver, Drivers
from fumehood.orchestrator.runs.run_state import State
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import (
    ACTIVE,
    LEASE_SECONDS,
    News,
    RunInfo,
    Verdict,
)
from fumehood.tools.result import InvalidInput, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.runs.owned_run import OwnedRun


@dataclass(frozen=True)
class Outcome:
    """How a run ended. `exit_code` is the one that the command line would give."""

    id: str
    status: str  # done, failed, stopped (a budget), interrupted, cancelled or crashed
    reason: str
    exit_code: int
    text: str  # the model's last words
    turns: int
    calls: int
    tokens: int
    cost: float | None  # in dollars, if the price is known
    usage: dict[str, int]


class Run:
    """One conversation with the model, and its sandbox. It can be awaited, and iterated async.

    Any method raises `InvalidInput` if the run was removed, and `Failure` if Redis stays away.
    """

    def __init__(self, backend: Backend, drivers: Drivers, run_id: str) -> None:
        self.backend, self._drivers, self.id = backend, drivers, run_id
        self.first_new = 0  # the index of the first event that is not old news to this handle
        self._driver: Driver | None = None
        self._told = False

    @classmethod
    def launch(cls, owned: OwnedRun, drivers: Drivers, detach: bool, **driving: Any) -> Run:
        """For fumehood's own use: drive an owned run here, or with `detach` queue it."""
        run = cls(owned.backend, drivers, owned.id)
        run.first_new = owned.state.count
        if detach:
            owned.lease.hand_over()
        else:
            run._driver = Driver(owned, drivers, **driving)
        return run

    def info(self) -> RunInfo:
        """Its row in `fumehood ps`."""
        if not (info := self.backend.runs.info(self.id)):
            raise InvalidInput(f"the run {self.id} was removed")
        return info

    def state(self) -> State:
        """Its events so far, applied in order: the messages, the open calls and the totals."""
        self.backend.runs.setup(self.id)  # refuses a later format
        return State(self.backend.runs.events(self.id))

    @property
    def sandbox(self) -> Sandbox:
        """Its sandbox, which lasts until the run is removed."""
        self.backend.need_worker()
        return Sandbox(self.backend, self.info()["id"])

    def children(self) -> list[Run]:
        """The runs of its sub-agents and reviewers, oldest first."""
        found = filter(self.backend.runs.info, self._child_ids())
        return [Run(self.backend, self._drivers, run) for run in found]

    def _child_ids(self) -> list[str]:
        """A fork's journal also names its source's children, which are not its own."""
        named = (e["run"] for e in self.backend.runs.events(self.id) if e["type"] == "child")
        return [run for run in dict.fromkeys(named) if run.startswith(f"{self.id}.")]

    def join(self, timeout: float | None = None) -> bool:
        """Wait for a loop that runs in this process. True if there is none, or it has ended."""
        return not self._driver or self._driver.join(timeout)

    def interrupt(self) -> None:
        """Stop a loop that runs in this process, and kill its call. The run can be resumed."""
        if self._driver:
            self._driver.stop("interrupted")
            self._driver.join()

    def events(
        self, follow: bool = True, stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Event | LiveEvent]:
        """The journal from its start, as the dicts of `events.py`.

        With `follow`, also new and live events, until the run ends or `stop` returns true.
        """
        journal = self.backend.runs
        journal.setup(self.id)  # refuses a later format
        if not follow:
            yield from journal.events(self.id)
            return
        seen, checked, ownerless = 0, 0.0, None
        with journal.news(self.id) as next_news:
            while not stop():
                news, over = next_news(0.2 if checked else 0), False
                if news is None or (time.monotonic() - checked > 1 and "event" not in news):
                    checked, info = time.monotonic(), self.info()
                    ownerless = None if info["owned"] else ownerless or checked
                    over = self._is_over(info, checked - (ownerless or checked))
                    news = news if news and not over else News(after=info["events"])
                for event in journal.events(self.id, seen, news["after"]):
                    seen += 1
                    checked = 0.0 if event["type"] == "end" else checked
                    yield event
                if over:
                    return
                if "event" in news and news["after"] == seen:
                    yield news["event"]

    def _is_over(self, info: RunInfo, ownerless: float) -> bool:
        if info["status"] == "queued" and ownerless > 1:
            from fumehood.orchestrator.runs import lifecycle

            if not lifecycle.wake_orchestrator(self.backend) and not self._told:
                self._told = True
                self.backend.report(
                    "waiting: no orchestrator is running; start `fumehood orchestrator`"
                )
        if info["status"] == "crashed":  # unless Redis was away, and the owner is about to return
            return self.join(0) and ownerless > LEASE_SECONDS / 2
        return info["status"] not in ACTIVE

    def wait(self, timeout: float | None = None, stop: threading.Event | None = None) -> Outcome:
        """Wait for the end. Raises `TimeoutError` if `timeout` seconds pass, or `stop` is set."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        for _ in self.events(
            stop=lambda: time.monotonic() > deadline or bool(stop and stop.is_set())
        ):
            pass
        return self.outcome()

    def outcome(self) -> Outcome:
        """How it ended. Raises `TimeoutError` if it has not."""
        if (status := self.info()["status"]) in ACTIVE:
            raise TimeoutError(f"the run {self.id} is still {status}")
        state = self.state()
        ending: tuple[str, str, int] = ("crashed", "The process that drove the run died.", 125)
        if state.end:
            ending = (state.end["status"], state.end["reason"], state.end["exit_code"])
        return Outcome(self.id, *ending, state.answer, **state.totals(), usage=dict(state.usage))

    def __await__(self) -> Generator[Any, None, Outcome]:
        return in_thread(lambda stop: self.wait(stop=stop)).__await__()

    async def __aiter__(self) -> AsyncIterator[Event | LiveEvent]:
        left = threading.Event()
        events = self.events(stop=left.is_set)
        try:
            while event := await in_thread(lambda _: next(events, None)):
                yield event
        finally:
            left.set()

    def send(self, message: str) -> bool:
        """Give a run that is going on a message, with its next results. It cancels nothing.

        False if the run has come to rest or is about to. Then nothing was sent; use `resume`.
        """
        from fumehood.orchestrator.runs import lifecycle

        message, info = lifecycle.check_text(message, "message"), self.info()
        is_here = not self.join(0)
        if not (is_here or info["detached"] or self.backend.runs.has_live_owner(self.id)):
            return False
        return self.backend.runs.post(self.id, message)

    def undo(self) -> str:
        """Take back the last message, with the conversation and the files that followed it.

        Returns that message. Raises `InvalidInput` if there is none, or the run is going on.
        """
        from fumehood.orchestrator.runs import lifecycle

        return lifecycle.undo(self.backend, self.info()["id"])

    def resume(
        self,
        message: str | None = None,
        *,
        detach: bool = False,
        warm: bool = False,
        **changes: Any,
    ) -> Run:
        """Go on, with a further message if given. `changes` are the command's options.

        With `detach` an orchestrator drives it, and `warm` is as for `Client.start`. A run that is
        going on gets the message by `send`, and raises `InvalidInput` for anything else.
        """
        from fumehood.orchestrator.runs import lifecycle

        backend, info = self.backend, self.info()
        message = None if message is None else lifecycle.check_text(message, "message")
        agent = lifecycle.changed_agent(backend, self.id, changes)
        goes_on_by_itself = info["owned"] and info["detached"]
        if not message and not agent and (info["status"] == "done" or goes_on_by_itself):
            self.first_new = info["events"]
            return self  # there is nothing to do but follow it
        if message and not agent and info["status"] in ACTIVE:
            if self.send(message):
                backend.report("the run is going on, and gets the message with its next results")
                self.first_new = info["events"]
                return self
            while self.info()["owned"] and backend.runs.has_live_owner(self.id):  # it is ending
                if backend.runs.post(self.id, message):
                    return self
        detach = lifecycle.needs_orchestrator(backend, detach, bool(self._drivers.model_client))
        if not info["owned"]:  # or else the claim refuses
            backend.need_worker()
            lifecycle.allow(backend, self.id, agent)
        lifecycle.set_warm(backend, lease := lifecycle.claim(backend, self.id), warm)
        owned = lifecycle.reopen(backend, lease, message, agent)
        return Run.launch(owned, self._drivers, detach)

    def fork(
        self,
        at: int | None = None,
        message: str | None = None,
        *,
        detach: bool = False,
        **changes: Any,
    ) -> Run:
        """Start a new run from the conversation and the files after a turn, by default the last.

        The other arguments are those of `resume`. Raises `InvalidInput` for an unfinished turn.
        """
        from fumehood.orchestrator.runs import lifecycle

        backend = self.backend
        message = None if message is None else lifecycle.check_text(message, "message")
        backend.runs.setup(self.id)  # refuses a later format
        state = lifecycle.state_at(backend, self.id, at)
        agent = lifecycle.changed_agent(backend, self.id, changes)
        detach = lifecycle.needs_orchestrator(backend, detach, bool(self._drivers.model_client))
        owned = lifecycle.fork(backend, self.id, state, message, agent)
        return Run.launch(owned, self._drivers, detach)

    def cancel(self) -> None:
        """End the run, its calls and its children, whoever drives it. It can be resumed."""
        from fumehood.orchestrator.runs import ending

        ending.cancel(self.backend, self.info()["id"])

    def decide(self, approved: bool, reason: str = "", call: str | None = None) -> Json:
        """Answer the call that waits for approval, and return its `call`, `tool` and `input`.

        Naming the `call` guards against answering another. Raises `InvalidInput` if none waits,
        or if someone gave the opposite answer first.
        """
        from fumehood.orchestrator.runs import lifecycle

        if not isinstance(approved, bool) or not isinstance(reason, str):
            raise InvalidInput("approved must be True or False, and reason a string")
        use = self.state().awaiting
        if not use or call not in (None, use.call):
            which = f"call {call}" if call else "call"
            raise InvalidInput(f"the run {self.id} has no {which} that waits for approval")
        verdict = Verdict(approved=approved, reason=reason)
        if self.backend.runs.decide(self.id, use.call, verdict)["approved"] != approved:
            other = "denied" if approved else "approved"
            raise InvalidInput(f"the call {use.call} was already {other}")
        if self.info()["status"] == "queued":
            lifecycle.wake_orchestrator(self.backend)
        shown = {"run": self.id, "call": use.call, "tool": use.name, "input": use.input}
        return {**shown, "approved": approved}

    def remove(self) -> None:
        """Delete the run, its sandbox and its children. One that is active is cancelled first."""
        self.cancel()
        for child in self._child_ids():
            if self.backend.runs.info(child):
                Run(self.backend, self._drivers, child).remove()
            else:  # a crash may have left only its sandbox
                self.backend.sandboxes.remove(child)
        self.backend.sandboxes.remove(self.id)
        self.backend.runs.remove(self.id)
