"""The `fumehood` command."""

import atexit
import contextlib
import gc
import os
import sys

from fumehood.orchestrator import UNSUPPORTED, is_supported


def main() -> None:
    """Exits with the command's code."""
    if not is_supported():
        print(UNSUPPORTED, file=sys.stderr)
        sys.exit(125)
    gc.disable()  # until the command is loaded
    ended: list[int] = []
    atexit.register(_leave, ended)  # first, so that it runs after every library's own handler
    from fumehood.orchestrator.cli import main as cli

    ended.append(cli.main())
    sys.exit(ended[0])


def _leave(ended: list[int]) -> None:
    """Skip freeing every module and object, which is a twentieth of a short command's time."""
    if ended:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(ended[0])


if __name__ == "__main__":
    main()
