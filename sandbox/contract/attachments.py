"""A visit is a stream into a live sandbox, beside its line of calls. This is what it carries.

The caller's first message is the JSON of a `Visit`, and the worker's first is that of a `Welcome`.
Each later one starts with a byte that says what it is.
"""

import struct
from typing import Literal, TypedDict

INPUT, SIZE = b"i", b"s"  # to the worker; the stream's end closes the input
ENDED = b"\0"  # from the worker, with the JSON of `Ended`; or else STDOUT or STDERR
ROWS_AND_COLUMNS = struct.Struct(">HH")
MAX_VISITS = 128  # to one sandbox at once


class Spawn(TypedDict):
    """Run a program. With no `argv`, that is a shell for a person."""

    op: Literal["spawn"]
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    user: str | None
    terminal: tuple[int, int] | None  # its rows and columns


class Dial(TypedDict):
    """Connect to a port on the sandbox's loopback."""

    op: Literal["dial"]
    port: int


class Hold(TypedDict):
    """Only keep the sandbox from parking."""

    op: Literal["hold"]


Visit = Spawn | Dial | Hold


class Welcome(TypedDict):
    """Whether the visit has begun."""

    is_open: bool  # if not, a call must first give the sandbox a container
    refusal: str


class Ended(TypedDict):
    """How a program ended, or why that is not known."""

    exit_code: int
    lost: str
