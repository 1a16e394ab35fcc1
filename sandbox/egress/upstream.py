"""The proxy that the worker itself must use, on a network that has no other way out."""

import base64
import contextlib
import http.client
import ipaddress
import socket
import urllib.parse
import urllib.request
from collections.abc import Mapping

from fumehood.sandbox.contract.allowlist import as_address
from fumehood.tools.result import InvalidInput


class Upstream:
    """From `proxies`, as urllib reads them from the environment."""

    def __init__(self, proxies: Mapping[str, str]) -> None:
        self._exempt = proxies.get("no", "")
        self._urls = {
            scheme: url if "://" in url else f"http://{url}"
            for scheme in ("http", "https")
            if (url := proxies.get(scheme))
        }

    def url_for(self, scheme: str, host: str, port: int) -> str | None:
        """The proxy for a connection, or None if it is direct. Raises `InvalidInput`."""
        if not (url := self._urls.get(scheme)) or self._is_exempt(host, port):
            return None
        with contextlib.suppress(ValueError):
            if (parts := urllib.parse.urlsplit(url)).scheme == "http" and parts.hostname:
                parts.port  # noqa: B018  # raises if it is no number
                return url
        raise InvalidInput(f"The worker's {scheme.upper()}_PROXY must look like http://host:3128.")

    def _is_exempt(self, host: str, port: int) -> bool:
        address = as_address(host)
        for entry in self._exempt.split(",") if address else ():
            with contextlib.suppress(ValueError):
                if address in ipaddress.ip_network(entry.strip()):
                    return True
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        return bool(bypass(f"{host}:{port}", {"no": self._exempt}))


def tunnel(url: str, host: str, port: int) -> socket.socket:
    """A connection through a proxy. Raises `OSError`, whose text never holds the password."""
    parts, headers = urllib.parse.urlsplit(url), {}
    if parts.username:
        pair = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    connection = http.client.HTTPConnection(parts.hostname or "", parts.port or 80, timeout=20)
    connection.set_tunnel(host, port, headers)
    try:
        connection.connect()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise OSError(f"the worker's own proxy failed: {error}") from None
    assert isinstance(connection.sock, socket.socket)
    return connection.sock
