"""Keeps runs in Redis. Each has a record, a journal, and one owner at a time.

A worker moves the history of a run that ended a while ago to the store. Whatever needs that history
has it fetched first.

`journal.lua` opens with a run's states, and each change is one atomic step there.
"""

import contextlib
import functools
import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from fumehood.orchestrator.api.events import Event, EventList
from fumehood.orchestrator.api.replies import RunInfo, RunOutline, RunPlace, Totals
from fumehood.orchestrator.api.requests import SharedBudget
from fumehood.orchestrator.service.backend.run_lease import News, RunLease, StopOrder
from fumehood.orchestrator.service.backend.run_setup import RunOrigin, RunSetup
from fumehood.sandbox.config.models import validate
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.records import RUN_VERSION
from fumehood.sandbox.contract.tenant_names import names_of, own_name, qualify, tenant_of
from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database, Subscription
from fumehood.sandbox.queue.scripts import Script
from fumehood.tools.result import InvalidInput, Missing

# A run's record has this many characters of its task, for listings.
_TASK_PREVIEW = 500
# A user's recent runs are read this many at a time.
_PAGE = 200
# Most lists need no more rows than this.
_FIRST_PAGE = 26


class Verdict(TypedDict):
    """Holds a person's answer to a call that needs approval."""

    approved: bool
    reason: str
    by: NotRequired[str]


class Mail(TypedDict):
    """Holds text for the model until it is journaled. A message prompts a turn, unlike a note."""

    kind: Literal["message", "note"]
    id: str
    text: str


