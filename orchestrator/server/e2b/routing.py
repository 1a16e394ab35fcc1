"""Every route of E2B's API, and which of them a request is for."""

import re

from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from fumehood.orchestrator.api.accounts import Scope as TokenScope
from fumehood.orchestrator.api.server_options import ServerOptions
from fumehood.orchestrator.server.e2b import (
    code_runs,
    commands,
    control_plane,
    file_content,
    filesystem,
    lifetimes,
    ports,
    template_builds,
)
from fumehood.orchestrator.server.e2b.e2b_doors import (
    ConnectDoor,
    ControlDoor,
    E2bJob,
    Handler,
    Inside,
    SandboxDoor,
    StreamDoor,
    Target,
    set_target,
)
from fumehood.orchestrator.server.e2b.refusals import NotRunning, NotServed
from fumehood.orchestrator.server.entrance import Entrance

# In E2B's sandboxes, its own agent and its code interpreter listen on these ports.
_AGENT_PORT = 49983
_INTERPRETER_PORT = 49999
_HOST = re.compile(rf"(\d{{1,5}})-({lifetimes.SANDBOX_ID.pattern})\..*")
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]
_BOX = "/sandboxes/{sandbox}"

# Each row has a method, the paths, the action for the audit log, the scope, and the handler.
# fmt: off
CONTROL_PLANE: list[tuple[str, list[str], str, TokenScope, Handler]] = [
    ("POST", ["/sandboxes", "/v2/sandboxes"], "create", "use", control_plane.create),
    ("GET", ["/sandboxes", "/v2/sandboxes"], "list", "read", control_plane.list_sandboxes),
    ("GET", [_BOX], "describe", "read", control_plane.describe),
    ("DELETE", [_BOX], "kill", "use", control_plane.kill),
    ("POST", [f"{_BOX}/timeout"], "set_timeout", "use", control_plane.set_timeout),
    ("POST", [f"{_BOX}/refreshes"], "refresh", "use", control_plane.refresh),
    ("POST", [f"{_BOX}/pause"], "pause", "use", control_plane.pause),
    ("POST", [f"{_BOX}/connect", f"/v2{_BOX}/connect", f"{_BOX}/resume"], "connect", "use",
        control_plane.connect),
    ("PUT", [f"{_BOX}/network"], "change_network", "use", control_plane.change_network),
    ("POST", [f"{_BOX}/fork"], "fork", "use", control_plane.fork),
    ("POST", [f"{_BOX}/snapshots"], "take_snapshot", "use", control_plane.take_snapshot),
    ("GET", ["/snapshots"], "list_snapshots", "read", control_plane.list_snapshots),
    ("GET", ["/templates/aliases/{template}"], "find_template", "read",
        control_plane.find_template),
    ("DELETE", ["/templates/{template}"], "delete_template", "use", control_plane.delete_template),
    ("POST", ["/v3/templates"], "request_build", "use", template_builds.request_build),
    ("GET", ["/templates/{template}/files/{hash}"], "ask_for_files", "use",
        template_builds.ask_for_files),
    ("POST", ["/v2/templates/{template}/builds/{build}"], "start_build", "use",
        template_builds.start_build),
    ("GET", ["/templates/{template}/builds/{build}/status"], "report_build", "read",
        template_builds.report_build),
]
# fmt: on
# Any other route of E2B's control plane starts with one of these.
_OTHER_STARTS = (
    *("sandboxes", "snapshots", "templates", "volumes", "secrets", "teams", "events", "v2", "v3"),
    *("api-keys", "access-tokens"),
)


def _refuse_route(job: E2bJob) -> None:
    """Refuse a route of E2B's that is not served, by its name."""
    scope = job.visit.connection.scope
    raise NotServed(f"E2B's route {scope['method']} {scope['path'][:200]}")


def control_routes(entrance: Entrance, options: ServerOptions) -> list[BaseRoute]:
    """Return the routes of E2B's control plane."""
    domain = options.domain or f"localhost:{options.port}"
    routes: list[BaseRoute] = [
        Route(path, ControlDoor(entrance, action, scope, handler, domain), methods=[method])
        for method, paths, action, scope, handler in CONTROL_PLANE
        for path in paths
    ]
    files = template_builds.BuildFilesDoor(
        entrance, "take_files", "use", template_builds.take_files
    )
    routes.append(Route("/templates/{template}/files/{hash}", files, methods=["PUT"]))
    other = ControlDoor(entrance, "other", "read", _refuse_route)
    for start in _OTHER_STARTS:
        for path in (f"/{start}", f"/{start}/{{rest:path}}"):
            routes.append(Route(path, other, methods=_METHODS))
    return routes


def _check_health(job: E2bJob) -> None:
    """Answer if the sandbox is running."""
    inside = Inside(job)
    if not job.visit.backend.sandboxes.find(inside.id):
        raise NotRunning(inside.id)


