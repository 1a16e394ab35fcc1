"""The errors that only E2B's API has, and the statuses and codes that its SDKs expect."""

import errno
import http

from fumehood.orchestrator.api.http import wire_errors
from fumehood.tools.result import Failure, InvalidInput


class NotServed(InvalidInput):
    """A request asked for something of E2B's that fumehood does not have."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(f"fumehood does not serve {what}. {advice}".strip())


class WrongState(InvalidInput):
    """A sandbox or a build is not in the state that a request needs."""


class NotRunning(Failure):
    """A request was for the inside of a sandbox that has been killed or paused."""

    def __init__(self, sandbox: str) -> None:
        # The SDKs look for the words "was not found", and programs for their wording of the cause.
        super().__init__(
            f"{sandbox} was not found: the sandbox was killed or reached its end of life, or is "
            "paused"
        )


class PortClosed(Failure):
    """No server in a sandbox has answered on a port."""


class TimedOut(Failure):
    """A stream has lasted for as long as its client allowed."""

    def __init__(self) -> None:
        super().__init__("the timeout has passed", "timeout")


_STATUS_BY_KIND = {NotServed: 501, WrongState: 409, NotRunning: 502, PortClosed: 502, TimedOut: 504}
_STATUS_BY_ERRNO = {
    errno.ENOENT: 404,
    errno.EEXIST: 409,
    errno.EACCES: 403,
    errno.EPERM: 403,
    errno.EROFS: 403,
    errno.ENOSPC: 507,
    errno.EDQUOT: 507,
}
_CONNECT_CODE_BY_STATUS = {
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",
    400: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


def status_of(error: Failure | OSError) -> int:
    """Return the HTTP status that E2B gives for such an error."""
    if isinstance(error, OSError):
        return _STATUS_BY_ERRNO.get(error.errno or 0, http.HTTPStatus.BAD_REQUEST.value)
    return _STATUS_BY_KIND.get(type(error)) or wire_errors.status_of(error)


def message_of(error: Failure | OSError) -> str:
    """Return an error's message."""
    return wire_errors.encode(error)["error"]["message"]


def as_connect_error(error: Failure | OSError) -> dict[str, str]:
    """Return an error as the Connect protocol has it."""
    code = _CONNECT_CODE_BY_STATUS.get(status_of(error), "internal")
    return {"code": code, "message": message_of(error)}
