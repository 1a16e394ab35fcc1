"""Shows a sandbox's port under a host name of its own, so that its pages have another origin."""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fumehood.orchestrator.api.requests import ConnectToPort
from fumehood.orchestrator.api.server_options import ServerOptions
from fumehood.orchestrator.server.console.view_door import ViewRequest
from fumehood.orchestrator.server.e2b import e2b_doors, ports
from fumehood.orchestrator.server.entrance import Entrance
from fumehood.orchestrator.server.exchange import in_worker_thread
from fumehood.orchestrator.server.visit import Visit
from fumehood.orchestrator.service.backend.tokens import PortLink, StoredToken
from fumehood.tools.result import InvalidInput, Json, Missing

_HOST = re.compile(r"port-([0-9a-f]{32})\..*")


def make_link(options: ServerOptions, request: ViewRequest) -> Json:
    """Return the `host` that leads to a run's `port`. Raises `Failure` if nothing listens."""
    run = request.run()["id"]
    target = ConnectToPort.parse({"port": request.number("port", 0)})
    address = request.visit.connection.url
    if not options.domain and not _is_loopback(address.hostname or ""):
        raise InvalidInput(
            "ports need the server's --domain; ask its operator, or use `fumehood forward`"
        )
    request.service.sandboxes.attach(run, target).close()
    identity = request.visit.backend.sandboxes.get(run).identity
    secret = request.visit.backend.tokens.add_port_link(
        PortLink(request.token.id, run, identity, target.port)
    )
    domain = options.domain or f"localhost:{address.port or options.port}"
    return {"host": f"port-{secret}.{domain}"}


def _is_loopback(host: str) -> bool:
    """Return whether a host name or an address stands for the browser's own machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _secret_in_host(scope: Scope) -> str:
    """Return the secret of the link that a request is addressed to, or "" if it is to none."""
    found = _HOST.fullmatch(Headers(scope=scope).get("host", "").lower())
    return found[1] if found else ""


class _LinkDoor(ports.PortDoor):
    """Any request to a link's host. It is made under the token that made the link."""

    def secret_in(self, visit: Visit) -> str:
        """Return no token, since a link's pages never get one."""
        return ""

    def target_of(self, visit: Visit) -> str:
        """Return the link's sandbox, or "" if there is no such link."""
        link = visit.connection.scope.get("port_link")
        return link.sandbox if link else ""

    def find_token_id(self, visit: Visit) -> str:
        """Look the link up, and return the id of its token, or "" if there is no such link."""
        scope = visit.connection.scope
        link = self.entrance.backend.tokens.find_port_link(_secret_in_host(scope))
        if not link:
            return ""
        scope["port_link"] = link
        e2b_doors.set_target(scope, e2b_doors.Target(link.sandbox, link.port))
        return link.token_id

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return True, since the link has named the token."""
        return True

    async def read_fields(self, visit: Visit) -> Json:
        """Return the request's body and its "sandbox". Raises `Missing` if that was removed."""
        link: PortLink = visit.connection.scope["port_link"]
        record = await in_worker_thread(visit.backend.sandboxes.find, link.sandbox)
        if not record or record.identity != link.identity:
            raise Missing("the sandbox of this link was removed")
        return await super().read_fields(visit) | {"sandbox": link.sandbox}

    def carry_out(self, job: e2b_doors.E2bJob) -> object:
        """Pass the request on."""
        return self.handler(job)


class LinkRouter:
    """An ASGI application that takes every request to a link's host, and passes on the others."""

    def __init__(self, others: ASGIApp, entrance: Entrance) -> None:
        self._others = others
        self._door = _LinkDoor(entrance, "port", ports.pass_request, is_recorded=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_for_link = scope["type"] != "lifespan" and _secret_in_host(scope)
        await (self._door if is_for_link else self._others)(scope, receive, send)
