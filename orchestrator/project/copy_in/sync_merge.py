"""Merges the files that a sync cannot simply copy, as both sides changed them or one applied."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fumehood.orchestrator.project.copy_in.input_plan import Plan
from fumehood.orchestrator.project.diff import applied, comparison, lost_edits
from fumehood.orchestrator.project.diff.applied import Shared
from fumehood.orchestrator.project.diff.lost_edits import bytes_of
from fumehood.orchestrator.project.diff.merging import (
    Conflict,
    Merger,
    can_be_marked,
    content_of,
    describe_conflicts,
    is_text,
    merge,
    version_with,
)
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.git.command import ONLY_LOOK, git
from fumehood.orchestrator.project.git.version_diffs import find_renames
from fumehood.orchestrator.project.versions import Version, is_same
from fumehood.sandbox.contract.protocol import BASE, NOW
from fumehood.sandbox.contract.records import StoredInput
from fumehood.tools.result import Failure


class SyncChoices(NamedTuple):
    """What the user has allowed a sync to do."""

    # A conflict in text is written between markers, for the agent to resolve.
    markers: bool = False
    # Applied work that the folder no longer has is taken out of the sandbox too.
    drop: bool = False


class _Sides(NamedTuple):
    """The versions of one file. None stands for the file's absence."""

    # `diff` compares the agent's version with this one.
    base: Version | None
    # The folder and the sandbox last shared this one.
    ancestor: Version | None
    agents: Version | None
    users: Version | None


