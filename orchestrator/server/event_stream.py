"""Sends a run's events as server-sent events, from any index of its journal on."""

import asyncio
import contextlib
from typing import Any

from fumehood.orchestrator.api.http import frames
from fumehood.orchestrator.api.http.bodies import EventsQuery
from fumehood.orchestrator.api.http.routes import EVENT_STREAM
from fumehood.orchestrator.server.exchange import ClientGone, in_worker_thread, reporter
from fumehood.orchestrator.server.news_hub import NewsHub
from fumehood.orchestrator.server.visit import Visit, to_json
from fumehood.orchestrator.service.run_service import RunService

# A comment only shows that the server is there.
_COMMENT = b":\n\n"


def named_event(kind: str, value: Any) -> bytes:
    """Return a server-sent event that is none of the run's: a "report", an "error" or "done"."""
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), to_json(value))


async def send(visit: Visit, hub: NewsHub, runs: RunService, query: EventsQuery) -> None:
    """Send the events of the run in a request's path, and then "done".

    A journaled event's id is the number of events up to and with it.
    """
    if last_id := visit.connection.headers.get("Last-Event-ID"):
        query = EventsQuery.parse({"start": last_id, "follow": query.follow})
    reports: list[str] = []
    reporter.set(reports.append)
    follower = await in_worker_thread(
        runs.follower, visit.connection.path_params["run"], query.start
    )
    has_hung_up = asyncio.Event()
    with hub.following(follower.channel) as inbox:

        def note_hang_up() -> None:
            """End the wait for news, and the stream."""
            has_hung_up.set()
            inbox.put_nowait(None)

        visit.on_hang_up(note_hang_up)
        news = None
        while not has_hung_up.is_set():
            count = follower.seen
            events = await in_worker_thread(follower.read, news)
            pieces = [named_event("report", line) for line in reports]
            reports.clear()
            for event in events:
                if "live" not in event:
                    count += 1
                    pieces.append(b"id: %d\n" % count)
                pieces.append(b"data: %s\n\n" % to_json(event))
            if not visit.has_begun:
                await visit.begin(EVENT_STREAM)
            await visit.write(b"".join(pieces) or _COMMENT)
            if follower.is_over or not query.follow:
                await visit.write(named_event("done", {}), is_last=True)
                return
            news = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(frames.PING_SECONDS):
                    news = await inbox.get() if follower.may_wait else None
    raise ClientGone
