"""The `fumehood` command."""

import sys

from fumehood.orchestrator import UNSUPPORTED, is_supported


def main() -> None:
    """Exits with the command's code."""
    if not is_supported():
        print(UNSUPPORTED, file=sys.stderr)
        sys.exit(125)
    from fumehood.orchestrator.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
