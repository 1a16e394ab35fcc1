"""A sandbox's changes, as a program sees them."""

import os
from collections.abc import Iterable
from pathlib import Path

from fumehood.orchestrator.project.diff import comparison
from fumehood.orchestrator.project.write_back import apply
from fumehood.sandbox.config.options import strings
from fumehood.tools.result import Json


class Changes:
    """How a workspace differs from what went in, from `Sandbox.changes`.

    `left_out` has a note on each path that could never be applied. `folder` is the one that went
    in, if one did. Methods raise `Failure` if git is missing.
    """

    def __init__(self, comparison: comparison.Comparison, unapplied: bool) -> None:
        self._comparison = comparison
        self.left_out, self.folder = comparison.left_out, comparison.origin.folder
        self._files = comparison.unapplied(self.folder) if unapplied else comparison.files

    def summary(self) -> list[Json]:
        """Each file's `path`, and its `status`: added, changed or deleted."""
        return comparison.summary(self._files)

    def patch(self, stat: bool = False) -> bytes:
        """A patch for `git apply`, or with `stat` git's summary of it."""
        return self._comparison.patch(self._files, stat)

    def apply(
        self,
        folder: str | os.PathLike[str] | None = None,
        branch: str | None = None,
        *,
        accept: Iterable[str] | str = (),
        squash: bool = False,
    ) -> list[Json]:
        """Give `folder`, or the one that went in, the changes that it lacks: all of them, or none.

        The user's own edits are merged in. With `branch` the changes are committed to that branch
        instead, with the agent's commits unless `squash` is set. `accept` names the files that
        tools run by themselves, and that may be written. Returns a `summary` of what was changed.
        Raises `Failure` that names each file which conflicts or must not be written.
        """
        to = None if folder is None else Path(folder)
        accepted = strings(accept if isinstance(accept, str) else list(accept), "accept")
        return comparison.summary(apply.apply(self._comparison, to, branch, accepted, squash))
