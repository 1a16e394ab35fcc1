"""The `fumehood` command."""

import gc
import sys

from fumehood.orchestrator import UNSUPPORTED, is_supported


def main() -> None:
    """Exits with the command's code."""
    if not is_supported():
        print(UNSUPPORTED, file=sys.stderr)
        sys.exit(125)
    gc.disable()  # collecting during imports, and at exit, was a quarter of a short command's time
    from fumehood.orchestrator.cli import main as cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
