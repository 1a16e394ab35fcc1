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
    from fumehood.sandbox.guest.messages import Hello, Restore, Save, TaskEnd


class Keeper:
    """`running` names the processes other than the guest and its shell."""

    def __init__(self, shell: Shell, hello: Hello) -> None:
        is_root, self._max_files = bool(hello["system_disk"]), hello["max_files"]
        roots = [*map(os.fsencode, places.saved), *[system.ROOT] * is_root]
        self.tracker = Tracker(roots, hello["trusts_atime"])
        self._is_root = is_root
        self._shell, self._saved_shell = shell, shell.state

    def _held(self, running: list[int], descriptors: set[str]) -> set[open_files.Held]:
        found = open_files.by_processes(running) | open_files.by_descriptors(
            self._shell.pid or 0, descriptors
        )
        if not self._is_root:
            return found
        index, mounts = (
            self.tracker.index,
            tuple(path + b"/" for path in self.tracker.index.skipped),
        )
        outside = {
            file._replace(path=system.ROOT + file.path)
            for file in found
            if not index.root_of(file.path)
        }
        return found | {file for file in outside if not (file.path + b"/").startswith(mounts)}

    def is_clean(self, running: list[int], descriptors: set[str]) -> bool:
        """True only if a save would find no file."""
        return self.tracker.is_clean(self._held(running, descriptors))

    @property
    def has_new_shell_state(self) -> bool:
        return self._shell.state != self._saved_shell

    def volatile(self) -> list[str]:
        """The kinds of files that a new container would lack."""
        has_shared_memory = os.access(wire.SHARED_MEMORY, os.R_OK) and os.listdir(
            wire.SHARED_MEMORY
        )
        return ["shm"] * bool(has_shared_memory) + ["sockets"] * bool(self.tracker.sockets)

    def too_long(self) -> list[str]:
        paths = [path for paths in self.tracker.unsaved.values() for path in paths[:3]]
        return [os.fsdecode(path) for path in paths[:3]]

    def save(self, number: int, task: Save, running: list[int]) -> TaskEnd:
        out = filestream.Writer(lambda data: event_loop.send(wire.FILES, number, data))
        if task.get("skeleton"):
            self.tracker.take_in(self.tracker.index.roots[system.ROOT], out, system.not_its_own())
            out.flush()
            return {}
        if task["again"]:
            self.tracker.index.blocks.clear()
        try:
            with procs.stopped(running):
                # Listed again, as one may have started another before they all stood still.
                open_files = self._held(
                    running and procs.alive(but=self._shell.pid), self._shell.descriptors()
                )
                self.tracker.save(out, open_files, [os.fsencode(path) for path in task["again"]])
        except OSError as error:
            return {"error": str(error)}
        if self._max_files and self.tracker.index.is_larger_than(self._max_files):
            return {"error": f"there are more files than the limit of {self._max_files:,}"}
        if self.has_new_shell_state:
            self._saved_shell = self._shell.state
            out.add(filestream.meta(filestream.SHELL), b"", self._saved_shell)
        out.flush()
        return {}

    def restore(self, task: Restore, chunks: Iterable[bytes], is_alone: bool) -> TaskEnd:
        files = restorer.Restorer(self.tracker)
        try:
            if task["afresh"]:
                for folder in (wire.SHARED_MEMORY, wire.RUN):
                    restorer.empty(os.fsencode(folder))
                os.chmod(wire.SHARED_MEMORY, 0o1777)
                while self.tracker.sockets:
                    restorer.remove(self.tracker.sockets.pop())
            filestream.keep_buffers(2 * wire.CHUNK)
            with event_loop.wide_input():
                files.apply(filestream.decoded(chunks))
        except (OSError, ValueError, KeyError) as error:
            return {"error": str(error)}
        procs.give_back_memory()
        if files.shell is not None:
            self._shell.reset(files.shell)
            self._saved_shell = files.shell
        if self.tracker.watcher and is_alone:  # then every event was this restore's own
            self.tracker.listen()
            self.tracker.watcher.clear()
        return {}
