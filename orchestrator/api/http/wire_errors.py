"""The one shape that errors have over HTTP, and the exceptions and statuses that go with it."""

import errno
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from fumehood.tools.result import (
    ErrorCode,
    Failure,
    InvalidInput,
    Missing,
    NameTaken,
    NeedsRoot,
    Overloaded,
    SandboxRemoved,
)


class Unauthenticated(Failure):
    """A request had no token, or one that is wrong, expired or revoked."""

    def __init__(self, message: str, code: ErrorCode = "denied") -> None:
        super().__init__(message, code)


class RateLimited(Overloaded):
    """A request was turned away before anything was done, and can be sent again."""


class ServerStopping(Failure):
    """A server has shut down in the middle of a request, which another server can take."""


class TooLarge(InvalidInput):
    """A request's body is over its limit."""


class ErrorDetails(TypedDict):
    """Why a request failed."""

    code: ErrorCode
    message: str
    # This names the exception of the Python client, if there is one for just this case.
    kind: NotRequired[str]
    # This is the name of the error that a file met in the sandbox, such as "ENOENT".
    errno: NotRequired[str]


class ErrorReply(TypedDict):
    """The body of every reply whose status is not 200."""

    success: Literal[False]
    error: ErrorDetails


_STATUS_BY_KIND: dict[type[Failure], int] = {
    NeedsRoot: 400,
    Unauthenticated: 401,
    Missing: 404,
    SandboxRemoved: 404,
    NameTaken: 409,
    TooLarge: 413,
    Overloaded: 429,
    RateLimited: 429,
    ServerStopping: 503,
}
_STATUS_BY_CODE: dict[ErrorCode, int] = {
    "invalid_input": 400,
    "unknown_tool": 400,
    "denied": 403,
    "outcome_unknown": 503,
    "unavailable": 503,
}
# With this status, the request was in order but the work itself failed.
_WORK_FAILED = 422


def status_of(error: Failure | OSError) -> int:
    """Return the HTTP status that goes with an error."""
    if isinstance(error, OSError):
        return 404 if error.errno == errno.ENOENT else _WORK_FAILED
    return _STATUS_BY_KIND.get(type(error)) or _STATUS_BY_CODE.get(error.code, _WORK_FAILED)


def encode(error: Failure | OSError) -> ErrorReply:
    """Return the body of the reply for an error."""
    if isinstance(error, OSError):
        details = ErrorDetails(code="tool_failed", message=error.strerror or str(error))
        details["errno"] = errno.errorcode.get(error.errno or errno.EIO, "EIO")
    else:
        details = ErrorDetails(code=error.code, message=str(error))
        if type(error) in _STATUS_BY_KIND:
            details["kind"] = type(error).__name__
    return ErrorReply(success=False, error=details)


def decode(reply: ErrorReply) -> Failure | OSError:
    """Return the exception that `encode` was given, or one of the nearest kind."""
    details = reply["error"]
    if "errno" in details:
        return OSError(getattr(errno, details["errno"], errno.EIO), details["message"])
    usual = InvalidInput if details["code"] == "invalid_input" else Failure
    kind = next((each for each in _STATUS_BY_KIND if each.__name__ == details.get("kind")), usual)
    return kind(details["message"], details["code"])
