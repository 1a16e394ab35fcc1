"""A sandbox's changes, as a program sees them."""

import os
from pathlib import Path

from fumehood.orchestrator.project import apply
from fumehood.orchestrator.project.changes import Comparison
from fumehood.tools.result import Json


class Changes:
    """How a workspace differs from what went in, from `Sandbox.changes`.

    `left_out` has a note on each path that could never be applied. `folder` is the one that went
    in, if one did. Methods raise `Failure` if git is missing.
    """

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self.left_out, self.folder = comparison.left_out, comparison.origin.folder

    def summary(self) -> list[Json]:
        """Each file's `path`, and its `status`: added, changed or deleted."""
        return self._comparison.summary()

    def patch(self, stat: bool = False) -> bytes:
        """A patch for `git apply`, or with `stat` git's summary of it."""
        return self._comparison.patch(stat)

    def apply(
        self, folder: str | os.PathLike[str] | None = None, branch: str | None = None
    ) -> None:
        """Make the changes in `folder`, or in the one that went in: all of them, or none.

        With `branch` they are committed to that new branch instead. Raises `Failure` that names
        each file which is in the way or must not be written.
        """
        apply.apply(self._comparison, None if folder is None else Path(folder), branch)
