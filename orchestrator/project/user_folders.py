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
