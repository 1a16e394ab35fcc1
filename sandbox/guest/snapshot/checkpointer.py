"""The guest's side of checkpoints: saves and restores the files and the shell's state."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fumehood.sandbox.contract import filestream
from fumehood.sandbox.guest import event_loop, places, wire
from fumehood.sandbox.guest.confinement import procs, system
from fumehood.sandbox.guest.snapshot import open_files, restorer
from fumehood.sandbox.guest.snapshot.tracker import Tracker
from fumehood.sandbox.guest.tasks.shell import Shell

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Hello, Restore, SaveTask, TaskEnd

# A task's end names at most this many of the paths that are too long to save.
_MAX_REPORTED_PATHS = 3


class Checkpointer:
    """Carries out the worker's saves and restores, and says whether a save is needed."""

    def __init__(self, shell: Shell, hello: Hello) -> None:
        """Track `shell`'s state and the saved folders, and in a root sandbox the system too."""
        self._saves_system = bool(hello["system_disk"])
        self._max_files = hello["max_files"]
        self._shell = shell
        self._saved_shell_state = shell.state
        roots = [os.fsencode(folder) for folder in places.saved_folders]
        if self._saves_system:
            roots.append(system.ROOT)
        self.tracker = Tracker(roots, hello["trusts_atime"])

    def _find_open_files(self, pids: list[int], shell_fds: set[str]) -> set[open_files.OpenFile]:
        """Return the files that the processes `pids`, or the shell by `shell_fds`, can write to.

        A file of the system is listed once more, by its path below `system.ROOT`.
        """
        found = open_files.of_processes(pids)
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
        return self.tracker.is_clean(self._find_open_files(running, shell_fds))

    @property
    def has_new_shell_state(self) -> bool:
        """Return whether the shell's state has changed since the last save or restore."""
        return self._shell.state != self._saved_shell_state

    def volatile_kinds(self) -> list[str]:
        """Return which kinds of files exist that a new container would lack: "shm", "sockets"."""
        kinds = []
        if os.access(wire.SHARED_MEMORY, os.R_OK) and os.listdir(wire.SHARED_MEMORY):
            kinds.append("shm")
        if self.tracker.sockets:
            kinds.append("sockets")
        return kinds

    def too_long_paths(self) -> list[str]:
        """Return a few of the paths that saves have left out because they are too long."""
        paths = []
        for paths_of_root in self.tracker.too_long.values():
            paths += paths_of_root[:_MAX_REPORTED_PATHS]
        return [os.fsdecode(path) for path in paths[:_MAX_REPORTED_PATHS]]

    def save(self, number: int, task: SaveTask, running: list[int]) -> TaskEnd:
        """Send what has changed since the last checkpoint, in FILES frames of the task `number`.

        `running` has the pids other than the guest and its shell, which are stopped meanwhile.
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
            with procs.all_stopped(running):
                # A process may have started another before they all stood still.
                pids = procs.live_pids(excluding=self._shell.pid) if running else []
                open_now = self._find_open_files(pids, self._shell.user_descriptors())
                resend = [os.fsencode(path) for path in task["again"]]
                self.tracker.save(out, open_now, resend)
        except OSError as error:
            return {"error": str(error)}
        if self._max_files and self.tracker.index.is_larger_than(self._max_files):
            return {"error": f"there are more files than the limit of {self._max_files:,}"}
        if self.has_new_shell_state:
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
        if files.shell_state is not None:
            self._shell.reset(files.shell_state)
            self._saved_shell_state = files.shell_state
        if self.tracker.watcher and is_alone:
            # Every event was caused by this restore, which has already updated the index.
            self.tracker.drain_events()
            self.tracker.watcher.clear()
        return {}

    def _remove_volatile_files(self) -> None:
        """Remove what a new container would lack: shared memory, the guest's files and sockets."""
        for folder in (wire.SHARED_MEMORY, wire.RUN):
            restorer.empty_folder(os.fsencode(folder))
        os.chmod(wire.SHARED_MEMORY, 0o1777)
        while self.tracker.sockets:
            restorer.remove_path(self.tracker.sockets.pop())
