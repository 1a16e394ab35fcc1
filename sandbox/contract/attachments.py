"""The messages of an attachment, which is a stream into a live sandbox, beside its calls.

The caller's first message is the JSON of an `Opening`, and the worker's first is that of a
`Welcome`. Each later message starts with a byte that says what it is.
"""

import struct
from typing import Annotated, Literal

import pydantic

from fumehood.sandbox.config.models import Model
from fumehood.sandbox.guest import wire

# A message to the worker starts with INPUT and has bytes of input, or with SIZE and has a
# terminal's new `ROWS_AND_COLUMNS`. The end of the stream closes the input.
INPUT = b"i"
SIZE = b"s"
# A message from the worker starts with STDOUT, with STDERR, or with this and the JSON of `Ended`.
ENDED = b"\0"

ROWS_AND_COLUMNS = struct.Struct(">HH")
# One sandbox takes this many attachments at once.
MAX_ATTACHMENTS = 128
# Someone else's agent is the kept process with this tag, and asks the model at this port.
AGENT_TAG = "fumehood-agent"
MODEL_PORT = wire.MODEL_PORT
NO_AGENT = "no agent has a terminal in the sandbox now"


class SpawnProgram(Model):
    """Run a program. With no `argv`, the program is a shell for a person."""

    op: Literal["spawn"] = "spawn"
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    user: str | None
    # These are the rows and columns of the program's terminal, if it is to have one.
    terminal: tuple[int, int] | None


class UseProcess(Model):
    """Act on a kept process, or follow it. Each later message is the JSON of a `ProcessNews`."""

    op: Literal["use_kept"] = "use_kept"
    # If true, the answer lists the running processes, and the other fields do not count.
    lists: bool = False
    # With a pid of 0, the process is the one that runs with this tag.
    pid: int = 0
    tag: str = ""
    # These bytes, in base64, go to its input.
    input: str = ""
    closes_input: bool = False
    # These are new rows and columns for its terminal.
    terminal: tuple[int, int] | None = None
    signal: int = 0
    # A follower gets the output from `offset` on, or by default from now on, until the end.
    follows: bool = False
    offset: int | None = None


class DialPort(Model):
    """Connect to a port on the sandbox's loopback."""

    op: Literal["dial"] = "dial"
    port: int


CONNECTION_WAITS = b"?"


class AcceptModelRequest(Model):
    """Wait for a connection to the sandbox's model port, and then carry it as a dialled one.

    The worker first sends `CONNECTION_WAITS`, and takes the connection only once the caller has
    sent that back. So a caller that has died does not keep a request from the run's next owner.
    """

    op: Literal["accept"] = "accept"


class JoinTerminal(Model):
    """Share the terminal of someone else's agent, with the messages of a spawned program.

    The agent goes on after the attachment has ended.
    """

    op: Literal["join"] = "join"
    # The terminal is given these rows and columns.
    terminal: tuple[int, int]


class KeepOpen(Model):
    """Do nothing but keep the sandbox from being parked when it is idle."""

    op: Literal["hold"] = "hold"


class SaveNow(Model):
    """Save what has been written beside the running call. The stream ends once that is done."""

    op: Literal["save"] = "save"


_ForAgents = AcceptModelRequest | JoinTerminal
AttachRequest = SpawnProgram | UseProcess | DialPort | _ForAgents | KeepOpen | SaveNow


class Opening(Model):
    """The caller's first message, which says what kind of attachment it wants."""

    request: Annotated[AttachRequest, pydantic.Discriminator("op")]


class Welcome(Model):
    """The worker's first message, which says whether the attachment has begun."""

    # If the sandbox is not open, a call must first give it a container and start its services.
    is_open: bool
    # This says why the worker refused the attachment. It is empty if the worker did not.
    refusal: str = ""


class Ended(Model):
    """The worker's last message, which says how a spawned program ended."""

    exit_code: int
    # This says why the program's own exit code is not known. It is empty if the code is known.
    lost: str = ""
