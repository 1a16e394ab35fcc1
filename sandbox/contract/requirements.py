"""The Python packages of `--with`: given by name, or in a requirements file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.values import quoted, strings, words
from fumehood.tools.result import InvalidInput

# A package is a name with optional extras and versions, or the * with which a ceiling allows all.
_PACKAGE = re.compile(
    r"[a-z0-9][a-z0-9._-]*(\[[a-z0-9,._-]+\])?(,?[<>=!~]={0,2}[a-z0-9.*+!]++)*|\*"
)
# An environment marker may hold nothing that pip would read as an option.
_MARKER = re.compile(r"""(?!-|.* -)[\w "'.<>=!~()*,+-]{1,500}""", re.ASCII)
_HASH = re.compile(r"\s--hash[= ](sha\d+:[0-9a-fA-F]+)")
_INCLUDE = re.compile(r"(?:-r|--requirement[= ])\s*(.+)")
_COMMENT = re.compile(r"(^|\s)#.*")
_MAX_PACKAGES = 2000
_MAX_FILES = 50


def is_file(word: str) -> bool:
    """Return whether a word of `--with` names a requirements file."""
    return word.strip().lower().endswith((".txt", ".in")) and "://" not in word


def split(value: Any, name: str) -> list[str]:
    """Return each requirement and each file's name in the value of the option called `name`.

    An item is split at its commas unless it has a marker. Raises `InvalidInput`.
    """
    found: list[str] = []
    for item in strings(value, name):
        has_marker = ";" in item
        if has_marker:
            found.append(item)
        else:
            found += words(item, name)
    return found


def read_files(value: Any, name: str) -> list[str]:
    """Return a user's requirements, with each file replaced by its lines. Raises `InvalidInput`."""
    found: list[str] = []
    for word in split(value, name):
        if is_file(word):
            found += _read_file(Path(os.path.expanduser(word)), set())
        else:
            found.append(word)
    return found


def parse(value: Any, name: str) -> tuple[str, ...]:
    """Return the requirements in the value of the option called `name`, normalised and sorted.

    Raises `InvalidInput` for anything that is not a package, including the name of a file.
    """
    requirements = split(value, name)
    if any(map(is_file, requirements)):
        raise InvalidInput("a worker reads no requirements file for a job")
    found = set(map(_normalise, requirements))
    if len(found) > _MAX_PACKAGES:
        raise InvalidInput(f"{name} is over the limit of {_MAX_PACKAGES:,} packages")
    return tuple(sorted(found))


def short(requirement: str) -> str:
    """Return a requirement without its marker and hashes, such as numpy==2.1."""
    return re.split("[; ]", requirement)[0]


def _normalise(text: str) -> str:
    """Return one requirement in its standard spelling: the package, any marker, and any hashes.

    Raises `InvalidInput` for all else that pip takes, such as a URL, an archive or an option.
    """
    package, _, marker = _HASH.sub("", text).partition(";")
    package = "".join(package.lower().split())
    marker = marker.strip()
    is_archive = package.endswith((".whl", ".zip", ".tar.gz"))
    if not _PACKAGE.fullmatch(package) or is_archive or (marker and not _MARKER.fullmatch(marker)):
        without_login = re.sub("//.*@", "//", text)
        raise InvalidInput(
            f"{quoted(without_login)} is not a package name, such as numpy or "
            "numpy==2.1; for anything else that pip takes, use --setup"
        )
    requirement = f"{package}; {marker}" if marker else package
    hashes = "".join(f" --hash={digest}" for digest in _HASH.findall(text))
    return requirement + hashes


def _logical_lines(text: str) -> list[str]:
    """Return a requirements file's lines, with continued lines joined, and no comment or blank."""
    uncommented = "\n".join(_COMMENT.sub("", line) for line in text.splitlines())
    joined = uncommented.replace("\\\n", " ")
    stripped = [line.strip() for line in joined.split("\n")]
    return [line for line in stripped if line]


def _read_file(path: Path, seen: set[Path]) -> Iterator[str]:
    """Yield the normalised requirements of a file, and of the files that it includes with -r.

    `seen` collects the real paths of the files read, so that each is read once. Raises
    `InvalidInput`.
    """
    real_path = path.resolve()
    if real_path in seen:
        return
    seen.add(real_path)
    if len(seen) > _MAX_FILES:
        raise InvalidInput(f"more than {_MAX_FILES} requirements files include each other")
    for line in _logical_lines(userfiles.read_text(path)):
        with userfiles.naming(path):
            if included := _INCLUDE.fullmatch(line):
                yield from _read_file(path.parent / included[1], seen)
            else:
                yield _normalise(line)
