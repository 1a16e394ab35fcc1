"""What a call answers, and the exception that stands for the same outside a call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fumehood.tools.text import printable

Json = dict[str, Any]

ErrorCode = Literal[
    "exit_status",
    "timeout",
    "out_of_memory",
    "invalid_input",
    "unknown_tool",
    "tool_failed",
    "denied",
    "cancelled",
    "outcome_unknown",
    "unavailable",
]


@dataclass(frozen=True)
class Error:
    """Why a call failed: one of a closed set of codes, and the cause in words."""

    code: ErrorCode
    message: str


@dataclass(frozen=True)
class Result:
    """The one answer to a call.

    `content` and `is_error` are what the model gets; `success`, `data` and `error` are for
    programs. `content` is text, except for an image, where it is a list of content blocks.
    """

    content: str | list[Json]
    data: Any = None
    error: Error | None = None
    network: list[Json] = field(default_factory=list)  # connections tried during the call
    changes: list[list[str]] = field(default_factory=list)  # [added|changed|deleted, path]
    checkpoint: int | None = None  # the sandbox's checkpoint after the call
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)  # such as what a new container lacks

    @property
    def success(self) -> bool:
        """Whether there is no error."""
        return self.error is None

    @property
    def is_error(self) -> bool:
        """Whether there is an error, under the name that the Messages API uses."""
        return self.error is not None

    @property
    def text(self) -> str:
        """The content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(block["text"] for block in self.content if block["type"] == "text")

    @classmethod
    def failed(cls, code: ErrorCode, message: str, data: Any = None) -> Result:
        """An error result whose content is its message, made safe to print."""
        message = printable(message)
        return cls(message, data, Error(code, message))

    def checked(self) -> Result:
        """This result, or its error raised as a `Failure`."""
        if self.error:
            kind = InvalidInput if self.error.code == "invalid_input" else Failure
            raise kind(self.error.message, self.error.code)
        return self

    def to_json(self) -> Json:
        """Every field, with `success` and `is_error`."""
        error = vars(self.error) if self.error else None
        return {"success": self.success, "is_error": self.is_error, **vars(self), "error": error}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Result:
        """The result in what `to_json` gave, or in a run's "result" or "check" event."""
        known = {name: fields[name] for name in cls.__dataclass_fields__ if name in fields}
        known["error"] = Error(**fields["error"]) if fields["error"] else None
        return cls(**known)


class Failure(Exception):
    """Something could not be done. `code` is one of the error codes of results."""

    def __init__(self, message: str, code: ErrorCode = "unavailable") -> None:
        super().__init__(message)
        self.code = code

    def result(self) -> Result:
        """This failure as an error result."""
        return Result.failed(self.code, str(self))


class InvalidInput(Failure, ValueError):
    """The request was wrong; the message says what would work."""

    def __init__(self, message: str, code: ErrorCode = "invalid_input") -> None:
        super().__init__(message, code)
