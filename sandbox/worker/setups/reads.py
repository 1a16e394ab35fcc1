"""Records what a set-up has read of its inputs, and finds the change that makes it stale.

The guest sees reads by the times of access. It cannot see a look for a file that was not there, so
two things stand in for that: the names in each folder that a step listed or read from, and the
paths that its command and the small files that it read mention.

Paths are relative to the workspace.
"""

import json
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Self

from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.syncing import is_same_to_git
from fumehood.sandbox.checkpoints.tree import Difference, Trees, folder_ref, is_folder, ref_of
from fumehood.sandbox.contract import filestream
from fumehood.tools.text import encodable, one_line

_SCRIPT_SUFFIXES = (".sh", ".bash", ".py")
_MAX_SCRIPT_BYTES = 64 * 1024
_MAX_SCRIPTS = 200
_VARIABLE = re.compile(r"\$\{?\w+\}?")
_PATH = re.compile(r"[\w.@+-]+(?:/[\w.@+-]+)*")


class Reads:
    """What the steps of a set-up have used so far."""

    def __init__(self) -> None:
        # A step read these files, or wrote into these folders.
        self.used: set[str] = set()
        self.listed: set[str] = set()
        self.read_from: set[str] = set()
        # The commands, and the scripts that they read, have these words that may be paths.
        self.command_words: set[str] = set()
        self.script_words: set[str] = set()

    @classmethod
    def load(cls, trees: Trees, state: State) -> Self:
        """Return what the set-up of a state has used, which is nothing if it has had none."""
        reads = cls()
        if state.setup:
            for name, paths in json.loads(trees.read_bytes(state.setup.reads)).items():
                setattr(reads, name, set(paths))
        return reads

    def save(self, trees: Trees) -> bytes:
        """Put the record as a file's content, and return its ref."""
        fields = {name: sorted(paths) for name, paths in vars(self).items()}
        return trees.put_bytes(json.dumps(fields).encode())

    def add_step(
        self, trees: Trees, inputs: bytes, command: str, accessed: Iterable[bytes], workdir: str
    ) -> None:
        """Add what one step used of the tree `inputs`, given the paths that it has `accessed`.

        Each of those starts with "r" if it was read or listed, and otherwise with "w".
        """
        self.command_words |= _words_of(command, workdir)
        # Any of these may be a script or a Makefile. Those that surely are sort first.
        small_files = []
        for marked in accessed:
            was_read = marked.startswith(b"r")
            path = os.fsdecode(marked[1:])
            entry = trees.find(inputs, marked[1:]) if path else filestream.meta(filestream.FOLDER)
            if not entry:
                continue
            self.used.add(path)
            if not is_folder(entry):
                self.read_from.add(posixpath.dirname(path))
                if _is_small_file(entry):
                    small_files.append((not _is_script(path, entry), entry))
            elif was_read:
                self.listed.add(path)
        for _, entry in sorted(small_files)[:_MAX_SCRIPTS]:
            text = trees.read_bytes(ref_of(entry)).decode(errors="replace")
            self.script_words |= _words_of(text, workdir)

    def mentions(self, path: str) -> bool:
        """Return whether a command or a script has a word that may stand for a path."""
        parts = path.split("/")
        endings = {"/".join(parts[start:]) for start in range(len(parts))}
        return bool(endings & self.command_words or endings & self.script_words)


def _is_small_file(entry: bytes) -> bool:
    """Return whether an input is a regular file that is small enough to be searched for names."""
    meta = filestream.fields(entry)
    return meta.kind == filestream.FILE and meta.size <= _MAX_SCRIPT_BYTES


def _is_script(path: str, entry: bytes) -> bool:
    """Return whether an input is executable, or has the name of a script."""
    return path.endswith(_SCRIPT_SUFFIXES) or bool(filestream.fields(entry).mode & stat.S_IXUSR)


def _words_of(text: str, workdir: str) -> set[str]:
    """Return the words of a command or a script that may be paths, each from where it is known."""
    plain = _VARIABLE.sub(" ", text).replace(f"{workdir}/", " ")
    return {re.sub(r"^(\.\./)+", "", posixpath.normpath(word)) for word in _PATH.findall(plain)}


def why_stale(trees: Trees, state: State, inputs: bytes, must_be_sure: bool) -> str:
    """Return a clause that names an input which a state's set-up would treat otherwise now, or "".

    `inputs` is the ref of the inputs as they are now. If the answer `must_be_sure`, any doubt makes
    the set-up stale. Otherwise git's own files, and new names beside a file that was read, do not.
    """
    if not state.setup:
        return ""
    seen = folder_ref(state.setup.before[state.workdir])
    made = folder_ref(state.setup.after[state.workdir])
    reads = None
    for absolute, before, after in _real_differences(trees, seen, inputs, must_be_sure):
        reads = reads or Reads.load(trees, state)
        path = os.fsdecode(absolute[1:])
        is_affected = path in reads.used or not is_same_to_git(
            trees.find(made, absolute[1:]), before
        )
        if before and after and before[0] == after[0]:
            verb = "has changed"
            is_affected = is_affected or _shows_without_reading(reads, path, before, after)
        else:
            verb = "is new" if after else "is gone"
            folder = posixpath.dirname(path)
            is_in_view = folder in reads.listed or (must_be_sure and folder in reads.read_from)
            is_affected = is_affected or is_in_view or reads.mentions(path)
        if is_affected:
            return f"{one_line(encodable(path), 200)} {verb}"
    return ""


def _shows_without_reading(reads: Reads, path: str, before: bytes, after: bytes) -> bool:
    """Return whether a step may have seen a file's change in its size or its mode alone.

    A test such as `[ -s FILE ]` sees that, and programs such as tar never open an empty file.
    """
    old, new = filestream.fields(before), filestream.fields(after)
    if old.size != new.size and path in reads.command_words:
        return True
    is_in_view = reads.mentions(path) or posixpath.dirname(path) in reads.listed
    has_new_mode = bool((old.mode ^ new.mode) & stat.S_IXUSR)
    return is_in_view and (has_new_mode or bool(old.size) != bool(new.size))


def _real_differences(trees: Trees, old: bytes, new: bytes, with_git: bool) -> Iterator[Difference]:
    """Yield what differs in content, kind or mode. Git's own files come last, if `with_git`."""
    in_git = []
    for difference in trees.differences(b"", old, new, lambda _: True):
        path, before, after = difference
        if is_same_to_git(before, after):
            continue
        if b"/.git/" in path + b"/":
            in_git.append(difference)
        else:
            yield difference
    if with_git:
        yield from in_git
