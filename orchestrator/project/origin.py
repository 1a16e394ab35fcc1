"""The record of what went into a sandbox, which `diff`, `apply` and exports go by."""

import hashlib
import json
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.orchestrator.backend.interface import Backend
from fumehood.sandbox.records import check_version
from fumehood.tools.result import Json

VERSION = 1
LINK, EXECUTABLE, PLAIN = "120000", "100755", "100644"  # git's modes


@dataclass
class Version:
    """One state of a file."""

    mode: str
    digest: str  # SHA-256
    checkpoint: int = 0  # where its content is
    source: Path | None = None  # the folder that it came from
    file: Path = Path()  # a local copy; for a link, of its target's name

    def matches(self, other: "Version | None") -> bool:
        return other is not None and (self.mode, self.digest) == (other.mode, other.digest)


def is_on_disk(path: Path) -> bool:
    """As a file or a link, which are all that git knows."""
    return path.is_symlink() or path.is_file()


def version_on_disk(path: Path) -> Version | None:
    if not is_on_disk(path):
        return None
    if path.is_symlink():
        return Version(LINK, hashlib.sha256(os.readlink(bytes(path))).hexdigest(), file=path)
    with open(path, "rb") as file:
        mode = EXECUTABLE if os.fstat(file.fileno()).st_mode & 0o100 else PLAIN
        return Version(mode, hashlib.file_digest(file, "sha256").hexdigest(), file=path)


@dataclass
class Origin:
    """All that went in."""

    folder: Path | None = None  # the first that went in
    is_whole: bool = False  # rather than single files from it
    prefix: str = ""  # its place in a larger repository
    rules: dict[str, str] = field(default_factory=dict)  # that repository's ignore files above it
    files: dict[str, Version] = field(default_factory=dict)


def remember(backend: Backend, sandbox: str, call: str, record: Json) -> None:
    packed = zlib.compress(json.dumps({"version": VERSION, **record}).encode())
    backend.sandboxes.add_input(sandbox, call, packed)


def recall(backend: Backend, sandbox: str) -> Origin:
    stored, points = backend.sandboxes.inputs(sandbox), backend.sandboxes.checkpoints(sandbox)
    head, inputs = backend.sandboxes.get(sandbox).head, []
    while point := points.get(head):  # an input that was rewound past no longer counts
        if packed := stored.get(point.call):
            inputs.append((point.number, record := json.loads(zlib.decompress(packed))))
            check_version(record["version"], VERSION, "The record of the input")
        head = point.previous
    if not inputs:
        return Origin()
    inputs.reverse()
    files = {
        path: Version(mode, digest, number, Path(record["origin"]))
        for number, record in inputs
        for path, (mode, digest) in record["files"].items()
    }
    main = max((record for _, record in inputs), key=lambda record: record["is_folder"])
    return Origin(Path(main["origin"]), main["is_folder"], main["prefix"], main["rules"], files)
