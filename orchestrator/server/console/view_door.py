"""Serves the console's views, under the same tokens, scopes and limits as the API."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from fumehood.orchestrator.api.accounts import Scope, TokenInfo
from fumehood.orchestrator.api.http import wire_errors
from fumehood.orchestrator.api.http.routes import BYTES, check_names
from fumehood.orchestrator.api.replies import ACTIVE, RunInfo
from fumehood.orchestrator.drawing import templating
from fumehood.orchestrator.server.entrance import Door, Entrance, retry_headers
from fumehood.orchestrator.server.visit import Visit, to_json
from fumehood.orchestrator.service.leftovers import ProcessLeftovers
from fumehood.orchestrator.service.service import Service
from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import Failure, InvalidInput, Json, Missing

_MAX_DIGITS = 12
_templates = templating.environment(Path(__file__).with_name("views"))


@dataclasses.dataclass
class ViewRequest:
    """A request for a view, and the service that acts for its token."""

    visit: Visit
    service: Service

    @property
    def token(self) -> TokenInfo:
        """Return the token that the request is made under."""
        return self.visit.token.info

    def text(self, name: str) -> str:
        """Return a field of the query string, or "" if there is none."""
        return self.visit.connection.query_params.get(name, "")

    def path(self, name: str) -> str:
        """Return a field of the query string as a path, whose bytes need not be UTF-8."""
        query = self.visit.connection.scope["query_string"].decode("latin-1")
        path: str = dict(parse_qsl(query, errors="surrogateescape")).get(name, "")
        if "\0" in path:
            raise InvalidInput("a path cannot hold a NUL character")
        return path

    def number(self, name: str, default: int) -> int:
        """Return a field of the query string as a whole number. Raises `InvalidInput`."""
        given = self.text(name)
        if given and not (given.isdecimal() and len(given) <= _MAX_DIGITS):
            raise InvalidInput(f"{name} must be a whole number, not {quoted(given)}")
        return int(given) if given else default

    def run(self) -> RunInfo:
        """Return the row of the run in the request's path. Raises `Missing`."""
        run_id = self.visit.connection.path_params["run"]
        check_names([run_id])
        if info := self.service.runs.find(run_id):
            return info
        raise Missing(f"there is no run {quoted(run_id)}")

    def draw(self, template: str, **values: Any) -> str:
        """Return a template, filled in with some values and with what the token may do."""
        shared = {"me": self.token, "active_statuses": ACTIVE, "query": self.text}
        return _templates.get_template(template).render(shared | values)


# A view returns HTML, the bytes of a download, or JSON.
View = Callable[[ViewRequest], str | bytes | Json]


class ViewDoor(Door):
    """One view. Its token comes in a header, never in a cookie, so no other page can use it."""

    def __init__(self, entrance: Entrance, action: str, scope: Scope, view: View, is_audited: bool):
        super().__init__(entrance, f"console.{action}", scope, is_audited)
        self._view = view

    async def handle(self, visit: Visit) -> None:
        """Draw the view in a thread, and send it."""
        service = Service(visit.backend, visit.token.info.user, ProcessLeftovers(visit.backend))
        drawn = await visit.result_of(lambda: self._view(ViewRequest(visit, service)))
        if isinstance(drawn, dict):
            await visit.answer(to_json(drawn))
        elif isinstance(drawn, str):
            await visit.begin("text/html; charset=utf-8")
            await visit.write(drawn.encode(errors="replace"), is_last=True)
        else:
            await visit.begin(BYTES)
            await visit.write(drawn, is_last=True)

    async def fail(self, visit: Visit, error: Failure | OSError) -> None:
        """Send an error in the shape that the API gives it."""
        fields = to_json(wire_errors.encode(error))
        await visit.answer(fields, wire_errors.status_of(error), retry_headers(error))
