"""A fumehood sandbox as a workspace of Pydantic AI."""

import contextlib
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Unpack

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    Workspace,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.keywords import SandboxKeywords
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.integrations import adapter_basics
from fumehood.orchestrator.integrations.adapter_basics import to_its_end
from fumehood.sandbox.config.values import MIB
from fumehood.tools.result import Failure, InvalidInput

_PROVIDER = "fumehood"
# A ref comes with a history of messages, so it can only name a sandbox that was made here.
_NAME_START = "pydantic-"
_MAX_OUTPUT_BYTES = 64 * MIB


class _Commands:
    """The part of a workspace that finds or makes its sandbox, and runs commands there."""

    def __init__(
        self, ref: WorkspaceRef | None, client: Client | None, keywords: SandboxKeywords
    ) -> None:
        self.ref = ref
        self._client = client
        self._keywords = keywords
        self._lock = threading.Lock()
        self._box: Sandbox | None = None
        self._working_dir = ""

    def _find_or_make(self) -> Sandbox:
        """Return the sandbox, which is made only once. Raises if the ref's is gone. This blocks."""
        client = self._client or adapter_basics.shared_client()
        with self._lock:
            if not self.ref:
                name = _NAME_START + secrets.token_hex(12)
                self._box = adapter_basics.start_sandbox(client, name, self._keywords)
                self.ref = WorkspaceRef(provider=_PROVIDER, id=name)
            if not self._box:
                if self._is_gone():
                    raise WorkspaceUnavailableError(f"There is no workspace {self.ref.id}.")
                self._box = client.find_sandbox(self.ref.id)
            return self._box

    def _is_gone(self) -> bool:
        """Return whether the ref names no sandbox that this adapter has made. This blocks."""
        assert self.ref
        is_ours = self.ref.provider == _PROVIDER and self.ref.id.startswith(_NAME_START)
        client = self._client or adapter_basics.shared_client()
        return not is_ours or not client.sandbox_info(self.ref.id)

    async def sandbox(self) -> Sandbox:
        """Return the sandbox, which is made or found on first use."""
        return self._box or await to_its_end(self._find_or_make)

    @contextlib.contextmanager
    def explaining_removal(self) -> Iterator[None]:
        """Turn the block's `Failure` into Pydantic AI's error, if the sandbox has been removed."""
        try:
            yield
        except Failure as failure:
            if self._is_gone():
                raise WorkspaceUnavailableError(str(failure)) from None
            raise

    async def working_dir(self) -> str:
        """Return the real path of the sandbox's workspace."""
        if not self._working_dir:
            self._working_dir = (await self.run(["pwd", "-P"])).stdout.removesuffix("\n")
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a program, or with `shell` a line for `sh`, beside any others."""
        if isinstance(command, str) != shell:
            raise TypeError("Give a string with shell=True, and otherwise a list of arguments.")
        if timeout is not None and not timeout > 0:
            raise InvalidInput("timeout must be a positive number of seconds, or None")
        argv = ["sh", "-c", command] if isinstance(command, str) else list(command)
        box = await self.sandbox()

        def run_program(stop: threading.Event) -> adapter_basics.TextOutcome:
            """Run the program until it ends, or `stop` is set."""
            with self.explaining_removal():
                return adapter_basics.run_for_text(
                    box, argv, _MAX_OUTPUT_BYTES, timeout, env=env, beside=True, stop=stop
                )

        done = await in_thread(run_program)
        output = {"stdout": done.stdout, "stderr": done.stderr}
        if done.timed_out:
            raise WorkspaceTimeoutError(f"The command timed out after {timeout} s.", **output)
        if done.is_cut:
            raise WorkspaceOutputLimitError("The output is over 64 MiB.", limit=_MAX_OUTPUT_BYTES)
        return CommandResult(exit_code=done.exit_code, **output)


class FumehoodWorkspace:
    """A workspace back end, as in `agent.run(..., workspace=FumehoodWorkspace(inputs="."))`.

    Its sandbox is made on first use with the keywords of `Client.sandbox`, or is the one of `ref`.
    It lasts until `destroy`, or until a `ttl` among the keywords has passed.
    """

    def __init__(
        self,
        ref: WorkspaceRef | None = None,
        *,
        client: Client | None = None,
        **keywords: Unpack[SandboxKeywords],
    ) -> None:
        self._commands = _Commands(ref, client, keywords)
        self.sandbox = self._commands.sandbox
        self.working_dir = self._commands.working_dir
        self.run = self._commands.run
        # Given nothing but commands, Pydantic AI does the work on folders through the shell.
        self._through_shell = Workspace(self._commands)

    @property
    def ref(self) -> WorkspaceRef | None:
        """Return the sandbox's identity, or None if it has not been made yet."""
        return self._commands.ref

    async def destroy(self) -> None:
        """Delete the sandbox and its files, if it has been made."""
        if self.ref:
            await to_its_end((await self.sandbox()).remove)

    async def read_bytes(self, path: str) -> bytes:
        """Return a regular file's content."""
        box = await self.sandbox()
        with self._commands.explaining_removal():
            return await to_its_end(lambda: box.read_bytes(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        """Write a file, and make its folders."""
        box = await self.sandbox()
        with self._commands.explaining_removal():
            await to_its_end(lambda: box.write_bytes(path, data))

    async def stat(self, path: str) -> FileEntry:
        """Describe a file or a folder."""
        return await self._through_shell.stat(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        """Describe what is in a folder."""
        return await self._through_shell.list_dir(path)

    async def make_dir(self, path: str) -> None:
        """Make a folder, with any that are missing above it."""
        await self._through_shell.make_dir(path)

    async def remove(self, path: str) -> None:
        """Delete a file, or a folder with all that is in it."""
        await self._through_shell.remove(path)

    async def exists(self, path: str) -> bool:
        """Return whether there is a file or a folder at a path."""
        return await self._through_shell.exists(path)

    async def realpath(self, path: str) -> str:
        """Return a path with its links resolved."""
        return await self._through_shell.realpath(path)
