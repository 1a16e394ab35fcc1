"""What an operator looks after: workers, queues, storage, tenants, tokens and the audit log."""

import collections
import time

from fumehood.orchestrator.agents.team import parent_of
from fumehood.orchestrator.api import accounts, requests
from fumehood.orchestrator.server.console.view_door import ViewRequest

_HOUR_SECONDS = 3600
_PLOTTED_HOURS = 24
_MAX_PLOTTED_RUNS = 2000
_AUDIT_ENTRIES = 50
_LARGEST_ITEMS = 10


def show_fleet(request: ViewRequest) -> str:
    """Draw the workers and the queues, with the runs that began in each of the last hours."""
    runs = request.service.runs.query(requests.RunQuery(limit=_MAX_PLOTTED_RUNS))
    counts = [0] * _PLOTTED_HOURS
    costs = [0.0] * _PLOTTED_HOURS
    for run in runs:
        hours_ago = int(max(time.time() - run["created"], 0) // _HOUR_SECONDS)
        # A parent's cost has its child's.
        if hours_ago < _PLOTTED_HOURS and not parent_of(run["id"]):
            counts[-1 - hours_ago] += 1
            costs[-1 - hours_ago] += run["cost"] or 0
    return request.draw(
        "fleet.html",
        status=request.service.status(),
        counts=counts,
        costs=costs,
        is_cut=len(runs) == _MAX_PLOTTED_RUNS,
        most_plotted=_MAX_PLOTTED_RUNS,
    )


def show_storage(request: ViewRequest) -> str:
    """Draw what takes room in the store, by kind, and the largest single things."""
    usage = request.service.disk_usage()
    by_kind: collections.Counter[str] = collections.Counter()
    for item in usage["stored"]:
        by_kind[item["kind"]] += item["bytes"]
    largest = usage["stored"][:_LARGEST_ITEMS]
    return request.draw("storage.html", usage=usage, by_kind=by_kind, largest=largest)


def list_tenants(request: ViewRequest) -> str:
    """Draw each tenant with what it uses of its quotas."""
    return request.draw("tenants.html", tenants=request.service.accounts.tenants())


def list_tokens(request: ViewRequest) -> str:
    """Draw the tokens, and the form that makes one."""
    return request.draw("tokens.html", tokens=request.service.accounts.tokens(), now=time.time())


def show_audit_log(request: ViewRequest) -> str:
    """Draw a page of a tenant's audit log."""
    fields = {name: request.text(name) or None for name in ("tenant", "after")}
    query = accounts.AuditQuery.parse({**fields, "limit": _AUDIT_ENTRIES})
    entries = request.service.accounts.audit(query)
    return request.draw("audit.html", entries=entries, has_more=len(entries) == _AUDIT_ENTRIES)
