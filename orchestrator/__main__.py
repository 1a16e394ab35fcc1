"""The `fumehood` command."""

import gc
import importlib
import sys
from typing import Any

from fumehood.orchestrator import UNSUPPORTED, is_supported


def _import_redis_quickly() -> None:
    """If OpenTelemetry is installed, redis-py spends 50 ms on it, for metrics that stay off."""
    hidden: dict[str, Any] = {} if "opentelemetry" in sys.modules else {"opentelemetry": None}
    sys.modules.update(hidden)
    importlib.import_module("redis")
    for name in hidden:
        del sys.modules[name]


def main() -> None:
    """Exits with the command's code."""
    if not is_supported():
        print(UNSUPPORTED, file=sys.stderr)
        sys.exit(125)
    gc.disable()  # until the command is loaded: collecting was a quarter of a short one's time
    _import_redis_quickly()
    from fumehood.orchestrator.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
