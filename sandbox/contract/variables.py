"""The one check of the environment variables that users give to a sandbox or to a program."""

import re
from collections.abc import Mapping
from typing import Any

from fumehood.sandbox.config.values import quoted, strings
from fumehood.tools.result import InvalidInput

# A sandbox's own variables are also set in its shell, which takes only names of this form.
_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_MAX_SANDBOX_CHARACTERS = 30_000


def parse_variables(value: Any, name: str) -> dict[str, str]:
    """Return variables by name, from a mapping or from NAME=VALUE strings.

    `name` is the option's, for errors. Raises `InvalidInput`, which quotes no variable's value.
    """
    if not isinstance(value, Mapping):
        value = dict(_split_pair(pair, name) for pair in strings(value, name))
    texts = [*value.keys(), *value.values()]
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise InvalidInput(f"{name} must map names to strings, without NUL characters")
    if any(not variable or "=" in variable for variable in value):
        raise InvalidInput("a variable's name cannot be empty or hold '='")
    return dict(value)


def parse_sandbox_variables(value: Any, name: str) -> tuple[str, ...]:
    """Return a policy's variables as NAME=VALUE strings. Raises `InvalidInput`."""
    variables = parse_variables(value, name)
    for variable in variables:
        if not _SHELL_NAME.fullmatch(variable):
            raise InvalidInput(
                f"write {name} as NAME=VALUE, where NAME has only letters, digits and _, not "
                f"{quoted(variable)}"
            )
    pairs = tuple(f"{variable}={text}" for variable, text in variables.items())
    if sum(map(len, pairs)) > _MAX_SANDBOX_CHARACTERS:
        raise InvalidInput(f"{name} is over the limit of {_MAX_SANDBOX_CHARACTERS:,} characters")
    return pairs


def _split_pair(pair: str, name: str) -> tuple[str, str]:
    """Split NAME=VALUE at its first equals sign. Return the variable's name and its value.

    Raises `InvalidInput`, which calls the option `name`, if there is no equals sign.
    """
    variable, equals, text = pair.partition("=")
    if not equals:
        raise InvalidInput(
            f"write {name} as NAME=VALUE, not {quoted(pair)}; nothing is taken from your "
            "environment"
        )
    return variable, text
