"""A fumehood sandbox as a back end of LangChain's deepagents."""

import threading

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from fumehood.orchestrator.api.exit_codes import TIMED_OUT
from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.integrations import adapter_basics
from fumehood.sandbox.config.values import MIB

_DEFAULT_SECONDS = 30 * 60
_MAX_OUTPUT_BYTES = 32 * MIB
_ERRORS: dict[type[OSError], FileOperationError] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class FumehoodBackend(BaseSandbox):
    """A back end, as in `create_deep_agent(backend=FumehoodBackend(client.sandbox()))`.

    Whoever has made the sandbox closes it. Its image needs python3, for deepagents' file tools.
    """

    def __init__(self, box: Sandbox) -> None:
        self.box = box

    @property
    def id(self) -> str:
        """Return the sandbox's name."""
        return self.box.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a line for `sh`, for up to half an hour by default. A `timeout` of 0 means a day."""
        return self._execute(command, timeout, None)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a command as `execute` does. Cancelling the task kills it."""
        return await in_thread(lambda stop: self._execute(command, timeout, stop))

    def _execute(
        self, command: str, timeout: int | None, stop: threading.Event | None
    ) -> ExecuteResponse:
        """Run a command until it ends or `stop` is set, with its two outputs as one."""
        seconds = _DEFAULT_SECONDS if timeout is None else timeout
        argv = ["sh", "-c", f"exec 2>&1\n{command}"]
        done = adapter_basics.run_for_text(
            self.box, argv, _MAX_OUTPUT_BYTES, seconds, beside=True, stop=stop
        )
        output = done.stdout + done.stderr
        if done.timed_out:
            return ExecuteResponse(
                f"{output}\nTimed out after {seconds} s.", TIMED_OUT, done.is_cut
            )
        return ExecuteResponse(output, done.exit_code, done.is_cut)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write files at absolute paths, and say for each whether that worked."""
        responses = []
        for path, data in files:
            try:
                self.box.write_bytes(_absolute(path), data)
                responses.append(FileUploadResponse(path=path))
            except OSError as error:
                responses.append(FileUploadResponse(path=path, error=_error_of(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read files at absolute paths, and give for each its content or its error."""
        responses = []
        for path in paths:
            try:
                content = self.box.read_bytes(_absolute(path))
                responses.append(FileDownloadResponse(path=path, content=content))
            except OSError as error:
                responses.append(FileDownloadResponse(path=path, error=_error_of(error)))
        return responses


def _absolute(path: str) -> str:
    """Return a path. Raises `NotADirectoryError` unless it is absolute, as deepagents expects."""
    if not path.startswith("/") or "\0" in path:
        raise NotADirectoryError(path)
    return path


def _error_of(error: OSError) -> str:
    """Return deepagents' code for an error about a file, or else the error's own words."""
    return _ERRORS.get(type(error)) or str(error.strerror)
