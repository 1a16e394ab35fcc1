"""A service is a program that a sandbox keeps running, such as a database or a dev server."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.models import Model, parsed_by
from fumehood.sandbox.config.values import command, number, quoted, refuse_unknown, text
from fumehood.sandbox.contract.variables import parse_variables
from fumehood.tools.result import InvalidInput
from fumehood.tools.spec import SERVICE_NAME, SERVICE_SECONDS

# The service that runs an image's ENTRYPOINT has this name.
ENTRYPOINT = "entrypoint"
_MAX_DECLARED = 16
_MAX_TIMEOUT_SECONDS = 600
_parse_port = number(1, 65535, whole=True)


def _parse_name(value: Any, _: str) -> str:
    """Return the name of a service. Raises `InvalidInput`."""
    if not isinstance(value, str) or not re.fullmatch(SERVICE_NAME, value):
        raise InvalidInput(
            f"{quoted(value)} cannot name a service: use up to 40 letters, digits, '_', '.' and '-'"
        )
    return value


def _parse_ready(value: Any, name: str) -> int | str:
    """Return a test of readiness: a port's number, or a command. Raises `InvalidInput`."""
    if isinstance(value, str) and not value.strip().isdigit():
        return command(value, name)
    return int(_parse_port(value, name))


class ServiceSpec(Model):
    """How to start one service, and how to tell that it is ready."""

    model_config = pydantic.ConfigDict(frozen=True)

    name: Annotated[str, parsed_by(_parse_name)]
    command: Annotated[str, parsed_by(command)]
    # It is ready once this port listens, or this command succeeds. By default any new port does.
    ready: Annotated[int | str | None, parsed_by(_parse_ready)] = None
    # The service is waited for this many seconds at most.
    timeout: Annotated[float, parsed_by(number(0.1, _MAX_TIMEOUT_SECONDS))] = SERVICE_SECONDS
    cwd: Annotated[str | None, parsed_by(text)] = None
    env: Annotated[dict[str, str], parsed_by(parse_variables)] = pydantic.Field(
        default_factory=dict
    )
    # Only a sandbox with root can name a user.
    user: Annotated[str | None, parsed_by(text)] = None

    def __hash__(self) -> int:
        """Hash the name and the command, since `env` cannot be hashed."""
        return hash((self.name, self.command))


def parse_services(value: Any, name: str) -> tuple[ServiceSpec, ...]:
    """Return services in the order of their start. Of two with one name, the later one counts.

    `value` maps names to commands or tables, or lists NAME=COMMAND strings or tables that have a
    `name`. Raises `InvalidInput`.
    """
    if isinstance(value, Mapping):
        items = [_table_of(service, definition) for service, definition in value.items()]
    else:
        items = list(value) if isinstance(value, list | tuple) else [value]
    by_name = {spec.name: spec for spec in (_parse_service(item, name) for item in items)}
    if len(by_name) > _MAX_DECLARED:
        raise InvalidInput(f"a sandbox can declare at most {_MAX_DECLARED} services")
    return tuple(by_name.values())


def _table_of(name: Any, definition: Any) -> dict[str, Any]:
    """Return one service's keys, given its name and its command or table. Raises `InvalidInput`."""
    if not isinstance(definition, Mapping):
        return {"name": name, "command": definition}
    table = userfiles.normal_keys({str(key): value for key, value in definition.items()})
    refuse_unknown(table, [key for key in ServiceSpec.model_fields if key != "name"])
    return {"name": name, **table}


def _parse_service(item: Any, option: str) -> ServiceSpec:
    """Return the service that a NAME=COMMAND string or a table gives. Raises `InvalidInput`."""
    if isinstance(item, ServiceSpec):
        return item
    if isinstance(item, str) and "=" in item:
        name, _, shell_command = item.partition("=")
        item = {"name": name.strip(), "command": shell_command}
    if not isinstance(item, Mapping):
        raise InvalidInput(f"write {option} as NAME=COMMAND, not {quoted(item)}")
    if item.get("command") is None:
        raise InvalidInput(f"the service {quoted(item.get('name'))} needs a command")
    return ServiceSpec.parse(item)
