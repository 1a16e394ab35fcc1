"""Puts the service's routes together, and serves them with uvicorn."""

import asyncio
import contextlib
import errno
import logging
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Callable

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp

from fumehood.orchestrator.api.http import wire_errors
from fumehood.orchestrator.api.http.routes import ROUTES
from fumehood.orchestrator.api.server_options import ServerOptions
from fumehood.orchestrator.server import chores, exchange, openapi
from fumehood.orchestrator.server.api_doors import ApiDoor, SocketDoor
from fumehood.orchestrator.server.console import console_routes
from fumehood.orchestrator.server.console.own_login import OwnLogin
from fumehood.orchestrator.server.console.port_links import LinkRouter
from fumehood.orchestrator.server.e2b import routing
from fumehood.orchestrator.server.entrance import Entrance
from fumehood.orchestrator.server.news_hub import NewsHub
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config.values import MIB
from fumehood.tools.result import Failure, InvalidInput

_MAX_MESSAGE_BYTES = 8 * MIB
# An idle connection stays for longer than those of the usual clients and proxies do.
_KEEP_ALIVE_SECONDS = 75
# After SIGTERM, open requests get this long. Clients then take them to another server.
_SHUTDOWN_SECONDS = 5
_WANTED_OPEN_FILES = 65536
log = logging.getLogger("fumehood")


async def _no_such_route(request: Request, error: Exception) -> JSONResponse:
    """Answer a request that no route takes, in the shape of every other error."""
    assert isinstance(error, HTTPException)
    refusal = InvalidInput("there is no such route; /openapi.json lists them")
    return JSONResponse(wire_errors.encode(refusal), error.status_code, error.headers)


async def _describe(_request: Request) -> JSONResponse:
    """Answer with the OpenAPI document."""
    return JSONResponse(await exchange.in_worker_thread(openapi.document))


async def _say_alive(_request: Request) -> JSONResponse:
    """Answer a proxy's check that this server is there."""
    return JSONResponse({})


def make_application(backend: Backend, options: ServerOptions, login: OwnLogin | None) -> ASGIApp:
    """Return the ASGI application that serves our own API, E2B's, and the console."""
    entrance = Entrance(backend)
    hub = NewsHub(backend)
    routes: list[BaseRoute] = []
    for action, route in ROUTES.items():
        if route.method == "WEBSOCKET":
            socket_door = SocketDoor(entrance, hub, action, options.session_timeout)
            routes.append(WebSocketRoute(route.path, socket_door))
        else:
            door = ApiDoor(entrance, hub, action, options.session_timeout)
            routes.append(Route(route.path, door, methods=[route.method]))
    routes += [Route("/openapi.json", _describe), Route("/healthz", _say_alive)]

    routes += console_routes.all_routes(entrance, options)
    if login:
        routes.append(login.route)

    @contextlib.asynccontextmanager
    async def lifespan(_application: Starlette) -> AsyncIterator[None]:
        """Listen for the news of runs, and do the chores, for as long as the server runs."""
        shared = chores.Chores(backend, options.session_timeout)
        work = (entrance.end_requests_of_ended_tokens, shared.start_due_timers, shared.trim_results)
        with hub.listening():
            tasks = [asyncio.ensure_future(chores.repeat(chore)) for chore in work]
            yield
            for task in tasks:
                task.cancel()
            if login:
                await exchange.in_worker_thread(login.end)

    application = Starlette(
        routes=[*routes, *routing.control_routes(entrance, options)],
        exception_handlers={HTTPException: _no_such_route},
        lifespan=lifespan,
    )
    application.router.redirect_slashes = False
    return LinkRouter(routing.SandboxRouter(application, entrance), entrance)


def _listen(options: ServerOptions) -> socket.socket:
    """Return the socket to serve on. Raises `Failure` if its address cannot be used."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=4096)
    except OSError as error:
        where = f"{options.host} port {options.port}"
        if error.errno == errno.EADDRINUSE:
            raise Failure(
                f"Cannot listen on {where}, which is in use. Choose another --port."
            ) from None
        raise Failure(f"Cannot listen on {where}: {error.strerror}.") from None


def _allow_many_connections() -> None:
    """Raise this process's limit on open files as far as it may, since each follower takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def serve(options: ServerOptions) -> None:
    """Serve until SIGTERM or SIGINT, and print the address once requests are taken."""

    def announce(url: str) -> None:
        """Log and print the address."""
        log.info("serve ready", extra={"url": url})
        print(url, flush=True)

    _serve(Backend(report=exchange.report), options, announce)


def serve_own_console(port: int, opens_browser: bool, show: Callable[[str], None]) -> None:
    """Serve this machine's user on loopback. `show` gets an address that signs that user in."""
    backend = Backend(report=exchange.report)
    login = OwnLogin(backend)

    def announce(url: str) -> None:
        """Show the address, and open it."""
        show(url + login.path_with_token)
        if opens_browser:
            login.open_browser(url)

    try:
        _serve(backend, ServerOptions(port=port), announce, login)
    finally:
        login.end()


def _serve(
    backend: Backend,
    options: ServerOptions,
    announce: Callable[[str], None],
    login: OwnLogin | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. `announce` gets the address once requests are taken."""
    if bool(options.tls_cert) != bool(options.tls_key):
        raise InvalidInput("--tls-cert and --tls-key go together")
    _allow_many_connections()
    listener = _listen(options)
    port = listener.getsockname()[1]
    backend.ensure_worker()
    config = uvicorn.Config(
        make_application(backend, options.replace(port=port), login),
        log_config=None,
        access_log=False,
        server_header=False,
        ws_max_size=_MAX_MESSAGE_BYTES,
        ws_ping_interval=None,
        ws_per_message_deflate=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1 if login else _SHUTDOWN_SECONDS,
        backlog=4096,
        ssl_certfile=options.tls_cert,
        ssl_keyfile=options.tls_key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise InvalidInput(f"cannot load --tls-cert and --tls-key: {error}") from None
    host = f"[{options.host}]" if ":" in options.host else options.host
    announce(f"{'https' if options.tls_cert else 'http'}://{host}:{port}")
    uvicorn.Server(config).run([listener])
