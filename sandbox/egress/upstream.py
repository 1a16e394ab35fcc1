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

_DEFAULT_PROXY_PORT = 80
_TUNNEL_TIMEOUT_SECONDS = 20


class Upstream:
    """Chooses the worker's own proxy for a connection, by HTTP_PROXY, HTTPS_PROXY and NO_PROXY."""

    def __init__(self, proxies: Mapping[str, str]) -> None:
        """Take `proxies` as urllib reads them from the environment: by "http", "https" and "no"."""
        self._no_proxy = proxies.get("no", "")
        self._urls: dict[str, str] = {}
        for scheme in ("http", "https"):
            if url := proxies.get(scheme):
                self._urls[scheme] = url if "://" in url else f"http://{url}"

    def url_for(self, scheme: str, host: str, port: int) -> str | None:
        """Return the URL of the proxy for a connection to `host`, or None to connect directly.

        Raises `InvalidInput` if the worker's setting is not a valid http:// URL.
        """
        url = self._urls.get(scheme)
        if not url or self._is_exempt(host, port):
            return None
        if not _is_http_url(url):
            raise InvalidInput(
                f"The worker's {scheme.upper()}_PROXY must look like http://host:3128."
            )
        return url

    def _is_exempt(self, host: str, port: int) -> bool:
        """Return whether NO_PROXY covers the host, by its name or by a network like 10.0.0.0/8."""
        if address := as_address(host):
            for entry in self._no_proxy.split(","):
                # An entry that is a name and not a network raises `ValueError`.
                with contextlib.suppress(ValueError):
                    if address in ipaddress.ip_network(entry.strip()):
                        return True
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        return bool(bypass(f"{host}:{port}", {"no": self._no_proxy}))


def _is_http_url(url: str) -> bool:
    """Return whether `url` has the scheme http and a host, and a valid port if it has any."""
    try:
        parts = urllib.parse.urlsplit(url)
        # Reading the port raises `ValueError` if it is not a valid number.
        _ = parts.port
    except ValueError:
        return False
    return parts.scheme == "http" and bool(parts.hostname)


def tunnel(url: str, host: str, port: int) -> socket.socket:
    """Return a socket to `host` and `port`, opened with CONNECT through the proxy at `url`.

    Raises `OSError`, whose text never contains the proxy's password.
    """
    parts = urllib.parse.urlsplit(url)
    headers = {}
    if parts.username:
        credentials = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
        encoded = base64.b64encode(credentials.encode()).decode()
        headers["Proxy-Authorization"] = f"Basic {encoded}"
    connection = http.client.HTTPConnection(
        parts.hostname or "", parts.port or _DEFAULT_PROXY_PORT, timeout=_TUNNEL_TIMEOUT_SECONDS
    )
    connection.set_tunnel(host, port, headers)
    try:
        connection.connect()
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise OSError(f"the worker's own proxy failed: {error}") from None
    assert isinstance(connection.sock, socket.socket)
    return connection.sock
