"""Every route of the console."""

import functools
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from fumehood.orchestrator.api.accounts import Scope
from fumehood.orchestrator.api.server_options import ServerOptions
from fumehood.orchestrator.drawing.templating import STYLE_OF_STEPS
from fumehood.orchestrator.server.console import (
    batch_views,
    file_views,
    fleet_views,
    port_links,
    run_views,
)
from fumehood.orchestrator.server.console.view_door import View, ViewDoor
from fumehood.orchestrator.server.entrance import Entrance

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-cache",
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}
# The console's address ends in # and one of these paths. Each has its scope and its view.
VIEWS: dict[str, tuple[Scope, View]] = {
    "/runs": ("read", run_views.list_runs),
    "/new": ("use", run_views.new_run),
    "/runs/{run}": ("read", run_views.show_run),
    "/runs/{run}/tree": ("read", run_views.show_tree),
    "/runs/{run}/changes": ("read", file_views.show_changes),
    "/runs/{run}/compare": ("read", file_views.compare_turns),
    "/runs/{run}/files": ("read", file_views.browse_files),
    "/runs/{run}/patch": ("read", file_views.download_patch),
    "/batches": ("read", batch_views.list_batches),
    "/batch": ("read", batch_views.show_batch),
    "/fleet": ("admin", fleet_views.show_fleet),
    "/fleet/storage": ("admin", fleet_views.show_storage),
    "/fleet/tenants": ("admin", fleet_views.list_tenants),
    "/fleet/tokens": ("admin", fleet_views.list_tokens),
    "/fleet/audit": ("admin", fleet_views.show_audit_log),
}


def _route_to_file(path: str, file: Path) -> Route:
    """Return the route that serves one of the console's own files, which need no token."""
    content = file.read_bytes()

    async def send(_request: Request) -> Response:
        """Answer with the file."""
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return Route(path, send)


def all_routes(entrance: Entrance, options: ServerOptions) -> list[BaseRoute]:
    """Return the routes of the console's page, its files, its views and its links to ports."""
    routes: list[BaseRoute] = [_route_to_file("/", _STATIC / "index.html")]
    for file in (*_STATIC.iterdir(), STYLE_OF_STEPS):
        if file.suffix in _MEDIA_TYPES:
            routes.append(_route_to_file(f"/console/static/{file.name}", file))
    for path, (scope, view) in VIEWS.items():
        # As in the API, whoever reads a sandbox's files is recorded.
        is_audited = view.__module__ == file_views.__name__
        door = ViewDoor(entrance, view.__name__, scope, view, is_audited)
        routes.append(Route(f"/console/views{path}", door, methods=["GET"]))
    make_link = functools.partial(port_links.make_link, options)
    link_door = ViewDoor(entrance, "open_port", "use", make_link, is_audited=True)
    return [*routes, Route("/console/links/{run}", link_door, methods=["POST"])]
