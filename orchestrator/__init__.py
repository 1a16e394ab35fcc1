"""The caller's side: the client, the service, the model loop and the command line."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fumehood.orchestrator.api.replies import Completed
    from fumehood.orchestrator.client.async_client import AsyncClient
    from fumehood.orchestrator.client.client import Client
    from fumehood.orchestrator.client.run import Outcome, Run
    from fumehood.orchestrator.client.sandbox import Sandbox
    from fumehood.tools.result import Failure, InvalidInput, Result

__all__ = [
    "AsyncClient",
    "Client",
    "Completed",
    "Failure",
    "InvalidInput",
    "Outcome",
    "Result",
    "Run",
    "Sandbox",
]
UNSUPPORTED = "fumehood runs on Linux and macOS. On Windows, install and use it inside WSL 2."

_MODULE_OF = {
    "AsyncClient": "fumehood.orchestrator.client.async_client",
    "Client": "fumehood.orchestrator.client.client",
    "Completed": "fumehood.orchestrator.api.replies",
    "Failure": "fumehood.tools.result",
    "InvalidInput": "fumehood.tools.result",
    "Outcome": "fumehood.orchestrator.client.run",
    "Result": "fumehood.tools.result",
    "Run": "fumehood.orchestrator.client.run",
    "Sandbox": "fumehood.orchestrator.client.sandbox",
}


def is_supported() -> bool:
    """Return whether this system has the file locks and the signals of POSIX."""
    try:
        importlib.import_module("fcntl")
    except ImportError:
        return False
    return True


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that `fumehood --help` loads no heavy library."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not is_supported():
        raise ImportError(UNSUPPORTED)
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
