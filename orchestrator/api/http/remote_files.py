"""Implements `FileApi` by requests to a service."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

from fumehood.orchestrator.api import replies, requests, send_upload
from fumehood.orchestrator.api.http import bodies, frames
from fumehood.orchestrator.api.http.connection_to_service import (
    Question,
    ServerLost,
    ServiceConnection,
    question,
    value_of,
)
from fumehood.orchestrator.api.http.remote_sandboxes import open_socket
from fumehood.orchestrator.api.interface import RecordSource, StreamReader
from fumehood.sandbox.contract.protocol import Changed, SyncAnswer
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import Json

T = TypeVar("T")


class _StartedOver(Exception):
    """The server has begun to send a stream anew, because its worker was lost."""


class RemoteFiles:
    """Moves files into and out of sandboxes through a service, as `FileApi` describes."""

    def __init__(self, connection: ServiceConnection) -> None:
        self._connection = connection
        self._ask = connection.ask

    def save(self, sandbox: str) -> replies.SandboxInfo:
        """Save what background jobs have written, and return the sandbox's state afterwards."""
        return cast(replies.SandboxInfo, self._ask("files.save", sandbox))

    def upload(self, sandbox: str, request: requests.Upload, records: RecordSource) -> str | None:
        """Store files, and return the ref of their tree, or None if they filled the workspace."""
        asked = question("files.upload", sandbox, request=request)

        def attempt() -> str | None:
            """Upload the files once the worker is ready for them, and return the reply."""
            with contextlib.closing(open_socket(self._connection, asked)) as socket:
                for kind, payload in socket.frames:
                    if kind == frames.REPLY:
                        return cast(str | None, value_of(asked.route, payload))
                    if kind == frames.BEGIN:
                        # If sending fails, the frames that are left say why.
                        with contextlib.suppress(ServerLost):
                            send_upload.send(socket, records())
            raise ServerLost("the reply broke off")

        return self._connection.retrying(attempt)

    def add_inputs(self, sandbox: str, request: requests.AddInputs) -> None:
        """Lay uploaded inputs over the workspace, as what `diff` compares with."""
        self._ask("files.add_inputs", sandbox, request=request)

    def sync(self, sandbox: str, request: requests.SyncFiles) -> SyncAnswer:
        """Bring in the user's later edits to an input, and tell the model of them."""
        return cast(SyncAnswer, self._ask("files.sync", sandbox, request=request))

    def take(self, sandbox: str, request: requests.TakeFiles) -> list[replies.FileChange]:
        """Replace or delete files of the workspace: all of them, or none."""
        return list(self._ask("files.take", sandbox, request=request))

    def list_changes(
        self, sandbox: str, view: requests.FileView, folders: Sequence[bytes] = ()
    ) -> tuple[list[Changed], list[Source]]:
        """Return how the workspace differs from what went in, and where the inputs came from."""
        request = bodies.ListChangedFiles(view=view, folders=list(map(os.fsdecode, folders)))
        found: bodies.ChangedFiles = self._ask("files.list_changes", sandbox, request=request)
        return found["changes"], found["sources"]

    def read(
        self,
        sandbox: str,
        view: requests.FileView,
        paths: Sequence[bytes],
        reader: StreamReader[T],
        with_content: bool = True,
    ) -> tuple[T, list[Source]]:
        """Stream files to `reader` as a file stream. Return its value, and the inputs' sources."""
        names = list(map(os.fsdecode, paths))
        request = bodies.ReadStoredFiles(view=view, paths=names, with_content=with_content)
        return self._read_stream(question("files.read", sandbox, request=request), reader)

    def export(
        self, sandbox: str, checkpoint: int, path: str, reader: StreamReader[list[T]]
    ) -> tuple[list[T], list[Source]]:
        """Stream a path and all below it to `reader`. Return its value, and the inputs' sources."""
        request = bodies.ExportPath(checkpoint=checkpoint, path=path)
        return self._read_stream(question("files.export", sandbox, request=request), reader)

    def _read_stream(self, asked: Question, reader: StreamReader[T]) -> tuple[T, list[Source]]:
        """Pass each attempt's bytes to `reader`. Return its last value, and the reply's sources."""

        def data_of(reply: Iterator[frames.Frame]) -> Iterator[bytes]:
            """Yield one attempt's bytes. Raises `_StartedOver` if another attempt cuts it off."""
            for kind, payload in reply:
                if kind == frames.END:
                    return
                if kind == frames.BEGIN:
                    raise _StartedOver
                if kind != frames.DATA:
                    raise ServerLost("the transfer broke off")
                yield payload

        def attempt() -> tuple[T, list[Source]]:
            """Send the request once, and read its reply to the end."""
            values: list[T] = []
            with self._connection.frames_of(asked) as reply:
                for kind, payload in reply:
                    if kind == frames.REPLY and values:
                        return values[-1], value_of(asked.route, payload)
                    while kind == frames.BEGIN:
                        with contextlib.suppress(_StartedOver):
                            values.append(reader(data_of(reply)))
                            break
            raise ServerLost("the transfer broke off")

        return self._connection.retrying(attempt)

    def applied(self, sandbox: str, target: str) -> Json | None:
        """Return the client's record of what a folder or a branch has been given, if it has one."""
        request = bodies.AppliedTarget(target=target)
        return cast(Json | None, self._ask("files.applied", sandbox, request=request))

    def set_applied(self, sandbox: str, target: str, record: Json) -> None:
        """Replace the client's record of what a folder or a branch has been given."""
        request = bodies.AppliedRecord(target=target, record=record)
        self._ask("files.set_applied", sandbox, request=request)
