"""The entry point for programs: sandboxes and runs, on the local stack or a fleet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from fumehood.orchestrator.agents import toolbox
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.project.start_options import CHECK_INPUTS, RUN_ID, START, secrets_in
from fumehood.orchestrator.runs.driver import Drivers, stop_all
from fumehood.orchestrator.service.backend.backend import Backend, Status
from fumehood.orchestrator.service.backend.journal import RunInfo
from fumehood.orchestrator.service.backend.sandbox_records import temporary_name
from fumehood.sandbox.config import options
from fumehood.sandbox.contract import policy, protocol, records
from fumehood.tools.result import InvalidInput, Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.run import Run


class Client:
    """Uses the Redis at `url` or FUMEHOOD_REDIS_URL, or else starts the local stack.

    Threads may share a client. `report` gets lines of progress, such as why a call waits. Any
    method raises `InvalidInput` for a wrong argument, and `Failure` if Redis stays away for 30 s
    or the local stack does not start. `anthropic` is a ready client of the SDK, for the runs that
    this process drives.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        report: Callable[[str], None] = lambda _: None,
        anthropic: Any = None,
    ) -> None:
        stream = getattr(getattr(anthropic, "messages", None), "stream", None)
        if anthropic is not None and (not stream or "Async" in type(anthropic.messages).__name__):
            raise InvalidInput("anthropic must be one of the SDK's synchronous clients")
        self.backend = Backend(url, report)
        self.drivers = Drivers()  # of the runs whose loop is in this process
        self.drivers.model_client = anthropic

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Interrupt the runs that this client drives, and remove its unnamed sandboxes."""
        stop_all(self.drivers, "interrupted")
        self.backend.close()

    def sandbox(self, name: str | None = None, **given: Any) -> Sandbox:
        """A sandbox that lasts until it is closed, or with a `name`, until it is removed.

        The keywords are a policy, a choice of tools, `inputs`, `in_secrets`, `let_in` and
        `start_from`.
        Policy keys that are given change an existing sandbox: lists add up, an empty one clears its
        key, and the rest stay as they were. If it cannot open with them, this raises `Failure` and
        changes nothing. A new sandbox gets its container with its first call.
        """
        given = options.named({**toolbox.OPTIONS, **policy.OPTIONS, **START}, given)
        choice = toolbox.ToolChoice.parse(options.pick(toolbox.OPTIONS, given))
        asked = policy.parse_policy(options.pick(policy.OPTIONS, given))
        inputs, with_secrets, source = _start(given)
        kind: records.Kind = "temporary" if name is None else "named"
        name = temporary_name() if name is None else records.check_name(name)
        backend = self.backend
        backend.need_space()
        backend.need_worker()
        is_provided = (source or asked.get("setup")) and not backend.sandboxes.find(name)
        try:
            if is_provided:
                from fumehood.orchestrator.project.copy_in import provision

                stored = provision.provide(backend, name, kind, asked, inputs, with_secrets, source)
                provision.put_in_place(backend, name, stored)
            elif source:
                raise InvalidInput(f"{name} exists already; remove it, or choose another name")
            else:
                record = backend.sandboxes.open(name, kind, policy.with_default_image(asked))
                backend.sandboxes.change_policy(record, asked)
            box = Sandbox(backend, name, toolbox.load(backend, name, choice))
            if inputs and not is_provided:
                box.copy_in(*inputs, secrets=with_secrets)
            return box
        except BaseException:
            backend.sandboxes.remove_temporary(name)
            raise

    def resolve(self, name: str) -> str:
        """The full name of a sandbox or a run, which shares its id with its sandbox.

        Raises `InvalidInput` if there is none, or if `name` starts the ids of several runs.
        """
        is_sandbox = "/" not in name and self.backend.sandboxes.find(name)
        return name if is_sandbox else self.backend.runs.resolve(name, "run or sandbox")

    def find_sandbox(self, name: str) -> Sandbox:
        """A named sandbox that exists, or the sandbox of a run. Raises as `resolve` does."""
        name = self.resolve(name)
        self.backend.need_worker()
        return Sandbox(self.backend, name)

    def sandboxes(self) -> list[Json]:
        """The named ones, with `name`, `worker`, `checkpoint`, `policy`, `used` and `bytes`."""
        return [
            {
                "name": found.name,
                "worker": found.worker,
                "checkpoint": found.head,
                "policy": found.policy,
                "used": found.used,
                "bytes": self.backend.sandboxes.size(found),
            }
            for found in self.backend.sandboxes.all()
            if found.kind == "named"
        ]

    def start(self, task: str, **given: Any) -> Run:
        """Begin a run whose loop is a thread of this process, with the options of `fumehood run`.

        Without a model key it is left to an orchestrator, and raises `Failure` if there is none.
        What goes wrong later is in the run's `Outcome`. With `warm=True` the sandbox and its
        processes stay when the run ends, until they have been idle for a while.

        With an `id` that exists, this gives that run, and takes it up again if it was cut short by
        a crash, Ctrl-C or an outage. It raises `InvalidInput` if that run has another task.
        """
        return self._begin(task, given, detach=False)

    def submit(self, task: str, **given: Any) -> Run:
        """As `start`, but for an orchestrator to drive, so it goes on when this process ends."""
        return self._begin(task, given, detach=True)

    def _begin(self, task: str, given: Json, detach: bool) -> Run:
        from fumehood.orchestrator.agents.agent import Agent
        from fumehood.orchestrator.client.run import Run
        from fumehood.orchestrator.runs import lifecycle

        of_start = options.pick(START, given)
        rest = {key: value for key, value in given.items() if key not in of_start}
        defaults, start = rest.pop("defaults", None), _start(given)
        warm = options.switch(rest.pop("warm", False), "warm")
        hidden = options.parse(CHECK_INPUTS, {"check_in": rest.pop("check_in", None)})
        chosen = options.parse(RUN_ID, {"id": rest.pop("id", None)}).get("id")
        task, agent = lifecycle.check_text(task, "task"), Agent.parse(rest, defaults)
        with contextlib.ExitStack() as alone:
            if chosen:
                alone.enter_context(self.backend.turn(f"run-{chosen}", f"waiting for {chosen}"))
                if run := self._existing(chosen, task, detach):
                    return run
            has_client = bool(self.drivers.model_client)
            detach = lifecycle.needs_orchestrator(self.backend, detach, has_client)
            name, more = chosen or lifecycle.new_run_id(), hidden.get("check_in", ())
            owned = lifecycle.create(self.backend, name, task, agent, *start, more, warm, detach)
            return Run.launch(owned, self.drivers, detach)

    def _existing(self, name: str, task: str, detach: bool) -> Run | None:
        backend, run = self.backend, self._run(name)
        if not (info := backend.runs.info(name)):
            if (record := backend.sandboxes.find(name)) and record.kind != "run":
                raise InvalidInput(f"a sandbox is called {name}; choose another id")
            backend.sandboxes.remove(name)  # a crash may have left one without its run
            return None
        if backend.runs.setup(name)["task"] != task:
            raise InvalidInput(f"the run {name} has another task; remove it, or choose another id")
        run.first_new, end = info["events"], run.state().end
        if end:
            is_cut_short = end["status"] == "interrupted" or end["exit_code"] == 125
        else:
            is_cut_short = not info["detached"] and not backend.runs.has_live_owner(name)
            is_cut_short = is_cut_short and not run.state().end  # it may have ended meanwhile
        return run.resume(detach=detach) if is_cut_short else run

    def find_run(self, name: str) -> Run:
        """A run by its id, a unique start of it, or "last". Raises `InvalidInput` if none is."""
        return self._run(self.backend.runs.resolve(name))

    def _run(self, name: str) -> Run:
        from fumehood.orchestrator.client.run import Run

        return Run(self.backend, self.drivers, name)

    def runs(self, limit: int | None = None) -> list[RunInfo]:
        """What `fumehood ps` lists, the newest first."""
        journal = self.backend.runs
        return [info for run in journal.ids(limit) if (info := journal.info(run))]

    def status(self) -> Status:
        """The workers with their load, the orchestrators, and the queue."""
        return self.backend.status()

    def gc(self) -> Json:
        """Have a worker delete the stored blocks that nothing needs, and say what it freed.

        It is safe beside running work. Raises `Failure` if no worker or no store answers.
        """
        backend = self.backend
        backend.need_worker()
        with backend.sandboxes.temporary({}) as name:
            call = protocol.Call(protocol.CollectGarbage(timeout=3600))
            return dict(backend.calls.call(name, call).checked().data)


def _start(given: Json) -> tuple[tuple[str, ...], bool | tuple[str, ...], str | None]:
    asked = options.parse(START, options.pick(START, given))
    return asked.get("inputs", ()), secrets_in(asked), asked.get("start_from")
