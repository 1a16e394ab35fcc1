"""Runs in Redis: a record, a journal of events that never expires, and one owner at a time."""

import contextlib
import functools
import json
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

from fumehood.orchestrator.api.events import EndStatus, Event, LiveEvent
from fumehood.orchestrator.service.backend.calls import Deposed
from fumehood.sandbox.contract.records import check_version
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Connection, Script, Subscription
from fumehood.tools.result import InvalidInput, Json

VERSION = 2  # of a run's record and its events
LEASE_SECONDS = 4
_LEASE = LEASE_SECONDS * 1000

RunStatus = Literal["queued", "running", "waiting", "crashed"] | EndStatus
ACTIVE: tuple[RunStatus, ...] = ("queued", "running", "waiting")


class Totals(TypedDict):
    """What a run has used."""

    turns: int
    calls: int
    tokens: int
    cost: float | None


class RunInfo(Totals):
    """A run, as `fumehood ps` lists it."""

    id: str
    status: RunStatus
    task: str
    created: float
    used: float  # when it last had an event, or its sandbox a call
    bytes: int  # that its checkpoints use in the store, shared ones included
    owned: bool  # some process drives it now
    detached: bool  # that is, or will be, an orchestrator
    events: int


class Setup(TypedDict):
    """What a run was started with."""

    task: str
    agent: Json
    inputs: dict[str, Json | int]  # `LayInput`'s fields by call; in version 1, only its `archive`
    warm: NotRequired[bool]  # the sandbox is not parked when the run comes to rest
    trace: NotRequired[str]  # the span that all of the run is below
    check_inputs: NotRequired[dict[str, Json | int]]  # the same, for after the model ends


class Verdict(TypedDict):
    """A person's answer to a call that needs approval."""

    approved: bool
    reason: str


class Mail(TypedDict):
    """Text for the model that waits to be journaled. Only a message makes it take a turn."""

    kind: Literal["message", "note"]
    id: str
    text: str


class News(TypedDict):
    """Word to a run's followers: its journal has `after` events, and then this was seen."""

    after: int
    event: NotRequired[LiveEvent]


class RunLease:
    """The right to write a run's journal. It lapses 4 s after it was last renewed."""

    def __init__(self, db: Connection, op: Script, run: str) -> None:
        self._db, self._op = db, op
        self.run, self.token = run, secrets.token_hex(8)

    def renew(self) -> Literal["", "cancelled", "deposed"]:
        """Returns a reason to stop, if there is one."""
        news = self._op("renew", run=self.run, token=self.token, lease=_LEASE).decode()
        return cast(Literal["", "cancelled", "deposed"], news)

    def set_setup(self, setup: Setup) -> None:
        """Replace what the run was started with. Does nothing if the lease is lost."""
        self._op("set_setup", run=self.run, token=self.token, setup=json.dumps(setup))

    def append(
        self,
        event: Event,
        *,
        index: int,
        status: RunStatus,
        totals: Totals,
        answered: Sequence[str],
    ) -> None:
        """Journal an event, and drop the results of the `answered` calls. Raises `Deposed`.

        A status that is not active ends the lease.
        """
        if not self._op(
            "append",
            run=self.run,
            token=self.token,
            index=index,
            event=json.dumps(event),
            status=status,
            totals=json.dumps(totals),
            answered=json.dumps(list(answered)),
            takes_mail="mail" in event,
        ):
            raise Deposed

    def announce(self, event: LiveEvent, *, after: int) -> None:
        """Tell those who follow the run of something that is not worth keeping."""
        self._db("PUBLISH", keys.NEWS + self.run, json.dumps(News(after=after, event=event)))

    def close_mail(self, *, unless_waiting: bool) -> bool:
        """Refuse further messages, as the run is about to end. False if one waits."""
        return bool(
            self._op("close_mail", run=self.run, token=self.token, unless_waiting=unless_waiting)
        )

    def hand_over(self, queued: bool = True) -> None:
        """End the lease, and if it is to be `queued`, leave the run to an orchestrator."""
        self._op("hand_over", run=self.run, token=self.token, queued=queued)

    def pause(self, call: str) -> bool:
        """End the lease until a call is decided. False if it was decided or cancelled meanwhile."""
        return bool(self._op("pause", run=self.run, token=self.token, call=call))


