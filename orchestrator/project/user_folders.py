"""Finds the user's current folder, and the folders that a run's inputs are in."""

import os
from collections.abc import Iterable
from pathlib import Path


def current_folder() -> str:
    """Return the real path of the current folder, or an empty string if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def folders_of(inputs: Iterable[str]) -> list[str]:
    """Return the real path of each input that is a folder, and of the folder of each other one."""
    real_paths = (Path(os.path.realpath(os.path.expanduser(path))) for path in inputs)
    return [str(path if os.path.isdir(path) else path.parent) for path in real_paths]


def current_repository() -> str | None:
    """Return the top of the git work tree around the current folder, or None if there is none.

    A repository of the whole home folder does not count, since it holds many projects.
    """
    here = Path(current_folder() or "/")
    tops = (folder for folder in (here, *here.parents) if os.path.lexists(folder / ".git"))
    top = next(tops, None)
    return str(top) if top and top != Path.home() else None
