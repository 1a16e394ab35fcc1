"""The port on which a worker or an orchestrator serves its Prometheus metrics."""

import re
from typing import Any

from fumehood.sandbox.config.options import quoted
from fumehood.tools.result import Failure, InvalidInput


def address(value: Any, name: str) -> str:
    """Parses PORT, which is loopback only, or HOST:PORT."""
    if not re.fullmatch(r"(.*:)?\d{1,5}", spelled := quoted(value).strip("'")):
        raise InvalidInput(f"{name} must be PORT or HOST:PORT, not {quoted(value)}")
    return spelled


def listen(where: str) -> None:
    """Serve this process's metrics, in a thread. Raises `Failure`."""
    import prometheus_client

    host, _, port = where.rpartition(":")
    try:
        prometheus_client.start_http_server(int(port), host or "127.0.0.1")
    except (OSError, ValueError, OverflowError) as error:
        raise Failure(f"Cannot serve metrics on {where}: {error}") from None
