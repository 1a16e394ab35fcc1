"""Inspect AI's `sandbox="fumehood"`. Each sample gets a sandbox, which ends with it."""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

import anyio.to_thread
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

from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.sandbox.config import userfiles
from fumehood.sandbox.contract import policy
from fumehood.sandbox.contract.protocol import STDERR, STDOUT
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.spec import MAX_TIMEOUT

T = TypeVar("T")


class FumehoodConfig(BaseModel):
    """The keywords of `Client.sandbox`, such as `FumehoodConfig(root=True, memory="4g")`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # Inspect groups samples by their configuration


@functools.cache
def _client() -> Client:
    return Client()


def _keywords(config: SandboxEnvironmentConfigType | None) -> Json:
    if not isinstance(config, str):
        return config.model_dump() if config else {}
    if not config.lower().endswith(".toml"):
        raise InvalidInput(
            f"fumehood takes a TOML file of policy keys, not {config}; build that as an image, and "
            "name it with FumehoodConfig(image=...)"
        )
    table = userfiles.read_toml(path := Path(config), "policy")
    with userfiles.naming(path):
        return policy.parse_policy(policy.relative_to(path.parent, table))


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        if "another user" in str(error):
            raise SandboxUserUnsupportedError(str(error)) from None
        raise
    except Failure as error:
        raise SandboxUnavailableError(str(error)) from None


async def _in_thread(work: Callable[[], T]) -> T:
    """It is not left half done when the task is cancelled, and never waits for a free thread."""
    with _translated():
        return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))


@sandboxenv(name="fumehood")
class FumehoodSandbox(SandboxEnvironment):
    """Its configuration is a `FumehoodConfig`, or the path of a TOML file with policy keys."""

    def __init__(self, box: Sandbox, has_root: bool) -> None:
        super().__init__()
        self.box, self._has_root = box, has_root

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return FumehoodConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        keywords = _keywords(config)

        def start() -> Sandbox:
            box = _client().sandbox(**keywords)
            try:
                box.exec(["true"])  # so that a refusal ends the sample before the model is asked
            except BaseException:
                box.close()
                raise
            return box

        return {"default": cls(await _in_thread(start), bool(keywords.get("root")))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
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
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        tails: dict[int, bytearray] = {}

        def keep(stream: int, offset: int, data: bytes) -> None:
            tail = tails[stream] = tails[stream] if offset else bytearray()  # it may run again
            tail.extend(data)
            del tail[:-limit]

        with _translated():
            done = await self.box.aexec(
                cmd,
                stdin=input.encode() if isinstance(input, str) else input,
                env=env,
                cwd=cwd,
                user=user,
                timeout=min(timeout or MAX_TIMEOUT, MAX_TIMEOUT),
                on_output=keep,
                capture=False,
            )
        stdout, stderr = (tails.get(s, b"").decode(errors="replace") for s in (STDOUT, STDERR))
        if done.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        if done.exit_code == 126 and stderr == f"{cmd[0]}: Permission denied\n":
            raise PermissionError(stderr.strip())
        return ExecResult(not done.exit_code, done.exit_code, stdout, stderr)

    def _heed_mode(self, file: str, bits: int, user: str | None) -> None:
        """Inspect expects a mode that shuts everyone out to stop the default user, even root."""
        if self._has_root and user is None:
            mode = self.box.exec(["stat", "-L", "-c", "%a", "--", file]).stdout.strip()
            if mode.isdigit() and not int(mode, 8) & bits:
                raise PermissionError(errno.EACCES, "Permission denied", file)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        def write() -> None:
            self._heed_mode(file, 0o222, user)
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
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE

        def read() -> bytes:
            self._heed_mode(file, 0o444, user)
            return self.box.read_bytes(file, user=user, limit=limit)

        try:
            data = await _in_thread(read)
        except OSError as error:
            if error.errno == errno.EFBIG:
                shown = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                raise OutputLimitExceededError(shown, None) from None
            raise
        return data.decode() if text else data
