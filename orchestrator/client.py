"""The entry point for programs: sandboxes and runs, on the local stack or a fleet."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, Self

from fumehood.orchestrator import toolbox
from fumehood.orchestrator.box import Sandbox, temporary_name, transfer
from fumehood.orchestrator.dispatch import Dispatcher, Ticket
from fumehood.orchestrator.local import LocalStack
from fumehood.orchestrator.runs.handle import Run
from fumehood.orchestrator.runs.journal import Journal
from fumehood.sandbox import keys, settings
from fumehood.sandbox.connection import Connection
from fumehood.sandbox.ledger import SIDE, VERSION, Kind, Ledger, check_version
from fumehood.sandbox.policy import parse_policy
from fumehood.tools.result import Failure, InvalidInput, Json


class Client:
    """Uses `url` or FUMEHOOD_REDIS_URL, or else starts the local stack. Threads may share it.

    `report` gets lines of progress, such as why a call waits.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        report: Callable[[str], None] = lambda _: None,
        local: LocalStack | None = None,
    ) -> None:
        url = url or settings.get("FUMEHOOD_REDIS_URL")
        self.local = None if url else local or LocalStack()
        if self.local:
            url = self.local.start_redis()
        self.report = report
        self.ledger = Ledger(
            Connection(url or "", revive=self.local.start_redis if self.local else None)
        )
        self.journal = Journal(self.ledger.db)
        self.dispatcher = Dispatcher(self.ledger, self._revive_worker, report)
        self.driven: set[Run] = set()  # runs whose loop is in this process
        self._has_worker = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Interrupt the runs that this client drives, and remove its unnamed sandboxes."""
        for run in list(self.driven):
            run.interrupt()
        self.ledger.db.patience = 1
        with contextlib.suppress(Failure):
            self.dispatcher.close()
        self.ledger.db.close()

    def need_worker(self) -> None:
        if self.local and not self._has_worker:
            self.local.start("worker")
            self._has_worker = True

    def _revive_worker(self) -> None:
        if self.local:
            self.local.start("worker", renew=False)

    def sandbox(self, name: str | None = None, **options: Any) -> Sandbox:
        """A sandbox that lasts until it is closed, or with a `name`, until it is removed.

        The options are a policy and a choice of tools. Policy keys that are given change an
        existing sandbox, and the rest stay as they were.
        """
        choice = toolbox.ToolChoice.parse({k: options.pop(k) for k in toolbox.KEYS if k in options})
        policy = parse_policy(options)
        if name is not None and (
            name == "last" or not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII)
        ):
            raise InvalidInput(
                f"{name!r} cannot name a sandbox: use up to 64 letters, digits, '_', '.' and '-', "
                "other than 'last'"
            )
        box = self.create_box(name or temporary_name(), "named" if name else "temporary", policy)
        try:
            box.equip(choice)
        except BaseException:
            box.close()
            raise
        return box

    def create_box(self, name: str, kind: Kind, policy: Json) -> Sandbox:
        self.need_worker()
        image = settings.get("FUMEHOOD_IMAGE")
        first = json.dumps({"image": image, **policy} if image else policy)
        version, stored = self.ledger.op("create", name, VERSION, kind, first)
        check_version(version, VERSION, f"The sandbox {name}")
        box = Sandbox(self.dispatcher, name, kind == "temporary")
        if (changed := json.dumps(json.loads(stored) | policy)) != stored.decode():
            self._set_policy(box, changed)
            if (trial := box.send(transfer("survey"))).error:  # or a typo would stick
                self._set_policy(box, stored.decode())
                trial.checked()
        return box

    def _set_policy(self, box: Sandbox, policy: str) -> None:
        box.park()
        for lane in ("", SIDE):
            self.ledger.op("reset", box.name + lane, "policy", policy)

    def resolve(self, name: str) -> str:
        """The full name of a sandbox or a run, which shares its id with its sandbox."""
        return name if self.ledger.box(name) else self.journal.resolve(name, "run or sandbox")

    def find_sandbox(self, name: str) -> Sandbox:
        """A named sandbox that exists, or the sandbox of a run."""
        name = self.resolve(name)
        self.need_worker()
        return Sandbox(self.dispatcher, name)

    def sandboxes(self) -> list[Json]:
        """The named ones."""
        return [
            {
                "name": name,
                "worker": box.get("worker"),
                "checkpoint": int(box["head"]),
                "used": int(box["used"]) / 1000,
            }
            for name in self.ledger.boxes()
            if (box := self.ledger.box(name)).get("kind") == "named"
        ]

    def start(self, task: str, **options: Any) -> Run:
        """Begin a run whose loop is a thread of this process."""
        from fumehood.orchestrator.runs import launch

        return launch.begin(self, task, options, detach=False)

    def submit(self, task: str, **options: Any) -> Run:
        """Queue a run for an orchestrator. It goes on when this process ends."""
        from fumehood.orchestrator.runs import launch

        return launch.begin(self, task, options, detach=True)

    def find_run(self, name: str) -> Run:
        """A run by its id, a unique start of it, or "last"."""
        return Run(self, self.journal.resolve(name))

    def runs(self, limit: int | None = None) -> list[Json]:
        """The newest runs first."""
        return [info for run in self.journal.ids(limit) if (info := self.journal.info(run))]

    def status(self) -> Json:
        waiting, seconds = self.ledger.waiting()
        return {
            "redis": self.ledger.db.where,
            "workers": self.ledger.workers(),
            "orchestrators": self.journal.orchestrators(),
            "waiting_sandboxes": waiting,
            "queue_age": seconds,
            "submitted_runs": self.ledger.db("ZCARD", keys.QUEUED),
        }

    def gc(self) -> Json:
        """Have a worker delete the stored objects that nothing refers to."""
        with self.sandbox() as box:
            return dict(box.send(Ticket({"op": "gc", "timeout": 3600})).checked().data)
