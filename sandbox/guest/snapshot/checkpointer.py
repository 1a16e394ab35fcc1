"""The guest's side of checkpoints: saves and restores the files, the shell and the session."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import holding, procs, system
from fumehood.sandbox.guest.session_record import SessionRecord
from fumehood.sandbox.guest.snapshot import open_files, restorer
from fumehood.sandbox.guest.snapshot.hidden_writers import HiddenWriters
from fumehood.sandbox.guest.snapshot.tracker import Tracker
from fumehood.sandbox.guest.tasks.shell import Shell

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import (
        AdoptIndex,
        DescribeIndex,
        Hello,
        Restore,
        SaveTask,
        TaskEnd,
    )

# A task's end names at most this many of the paths that are too long to save.
_MAX_REPORTED_PATHS = 3


class Checkpointer:
    """Carries out the worker's saves and restores, and says whether a save is needed."""

    def __init__(self, shell: Shell, record: SessionRecord, hello: Hello) -> None:
        """Track `shell`, `record` and the saved folders, and in a root sandbox the system too."""
        self._record = record
        self._saved_record = b""
        self._saves_system = bool(hello["system_disk"])
        self._max_files = hello["max_files"]
        self._shell = shell
        self._saved_shell_state = shell.state
        roots = [os.fsencode(folder) for folder in places.saved_folders]
        if self._saves_system:
            roots.append(system.ROOT)
        self.tracker = Tracker(roots)
        self._hidden_writers = HiddenWriters(self.tracker.index)

    def _open_files(
        self, of_processes: set[open_files.OpenFile], shell_fds: set[str]
    ) -> set[open_files.OpenFile]:
        """Return the files `of_processes`, with those of hidden processes and the shell's.

        A file of the system is listed once more, by its path below `system.ROOT`.
        """
        found = of_processes | self._hidden_writers.files
        found |= open_files.of_descriptors(self._shell.pid or 0, shell_fds)
        if not self._saves_system:
            return found
        index = self.tracker.index
        mounts = tuple(path + b"/" for path in index.skipped)
        in_system = set()
        for file in found:
            path = system.ROOT + file.path
            if not index.root_of(file.path) and not (path + b"/").startswith(mounts):
                in_system.add(file._replace(path=path))
        return found | in_system

    def is_clean(self, running: list[int], shell_fds: set[str]) -> bool:
        """Return True only if a save would surely find no changed file.

        `running` has the pids other than the guest and its shell. `shell_fds` has the
        descriptors that commands have left open in the shell.
        """
        files, hidden_pids = open_files.inspect(running)
        is_clean = self.tracker.is_clean(self._open_files(files, shell_fds))
        return is_clean and not self._hidden_writers.is_outdated(hidden_pids)

    @property
    def has_new_state(self) -> bool:
        """Return whether the shell or the session has changed since the last save or restore."""
        has_new_shell_state = self._shell.state != self._saved_shell_state
        return has_new_shell_state or self._record.dump() != self._saved_record

    def volatile_kinds(self, made_again: set[bytes]) -> list[str]:
        """Return the kinds of things that a new container would lack: "shm", "sockets", and so on.

        The paths in `made_again` do not count, since the services that made them come back.
        """
        index = self.tracker.index
        kinds = []
        if places.shared_memory_files() - made_again:
            kinds.append("shm")
        # Normalising takes the "/." away that the paths of the system start with.
        if not made_again.issuperset(map(os.path.normpath, index.sockets)):
            kinds.append("sockets")
        if index.has_attributes:
            kinds.append("attributes")
        return kinds

    def too_long_paths(self) -> list[str]:
        """Return a few of the paths that saves have left out because they are too long."""
        paths = []
        for paths_of_root in self.tracker.too_long.values():
            paths += paths_of_root[:_MAX_REPORTED_PATHS]
        return [os.fsdecode(path) for path in paths[:_MAX_REPORTED_PATHS]]

    def save(self, number: int, task: SaveTask, running: list[int]) -> TaskEnd:
        """Send what has changed since the last checkpoint, in FILES frames of the task `number`.

        `running` has the pids other than the guest and an idle shell, which are held meanwhile.
        Return the task's end, which is empty or has an `error`.
        """
        out = filestream.RecordWriter(lambda data: event_loop.send(wire.FILES, number, data))
        if task.get("skeleton"):
            system_root = self.tracker.index.roots[system.ROOT]
            self.tracker.save_skeleton(system_root, out, system.foreign_paths())
            out.flush()
            return {}
        if task["again"]:
            self.tracker.index.known_blocks.clear()
        try:
            with holding.all_held() if running else contextlib.nullcontext():
                # A process may have started another before they all stood still.
                pids = procs.live_pids(excluding=self._shell.idle_pid) if running else []
                files, hidden_pids = open_files.inspect(pids)
                # What a hidden process that has ended had mapped is read one last time.
                files |= self._hidden_writers.files
                self._hidden_writers.update(hidden_pids)
                open_now = self._open_files(files, self._shell.user_descriptors())
                resend = [os.fsencode(path) for path in task["again"]]
                self.tracker.save(out, open_now, resend)
        except OSError as error:
            return {"error": str(error)}
        if self._max_files and self.tracker.index.is_larger_than(self._max_files):
            return {"error": f"there are more files than the limit of {self._max_files:,}"}
        for path, layer in self.tracker.index.layers.items():
            if layer.is_over_quota():
                return {"error": f"{os.fsdecode(path)} holds more than its disk allows"}
        if (record := self._record.dump()) != self._saved_record:
            self._saved_record = record
            out.add(filestream.meta(filestream.SESSION), b"", record)
        if self._shell.state != self._saved_shell_state:
            self._saved_shell_state = self._shell.state
            out.add(filestream.meta(filestream.SHELL), b"", self._saved_shell_state)
        out.flush()
        return {}

    def restore(self, task: Restore, chunks: Iterable[bytes], is_alone: bool) -> TaskEnd:
        """Apply the `filestream` in `chunks` to the files and the shell.

        `is_alone` says that no background process can write meanwhile. Return the task's end,
        which is empty or has an `error`.
        """
        files = restorer.Restorer(self.tracker)
        try:
            if task["afresh"]:
                self._remove_volatile_files()
            filestream.keep_buffers(2 * wire.CHUNK)
            with event_loop.enlarged_input_pipe():
                files.apply(filestream.decoded(chunks))
        except (OSError, ValueError, KeyError) as error:
            return {"error": str(error)}
        procs.release_free_memory()
        if filestream.SESSION in files.states:
            self._saved_record = files.states[filestream.SESSION]
            self._record.load(self._saved_record)
            places.use_environment_of(self._record)
        if filestream.SHELL in files.states:
            self._saved_shell_state = files.states[filestream.SHELL]
            self._shell.reset(self._saved_shell_state)
        if self.tracker.watcher and is_alone:
            # Every event was caused by this restore, which has already updated the index.
            self.tracker.drain_events()
            self.tracker.watcher.clear()
        elif self.tracker.watcher and files.has_unsealed:
            self.tracker.watcher.has_lost_events = True
        return {}

    def describe_index(self, number: int, task: DescribeIndex) -> TaskEnd:
        """Send what other guests need of the index, in FILES frames of the task `number`."""
        from fumehood.sandbox.guest.snapshot import shared_index

        index = self.tracker.index
        try:
            if roots := [os.fsencode(root) for root in task["roots"]]:
                description = shared_index.describe_base(index, roots)
                self.tracker = Tracker([])  # A base never changes, so its index can go.
                self._hidden_writers = HiddenWriters(self.tracker.index)
            else:
                description = shared_index.describe_system(index)
        except OSError as error:
            return {"error": str(error)}
        for start in range(0, len(description), wire.CHUNK):
            event_loop.send(wire.FILES, number, description[start : start + wire.CHUNK])
        return {}

    def adopt_index(self, task: AdoptIndex, chunks: Iterable[bytes]) -> TaskEnd:
        """Take another guest's description of a base or of the system into the index."""
        from fumehood.sandbox.guest.snapshot import shared_index

        with event_loop.enlarged_input_pipe():
            description = b"".join(chunks)
        try:
            if uppers := [os.fsencode(upper) for upper in task["uppers"]]:
                shared_index.adopt_base(self.tracker.index, description, uppers)
            else:
                shared_index.adopt_system(self.tracker.index, description)
        except OSError as error:
            return {"error": str(error)}
        # A watcher that is open already would lack the new folders.
        self.tracker.rest()
        self.tracker.wake()
        self.tracker.update_watcher()
        return {}

    def _remove_volatile_files(self) -> None:
        """Remove what a new container would lack: shared memory, the guest's files and sockets."""
        for folder in (wire.SHARED_MEMORY, wire.RUN):
            restorer.empty_folder(os.fsencode(folder))
        os.chmod(wire.SHARED_MEMORY, 0o1777)
        while self.tracker.index.sockets:
            restorer.remove_path(self.tracker.index.sockets.pop())
