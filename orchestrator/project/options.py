"""The options that say what goes into a sandbox."""

from fumehood.sandbox.options import Option, strings, switch, text
from fumehood.tools.result import Json

INPUTS = {
    "inputs": Option(
        strings, (), "PATH", "Copy a folder or a file into the workspace.", alias="in"
    ),
    "in_secrets": Option(switch, False, "", "Also copy .env files, private keys and credentials."),
    "let_in": Option(strings, (), "PATH", "Copy this one in, though it is secret or ignored."),
}
START = {
    **INPUTS,
    "start_from": Option(
        text,
        None,
        "NAME",
        "Start from a copy of this sandbox, without its root or hosts.",
        alias="from",
    ),
}
CHECK_INPUTS = {
    "check_in": Option(strings, (), "PATH", "Copy this in after the model ends, before --check."),
}


def secrets_in(chosen: Json) -> bool | tuple[str, ...]:
    """Which secrets the parsed options let in: all, none, or those at some paths."""
    return bool(chosen.get("in_secrets")) or tuple(chosen.get("let_in") or ()) or False
