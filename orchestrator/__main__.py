"""The `fumehood` command."""

import gc


def main() -> None:
    gc.disable()  # collecting during imports, and at exit, was a quarter of a short command's time
    from fumehood.orchestrator import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
