"""Serves the Prometheus metrics of a worker or an orchestrator on a port."""

import re
from typing import Any

from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import Failure, InvalidInput


def address(value: Any, name: str) -> str:
    """Return the option `name` as the text PORT, which means loopback only, or HOST:PORT.

    Raises `InvalidInput` if the value is neither.
    """
    spelled = quoted(value).strip("'")
    if not re.fullmatch(r"(.*:)?\d{1,5}", spelled):
        raise InvalidInput(f"{name} must be PORT or HOST:PORT, not {quoted(value)}")
    return spelled


def listen(where: str) -> None:
    """Serve this process's metrics in a thread, at PORT on loopback or at HOST:PORT.

    Raises `Failure` if the address cannot be used.
    """
    import prometheus_client

    host, _, port = where.rpartition(":")
    try:
        prometheus_client.start_http_server(int(port), host or "127.0.0.1")
    except (OSError, ValueError, OverflowError) as error:
        raise Failure(f"Cannot serve metrics on {where}: {error}") from None
