"""The `fumehood` command."""

import sys

from fumehood.orchestrator import UNSUPPORTED, is_supported
from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE
from fumehood.orchestrator.cli.command_group import run_command_line


def main() -> None:
    """Run the command line, and exit with the command's code."""
    if not is_supported():
        print(UNSUPPORTED, file=sys.stderr)
        sys.exit(INFRASTRUCTURE)
    sys.exit(run_command_line())


if __name__ == "__main__":
    main()
