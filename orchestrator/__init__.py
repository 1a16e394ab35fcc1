"""The model loop, its journal, the client and the command line."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fumehood.orchestrator.box import Completed, Sandbox
    from fumehood.orchestrator.client import Client
    from fumehood.orchestrator.runs.handle import Outcome, Run
    from fumehood.tools.result import Failure, InvalidInput, Result

__all__ = ["Client", "Completed", "Failure", "InvalidInput", "Outcome", "Result", "Run", "Sandbox"]


def __getattr__(name: str) -> object:
    """The names load on first use, so that `__main__` runs before any heavy import."""
    for home in ("client", "box", "runs.handle") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