def agent_routes(entrance: Entrance) -> list[Route]:
    """Return the routes that E2B's agent serves in each of its sandboxes."""
    process, folders = "/process.Process", "/filesystem.Filesystem"
    # Each row has a path, the action, the handler, and whether it goes into the audit log.
    single: list[tuple[str, str, Handler, bool]] = [
        (f"{process}/List", "list_processes", commands.list_running, False),
        (f"{process}/Update", "resize", commands.resize, False),
        (f"{process}/SendInput", "send_input", commands.send_input, False),
        (f"{process}/CloseStdin", "close_stdin", commands.close_stdin, False),
        (f"{process}/SendSignal", "send_signal", commands.send_signal, True),
        (f"{folders}/Stat", "describe_file", filesystem.describe, False),
        (f"{folders}/ListDir", "list_folder", filesystem.list_folder, False),
        (f"{folders}/MakeDir", "make_folder", filesystem.make_folder, True),
        (f"{folders}/Move", "move", filesystem.move, True),
        (f"{folders}/Remove", "remove", filesystem.remove, True),
        (f"{folders}/CreateWatcher", "create_watcher", filesystem.create_watcher, True),
        (f"{folders}/GetWatcherEvents", "watcher_events", filesystem.watcher_events, False),
        (f"{folders}/RemoveWatcher", "remove_watcher", filesystem.remove_watcher, False),
    ]
    posted = {
        f"{process}/Start": StreamDoor(entrance, "run", commands.start, commands.KEEP_ALIVE),
        f"{process}/Connect": StreamDoor(entrance, "follow", commands.connect, commands.KEEP_ALIVE),
        f"{process}/StreamInput": commands.InputStreamDoor(
            entrance, "stream_input", commands.send_input, {}
        ),
        f"{folders}/WatchDir": StreamDoor(
            entrance, "watch", filesystem.watch, filesystem.KEEP_ALIVE
        ),
        "/files": file_content.UploadDoor(entrance, "write_file", file_content.upload),
        **{row[0]: ConnectDoor(entrance, *row[1:]) for row in single},
    }
    return [
        *(Route(path, door, methods=["POST"]) for path, door in posted.items()),
        Route(
            "/files",
            file_content.DownloadDoor(entrance, "read_file", file_content.download),
            methods=["GET"],
        ),
        Route("/health", SandboxDoor(entrance, "health", _check_health, False), methods=["GET"]),
    ]


def interpreter_routes(entrance: Entrance) -> list[Route]:
    """Return the routes that E2B's code interpreter serves in each of its sandboxes."""
    rows: list[tuple[str, str, str, Handler]] = [
        ("GET", "/contexts", "list_contexts", code_runs.list_contexts),
        ("POST", "/contexts", "create_context", code_runs.create_context),
        ("DELETE", "/contexts/{context}", "remove_context", code_runs.end_context),
        ("POST", "/contexts/{context}/restart", "restart_context", code_runs.end_context),
    ]
    execute = code_runs.ExecuteDoor(entrance, "run_code", code_runs.execute)
    routes = [Route("/execute", execute, methods=["POST"])]
    for method, path, action, handler in rows:
        door = code_runs.ContextDoor(entrance, action, handler, is_recorded=method != "GET")
        routes.append(Route(path, door, methods=[method]))
    return routes


def _find_target(scope: Scope) -> Target | None:
    """Return the sandbox and the port that a request's host or headers name, if they name any."""
    headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
    if named := _HOST.fullmatch(headers.get(b"host", "").lower()):
        return Target(named[2], int(named[1]))
    sandbox = headers.get(b"e2b-sandbox-id")
    if not sandbox and scope["path"] == "/files":  # Its signature may tell its sandbox.
        return Target("", _AGENT_PORT)
    port = headers.get(b"e2b-sandbox-port", str(_AGENT_PORT))
    return Target(sandbox[:100], int(port)) if sandbox and re.fullmatch(r"\d{1,5}", port) else None


class SandboxRouter:
    """An ASGI application that takes the requests for a sandbox's inside, and passes on others."""

    def __init__(self, others: ASGIApp, entrance: Entrance) -> None:
        self._others = others
        self._any_port = ports.PortDoor(entrance, "port", ports.pass_request, is_recorded=False)
        other = Route(
            "/{rest:path}", SandboxDoor(entrance, "other", _refuse_route, False), methods=_METHODS
        )
        self._by_port = {
            _AGENT_PORT: Router([*agent_routes(entrance), other], redirect_slashes=False),
            _INTERPRETER_PORT: Router(
                [*interpreter_routes(entrance), other], redirect_slashes=False
            ),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        target = _find_target(scope) if scope["type"] != "lifespan" else None
        if not target:
            await self._others(scope, receive, send)
            return
        set_target(scope, target)
        await self._by_port.get(target.port, self._any_port)(scope, receive, send)
