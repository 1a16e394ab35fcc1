"""The caller's side: the client, the model loop and the command line."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client
    from fumehood.orchestrator.client.run import Outcome, Run
    from fumehood.orchestrator.client.sandbox import Completed, Sandbox
    from fumehood.tools.result import Failure, InvalidInput, Result

__all__ = ["Client", "Completed", "Failure", "InvalidInput", "Outcome", "Result", "Run", "Sandbox"]
UNSUPPORTED = "fumehood runs on Linux and macOS. On Windows, install and use it inside WSL 2."


def is_supported() -> bool:
    """Whether this system has the file locks and the signals of POSIX."""
    try:
        importlib.import_module("fcntl")
    except ImportError:
        return False
    return True


def __getattr__(name: str) -> object:
    """The names load on first use, so that `__main__` runs before any heavy import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not is_supported():
        raise ImportError(UNSUPPORTED)
    home = {"Client": "client", "Outcome": "run", "Run": "run"}.get(name, "sandbox")
    return getattr(importlib.import_module(f"{__name__}.client.{home}"), name)
