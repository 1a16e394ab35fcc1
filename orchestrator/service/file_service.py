"""Implements `FileApi`. A run's loop uses it too, for reviews and sub-agents' changes."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from fumehood.orchestrator.api import requests, send_upload
from fumehood.orchestrator.api.interface import RecordSource, StreamReader
from fumehood.orchestrator.api.replies import FileChange, SandboxInfo
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.calls import Talk
from fumehood.orchestrator.service.backend.run_setup import InputCall, InputCalls, lay_input_calls
from fumehood.orchestrator.service.backend.sandbox_records import (
    check_is_not_a_lane,
    temporary_name,
)
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import Call, Changed, SyncAnswer
from fumehood.sandbox.contract.records import Source, StoredInput, check_version
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line

T = TypeVar("T")
# This is the format version of the record of what a folder or a branch has been given.
_APPLIED_VERSION = 1


class FileService:
    """Moves files into and out of sandboxes for one user, as `FileApi` describes.

    A caller names a checkpoint by its number, and only its own uploads by hash.
    """

    def __init__(self, backend: Backend, user: str) -> None:
        self._backend = backend
        self._user = user

    def save(self, sandbox: str) -> SandboxInfo:
        """Save what background jobs have written, unless a call runs. Return the sandbox's info."""
        self._backend.ensure_worker()
        return self._backend.sandboxes.info(self._backend.sandboxes.save(sandbox))

    def upload(self, sandbox: str, request: requests.Upload, records: RecordSource) -> str | None:
        """Store files for a sandbox, and return the ref of their tree.

        None means that the files went straight into the workspace, as `request.fill_as` allows.
        """
        return self.upload_by(sandbox, request, lambda stream: send_upload.send(stream, records()))

    def upload_by(self, sandbox: str, request: requests.Upload, talk: Talk) -> str | None:
        """Store files as `upload` does, but have `talk` send them over each attempt's stream."""
        self._backend.ensure_worker()
        record = self._backend.sandboxes.get(sandbox)
        transfers = self._backend.transfers
        is_new = not record.head and not record.had_processes
        if request.fill_as and is_new and transfers.fill(sandbox, request.fill_as, talk):
            return None
        onto = self._state_name(sandbox, request.onto) if request.onto else ""
        return transfers.store_input(sandbox, request.folder, talk, onto)

    def add_inputs(self, sandbox: str, request: requests.AddInputs) -> None:
        """Lay uploaded inputs over the workspace, as what `diff` compares with."""
        for call in lay_input_calls(self.input_calls(sandbox, request.inputs)):
            self._backend.calls.call(sandbox, call).checked()
        self._tell_model_if_run(sandbox, "The user has copied more files into the workspace.")

    def _tell_model_if_run(self, sandbox: str, note: str) -> None:
        """If a sandbox is a run's, leave a note for the model of a change that it did not make."""
        if self._backend.runs.exists(sandbox):
            self._backend.runs.post(sandbox, note, is_note=True)

    def input_calls(self, sandbox: str, inputs: list[StoredInput]) -> InputCalls:
        """Return the calls that would lay a sandbox's uploaded inputs over its workspace."""
        self.check_uploaded(sandbox, *(stored["tree"] for stored in inputs))
        return {protocol.new_call_id(): cast(InputCall, stored) for stored in inputs}

    def sync(self, sandbox: str, request: requests.SyncFiles) -> SyncAnswer:
        """Bring in the user's later edits to an input, and tell the model of them."""
        backend = self._backend
        self.check_uploaded(sandbox, request.input["tree"], request.merged)
        is_run = backend.runs.exists(sandbox)
        sync = protocol.SyncInput(
            tree=request.input["tree"],
            source=request.input["source"],
            state=backend.sandboxes.state_of(sandbox, request.checkpoint),
            paths=request.paths,
            merged=request.merged,
            spared=request.spared,
            tells=not is_run,
            carries_history=request.carries_history,
        )
        answer = SyncAnswer.parse(backend.calls.call(sandbox, Call(sync)).checked().data)
        if is_run and answer.news:
            backend.runs.post(sandbox, answer.news + _ask_to_resolve(request.marked), is_note=True)
            backend.runs.mark_used(sandbox, self._user)
        return answer

    def take(self, sandbox: str, request: requests.TakeFiles) -> list[FileChange]:
        """Replace or delete files of the workspace: all of them, or none."""
        call = Call(self.take_request(sandbox, request, label="take"))
        changes: list[FileChange] = self._backend.calls.call(sandbox, call).checked().data
        if changes:
            paths = one_line(", ".join(change["path"] for change in changes), 1000)
            note = f"The user has merged other work into these files: {paths}."
            self._tell_model_if_run(sandbox, note + _ask_to_resolve(request.marked))
        return changes

    def take_request(
        self, sandbox: str, request: requests.TakeFiles, label: str
    ) -> protocol.PutFiles:
        """Return a worker's request to replace or delete files. Its checkpoint gets `label`."""
        self.check_uploaded(sandbox, request.tree)
        return protocol.PutFiles(
            state=self._backend.sandboxes.state_of(sandbox, request.checkpoint),
            paths=request.paths,
            tree=request.tree,
            marked=request.marked,
            label=label,
        )

    def list_changes(
        self, sandbox: str, view: requests.FileView, folders: Sequence[bytes] = ()
    ) -> tuple[list[Changed], list[Source]]:
        """Return how the workspace differs from what went in, and where the inputs came from."""

        def read_rows(messages: Iterable[bytes]) -> list[Changed]:
            """Return the changed files in a worker's messages, each of which is a JSON list."""
            return [Changed(*row) for message in messages for row in json.loads(message)]

        request = protocol.ListChanges(state=self._state_name(sandbox, view))
        return self._backend.transfers.read_store(sandbox, request, folders, read_rows)

    def read(
        self,
        sandbox: str,
        view: requests.FileView,
        paths: Sequence[bytes],
        reader: StreamReader[T],
        with_content: bool = True,
    ) -> tuple[T, list[Source]]:
        """Stream files to `reader` as a file stream. Return its value, and the inputs' sources."""
        request = protocol.ReadFiles(state=self._state_name(sandbox, view), content=with_content)
        return self._backend.transfers.read_store(sandbox, request, paths, reader)

    def export(
        self, sandbox: str, checkpoint: int, path: str, reader: StreamReader[list[T]]
    ) -> tuple[list[T], list[Source]]:
        """Stream a path and all below it to `reader`. Return its value, and the inputs' sources."""
        state = self._state_name(sandbox, requests.FileView(checkpoint=checkpoint))
        found, sources = self._backend.transfers.read_store(
            sandbox, protocol.ExportFiles(state=state), [os.fsencode(path)], reader
        )
        return found or self._export_from_a_copy(sandbox, checkpoint, path, reader), sources

    def _export_from_a_copy(
        self, sandbox: str, checkpoint: int, path: str, reader: StreamReader[list[T]]
    ) -> list[T]:
        """Stream a path that is in no checkpoint, such as the image's, from a new container."""
        if f"{path}/".startswith("/dev/shm/"):
            raise Failure("/dev/shm is not saved, so move the file elsewhere first.", "tool_failed")
        backend = self._backend
        copy = temporary_name()
        request = protocol.ReadTree(path=path, timeout=protocol.TRANSFER_SECONDS)
        try:
            backend.sandboxes.fork(sandbox, copy, "temporary", self._user, checkpoint)
            result, found = backend.transfers.pipe(
                copy, request, lambda pieces: reader(data for _, data in pieces)
            )
        finally:
            backend.ledger.remove(copy)
        if result.error and result.error.code == "tool_failed":
            raise Failure(f"Cannot copy from the sandbox: {result.error.message}.", "tool_failed")
        result.checked()
        return found or []

    def applied(self, sandbox: str, target: str) -> Json | None:
        """Return the client's record of what a folder or a branch has been given, if it has one."""
        record = self._backend.ledger.applied(check_is_not_a_lane(sandbox), target=target)
        if record:
            check_version(record.pop("version"), _APPLIED_VERSION, "The record of an apply")
        return record

    def set_applied(self, sandbox: str, target: str, record: Json) -> None:
        """Replace the record of what a target has been given. A fork starts with the same."""
        versioned: dict[str, Any] = record | {"version": _APPLIED_VERSION}
        self._backend.ledger.set_applied(
            check_is_not_a_lane(sandbox), target=target, record=versioned
        )

    def _state_name(self, sandbox: str, view: requests.FileView) -> str:
        """Return the name by which a worker finds the files of a view.

        Raises `InvalidInput` if the view's checkpoint or uploaded tree is not the sandbox's.
        """
        check_is_not_a_lane(sandbox)
        if view.since:
            views = (view.since, view.replace(since=None))
            return protocol.PAIR + json.dumps([self._state_name(sandbox, each) for each in views])
        if view.tree is not None:
            self.check_uploaded(sandbox, view.tree)
            return protocol.TREE + view.tree
        state = self._backend.sandboxes.state_of(sandbox, view.checkpoint)
        return protocol.INPUT + json.dumps([state, view.input]) if view.input else state

    def check_uploaded(self, sandbox: str, *trees: str) -> None:
        """Raise `InvalidInput` unless each tree is the empty one, or was uploaded for a sandbox."""
        check_is_not_a_lane(sandbox)
        for tree in trees:
            if tree and not self._backend.ledger.has_uploaded(sandbox, tree=tree):
                self._backend.sandboxes.get(sandbox)  # A removed sandbox gets its own error.
                raise InvalidInput(f"the tree {one_line(tree, 80)} was not uploaded for {sandbox}")


def _ask_to_resolve(marked: list[str]) -> str:
    """Return sentences that ask the model to resolve conflicts in the `marked` files, if any."""
    if not marked:
        return ""
    named = one_line(", ".join(marked), 1000)
    return f" Your edits and theirs conflict in {named}. Resolve the markers there."
