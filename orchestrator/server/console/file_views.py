"""A run's files as they were at any turn, and how they differ between two turns."""

import base64
import posixpath
import tempfile
from pathlib import Path

from fumehood.orchestrator.api.replies import RunInfo
from fumehood.orchestrator.drawing import patches
from fumehood.orchestrator.project.diff import comparison
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import Version
from fumehood.orchestrator.server.console.run_views import read_steps
from fumehood.orchestrator.server.console.view_door import ViewRequest
from fumehood.sandbox.config.values import MIB, quoted
from fumehood.sandbox.contract.protocol import FOLDER, LINK, NOW, Changed
from fumehood.tools.result import InvalidInput, Json, Missing

# A larger file is named, and not shown.
_MAX_FILE_BYTES = 2 * MIB
# A comparison shows this many files, and this many bytes of them.
_MAX_COMPARED_FILES = 200
_MAX_COMPARED_BYTES = 16 * MIB
_MAX_LISTED = 2000
_MAX_LINES = 10_000
_PICTURE_TYPES = {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".svg": "image/svg+xml",
    ".webp": "image/webp",
}


def _as_picture(path: str, version: Version | None) -> str:
    """Return a file as a data URL if it is a picture, or else "". An <img> runs none of an SVG."""
    media_type = _PICTURE_TYPES.get(posixpath.splitext(path)[1].lower())
    if not media_type or not version or version.mode == LINK:
        return ""
    if version.file.stat().st_size > _MAX_FILE_BYTES:
        return ""
    return f"data:{media_type};base64,{base64.b64encode(version.file.read_bytes()).decode()}"


def _snapshot_after(request: ViewRequest, info: RunInfo, turn: int | None) -> Snapshot:
    """Return a run's files after a turn, or with None as they are now. Turn 0 is its start."""
    now = Snapshot(request.service.files, info["id"])
    if turn is None:
        return now
    if turn > info["turns"]:
        raise InvalidInput(f"the run has no turn {turn}; choose from 0 to {info['turns']}")
    step = read_steps(request.service.runs, info, turn, turn)[0]
    return now.at(step.checkpoint if turn else step.checkpoint_before)


def _turn_in(request: ViewRequest, name: str) -> int | None:
    """Return the turn that a field of the query names, or None if it names none."""
    return request.number(name, 0) if request.text(name) else None


def _differences(snapshot: Snapshot) -> Json:
    """Return the `files` that a snapshot has changed, and the paths that are `left_out`."""
    shown: list[Changed] = []
    left_out = []
    room = _MAX_COMPARED_BYTES
    for row in comparison.changed_files(snapshot):
        if len(shown) < _MAX_COMPARED_FILES and row.size <= min(room, _MAX_FILE_BYTES):
            shown.append(row)
            room -= row.size
        else:
            left_out.append(row.path)
    with comparison.compare_rows(snapshot, shown) as found:
        files = patches.files_of(found.patch(found.files)) if found.files else []
        by_name = {found.origin.prefix + change.path: change for change in found.files}
        for file in files:
            if change := by_name.get(file.name):
                sides = {"Before": change.old, "After": change.new}
                urls = {side: _as_picture(file.name, each) for side, each in sides.items()}
                file.pictures = {side: url for side, url in urls.items() if url}
        return {"files": files, "left_out": [*left_out, *found.left_out]}


def show_changes(request: ViewRequest) -> str:
    """Draw what has changed from the checkpoint `old` to `new`, as a part of a timeline."""
    old, new = request.number("old", 0), request.number("new", 0)
    snapshot = Snapshot(request.service.files, request.run()["id"]).at(new).since_checkpoint(old)
    return request.draw("changes.html", **_differences(snapshot))


def compare_turns(request: ViewRequest) -> str:
    """Draw how the files differ from the turn `old` to `new`, by default from the start to now."""
    info = request.run()
    old, new = request.number("old", 0), _turn_in(request, "new")
    snapshot = _snapshot_after(request, info, new)
    if old or new is not None:  # Otherwise it is the patch, which leaves out what `sync` brought.
        snapshot = snapshot.since_checkpoint(_snapshot_after(request, info, old).checkpoint)
    differences = _differences(snapshot)
    return request.draw("compare.html", run=info, old=old, **differences)


def download_patch(request: ViewRequest) -> bytes:
    """Return the patch that `fumehood diff` prints."""
    with comparison.compare(request.service.files, request.run()["id"]) as found:
        return found.patch(found.files)


def browse_files(request: ViewRequest) -> str:
    """Draw the entries of a `folder` after a `turn`, and the content of one `file` of it."""
    info = request.run()
    turn = _turn_in(request, "turn")
    file = request.path("file")
    folder = posixpath.dirname(file) if file else request.path("folder").strip("/")
    # Beside the empty sandbox, every entry is new, and so is listed.
    snapshot = _snapshot_after(request, info, turn).since_checkpoint(0)
    rows = snapshot.changed([folder] if folder else [])
    entries = {row.path: row for row in rows if posixpath.dirname(row.path) == folder and row.new}
    folders_first = sorted(entries.values(), key=lambda row: (row.new != FOLDER, row.path))
    return request.draw(
        "files.html",
        run=info,
        folder=folder,
        file=file,
        entries=folders_first[:_MAX_LISTED],
        more=max(len(entries) - _MAX_LISTED, 0),
        content=_content_of(snapshot, entries[file]) if file in entries else None,
        folder_mode=FOLDER,
    )


def _content_of(snapshot: Snapshot, row: Changed) -> Json:
    """Return a file as a `picture`, as `lines`, or as a `note` that says why it is not shown."""
    if row.size > _MAX_FILE_BYTES:
        return {"note": "This file is too large to show. `fumehood cp` copies it out."}
    with tempfile.TemporaryDirectory() as spool:
        version = snapshot.fetch([(NOW, row.path)], Path(spool)).get((NOW, row.path))
        if not version:
            raise Missing(f"{quoted(row.path)} is not a file")
        if picture := _as_picture(row.path, version):
            return {"picture": picture}
        data = version.file.read_bytes()
    if version.mode == LINK:
        return {"note": f"This is a link to {data.decode(errors='replace')}."}
    if b"\0" in data:
        return {"note": "This file is not text. `fumehood cp` copies it out."}
    lines = [line.decode("utf-8-sig", "replace") for line in data.splitlines()]
    return {"lines": patches.first_lines(lines, _MAX_LINES)}
