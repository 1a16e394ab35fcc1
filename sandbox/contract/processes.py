"""What a sandbox answers about its kept processes and its folders. None of it is to be trusted.

A kept process outlives the call that started it. `StartProcess` starts one, and the attachment
`UseProcess` reaches it again.
"""

import base64
from typing import Any, Literal

import pydantic

from fumehood.sandbox.config.models import Model
from fumehood.tools.result import Failure


class ProcessNews(Model):
    """One answer about a kept process."""

    pid: int = 0
    # With "exists", nothing was started, since the process `pid` has the tag already.
    refusal: Literal["", "missing", "exists", "failed"] = ""
    # This clause says why something has failed.
    problem: str = ""
    # Each piece is the name of a stream, and some of its bytes in base64.
    output: list[tuple[Literal["stdout", "stderr", "pty"], str]] = pydantic.Field(
        default_factory=list
    )
    # The output goes on from here.
    offset: int = 0
    # If true, some output before these pieces was dropped, since nobody followed it in time.
    has_gap: bool = False
    # This is given once the process has ended, and all of its output has been sent.
    exit_code: int | None = None
    timed_out: bool = False
    # A list has the pid, the tag and the description of each running process.
    running: list[tuple[int, str, dict[str, Any]]] = pydantic.Field(default_factory=list)

    def decoded_output(self) -> list[tuple[str, bytes]]:
        """Return each piece of the output as its stream's name and its bytes. Raises `Failure`."""
        try:
            return [(stream, base64.b64decode(text)) for stream, text in self.output]
        except ValueError:
            raise Failure("The sandbox sent a malformed answer.", "tool_failed") from None


class FileEntry(Model):
    """A file, a folder or a link. A link has the `mode` of what it leads to."""

    path: str
    mode: int
    # This is the entry's own mode, as `ls -l` shows it.
    permissions: str
    size: int
    modified: float
    owner: str
    group: str
    target: str | None


class WatchOptions(Model):
    """Which folder a watcher watches, and how it reports."""

    path: str
    recursive: bool
    # If true, an event has the entry that it is about, where that still exists.
    describes: bool
    # If true, events are reported as they come, and not only when they are asked for.
    streams: bool


class WatchEvent(Model):
    """One change, to the path `name` below the watched folder."""

    name: str
    kind: Literal["create", "write", "remove", "rename", "chmod"]
    entry: FileEntry | None = None


class WatchReport(Model):
    """The events since a watcher's last report, or else why it has ended."""

    events: list[WatchEvent] = pydantic.Field(default_factory=list)
    problem: str = ""
