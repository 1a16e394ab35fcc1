"""Packs the user's own instructions, commands and skills for someone else's agent."""

import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.project.copy_in import secret_files
from fumehood.orchestrator.project.diff.merging import name_some
from fumehood.sandbox.config.values import MIB, show_size
from fumehood.tools.result import InvalidInput

_MAX_BYTES = 256 * MIB
_MAX_FILES = 20_000
_SKIPPED_FOLDERS = (".git", "node_modules", "__pycache__", ".venv")
# A variable with one of these words in its name is taken for a credential, if it is long enough.
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASSWORD")
_SHORTEST_SECRET = 12


def pack(paths: Sequence[str], report: Report) -> bytes:
    """Return a tar of some paths below the home folder, without credentials, or b"" if it is empty.

    Links are followed, since people keep such files elsewhere. All that goes in or stays out is
    reported. Raises `InvalidInput` if a file cannot be read, or there is too much.
    """
    home = Path.home()
    credentials = [
        os.fsencode(value)
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET and any(word in name for word in _SECRET_WORDS)
    ]
    packed = io.BytesIO()
    counts: dict[str, int] = {}
    withheld = []
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for top in paths:
            for path in _files_at(home / top):
                name = str(path.relative_to(home))
                data = _read_within_limits(path, packed.tell(), sum(counts.values()))
                if _is_secret(path, data) or any(value in data for value in credentials):
                    withheld.append(f"~/{name}")
                    continue
                member = tarfile.TarInfo(name)
                member.size = len(data)
                member.mode = 0o755 if os.access(path, os.X_OK) else 0o644
                archive.addfile(member, io.BytesIO(data))
                counts[top] = counts.get(top, 0) + 1
    if counts:
        named = (_described(top, count) for top, count in counts.items())
        report(f"copied in your own {', '.join(named)}; --no-instructions leaves them out")
    if withheld:
        report(f"left out (credentials): {name_some(withheld)}")
    return packed.getvalue() if counts else b""


def _described(top: str, count: int) -> str:
    """Return a path below the home folder, with its number of files if it is a folder."""
    files = "1 file" if count == 1 else f"{count:,} files"
    return f"~/{top} ({files})" if (Path.home() / top).is_dir() else f"~/{top}"


def _files_at(top: Path) -> Iterator[Path]:
    """Yield a path if it is a regular file, or else the regular files below it, through links."""
    if top.is_file():
        yield top
    visited = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(set(subfolders).difference(_SKIPPED_FOLDERS))
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))


def _read_within_limits(path: Path, bytes_so_far: int, files_so_far: int) -> bytes:
    """Return a file's content. Raises `InvalidInput` if it is unreadable, or one too many."""
    advice = "add --no-instructions to go without your own files"
    try:
        if bytes_so_far + path.stat().st_size > _MAX_BYTES or files_so_far >= _MAX_FILES:
            limits = f"{show_size(_MAX_BYTES)} or {_MAX_FILES:,} files"
            raise InvalidInput(f"with {path}, there are over {limits}; {advice}")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; {advice}") from None


def _is_secret(path: Path, data: bytes) -> bool:
    """Return whether a file looks like a secret, by its content or by any name that leads to it."""
    real = path.resolve()
    named_so = any(
        secret_files.secret_kind_by_name(str(place), is_folder=place not in (path, real))
        for place in (path, real, *path.parents, *real.parents)
    )
    return named_so or bool(secret_files.secret_kind_by_start(str(real), data))
