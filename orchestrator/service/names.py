"""Finds the run or the sandbox that a user means by a name."""

import re

from fumehood.orchestrator.agents import team
from fumehood.orchestrator.api.requests import Lookup
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.journal import Journal
from fumehood.tools.result import InvalidInput, Missing

# The service makes ids of the first length, and a batch of the second.
_GENERATED_ID = re.compile(r"[0-9a-f]{10}|[0-9a-f]{12}")
# A shorter start of an id is too likely to be the name of something that was just removed.
_SHORTEST_FOR_REMOVAL = 4


def resolve(backend: Backend, user: str, lookup: Lookup) -> str:
    """Return the exact name of the run or sandbox that a name, `last` or a shortened id means.

    Raises `InvalidInput` unless the lookup means just one thing.
    """
    name = lookup.name
    if backend.runs.exists(name) or (not lookup.runs_only and backend.sandboxes.find(name)):
        return name
    if name == "last":
        # On a fleet, a run with no recorded creator may be a colleague's.
        may_be_anyones = backend.is_local or not lookup.is_for_removal
        return _last_run(backend.runs, user, lookup.folder, may_be_anyones)
    shortest = _SHORTEST_FOR_REMOVAL if lookup.is_for_removal else 1
    found = _runs_starting_with(backend.runs, name) if len(name) >= shortest else []
    if len(found) > 1:
        raise InvalidInput(f"{name!r} starts several runs' ids; `fumehood ps` lists them")
    if not found:
        what = "run" if lookup.runs_only else "run or sandbox"
        raise Missing(f"there is no {what} {name!r}; `fumehood ps` lists them")
    return found[0]


def _last_run(journal: Journal, user: str, folder: str, may_be_anyones: bool) -> str:
    """Return the user's most recently used run, preferring the runs of the folder's project.

    If it `may_be_anyones`, a user with no run gets the newest from before creators were recorded.
    """
    latest = None
    # This is the latest run that was started in the folder, but on another folder's files.
    started_here = None
    for run, place in journal.recently_used(user):
        if place and place.is_project_of(folder):
            if place.folders:
                return run
            return started_here or run
        if place and place.started_in == folder:
            started_here = started_here or run
        latest = latest or run
    if latest:
        return started_here or latest
    for run in journal.ids() if may_be_anyones else ():
        if not team.parent_of(run) and not journal.origin(run).creator:
            return run
    raise InvalidInput(
        f"there is no run 'last', as {user} has started none; `fumehood ps` lists all"
    )


def _runs_starting_with(journal: Journal, start: str) -> list[str]:
    """Return the runs whose generated id has this start. An id that a user chose never counts."""
    return [
        run
        for run in journal.ids()
        if run.startswith(start)
        and _GENERATED_ID.fullmatch(run)
        and not journal.origin(run).is_id_chosen
    ]
