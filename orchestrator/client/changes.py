"""A sandbox's changes, as a program sees them."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from fumehood.orchestrator.api.interface import Api, Report
from fumehood.orchestrator.api.replies import FileChange
from fumehood.orchestrator.project.diff import comparison
from fumehood.orchestrator.project.write_back import apply
from fumehood.sandbox.config.values import strings


class Changes:
    """How a workspace differs from what went in, from `Sandbox.changes`.

    `left_out` has a note on each path that could never be applied. `folder` is the one that went
    in, if one did. After `apply`, `lacking` has the paths at which the folder has lost work that an
    earlier apply gave it. Methods raise `Failure` if git is missing.
    """

    def __init__(
        self,
        api: Api,
        report: Report,
        found: comparison.Comparison,
        unapplied: bool,
        check_is_meant: Callable[[Path], None],
    ) -> None:
        """Present the files of a comparison, or with `unapplied` only those that the folder lacks.

        `check_is_meant` gets the folder that went in, and raises if that must not be written
        unless the user names it.
        """
        self._api = api
        self._report = report
        self.lacking: list[str] = []
        self._check_is_meant = check_is_meant
        self._comparison = found
        self.left_out = found.left_out
        self.folder = found.origin.folder
        self._files = found.unapplied(self.folder) if unapplied else found.files

    def summary(self) -> list[FileChange]:
        """Return each changed file's `path`, and its `status`: added, changed or deleted."""
        return comparison.summary(self._files)

    def patch(self, stat: bool = False) -> bytes:
        """Return the changes as a patch for `git apply`, or with `stat` git's summary of it."""
        return self._comparison.patch(self._files, stat)

    def apply(
        self,
        folder: str | os.PathLike[str] | None = None,
        branch: str | None = None,
        *,
        accept: Iterable[str] | str = (),
        squash: bool = False,
        again: bool = False,
    ) -> list[FileChange]:
        """Give `folder`, or the one that went in, the changes that it lacks: all of them, or none.

        The user's own edits are merged in. With `branch` the changes are committed to that branch
        instead, with the agent's commits unless `squash` is set. `accept` names the files that
        may be written though tools run them by themselves, or though that takes back the user's
        own work. With `again`, the folder also gets the applied work that it has lost. Returns a
        `summary` of what was changed.
        Raises `Failure` that names each file which conflicts or must not be written.
        """
        target = None if folder is None else Path(folder)
        if target is None and self.folder:
            self._check_is_meant(self.folder)
        accepted = strings(accept if isinstance(accept, str) else list(accept), "accept")
        choices = apply.ApplyChoices(target, branch, squash, accepted, again)
        applied = apply.apply(self._api, self._comparison, choices, self._report)
        self.lacking = applied.lacking
        return comparison.summary(applied.changes)
