"""Requests that carry bytes into a sandbox or out of it."""

import errno
from collections.abc import Iterator

from fumehood.orchestrator.backend.calls import OnOutput
from fumehood.orchestrator.backend.interface import Backend
from fumehood.sandbox import protocol
from fumehood.sandbox.protocol import Call
from fumehood.tools.result import Failure, Result


def send(
    backend: Backend,
    sandbox: str,
    request: protocol.Exec | protocol.Transfer,
    stdin: bytes = b"",
    on_output: OnOutput | None = None,
) -> Result:
    call = Call(request)
    if stdin and not isinstance(request, protocol.ReadFile | protocol.Manifest):
        upload = backend.calls.upload(call.id)
        upload.write(stdin)
        request.stdin = upload.as_stdin()
    return backend.calls.call(sandbox, call, on_output)


def pull(
    backend: Backend, sandbox: str, request: protocol.Transfer, stdin: bytes = b""
) -> Iterator[bytes]:
    """Do a transfer, and return what it wrote. Raises `OSError` if the sandbox met one."""
    result = send(backend, sandbox, request, stdin)
    if result.error and result.data:
        raise OSError(getattr(errno, result.data["errno"], errno.EIO), result.error.message)
    if result.checked().data["stdout"]["cut"]:
        raise Failure("The sandbox sent more bytes than it can hold.", "tool_failed")
    return backend.calls.download(result.data["stdout"])
