"""The options that say how a sandbox or a run starts."""

import re
from typing import Any

from fumehood.sandbox.config.options import Option, quoted, strings, switch, text
from fumehood.tools.result import InvalidInput, Json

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


def _run_id(value: Any, name: str) -> str:
    if value == "last" or not re.fullmatch(r"(?a)(?!.*__)\w[\w-]{0,39}", text(value, name)):
        raise InvalidInput(
            f"{name} must be up to 40 letters, digits, - and single _, not {quoted(value)}"
        )
    return str(value)


RUN_ID = {"id": Option(_run_id, None, "NAME", "The run's id. If it exists, no second run starts.")}
CHECK_INPUTS = {
    "check_in": Option(strings, (), "PATH", "Copy this in after the model ends, before --check."),
}


def secrets_in(chosen: Json) -> bool | tuple[str, ...]:
    """Which secrets the parsed options let in: all, none, or those at some paths."""
    return bool(chosen.get("in_secrets")) or tuple(chosen.get("let_in") or ()) or False