class Journal:
    """The `runs` of a `Backend`. Each change is one atomic step of `journal.lua`."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._op = db.script(Path(__file__).with_name("journal.lua"))

    def create(self, run: str, setup: Setup, *, first: Event) -> RunLease:
        """A new run with its first event, owned by the caller."""
        return self._create(run, setup, first=json.dumps(first))

    def fork(self, run: str, setup: Setup, *, source: str, count: int) -> RunLease:
        """A new run with the first `count` events of another, owned by the caller."""
        return self._create(run, setup, source=source, count=count)

    def _create(self, run: str, setup: Setup, **start: str | int) -> RunLease:
        lease = RunLease(self._db, self._op, run)
        self._op(
            "create",
            run=run,
            version=VERSION,
            task=setup["task"][:500],
            setup=json.dumps(setup),
            token=lease.token,
            lease=_LEASE,
            **start,
        )
        return lease

    def claim(self, run: str, *, as_orchestrator: bool = False) -> RunLease | None:
        """The run's lease, if it is free. An orchestrator gets only a run that is queued."""
        lease = RunLease(self._db, self._op, run)
        won = self._op(
            "claim", run=run, token=lease.token, lease=_LEASE, as_orchestrator=as_orchestrator
        )
        return lease if won else None

    def ids(self, limit: int | None = None) -> list[str]:
        """The newest runs first."""
        return [run.decode() for run in self._db("ZREVRANGE", keys.RUNS, 0, (limit or 0) - 1)]

    def resolve(self, name: str, what: str = "run") -> str:
        """The id for an id, a unique start of one, or "last". Raises `InvalidInput`."""
        if self._db("EXISTS", keys.RUN + name):
            return name
        if name == "last":
            found = self._newest_without_parent()
        else:
            found = [
                run for run in self.ids() if name and re.match(rf"{re.escape(name)}[^.]*$", run)
            ]
        if len(found) != 1:
            problem = (
                f"{name!r} starts several runs' ids" if found else f"there is no {what} {name!r}"
            )
            raise InvalidInput(f"{problem}; `fumehood ps` lists them")
        return found[0]

    def _newest_without_parent(self) -> list[str]:
        for limit in (50, None):
            if found := [run for run in self.ids(limit) if "." not in run]:
                return found[:1]
        return []

    def family(self, run: str) -> list[RunInfo]:
        """A run's children, and theirs."""
        below = [other for other in self.ids() if other.startswith(f"{run}.")]
        return [info for other in below if (info := self.info(other))]

    def info(self, run: str) -> RunInfo | None:
        """None if there is no such run."""
        (status, task, created, totals), owned, queued, length, last_use, size = self._op(
            "info", run=run, lease=_LEASE
        )
        if status is None:
            return None
        if status == b"running" and not owned:
            status = b"queued" if queued else b"crashed"
        used: Totals = (
            json.loads(totals) if totals else Totals(turns=0, calls=0, tokens=0, cost=None)
        )
        return {
            "id": run,
            "status": status.decode(),
            "task": task.decode(),
            "created": int(created) / 1000,
            "used": last_use / 1000,
            "bytes": size,
            "owned": bool(owned),
            "detached": bool(queued),
            "events": length,
            **used,
        }

    def setup(self, run: str) -> Setup:
        """Raises `InvalidInput` if the run was removed, and `Failure` for a later format."""
        version, setup = self._db("HMGET", keys.RUN + run, "version", "setup")
        if version is None:
            raise InvalidInput(f"the run {run} was removed")
        check_version(version, VERSION, f"The run {run}")
        return cast(Setup, json.loads(setup))

    def events(self, run: str, start: int = 0, end: int | None = None) -> list[Event]:
        """A slice of the journal."""
        if end is not None and end <= start:
            return []
        stored = self._db("LRANGE", keys.JOURNAL + run, start, (end or 0) - 1)
        return [json.loads(text) for text in stored]

    @contextlib.contextmanager
    def news(self, run: str) -> Iterator[Callable[[float], News | None]]:
        """Gives a function that waits so many seconds for news. Some may be missed in an outage."""

        def next_news(seconds: float) -> News | None:
            message = channel.next(seconds)
            return cast(News, json.loads(message)) if message else None

        with contextlib.closing(Subscription(self._db, keys.NEWS + run)) as channel:
            yield next_news

    def decide(self, run: str, call: str, verdict: Verdict) -> Verdict:
        """Answer a call that waits for approval. The first answer counts, and is returned."""
        stands = self._op("decide", run=run, call=call, decision=json.dumps(verdict))
        return cast(Verdict, json.loads(stands))

    def verdict(self, run: str, call: str) -> Verdict | None:
        """The answer to a call, if there is one yet."""
        stored = self._db("HGET", keys.DECISIONS + run, call)
        return cast(Verdict, json.loads(stored)) if stored else None

    def post(self, run: str, text: str, *, is_quiet: bool = False) -> bool:
        """Leave a message for a run that is going on. False if it is not, and then none is left.

        One that `is_quiet` is left in any case. Raises `InvalidInput` if 100 messages wait.
        """
        mail = Mail(kind="note" if is_quiet else "message", id=secrets.token_hex(8), text=text)
        outcome = self._op("post", run=run, mail=json.dumps(mail), is_quiet=is_quiet)
        if outcome == b"full" and not is_quiet:
            raise InvalidInput(f"the run {run} has 100 messages that it has not read yet")
        return bool(outcome == b"posted")

    def mail(self, run: str) -> list[Mail]:
        """What waits, oldest first. Journaling a "user" event with `mail` takes the first away."""
        return [json.loads(mail) for mail in self._db("LRANGE", keys.MAIL + run, 0, -1)]

    def has_live_owner(self, run: str) -> bool:
        """A dead one's lease lasts a few seconds, so this waits to see it renewed or lapse."""
        lease_left = functools.partial(self._op, "lease_left", run=run, lease=_LEASE)
        left = lease_left()
        while left > 0:
            time.sleep(0.05)
            if left < (left := lease_left()):
                return True
        return False

    def cancel(self, run: str) -> None:
        """Ask the run's owner to stop. It hears when it next renews its lease."""
        self._op("cancel", run=run)

    def remove(self, run: str) -> None:
        """Delete the record and the journal. The sandbox is another matter."""
        self._op("remove", run=run)

    def unowned(self, limit: int) -> list[str]:
        """Queued runs that no orchestrator drives, oldest first."""
        return [run.decode() for run in self._op("unowned", limit=limit, lease=_LEASE)]

    def submitted(self) -> int:
        """How many runs are orchestrators' to drive."""
        return int(self._db("ZCARD", keys.QUEUED))

    def any_owned(self) -> bool:
        """Whether any process drives a run."""
        return any(self._db.scan(keys.OWNER))

    def orchestrators(self, *, alive: str | None = None, gone: str | None = None) -> list[str]:
        """Those heard from in the last 5 s, after hearing that one is `alive` or `gone`."""
        return [name.decode() for name in self._op("orchestrators", alive=alive, gone=gone)]
