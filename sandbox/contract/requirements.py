"""The Python packages of `--with`: given by name, or in a requirements file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fumehood.sandbox.config import userfiles
from fumehood.sandbox.config.options import quoted, strings, words
from fumehood.tools.result import InvalidInput

_PACKAGE = re.compile(
    r"[a-z0-9][a-z0-9._-]*(\[[a-z0-9,._-]+\])?(,?[<>=!~]={0,2}[a-z0-9.*+!]++)*|\*"
)
_MARKER = re.compile(r"""(?!-|.* -)[\w "'.<>=!~()*,+-]{1,500}""", re.ASCII)  # and no option
_HASH = re.compile(r"\s--hash[= ](sha\d+:[0-9a-fA-F]+)")
_INCLUDE = re.compile(r"(?:-r|--requirement[= ])\s*(.+)")
_MAX_PACKAGES, _MAX_FILES = 2000, 50


def is_file(word: str) -> bool:
    """Whether a word of `--with` names a requirements file."""
    return word.strip().lower().endswith((".txt", ".in")) and "://" not in word


def given(value: Any, name: str) -> list[str]:
    """Each requirement and file. Only a plain list is split at its commas."""
    items = strings(value, name)
    return [w for item in items for w in ([item] if ";" in item else words(item, name))]


def parse(value: Any, name: str) -> tuple[str, ...]:
    """Requirements in one spelling, with files read. Raises `InvalidInput`."""
    found: set[str] = set()
    for word in given(value, name):
        found.update(
            _read(Path(os.path.expanduser(word)), set()) if is_file(word) else [_one(word)]
        )
    if len(found) > _MAX_PACKAGES:
        raise InvalidInput(f"{name} is over the limit of {_MAX_PACKAGES:,} packages")
    return tuple(sorted(found))


def short(requirement: str) -> str:
    """Without its marker and hashes."""
    return re.split("[; ]", requirement)[0]


def _one(text: str) -> str:
    package, _, marker = (part.strip() for part in _HASH.sub("", text).partition(";"))
    package = "".join(package.lower().split())
    is_archive = package.endswith((".whl", ".zip", ".tar.gz"))
    if not _PACKAGE.fullmatch(package) or is_archive or (marker and not _MARKER.fullmatch(marker)):
        raise InvalidInput(
            f"{quoted(re.sub('//.*@', '//', text))} is not a package name, such as numpy or "
            "numpy==2.1; for anything else that pip takes, use --setup"
        )
    hashes = "".join(f" --hash={digest}" for digest in _HASH.findall(text))
    return f"{package}{f'; {marker}' if marker else ''}{hashes}"


def _read(path: Path, seen: set[Path]) -> Iterator[str]:
    if (real := path.resolve()) in seen:
        return
    seen.add(real)
    if len(seen) > _MAX_FILES:
        raise InvalidInput(f"more than {_MAX_FILES} requirements files include each other")
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in userfiles.read_text(path).splitlines())
    for line in filter(None, map(str.strip, "\n".join(lines).replace("\\\n", " ").split("\n"))):
        with userfiles.naming(path):
            if included := _INCLUDE.fullmatch(line):
                yield from _read(path.parent / included[1], seen)
            else:
                yield _one(line)
