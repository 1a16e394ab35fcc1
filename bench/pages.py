"""The console's first screens, on a large stack beside a small one."""

import contextlib
import functools
from typing import Any

import httpx

from bench.checkpoints import lengthen
from bench.measure import race, show, stack
from tests.support import fake_api
from tests.support.browser import Console, chromium
from tests.support.fleet import free_port


def _copy_run(fleet: Any, run_id: str, copies: int) -> None:
    """Add older runs whose records and journals are those of one run."""
    with fleet.redis.pipeline() as steps:
        for number in range(copies):
            for kind in ("run", "journal"):
                steps.copy(f"fumehood:{kind}:{run_id}", f"fumehood:{kind}:copy{number}")
            steps.zadd("fumehood:runs", {f"copy{number}": 10**15 + number})
        steps.execute()


def _open(console: Console, path: str, selector: str) -> None:
    """Load a page afresh, and wait until it has an element."""
    console.page.goto("about:blank")
    console.page.goto(f"{console.url}/#{path}")
    console.page.wait_for_function(f"() => document.querySelector('{selector}')")


def console() -> None:
    """The list and a search among 10,000 runs, and a run of 2,000 turns, beside ten of each."""
    script = [[fake_api.bash("seq 40")], fake_api.DONE]
    timed: dict[str, dict[str, Any]] = {}
    with contextlib.ExitStack() as held:
        browser = held.enter_context(chromium())
        api = held.enter_context(fake_api.FakeApi(script * 2))
        for runs, turns in ((10, 10), (10_000, 2000)):
            fleet = held.enter_context(stack())
            port = free_port()
            fleet.worker(), fleet.orchestrator(api), fleet.serve("serve", "--port", port)
            (run := fleet.client.submit("Count.")).wait()
            _copy_run(fleet, run.id, runs - 1)
            lengthen(fleet, run.id, turns)
            url, token = f"http://127.0.0.1:{port}", fleet.client.accounts.add_token("ana").token
            page = Console(browser, url, token)
            headers = {"Authorization": f"Bearer {token}"}
            http = held.enter_context(httpx.Client(base_url=url, headers=headers))
            for what, size, path, selector in (
                ("list", f"{runs:,} runs", "/runs", "a.stop"),
                ("search", f"{runs:,} runs", f"/runs?search={run.id}", "a.stop"),
                ("run", f"{turns:,} turns", f"/runs/{run.id}", f"#turn-{turns}"),
            ):
                in_browser = functools.partial(_open, page, path, selector)
                timed.setdefault(f"the {what}, in a browser", {})[size] = (in_browser, 2)
                on_server = functools.partial(http.get, f"/console/views{path}")
                timed.setdefault(f"the {what}, the server's part", {})[size] = (on_server, 5)
        for title, actions in timed.items():
            print(title)
            show(race(actions), next(iter(actions)))
