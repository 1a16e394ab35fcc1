"""A user and an agent both work with git at random, with applies, syncs and undos between.

Each edit adds a line that is like no other, and nobody deletes one by hand. So a line that is gone
after one of our commands shows lost work. TEST_GIT_STEPS sets the number of steps.
"""

import collections
import os
import random
import re

import pytest

from fumehood.orchestrator import Failure
from tests.support.helpers import host, tree

STEPS_PER_PROJECT = 50
PROJECTS = int(os.environ.get("TEST_GIT_STEPS", "300")) // STEPS_PER_PROJECT
START = """git init -qb main; git config user.name t; git config user.email t@example.com; mkdir d
for f in a b c d/e d/f; do seq -f "line %g of $f" 40 >$f; done; git add .; git commit -qm first"""
FILES = "find . -name .git -prune -o -type f -print | sort"
KEEP_BOTH_SIDES = f"{FILES} | xargs -r sed -i '/^[<=>]\\{{7\\}}/d'"
SHOW_FILES = f"{FILES} | xargs -r cat"
SHOW_GIT = "git log --all --reflog -m -p; git diff --cached"
GIT_STATE = "git for-each-ref; git stash list; git ls-files --stage; cat .git/HEAD"


def lines_of(who, text):
    return set(re.findall(rf"\b{who}-\d+\b", text))


def git_step(rng, who, number):
    """Return a shell command that one side might type."""
    # The first file is picked most often, so that both sides meet in it.
    pick = f"all=($({FILES})); f=${{all[{rng.choice([0, rng.randrange(99)])} % ${{#all[@]}}]}}"
    branch = rng.choice(["main", "topic", "other"])
    steps = {
        f"{pick}; sed -i '{rng.randint(1, 40)}a {who}-{number}' $f": 10,
        f"{{ echo {who}-{number}; seq -f 'line %g of {number}' 40; }} >new{number}": 1.5,
        f"{pick}; git mv $f moved{number} || mv $f moved{number}": 1.5,
        f"{pick}; chmod +x $f": 0.3,
        f"{pick}; git add $f": 1,
        f"git add -A; git commit -qm 'step {number}'": 4,
        f"git commit -qa --amend -m 'step {number}'": 0.5,
        "git stash -q": 0.5,
        "git stash -qu": 1,
        f"git stash pop -q || {{ {KEEP_BOTH_SIDES}; git reset -q; }}": 1,
        "git checkout -q .": 0.4,
        "git reset -q --hard": 0.4,
        "git reset -q --hard HEAD~": 0.5,
        "git reset -q HEAD~": 0.4,
        f"git switch -q {branch} || git switch -qc {branch}": 2,
        f"git rebase -q {branch} || git rebase --abort": 1,
    }
    return rng.choices(list(steps), list(steps.values()))[0]


class Day:
    """One project, with one sandbox."""

    def __init__(self, client, box, folder, seed):
        self.box, self.folder, self.rng = box, folder, random.Random(seed)
        self.said, self.log = [], []
        self.counts = collections.Counter()
        client.report = self.said.append
        # For each apply that can be undone, these are the files before it and after it.
        self.applies = []
        # These lines of the agent's are now the user's own. A sync has brought them in as commits,
        # or after the agent had thrown them away.
        self.adopted = set()
        host(START, folder)
        box.copy_in(folder)

    def here(self, command):
        return host(f"set +e; {command}; true", self.folder)

    def inside(self, command):
        return self.box.exec(["bash", "-c", command]).stdout.decode()

    def was_told(self, *phrases):
        return any(phrase in line for phrase in phrases for line in self.said)

    def step(self, number):
        kind = self.rng.choices(["user", "agent", "apply", "sync", "undo"], [7, 7, 3, 3, 1])[0]
        self.said.clear()
        if kind in ("user", "agent"):
            command = git_step(self.rng, kind, number)
            self.log.append(f"{kind}: {command.replace(FILES, 'FILES')}")
            (self.here if kind == "user" else self.inside)(command)
            return
        files, git_state = tree(self.folder), self.here(GIT_STATE)
        self.log.append(kind)
        try:
            getattr(self, kind)()
            self.counts[kind] += 1
        except Failure as refusal:
            self.said.append(str(refusal))
            assert re.match("Nothing was (applied|synced|undone)", str(refusal))
            assert tree(self.folder) == files
            self.counts[f"{kind} refused"] += 1
        finally:
            self.log += (f"    {line}" for line in self.said)
        assert self.here(GIT_STATE) == git_state

    def apply(self):
        again = self.rng.random() < 0.4
        self.log[-1] += " --again" * again
        files, users = tree(self.folder), lines_of("user", self.here(SHOW_FILES))
        with self.box.changes() as changes:
            if changes.apply(again=again):
                self.applies.append((files, tree(self.folder)))
        now = self.here(SHOW_FILES)
        assert users <= lines_of("user", now)
        missing = lines_of("agent", self.inside(SHOW_FILES)) - lines_of("agent", now)
        assert self.was_told("lacks work", "took the place") or missing <= self.adopted

    def undo(self):
        if not self.applies:
            return
        before, after = self.applies[-1]
        brought = lines_of("user", ascii_of(after)) - lines_of("user", ascii_of(before))
        files, users = tree(self.folder), lines_of("user", self.here(SHOW_FILES))
        self.box.undo_apply()
        self.applies.pop()
        assert users - brought <= lines_of("user", self.here(SHOW_FILES))
        assert files != after or tree(self.folder) == before

    def sync(self):
        markers = self.rng.random() < 0.6
        self.log[-1] += " --markers" * markers
        files = tree(self.folder)
        working = lines_of("agent", self.inside(SHOW_FILES))
        in_git = lines_of("agent", self.inside(SHOW_GIT))
        changes = self.box.sync(markers=markers)
        self.said.append(" ".join(f"{change['status']}:{change['path']}" for change in changes))
        assert tree(self.folder) == files
        after = self.inside(SHOW_FILES)
        assert self.was_told("took the place") or working - self.adopted <= lines_of("agent", after)
        assert in_git <= lines_of("agent", after + self.inside(SHOW_GIT))
        head = self.here("git rev-parse HEAD").strip()
        assert self.inside(f"git cat-file -t {head}") == "commit\n"
        assert not self.was_told("git failed")
        self.adopted |= lines_of("agent", self.here("git grep -h agent- HEAD"))
        self.adopted |= lines_of("agent", after) - working
        if any(change["status"] == "conflict" for change in changes):
            self.inside(KEEP_BOTH_SIDES)


def ascii_of(files):
    return "".join(content.decode() for content, _ in files.values())


@pytest.mark.parametrize("seed", range(PROJECTS))
def test_no_work_is_lost_whatever_either_side_does_with_git(client, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(client, "report", client.report)
    with client.sandbox() as box:
        day = Day(client, box, tmp_path, seed)
        try:
            for number in range(STEPS_PER_PROJECT):
                day.step(number)
        except BaseException as error:
            error.add_note("\n".join(day.log))
            raise
    assert day.counts["apply"] + day.counts["sync"]
