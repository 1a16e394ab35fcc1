"""What a call answers, and the exception that stands for the same outside a call."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic
from typing_extensions import TypedDict

from fumehood.tools.text import printable

# This type is for an object whose shape is not ours to fix, such as a JSON Schema or a block of
# the model's API.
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

# A result has this content if its command printed nothing, as the model's API takes no empty text.
NO_OUTPUT = "(no output)"
# A short command uses few of the models, so each validator is built on first use.
BUILT_ON_FIRST_USE = pydantic.ConfigDict(defer_build=True)


class NetworkAttempt(TypedDict):
    """The connections to one host and port that a call tried to make."""

    host: str
    port: int
    allowed: bool
    reason: str
    # This flag, such as "--allow example.com", would allow the connections. It may be empty.
    flag: str
    count: int


@pydantic.dataclasses.dataclass(frozen=True, config=BUILT_ON_FIRST_USE)
class Error:
    """Why a call failed: one of a closed set of codes, and the cause in words."""

    code: ErrorCode
    message: str


@pydantic.dataclasses.dataclass(frozen=True, config=BUILT_ON_FIRST_USE)
class Result:
    """The one answer to a call.

    `content` and `is_error` are what the model gets; `success`, `data` and `error` are for
    programs. `content` is text, except for an image, where it is a list of content blocks.
    """

    content: str | list[Json]
    data: Any = None
    error: Error | None = None
    network: list[NetworkAttempt] = dataclasses.field(default_factory=list)
    # Each changed file is a pair of "added", "changed" or "deleted", and its path.
    changes: list[list[str]] = dataclasses.field(default_factory=list)
    # This is the number of the sandbox's checkpoint after the call.
    checkpoint: int | None = None
    seconds: float = 0.0
    # Notes say what the caller should know beside the answer, such as what a new container lacks.
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def success(self) -> bool:
        """Return whether the call ended without an error."""
        return self.error is None

    @property
    def is_error(self) -> bool:
        """Return whether the call failed, under the name that the Messages API uses."""
        return self.error is not None

    @property
    def text(self) -> str:
        """Return the content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(block["text"] for block in self.content if block["type"] == "text")

    @classmethod
    def failed(cls, code: ErrorCode, message: str, data: Any = None) -> Self:
        """Make an error result whose content is its message, made safe to print."""
        message = printable(message)
        return cls(message, data, Error(code, message))

    def checked(self) -> Self:
        """Return this result if it is a success, and otherwise raise its error as a `Failure`."""
        if self.error:
            kind = InvalidInput if self.error.code == "invalid_input" else Failure
            raise kind(self.error.message, self.error.code)
        return self

    def to_json(self) -> Json:
        """Return every field in a dict that JSON can hold, with `success` and `is_error`."""
        error = vars(self.error) if self.error else None
        return {"success": self.success, "is_error": self.is_error, **vars(self), "error": error}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Make a result from what `to_json` gave, or from a run's "result" or "check" event.

        Unknown fields are skipped.
        """
        return cls(**fields)


class Failure(Exception):
    """Something could not be done. `code` is one of the error codes of results."""

    def __init__(self, message: str, code: ErrorCode = "unavailable") -> None:
        """Make a failure. The default `code` says that the infrastructure is at fault."""
        super().__init__(message)
        self.code = code

    def result(self) -> Result:
        """Return this failure as an error result."""
        return Result.failed(self.code, str(self))


class InvalidInput(Failure, ValueError):
    """The request was wrong; the message says what would work."""

    def __init__(self, message: str, code: ErrorCode = "invalid_input") -> None:
        super().__init__(message, code)


class NeedsRoot(InvalidInput):
    """A request named a user, which only a sandbox with root can act as."""

    def __init__(
        self,
        message: str = "only a sandbox with root can act as another user",
        code: ErrorCode = "invalid_input",
    ) -> None:
        super().__init__(message, code)


class Missing(InvalidInput):
    """A request named something that does not exist."""


class NameTaken(InvalidInput):
    """A new sandbox would have the name of a sandbox or a run that exists."""

    @classmethod
    def named(cls, name: str) -> Self:
        """Return the failure for a name that is taken."""
        return cls(f"{name} exists already; remove it, or choose another name")


class Overloaded(Failure):
    """There is no room for a request now, though there may be later."""


class SandboxRemoved(Failure):
    """A request was for a sandbox that does not exist, or no longer does."""

    @classmethod
    def named(cls, sandbox: str) -> Self:
        """Return the failure for the sandbox of this name."""
        return cls(f"The sandbox {sandbox} was removed.")