class SyncMerge:
    """One try at merging a later copy of an input with a snapshot of the sandbox."""

    def __init__(
        self, snapshot: Snapshot, plan: Plan, stored: StoredInput, choices: SyncChoices, spool: Path
    ) -> None:
        """Prepare to merge `stored`, whose files `plan` chose. Copies are kept below `spool`."""
        self._snapshot = snapshot
        self._plan = plan
        self._source = stored["source"]
        self._copy = snapshot.of_tree(stored["tree"])
        self.choices = choices
        self._spool = spool
        self._merger = Merger(plan.root, spool)
        applied.adopt_branch(snapshot, plan.root)
        self._old_record = applied.load(snapshot, plan.root, spool)
        self._record = dict(self._old_record)
        self._conflicts: dict[str, Conflict] = {}
        # This has the new base and the merged version of each path.
        self.results: dict[str, Shared] = {}
        # These paths got conflict markers.
        self.marked: list[str] = []
        # The folder has lost applied work at these paths.
        self.lacking: list[str] = []
        # At these paths the user has written something else in the place of applied work.
        self.replaced: list[str] = []

    def run(self, contested: set[str]) -> None:
        """Merge the `contested` paths and all applied ones. Raises `Failure` at a conflict."""
        # A file that was applied may stay out, as a secret does. The user has not deleted it.
        paths = contested | {path for path in self._old_record if self._plan.covers(path)}
        sides = self._fetch_sides(paths)
        self._follow_users_renames(sides)
        moved_by_agent = self._agents_renames(sides)
        new_paths = set(moved_by_agent.values())
        for path, versions in sorted(sides.items()):
            if path not in new_paths:
                self._merge_path(path, versions, moved_by_agent.get(path))
        if self._conflicts:
            raise self.failure(self._conflicts)

    def _fetch_sides(self, paths: Iterable[str]) -> dict[str, _Sides]:
        """Return all versions of each path."""
        paths = list(paths)
        spool = self._spool
        keys = ((side, path) for path in paths for side in (BASE, NOW))
        in_sandbox = self._snapshot.fetch(keys, spool)
        in_folder = self._copy.fetch(((NOW, path) for path in paths), spool)
        never_applied = [path for path in paths if path not in self._old_record]
        went_in = self._snapshot.from_input(self._source, never_applied, spool)
        sides = {}
        for path in paths:
            base = in_sandbox.get((BASE, path))
            shared = self._old_record.get(path)
            ancestor = shared.version_for(base, spool) if shared else went_in.get(path)
            sides[path] = _Sides(
                base, ancestor, in_sandbox.get((NOW, path)), in_folder.get((NOW, path))
            )
        return sides

    def _follow_users_renames(self, sides: dict[str, _Sides]) -> None:
        """Move the sandbox's versions of each file that the user has renamed to its new path."""
        gone = {
            path: versions.ancestor
            for path, versions in sides.items()
            if versions.ancestor and versions.agents and not versions.users
        }
        if not gone:
            return
        added = self._copy.since_input(self._source).added_files(self._spool)
        # A file that is back where an apply had removed it is no rename, but a loss of that work.
        added = {path: version for path, version in added.items() if path not in self._record}
        renames = find_renames(gone, added)
        targets = self._fetch_sides(renames.values())
        for old, new in renames.items():
            if not targets[new].agents:
                sides[new] = sides[old]._replace(users=added[new])
                sides[old] = _Sides(None, None, None, None)
                if old in self._record:
                    self._record[new] = self._record.pop(old)

    def _agents_renames(self, sides: dict[str, _Sides]) -> dict[str, str]:
        """Return the new path of each file that the agent has renamed, and the user has edited."""
        gone = {
            path: versions.ancestor
            for path, versions in sides.items()
            if versions.ancestor and versions.users and not versions.agents
            if not versions.ancestor.matches(versions.users)
        }
        if not gone:
            return {}
        added = comparison.new_files(self._snapshot, self._spool)
        in_folder = self._copy.present((NOW, path) for path in added)
        return find_renames(
            gone, {path: added[path] for path in added if (NOW, path) not in in_folder}
        )

    def _merge_path(self, path: str, versions: _Sides, moved_to: str | None) -> None:
        """Merge one path. Applied work that the folder has lost stays, unless it is dropped.

        If the agent has renamed the file, the user's edits go to the path that it was `moved_to`.
        """
        base, shared, _, users = versions
        target = self._fetch_sides([moved_to])[moved_to] if moved_to else versions
        loss = lost_edits.judge(base, shared, users, self._spool) if path in self._record else ""
        # Work that the agent has taken back itself is lost to nobody.
        if loss and is_same(target.agents, base):
            loss = ""
        if loss == "perhaps" and self._is_put_aside(path, versions):
            loss = "surely"
        if loss == "surely":
            self.lacking.append(path)
        elif loss:
            self.replaced.append(path)
        keeps_lost_work = loss == "surely" and not self.choices.drop
        # If the whole file is lost, the agent's stays as it is.
        ancestor = (users and base) if keeps_lost_work else shared
        merged = self._merged(moved_to or path, ancestor, target.agents, users)
        if moved_to:
            self.results[moved_to] = Shared(target.base, merged)
            merged = None
        if not keeps_lost_work:
            self._settle(path, versions, merged)
            return
        new_base = self._new_base(path, versions)
        self.results[path] = Shared(new_base, merged)
        # The record goes on saying that the folder was given the work, so that `apply` asks first.
        # After a conflict, which the agent is to resolve, the work simply counts as not applied.
        self._record[path] = Shared(new_base, users)
        with contextlib.suppress(Conflict):
            self._record[path] = Shared(new_base, self._merger.merge(path, base, shared, users))

    def _is_put_aside(self, path: str, versions: _Sides) -> bool:
        """Return whether applied work was left on another branch or in the stash, not rewritten."""
        plan = self._plan
        if not plan.earlier or not plan.position:
            return False
        if plan.position.branch != plan.earlier.position.branch:
            return True
        stashed = self._content_in("refs/stash", path)
        base, shared = bytes_of(versions.base), bytes_of(versions.ancestor)
        return bool(stashed) and not lost_edits.judge_content(base, shared, stashed, self._spool)

    def _merged(
        self, path: str, ancestor: Version | None, agents: Version | None, users: Version | None
    ) -> Version | None:
        """Return a file's merge. A conflict is marked if that is allowed, and else recorded."""
        try:
            return self._merger.merge(path, ancestor, agents, users)
        except Conflict as conflict:
            if not (self.choices.markers and conflict.marked):
                self._conflicts[path] = conflict
            self.marked.append(path)
            return conflict.marked

    def _settle(self, path: str, versions: _Sides, merged: Version | None) -> None:
        """Record a path's merged version, with a base that has the user's own edits."""
        new_base = self._new_base(path, versions)
        self.results[path] = Shared(new_base, merged)
        if path in self._record:
            self._record[path] = Shared(new_base, versions.users)
            if is_same(new_base, versions.users):
                del self._record[path]

    def _new_base(self, path: str, versions: _Sides) -> Version | None:
        """Return the user's version without the applied work, unless they have committed that.

        Applied lines that they have edited count as theirs too.
        """
        base, shared, _, users = versions
        if self._plan.is_committed(path):
            return users
        try:
            base = self._with_committed_work(path, base, shared)
            return merge(shared, base, users, self._spool)
        except Conflict:
            if not shared or not users or not all(map(is_text, filter(None, versions))):
                return users
        own = lost_edits.without_edit(bytes_of(base) or b"", content_of(shared), content_of(users))
        mode = base.mode if base and shared.mode == users.mode else users.mode
        return version_with(own, mode, self._spool) if own or base else None

    def _with_committed_work(
        self, path: str, base: Version | None, shared: Version | None
    ) -> Version | None:
        """Return `base` with as much of its applied edit to `shared` as the user has committed."""
        if not self._plan.position or not shared or is_same(base, shared):
            return base
        committed = self._content_in("HEAD", path)
        if not committed or not is_text(shared):
            return base
        before = bytes_of(base) or b""
        without_work = lost_edits.without_edit(before, content_of(shared), committed)
        if without_work == committed:
            return base
        mode = (base or shared).mode
        sides = (
            version_with(text, mode, self._spool) for text in (without_work, committed, before)
        )
        try:
            return self._merger.merge(path, *sides)
        except Conflict:
            return shared

    def _content_in(self, commit: str, path: str) -> bytes:
        """Return a file as the user's git would check it out of a commit, or b"" if it cannot."""
        name = f"{commit}:./{path}"
        return git(self._plan.root, "cat-file", "--filters", name, ok=(0, 128), env=ONLY_LOOK)

    def save_record(self) -> None:
        """Store what the folder has been given, once the sandbox has taken the results."""
        if self._old_record:
            applied.save(self._snapshot, self._plan.root, self._record)

    def failure(self, conflicts: dict[str, Conflict]) -> Failure:
        """Return the failure that tells the user which conflicts stopped a sync, and what to do."""
        advice = "Change one side"
        if can_be_marked(conflicts):
            advice += ", or with `fumehood sync --markers` let the agent resolve it"
        if not self.choices.drop and not conflicts.keys().isdisjoint(self.lacking):
            advice += ". Your folder lacks applied work there, which `fumehood sync --drop` drops"
        described = describe_conflicts(conflicts)
        message = f"Nothing was synced from {self._source['folder']}, because of {described}."
        return Failure(f"{message} {advice}.", "tool_failed")
