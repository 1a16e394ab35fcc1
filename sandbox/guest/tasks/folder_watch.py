"""A kept process that reports the changes in a folder, by inotify.

Its one argument is the JSON of a `WatchOptions`. Each line that it prints is the JSON of a
`WatchReport`. It prints one for each line of its input, and if it `streams` also whenever there are
events.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
from typing import TYPE_CHECKING, Any

from fumehood.sandbox.guest.confinement import procs, system
from fumehood.sandbox.guest.snapshot.inotify_events import IN_ISDIR, IN_Q_OVERFLOW, events_in
from fumehood.sandbox.guest.tasks import file_entries

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import StartKept

# This has the word for each flag of inotify(7) that is watched.
_KINDS = {
    0x2: "write",
    0x4: "chmod",
    0x40: "rename",
    0x80: "create",
    0x100: "create",
    0x200: "remove",
}
_MAX_WAITING_EVENTS = 20_000
_MAX_FOLDERS = 10_000

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    """Return the result of a call to the C library. Raises `OSError` if that call failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class _FolderWatch:
    """Collects the events of a folder, and if it is `recursive` those of all below it."""

    def __init__(self, options: dict[str, Any]) -> None:
        """Begin to watch. Raises `OSError`."""
        self._options = options
        self.fd = _checked(_libc.inotify_init1(os.O_NONBLOCK))
        self._folders_by_watch: dict[int, str] = {}
        self.events: list[dict[str, Any]] = []
        self._watch_all(options["path"], is_new=False)

    def _watch_all(self, folder: str, is_new: bool) -> None:
        """Watch a folder, and those below it if need be. What is in a new one counts as created."""
        if len(self._folders_by_watch) >= _MAX_FOLDERS:
            raise OSError(f"there are over {_MAX_FOLDERS:,} folders to watch")
        watch = _checked(_libc.inotify_add_watch(self.fd, os.fsencode(folder), sum(_KINDS)))
        self._folders_by_watch[watch] = folder
        for entry in list(os.scandir(folder)) if self._options["recursive"] else ():
            if is_new:
                self._add_event(entry.path, "create")
            if entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._watch_all(entry.path, is_new)

    def _add_event(self, path: str, kind: str) -> None:
        """Keep an event for the next report. Raises `OSError` if too many wait."""
        if len(self.events) >= _MAX_WAITING_EVENTS:
            raise OSError(f"over {_MAX_WAITING_EVENTS:,} events were not read")
        event: dict[str, Any] = {"name": os.path.relpath(path, self._options["path"]), "kind": kind}
        if self._options["describes"] and kind not in ("remove", "rename"):
            with contextlib.suppress(OSError):
                event["entry"] = file_entries.describe(path)
        self.events.append(event)

    def drain(self) -> None:
        """Read the events that the kernel has queued. Raises `OSError` if some were lost."""
        try:
            data = os.read(self.fd, 1 << 20)
        except BlockingIOError:
            return
        for watch, mask, raw_name in events_in(data):
            if mask & IN_Q_OVERFLOW:
                raise OSError("the folder changed too fast, and events were lost")
            kind = _KINDS.get(mask & ~IN_ISDIR)
            name = os.fsdecode(raw_name)
            if not (kind and name and watch in self._folders_by_watch):
                continue
            path = os.path.join(self._folders_by_watch[watch], name)
            self._add_event(path, kind)
            if kind == "create" and mask & IN_ISDIR and self._options["recursive"]:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._watch_all(path, is_new=True)


def run(number: int, task: StartKept) -> int:
    """Watch a folder in the forked child of the task `number`, and return an exit code."""
    procs.tag_with_task(procs.THIS_PROCESS, number)
    options = json.loads(task["argv"][0])
    with open(1, "w") as output:
        try:
            if user := task.get("user"):
                system.switch_user(user)
            watch = _FolderWatch(options)
            while True:
                is_asked = 0 in select.select([0, watch.fd], [], [])[0]
                if is_asked and not os.read(0, 4096):
                    return 0
                watch.drain()
                if is_asked or (watch.events and options["streams"]):
                    print(json.dumps({"events": watch.events}), file=output, flush=True)
                    watch.events.clear()
        except (OSError, LookupError) as error:
            print(json.dumps({"problem": str(error)}), file=output, flush=True)
            return 1