class Journal:
    """Makes, reads and leases one tenant's runs in Redis, and keeps their mail and approvals."""

    def __init__(self, db: Database, tenant: str, fetch_history: Callable[[str], None]) -> None:
        """Take `fetch_history`, which has a run's history brought back from the store."""
        self._db = db
        self._tenant = tenant
        self._fetch_history = fetch_history
        own_steps = Path(__file__).with_name("journal.lua")
        self._op = Script(db, "tenants.lua", "leases.lua", own_steps, tenant=tenant)

    def _stored(self, run: str) -> str:
        """Return the id under which a run is stored."""
        return qualify(self._tenant, run)

    def _own(self, stored_ids: Iterable[bytes]) -> list[str]:
        """Return the ids of this tenant's runs, out of stored ones."""
        return names_of(self._tenant, map(bytes.decode, stored_ids))

    def channel_of(self, run: str) -> str:
        """Return the name of the pub/sub channel that carries a run's news."""
        return self._db.channel(keys.NEWS) + self._stored(run)

    def _lease(self, run: str, token: str, milliseconds: int) -> RunLease:
        """Return the lease that `token` has just been given on a run."""
        publish = functools.partial(self._db, "PUBLISH", self.channel_of(run))
        return RunLease(self._op, run, token, milliseconds / 1000, publish)

    def create(self, run: str, setup: RunSetup, origin: RunOrigin, *, first: Event) -> RunLease:
        """Make a run with its first event, and return its lease."""
        return self._create(run, setup, origin, first=json.dumps(first))

    def fork(
        self, run: str, setup: RunSetup, origin: RunOrigin, *, source: str, count: int
    ) -> RunLease:
        """Make a run with the first `count` events of another, and return its lease."""
        return self._create(run, setup, origin, source=source, count=count)

    def _create(self, run: str, setup: RunSetup, origin: RunOrigin, **start: str | int) -> RunLease:
        """Make a run, and return its lease.

        `start` is either the `first` event as JSON, or a `source` run and a `count` of its events.
        """
        token = secrets.token_hex(8)
        create = functools.partial(
            self._op,
            "create",
            run=run,
            version=RUN_VERSION,
            task=setup.task[:_TASK_PREVIEW].encode(errors="replace"),
            setup=json.dumps(setup.model_dump()),
            token=token,
            creator=origin.creator,
            place=json.dumps(origin.place.model_dump()) if origin.place else None,
            is_id_chosen=origin.is_id_chosen,
            **start,
        )
        while (milliseconds := create()) is None:
            self._fetch_history(str(start["source"]))
        return self._lease(run, token, milliseconds)

    def claim(self, run: str, *, as_orchestrator: bool = False) -> RunLease | None:
        """Take a run's lease and return it, or return None if the run is owned or missing.

        An orchestrator gets only a run that is queued.
        """
        token = secrets.token_hex(8)
        arguments: dict[str, Any] = {"token": token, "as_orchestrator": as_orchestrator}
        while (milliseconds := self._op("claim", run=run, **arguments)) is None:
            self._fetch_history(run)
        if not milliseconds:
            return None
        return self._lease(run, token, milliseconds)

    def ids(self) -> list[str]:
        """Return the ids of the runs, the newest first."""
        return self._own(self._db("ZREVRANGE", keys.RUNS, 0, -1))

    def rows(
        self, after: str | None = None, matches: Callable[[RunOutline], bool] | None = None
    ) -> Iterator[RunInfo]:
        """Yield the runs' rows, the newest first, from the one that follows the run `after`.

        A run is skipped unless its outline `matches`, which saves reading the rest of its row.
        Raises `InvalidInput` if there is no run `after`.
        """
        bound = b"+inf"
        if after is not None:
            time_of_start = self._db("ZSCORE", keys.RUNS, self._stored(after))
            if not time_of_start:
                raise InvalidInput(f"there is no run {quoted(after)} to go on after")
            bound = b"(" + time_of_start
        for size in itertools.chain([_FIRST_PAGE], itertools.repeat(_PAGE)):
            page = self._db(
                "ZREVRANGEBYSCORE", keys.RUNS, bound, "-inf", "WITHSCORES", "LIMIT", 0, size
            )
            runs = self._own(page[::2])
            if matches:
                runs = [outline["id"] for outline in self._outlines_of(runs) if matches(outline)]
            yield from self._rows_of(runs)
            if len(page[::2]) < size:
                return
            bound = b"(" + page[-1]

    def _outlines_of(self, runs: list[str]) -> list[RunOutline]:
        """Return the outlines of those of some runs that exist, in one step."""
        replies = self._op("outlines", runs=" ".join(map(self._stored, runs)))
        return list(filter(None, map(_parse_outline, runs, replies)))

    def _rows_of(self, runs: list[str]) -> list[RunInfo]:
        """Return the rows of those of some runs that exist, in one round trip."""
        replies = self._db.pipeline(self._op.command("info", run=run) for run in runs)
        return list(filter(None, map(self._row_of, runs, replies)))

    def awaiting(self, limit: int) -> list[RunInfo]:
        """Return the rows of up to `limit` runs that wait for approval, the longest wait first."""
        runs = self._own(self._db("ZRANGE", keys.AWAITING, 0, -1))
        return [row for row in self._rows_of(runs[:limit]) if row["awaiting"]]

    def forks(self, run: str) -> list[RunInfo]:
        """Return the rows of the runs that were forked from one, the oldest first."""
        stored = self._db("HGET", keys.RUN + self._stored(run), "forks") or b""
        return self._rows_of(self._own(stored.split()))

    def exists(self, run: str) -> bool:
        """Return whether there is a run of exactly this id."""
        return bool(self._db("EXISTS", keys.RUN + self._stored(run)))

    def origin(self, run: str) -> RunOrigin:
        """Return who started a run and where. A run from before 0.3.0 has an empty creator."""
        creator, place, chosen = self._db(
            "HMGET", keys.RUN + self._stored(run), "creator", "place", "chosen"
        )
        return RunOrigin((creator or b"").decode(), _parse_place(place), bool(chosen))

    def mark_used(self, run: str, user: str) -> None:
        """Make a run the one that a user has most recently used, if that user started it."""
        self._op("mark_used", run=run, user=user)

    def recently_used(self, user: str) -> Iterator[tuple[str, RunPlace | None]]:
        """Yield the runs that a user started, with their places, the most recently used first."""
        for start in itertools.count(0, _PAGE):
            page = self._db("ZREVRANGE", keys.RECENT + user, start, start + _PAGE - 1)
            runs = self._own(page)
            places = self._db.pipeline(
                ("HGET", keys.RUN + self._stored(run), "place") for run in runs
            )
            yield from zip(runs, map(_parse_place, places), strict=True)
            if len(page) < _PAGE:
                return

    def info(self, run: str) -> RunInfo | None:
        """Return a run's row in `fumehood ps`, or None if there is no such run."""
        return self._row_of(run, self._op("info", run=run))

    def _row_of(self, run: str, reply: Any) -> RunInfo | None:
        """Return a run's row from the reply of the op `info`, or None if there is no such run."""
        stored_outline, fields, is_owned, is_queued, events, used, size, ttl = reply
        outline = _parse_outline(run, stored_outline)
        if not outline:
            return None
        created, stored_totals, source = fields
        totals = Totals(turns=0, calls=0, tokens=0, cost=None, score=None)
        totals.update(json.loads(stored_totals or "{}"))
        is_waiting = outline["status"] == "waiting"
        return {
            **outline,
            "forked_from": own_name(source.decode()) if source else None,
            "created": int(created) / 1000,
            "used": used / 1000,
            "bytes": size,
            "ttl": int(ttl) / 1000 if ttl else None,
            "owned": bool(is_owned),
            "detached": bool(is_queued),
            "events": events,
            "awaiting": self._undecided_call(run, events) if is_waiting else None,
            **totals,
        }

    def _undecided_call(self, run: str, event_count: int) -> str | None:
        """Return the id of the last call that asked for approval, or None if none is undecided.

        `event_count` is the length of the run's journal.
        """
        for index in reversed(range(event_count)):
            event = json.loads(self._db("LINDEX", keys.JOURNAL + self._stored(run), index) or "{}")
            if event.get("type") == "approval":
                return None if self.verdict(run, event["call"]) else str(event["call"])
        return None

    def check_version(self, run: str) -> None:
        """Raise `InvalidInput` if a run was removed, and `Failure` if a later release made it."""
        version = self._db("HGET", keys.RUN + self._stored(run), "version")
        if version is None:
            raise Missing(f"the run {run} was removed")
        records.check_version(version, RUN_VERSION, f"The run {run}")

    def _read_history(self, run: str, *command: Any) -> Any:
        """Return the reply to a command that reads a run's history, which is fetched if need be."""
        is_stored = ("HEXISTS", keys.RUN + self._stored(run), "history")
        while True:
            was_stored, reply, is_stored_now = self._db.pipeline([is_stored, command, is_stored])
            if not was_stored and not is_stored_now:
                return reply
            self._fetch_history(run)

    def setup(self, run: str) -> RunSetup:
        """Return what a run was started with. Raises as `check_version` does."""
        stored = self._read_history(run, "HGET", keys.RUN + self._stored(run), "setup")
        self.check_version(run)
        return RunSetup.parse(json.loads(stored))

    def events(self, run: str, start: int = 0, end: int | None = None) -> list[Event]:
        """Return a slice of a run's journal. Raises `InvalidInput` if an event is malformed."""
        if end is not None and end <= start:
            return []
        stored = self._read_history(
            run, "LRANGE", keys.JOURNAL + self._stored(run), start, (end or 0) - 1
        )
        return validate(EventList, [json.loads(text) for text in stored])

    def children_named(self, run: str) -> list[str]:
        """Return the ids of the children that a run's journal names, even if it is malformed."""
        events, of_stored_history = self._db.pipeline(
            [
                ("LRANGE", keys.JOURNAL + self._stored(run), 0, -1),
                ("HGET", keys.RUN + self._stored(run), "children"),
            ]
        )
        if of_stored_history:
            return list(json.loads(of_stored_history))
        return list(filter(None, map(records.child_named_by, events)))

    @contextlib.contextmanager
    def news(self, run: str) -> Iterator[Callable[[float], News | None]]:
        """Subscribe to a run's news for a block, and yield a function that waits for the next.

        That function takes the most seconds to wait. An outage may lose some news.
        """

        def next_news(seconds: float) -> News | None:
            """Return the next news, or None if there is none in time."""
            message = subscription.next(seconds)
            return cast(News, json.loads(message)) if message else None

        with contextlib.closing(Subscription(self._db, self.channel_of(run))) as subscription:
            yield next_news

    def decide(self, run: str, call: str, verdict: Verdict) -> Verdict:
        """Answer a call that waits for approval. The first answer counts, and is returned."""
        first_answer = self._op("decide", run=run, call=call, decision=json.dumps(verdict))
        return cast(Verdict, json.loads(first_answer))

    def verdict(self, run: str, call: str) -> Verdict | None:
        """Return the answer to a call that needs approval, or None if there is none yet."""
        stored = self._db("HGET", keys.DECISIONS + self._stored(run), call)
        return cast(Verdict, json.loads(stored)) if stored else None

    def post(self, run: str, text: str, *, is_note: bool = False) -> bool:
        """Leave a message for a run that is going on. Return False, and leave none, if it is not.

        A note is left in any case. Raises `InvalidInput` if 100 messages wait.
        """
        mail = Mail(kind="note" if is_note else "message", id=secrets.token_hex(8), text=text)
        outcome = self._op("post", run=run, mail=json.dumps(mail), is_note=is_note)
        if outcome == b"full" and not is_note:
            raise InvalidInput(f"the run {run} has 100 messages that it has not read yet")
        return bool(outcome == b"posted")

    def mail(self, run: str) -> list[Mail]:
        """Return a run's unread mail, oldest first. Journaling an item takes it off this list."""
        return [
            json.loads(mail) for mail in self._db("LRANGE", keys.MAIL + self._stored(run), 0, -1)
        ]

    def has_live_owner(self, run: str) -> bool:
        """Return whether a living process drives a run.

        A dead one's lease lasts a few seconds, so this waits to see it renewed or lapse.
        """
        earlier = self._op("owner_time_left", run=run)
        while earlier:
            time.sleep(0.05)
            later = self._op("owner_time_left", run=run)
            if later > earlier:
                return True
            earlier = later
        return False

    def cancel(self, run: str, order: StopOrder = "cancelled") -> None:
        """Ask a run's owner to stop. It hears when it next renews its lease."""
        self._op("cancel", run=run, order=order)

    def spend(self, budget: SharedBudget, run: str, run_cost: float) -> float:
        """Record a run's whole cost so far, and return all that a shared budget has spent.

        What the run had cost when it was first recorded does not count.
        """
        key = keys.BUDGET + self._stored(budget.id)
        return budget.spent_before + float(self._op("spend", key=key, run=run, cost=run_cost))

    def spend_for_tenant(self, run: str, run_cost: float) -> float:
        """Record a run's cost as `spend` does, and return what its tenant has spent this month."""
        return float(self._op("spend", key=self._spending_key(), run=run, cost=run_cost))

    def spent_by_tenant(self) -> float:
        """Return the dollars that the tenant's runs have cost in this month of UTC."""
        return float(self._db("HGET", self._spending_key(), "total") or 0)

    def _spending_key(self) -> str:
        """Return the key of what the tenant has spent in this month of UTC."""
        return f"{keys.SPENDING}{self._tenant}:{time.strftime('%Y-%m', time.gmtime())}"

    def unowned(self, limit: int) -> dict[str, list[str]]:
        """Return up to `limit` queued runs of each tenant that nobody drives, oldest first."""
        by_tenant: dict[str, list[str]] = {}
        for run in map(bytes.decode, self._op("unowned", limit=limit)):
            by_tenant.setdefault(tenant_of(run), []).append(own_name(run))
        return by_tenant

    def count_submitted(self) -> int:
        """Return how many runs are for orchestrators to drive, whether or not one does yet."""
        return int(self._db("ZCARD", keys.QUEUED))

    def is_any_owned(self) -> bool:
        """Return whether any process drives a run."""
        return any(self._db.scan(keys.OWNER))

    def orchestrators(self, *, alive: str | None = None, gone: str | None = None) -> list[str]:
        """Return the names of the orchestrators that were heard from in the last 5 s.

        First record a heartbeat of the one named `alive`, and forget the one named `gone`.
        """
        return [name.decode() for name in self._op("orchestrators", alive=alive, gone=gone)]


def _parse_outline(run: str, reply: list[Any]) -> RunOutline | None:
    """Return a run's outline from what `journal.lua` replies, or None if there is no such run."""
    status, task, creator, place, labels = reply
    if status is None:
        return None
    folders = json.loads(place)["folders"] if place else None
    return {
        "id": run,
        "status": status.decode(),
        "task": task.decode(),
        "creator": creator.decode() if creator else None,
        "project": folders[0] if folders else None,
        "labels": json.loads(labels) if labels else {},
    }


def _parse_place(stored: bytes | None) -> RunPlace | None:
    """Return a run's place from the stored field of its record, or None if it has none."""
    return RunPlace.parse(json.loads(stored)) if stored else None
