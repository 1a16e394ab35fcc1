"""A run, as a program sees it: follow it, wait for it, answer it, take it up again."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fumehood.orchestrator.aio import in_thread
from fumehood.orchestrator.box import Sandbox
from fumehood.orchestrator.runs.journal import ACTIVE, LEASE_SECONDS, Stop
from fumehood.sandbox import keys
from fumehood.sandbox.connection import LOST
from fumehood.tools.result import Failure, InvalidInput, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client import Client
    from fumehood.orchestrator.runs.record import Record
    from fumehood.orchestrator.runs.state import State

log = logging.getLogger("fumehood")


@dataclass(frozen=True)
class Outcome:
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
    def __init__(self, client: Client, run_id: str) -> None:
        self.client, self.id = client, run_id
        self.first_new = 0  # the index of the first event that is not old news to this handle
        self._told = False
        self._driver: tuple[threading.Thread, Stop] | None = None

    def info(self) -> Json:
        if not (info := self.client.journal.info(self.id)):
            raise InvalidInput(f"the run {self.id} was removed")
        return info

    def state(self) -> State:
        from fumehood.orchestrator.runs.state import State

        return State(self.events(follow=False))

    @property
    def sandbox(self) -> Sandbox:
        return self.client.find_sandbox(self.id)

    def drive(self, record: Record, model: Any = None, **options: Any) -> None:
        """Run the loop in a thread of this process."""

        def work() -> None:
            try:
                from fumehood.orchestrator.runs.loop import Loop

                Loop(record, self.client.dispatcher, model or Model(), **options).run()
            except Failure as failure:  # Redis is away, so not even the end can be journaled
                log.warning("run abandoned", extra={"run": self.id, "error": str(failure)})
            finally:
                record.lease.over.set()
                self.client.driven.discard(self)

        record.keep_alive()  # now, as importing the SDK takes a while
        from fumehood.orchestrator.runs.model import Model

        self._driver = (
            threading.Thread(target=work, name=f"run-{self.id}", daemon=True),
            record.stop,
        )
        self.client.driven.add(self)
        self._driver[0].start()

    def join(self, timeout: float | None = None) -> bool:
        """Wait for a loop that runs in this process. True if there is none, or it has ended."""
        if self._driver:
            self._driver[0].join(timeout)
        return not (self._driver and self._driver[0].is_alive())

    def interrupt(self, reason: str = "interrupted", wait: bool = True) -> None:
        """Stop a loop that runs in this process, and kill its call. The run can be resumed."""
        if self._driver:
            self._driver[1].because(reason)
        if wait:
            self.join()

    def events(
        self, follow: bool = True, stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Json]:
        """The journal; with `follow`, also new events and live output until the run ends."""
        journal = self.client.journal
        journal.setup(self.id)  # refuses a newer format
        if not follow:
            yield from journal.events(self.id)
            return
        seen, checked, ownerless = 0, 0.0, None
        with journal.db.redis.pubsub(ignore_subscribe_messages=True) as news:
            journal.db.persist(lambda: news.subscribe(keys.NEWS + self.id))
            while not stop():
                notice, over = _next_notice(news, 0.2 if checked else 0), False
                if notice is None or (time.monotonic() - checked > 1 and "event" not in notice):
                    checked, info = time.monotonic(), self.info()
                    ownerless = None if info["owned"] else ownerless or checked
                    over = self._is_over(info, checked - (ownerless or checked))
                    notice = notice if notice and not over else {"after": info["events"]}
                for event in journal.events(self.id, seen, notice["after"]):
                    seen += 1
                    checked = 0.0 if event["type"] == "end" else checked
                    yield event
                if over:
                    return
                if "event" in notice and notice["after"] == seen:
                    yield notice["event"]

    def _is_over(self, info: Json, ownerless: float) -> bool:
        if info["status"] == "queued" and ownerless > 1:
            from fumehood.orchestrator.runs import launch

            if not launch.wake_orchestrator(self.client) and not self._told:
                self._told = True
                self.client.report(
                    "waiting: no orchestrator is running; start `fumehood orchestrator`"
                )
        if info["status"] == "crashed":  # unless Redis was away, and the owner is about to return
            return self.join(0) and ownerless > LEASE_SECONDS / 2
        return info["status"] not in ACTIVE

    def wait(self, timeout: float | None = None, stop: threading.Event | None = None) -> Outcome:
        """Wait for the end. Raises TimeoutError if `timeout` seconds pass first."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        for _ in self.events(
            stop=lambda: time.monotonic() > deadline or bool(stop and stop.is_set())
        ):
            pass
        return self.outcome()

    def outcome(self) -> Outcome:
        if (status := self.info()["status"]) in ACTIVE:
            raise TimeoutError(f"the run {self.id} is still {status}")
        state = self.state()
        crashed: Json = {
            "status": "crashed",
            "reason": "The process that drove the run died.",
            "exit_code": 125,
        }
        ending = {key: (state.end or crashed)[key] for key in crashed}
        return Outcome(
            self.id, text=state.answer, usage=dict(state.usage), **ending, **state.totals()
        )

    def __await__(self) -> Generator[Any, None, Outcome]:
        return in_thread(lambda stop: self.wait(stop=stop)).__await__()

    async def __aiter__(self) -> AsyncIterator[Json]:
        left = threading.Event()
        events = self.events(stop=left.is_set)
        try:
            while event := await in_thread(lambda _: next(events, None)):
                yield event
        finally:
            left.set()

    def resume(self, message: str | None = None, *, detach: bool = False, **changes: Any) -> Run:
        """Go on, with a further message if given. `changes` are budgets or the model."""
        from fumehood.orchestrator.runs import launch

        return launch.resume(self, message, detach, changes)

    def fork(
        self,
        at: int | None = None,
        message: str | None = None,
        *,
        detach: bool = False,
        **changes: Any,
    ) -> Run:
        """Start a new run from the conversation and the files after a turn."""
        from fumehood.orchestrator.runs import launch

        return launch.fork(self, at, message, detach, changes)

    def cancel(self) -> None:
        from fumehood.orchestrator.runs import launch

        launch.cancel(self)

    def decide(self, approved: bool, reason: str = "", call: str | None = None) -> Json:
        """Answer the call that waits for approval. Naming it guards against answering another."""
        from fumehood.orchestrator.runs import launch

        use = self.state().awaiting
        if not use or call not in (None, use.call):
            which = f"call {call}" if call else "call"
            raise InvalidInput(f"the run {self.id} has no {which} that waits for approval")
        decision = json.dumps({"approved": approved, "reason": reason})
        if (
            json.loads(self.client.journal.op("decide", self.id, use.call, decision))["approved"]
            != approved
        ):
            raise InvalidInput(
                f"the call {use.call} was already {'denied' if approved else 'approved'}"
            )
        if self.info()["status"] == "queued":
            launch.wake_orchestrator(self.client)
        return {
            "run": self.id,
            "call": use.call,
            "tool": use.name,
            "input": use.input,
            "approved": approved,
        }

    def remove(self) -> None:
        """Delete the run, its journal and its sandbox. One that is active is cancelled first."""
        self.cancel()
        self.client.ledger.remove(self.id)
        self.client.journal.op("remove", self.id)


def _next_notice(news: Any, seconds: float) -> Json | None:
    with contextlib.suppress(*LOST):
        message = news.get_message(timeout=seconds)
        return dict(json.loads(message["data"])) if message else None
    return None
