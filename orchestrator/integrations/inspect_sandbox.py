"""Inspect AI's `sandbox="fumehood"`. Each sample gets a sandbox, which ends with it."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.integrations import adapter_basics
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.contract.policy import Policy, with_paths_from
from fumehood.tools.result import Failure, InvalidInput, Json, NeedsRoot
from fumehood.tools.spec import MAX_TIMEOUT

T = TypeVar("T")
# These are the bits of a file's mode that let its owner, its group or others read it or write it.
_READ_BITS = 0o444
_WRITE_BITS = 0o222
_CANNOT_RUN_EXIT_CODE = 126
# This succeeds if $0 is a path that exists, but is not an executable file.
_IS_NOT_EXECUTABLE = 'case $0 in */*) [ -e "$0" ] && ! [ -f "$0" -a -x "$0" ];; *) false; esac'


class FumehoodConfig(BaseModel):
    """The keywords of `Client.sandbox`, such as `FumehoodConfig(root=True, memory="4g")`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __hash__(self) -> int:
        """Hash the keywords, since Inspect groups samples by their configuration."""
        return hash(self.model_dump_json())


def _sandbox_keywords(config: SandboxEnvironmentConfigType | None) -> Json:
    """Return the keywords of `Client.sandbox` that a task's sandbox configuration stands for.

    A string is the path of a TOML file of policy keys. Raises `InvalidInput` for any other file,
    or for a wrong policy.
    """
    if not isinstance(config, str):
        return config.model_dump() if config else {}
    if not config.lower().endswith(".toml"):
        raise InvalidInput(
            f"fumehood takes a TOML file of policy keys, not {config}; build that as an image, and "
            "name it with FumehoodConfig(image=...)"
        )
    path = Path(config)
    table = userfiles.read_toml(path, "policy")
    with userfiles.naming(path):
        return Policy.load(with_paths_from(path.parent, table)).given()


@contextlib.contextmanager
def _as_inspect_errors() -> Iterator[None]:
    """Turn a `Failure` in the block into the error that Inspect expects for it.

    A need for root becomes `SandboxUserUnsupportedError`, any other `InvalidInput` stays as it is,
    and the rest become `SandboxUnavailableError`.
    """
    try:
        yield
    except NeedsRoot as error:
        raise SandboxUserUnsupportedError(str(error)) from None
    except InvalidInput:
        raise
    except Failure as error:
        raise SandboxUnavailableError(str(error)) from None


async def _in_thread(work: Callable[[], T]) -> T:
    """Run `work` to its end in a thread. A `Failure` becomes one of Inspect's errors."""
    with _as_inspect_errors():
        return await adapter_basics.to_its_end(work)


@sandboxenv(name="fumehood")
class FumehoodSandbox(SandboxEnvironment):
    """A fumehood sandbox, as one of Inspect's sandbox environments.

    Its configuration is a `FumehoodConfig`, or the path of a TOML file with policy keys.
    """

    def __init__(self, box: Sandbox, has_root: bool) -> None:
        """Wrap a sandbox. `has_root` says that its programs run as root unless a user is named."""
        super().__init__()
        self.box = box
        self._has_root = has_root

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Rebuild a `FumehoodConfig` from the dict that Inspect has stored in a log."""
        return FumehoodConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Start a temporary sandbox for one sample, and return it as the "default" environment."""
        keywords = _sandbox_keywords(config)
        box = await _in_thread(
            lambda: adapter_basics.start_sandbox(adapter_basics.shared_client(), None, keywords)
        )
        return {"default": cls(box, has_root=bool(keywords.get("root")))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Close a sample's sandboxes, even if the task is being cancelled."""
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await _in_thread(environment.as_type(cls).box.close)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a program in the sandbox, and return its exit code and its output as text.

        Of output that passes Inspect's limit, only the end is kept. `timeout_retry` and
        `concurrency` are ignored. Raises `SandboxTimeoutError` after `timeout` seconds, which are
        at most `MAX_TIMEOUT`, and `PermissionError` if the program is not executable.
        """
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        stdin = input.encode() if isinstance(input, str) else input
        keywords = {"stdin": stdin, "env": env, "cwd": cwd, "user": user}
        with _as_inspect_errors():
            done = await in_thread(
                lambda stop: adapter_basics.run_for_text(
                    self.box, cmd, limit, timeout, stop=stop, **keywords
                )
            )
        stdout, stderr = done.stdout, done.stderr
        if done.timed_out:
            message = (
                f"Command timed out after {min(timeout or MAX_TIMEOUT, MAX_TIMEOUT):g} seconds"
            )
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        if done.exit_code == _CANNOT_RUN_EXIT_CODE:
            # A program that did start may exit with this code too.
            probe = ["sh", "-c", _IS_NOT_EXECUTABLE, cmd[0]]
            if (await self.box.aexec(probe, cwd=cwd, user=user)).exit_code == 0:
                raise PermissionError(stderr.strip())
        return ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr)

    def _check_mode_for_root(self, file: str, bits: int, user: str | None) -> None:
        """Raise `PermissionError` if root is to use a file whose mode has none of these `bits`.

        Inspect expects a mode that shuts everyone out to stop the default user, even if that is
        root. Nothing is checked if a `user` is named, or if the sandbox has no root.
        """
        if self._has_root and user is None:
            mode = self.box.exec(["stat", "-L", "-c", "%a", "--", file]).stdout.strip()
            if mode.isdigit() and not int(mode, 8) & bits:
                raise PermissionError(errno.EACCES, "Permission denied", file)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        """Write bytes or UTF-8 text to a sandbox's file, and make its folders. Raises `OSError`."""

        def write() -> None:
            """Check the file's mode, and then write the file. This blocks."""
            self._check_mode_for_root(file, _WRITE_BITS, user)
            data = contents.encode() if isinstance(contents, str) else contents
            self.box.write_bytes(file, data, user=user)

        await _in_thread(write)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        """Return the content of a file in the sandbox, decoded as UTF-8 if `text` is set.

        Raises `OutputLimitExceededError` for a file over Inspect's limit, and `OSError` for one
        that cannot be read.
        """
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE

        def read() -> bytes:
            """Check the file's mode, and then return the file's bytes. This blocks."""
            self._check_mode_for_root(file, _READ_BITS, user)
            return self.box.read_bytes(file, user=user, limit=limit)

        try:
            data = await _in_thread(read)
        except OSError as error:
            if error.errno == errno.EFBIG:
                shown = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                raise OutputLimitExceededError(shown, None) from None
            raise
        return data.decode() if text else data
