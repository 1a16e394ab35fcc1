"""The user's commits go in as commits, and every apply can be repeated or taken back."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from fumehood.orchestrator import Failure, InvalidInput
from tests.support.helpers import host, tree
from tests.support.helpers import sh as sh_with_notes

IDENTITY = "git config user.name t; git config user.email t@example.com"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    host(f"git init -qb main; {IDENTITY}; seq 30 >a; seq 101 130 >b; git add .", folder)
    host("git commit -qm first", folder)
    return folder


@pytest.fixture
def said(client, monkeypatch):
    lines = []
    monkeypatch.setattr(client, "report", lines.append)
    return lines


def sh(box, command):
    """Return a command's output, without the note that tells the model of a sync."""
    return sh_with_notes(box, command).partition("[")[0]


def apply(box, **options):
    with box.changes() as changes:
        return [change["path"] for change in changes.apply(**options)]


def edit(name, old, new):
    return f"sed -i 's/^{old}$/{new}/' {name}"


def test_a_pull_becomes_commits_and_the_agents_own_are_carried_over(box, project):
    box.copy_in(project)
    sh(box, f"{edit('a', 1, 'agent')}; git commit -qam agents; {edit('b', 101, 'open')}")
    host(f"{edit('a', 30, 'mine')}; echo new >c; git add .; git commit -qm mine", project)
    box.sync()
    assert sh(box, "git log --format=%s; git status -s") == "agents\nmine\nfirst\n M b\n"
    sh(box, "git stash -qu")
    assert apply(box) == ["a"]
    assert host("head -1 a; tail -1 a; cat c", project) == "agent\nmine\nnew\n"


@pytest.mark.parametrize(
    ("command", "history"),
    [
        ("git commit -q --amend -m amended", "main\nagents\namended\nfirst\n"),
        ("git reset -q --hard HEAD~", "main\nagents\nfirst\n"),
        ("git switch -q topic", "topic\nagents\ntopic\nfirst\n"),
        ("git rebase -q topic", "main\nagents\nsecond\ntopic\nfirst\n"),
    ],
)
def test_the_sandbox_follows_a_rewritten_history_and_another_branch(box, project, command, history):
    host("git switch -qc topic; echo t >t; git add t; git commit -qm topic", project)
    host("git switch -q main; echo s >s; git add s; git commit -qm second", project)
    box.copy_in(project)
    sh(box, f"{edit('a', 1, 'agent')}; git commit -qam agents")
    host(command, project)
    box.sync()
    assert sh(box, "git branch --show-current; git log --format=%s; git status -s") == history
    assert apply(box, branch="result") == ["a"]
    assert host("git log --format=%s HEAD..result", project) == "agents\n"


def test_commits_wait_while_the_sandboxs_git_is_in_the_middle_of_something(box, project, said):
    box.copy_in(project)
    sh(box, "git bisect start")
    host("git commit -q --allow-empty -m mine", project)
    box.sync()
    assert "wait for a later sync" in said[-1]
    sh(box, "git bisect reset")
    box.sync()
    assert sh(box, "git log --format=%s") == "mine\nfirst\n"


def test_a_sync_of_few_paths_keeps_out_what_the_first_copy_would(box, project):
    host("echo build/ >.gitignore; mkdir build; echo 1 >build/kept; git add -f .", project)
    host("git commit -qm more", project)
    box.copy_in(project)
    host(
        "echo hunter2 >build/x; mkdir -p new/build; echo hunter2 | tee new/.env >new/build/x",
        project,
    )
    host("echo 2 >build/kept; echo 1 >new/f", project)
    assert {change["path"] for change in box.sync()} == {"build/kept", "new/f"}
    assert box.exec(["grep", "-r", "hunter2", "."]).stdout == b""


@pytest.mark.parametrize("going_back", ["git reset -q --hard HEAD~", "git checkout -q HEAD~ -- a"])
def test_apply_takes_back_a_commit_only_by_name(box, project, going_back):
    host(f"{edit('a', 5, 'mine')}; git commit -qam mine", project)
    box.copy_in(project)
    sh(box, going_back)
    with pytest.raises(Failure, match=r"take back .*commit.*--accept a"):
        apply(box)
    assert apply(box, accept=["a"]) == ["a"]


@pytest.mark.parametrize(
    ("path", "work", "is_refused"),
    [
        ("a", "git checkout -q a; echo import sys >>a", True),
        ("a", "git checkout -q a; echo import sys >>a; sed -i '1i w\\nx\\ny\\nz' a", True),
        ("new", ": >new", True),
        ("new", "sed -i 2,4d new", True),
        ("a", "sed -i 's/import os/import sys/; s/return 1/return 2/' a", False),
        ("new", "sed -i '1d; s/return 1/return 2/' new", False),
        ("new", "printf 'def main():\\n  go()\\n  return 2\\nimport os\\n' >new", False),
    ],
)
def test_one_similar_line_does_not_excuse_the_loss_of_many(box, project, path, work, is_refused):
    host(f"printf 'import os\\ndef mine():\\n  pass\\n  return 1\\n' >>{path}", project)
    box.copy_in(project)
    sh(box, work)
    if is_refused:
        with pytest.raises(Failure, match="take back work that you had not committed"):
            apply(box)
    assert apply(box, accept=[path] if is_refused else []) == [path]


def test_committed_copies_of_the_users_lines_do_not_stand_in_for_them(box, project):
    host("(echo 'def test_mine():'; seq 4) >>a", project)
    box.copy_in(project)
    sh(box, "git checkout -q a; echo 'def test_agent():' >>a")
    with pytest.raises(Failure, match="take back work that you had not committed"):
        apply(box)


def test_an_earlier_apply_does_not_unguard_the_users_lines_and_an_accept_lasts(box, project):
    host("seq 20 >new", project)
    box.copy_in(project)
    sh(box, "echo agent >>new")
    apply(box)
    sh(box, ": >new")
    with pytest.raises(Failure, match="take back work that you had not committed"):
        apply(box)
    apply(box, accept=["new"])
    sh(box, "echo more >>new")
    assert apply(box) == ["new"]


def test_apply_names_the_new_files_that_git_ignores(box, project, said):
    host("printf 'lib/\\n*.local\\n.*_cache\\n' >.gitignore", project)
    box.copy_in(project)
    sh(box, "mkdir lib new __pycache__ .ruff_cache; touch {lib,new,__pycache__,.ruff_cache}/x")
    sh(box, "touch new/y.local")
    assert apply(box) == ["new/x"]
    assert said[-1] == "left out (ignored): lib, new/y.local"


@pytest.mark.parametrize("losing", ["git stash -qu", "git checkout -q .; git clean -qf"])
def test_applied_work_that_the_folder_lost_is_named_kept_and_given_again(cli, project, losing):
    agent = ("exec", "-s", "lost", "bash", "-c")
    cli("exec", "-s", "lost", "--in", project, "bash", "-c", f"{edit('a', 1, 'x')}; echo 1 >new")
    cli("apply", "lost")
    applied = tree(project)
    host(losing, project)
    told = cli("apply", "lost", code=None)
    assert "lacks work that was applied to it, in a, new" in told.stderr
    assert "--again" in cli("sync", "lost").stderr
    assert cli(*agent, "head -1 a; cat new").stdout == "x\n1\n"
    cli("apply", "lost", "--again")
    assert tree(project) == applied
    host(losing, project)
    assert "dropped" in cli("sync", "lost", "--drop").stderr
    assert cli(*agent, "head -1 a; ls").stdout == "1\na\nb\n"
    cli("rm", "lost")


@pytest.mark.parametrize("tweak", ["sed -i '2a mine' a new", "sed -i 's/^2$/two/' new"])
def test_applied_work_stays_the_agents_though_the_user_edits_beside_it(box, project, tweak):
    box.copy_in(project)
    sh(box, "sed -i '1a agent' a; seq 5 >new")
    apply(box)
    host(tweak, project)
    box.sync()
    with box.changes() as changes:
        patch = changes.patch()
    assert (b"+agent" in patch, b"+5" in patch, b"+mine" in patch) == (True, True, False)
    host("git clean -qf", project)
    box.sync()
    assert sh(box, "tail -1 new") == "5\n"
    assert apply(box, again=True) == ["new"]


@pytest.mark.parametrize(
    "users_step", ["git commit -qam mine", "git commit -qam mine; git mv a moved"]
)
def test_work_that_the_agent_discarded_is_safe_after_a_later_sync_too(box, project, users_step):
    host("sed -i '5a mine' a", project)
    box.copy_in(project)
    sh(box, "git checkout -q .; echo agent >>a")
    host(users_step, project)
    box.sync()
    with pytest.raises(Failure, match="take back"):
        apply(box)


@pytest.mark.parametrize("leaving", ["git switch -qc hotfix", "true"])
def test_stashed_work_is_kept_though_the_same_line_has_changed_since(box, project, leaving):
    box.copy_in(project)
    sh(box, edit("a", 2, "agent"))
    apply(box)
    host(f"git stash -q; {leaving}; {edit('a', 2, 'hotfix')}; git commit -qam hotfix", project)
    with pytest.raises(Failure, match="--drop"):
        box.sync()
    box.sync(markers=True)
    with pytest.raises(Failure, match="conflict markers"):
        apply(box)


def test_a_branch_has_the_agents_commits_after_an_apply_and_a_sync(box, project):
    box.copy_in(project)
    sh(box, "sed -i '2d; $a agent' a; echo 1 >new; git add .; git commit -qm agents")
    apply(box)
    box.sync()
    assert apply(box, branch="fix") == ["a", "new"]
    assert host("git log --format=%s main..fix", project) == "agents\n"


@pytest.mark.parametrize("then", ["apply", "sync", "branch"])
def test_a_branch_that_was_merged_counts_as_applied(box, project, then):
    box.copy_in(project)
    sh(box, edit("a", 2, "two"))
    apply(box, branch="fix")
    host("git merge -q fix", project)
    sh(box, edit("a", "two", "TWO"))
    if then != "apply":
        box.sync()
    assert apply(box, branch="fix" if then == "branch" else None) == ["a"]
    assert host("git log --oneline main..fix", project).count("\n") == (then == "branch")


@pytest.mark.parametrize("branch", [None, "fix"])
@pytest.mark.parametrize("work", ["chmod +x a", "echo mine >>a"])
def test_neither_a_mode_nor_a_branch_escapes_the_guard(box, project, work, branch):
    host(work, project)
    box.copy_in(project)
    sh(box, "git checkout -q .")
    with pytest.raises(Failure, match="--accept a"):
        apply(box, branch=branch)


def test_a_file_may_have_committed_work_applied_work_and_the_users_edit_at_once(box, project):
    box.copy_in(project)
    sh(box, edit("a", 1, "first"))
    apply(box)
    host("git commit -qam taken", project)
    sh(box, edit("a", 10, "second"))
    apply(box)
    host(edit("a", 20, "mine"), project)
    box.sync()
    sh(box, edit("a", 30, "third"))
    with box.changes() as changes:
        assert re.findall(rb"(?m)^\+(\w+)", changes.patch()) == [b"second", b"third"]
    assert apply(box) == ["a"]


def test_the_agent_may_delete_a_line_that_came_as_a_commit(box, project):
    box.copy_in(project)
    host("sed -i '5a import' a; git commit -qam pulled", project)
    box.sync()
    sh(box, "sed -i '/import/d; $a agent' a")
    assert apply(box) == ["a"]


def test_an_undo_waits_for_stashed_work_and_can_be_applied_again_after_a_sync(box, project):
    box.copy_in(project)
    sh(box, f"git mv a moved; {edit('moved', 2, 'two')}")
    host(edit("a", 15, "mine"), project)
    apply(box)
    applied = tree(project)
    host("git stash -qu", project)
    with pytest.raises(Failure, match="Nothing was undone"):
        box.undo_apply()
    host("git stash pop -q", project)
    box.sync()
    box.undo_apply()
    apply(box)
    assert tree(project) == applied


@pytest.mark.parametrize("by", ["apply", "sync"])
@pytest.mark.parametrize("renamer", ["user", "agent"])
def test_an_edit_follows_a_rename(box, project, by, renamer):
    box.copy_in(project)
    moves, edits = f"git mv a moved; {edit('moved', 30, 'end')}", edit("a", 1, "start")
    host(moves if renamer == "user" else edits, project)
    sh(box, edits if renamer == "user" else moves)
    look = "ls; head -1 moved; tail -1 moved"
    if by == "sync":
        box.sync()
        assert sh(box, look) == "b\nmoved\nstart\nend\n"
    apply(box)
    assert host(look, project) == "b\nmoved\nstart\nend\n"


def test_a_synced_file_is_newer_than_what_was_built_from_its_old_content(box, project):
    box.copy_in(project)
    host("echo mine >a; touch -d 2001-01-01 a", project)
    sh(box, "cp a built; sleep .05")
    box.sync()
    sh(box, "[ a -nt built ] && [ ! b -nt built ]")


def test_undo_brings_back_all_that_an_apply_replaced_and_keeps_later_edits(cli, client, project):
    host("chmod 640 b; ln -s a link; git add link; git commit -qm link", project)
    before = tree(project)
    with client.sandbox("undone", inputs=project) as box:
        sh(box, f"{edit('a', 1, 'x')}; rm b link; mkdir d; echo 1 >d/new")
        cli("apply", "undone")
        cli("apply", "--undo", cwd=project)
        assert (tree(project), host("stat -c %a b; ls", project)) == (before, "640\na\nb\nlink\n")
        assert len(apply(box)) == 4
        host(f"{edit('a', 30, 'later')}; echo 2 >d/new", project)
        with pytest.raises(Failure, match="--accept d/new"):
            box.undo_apply()
        box.remove()
    undone = json.loads(cli("apply", "--undo", "--accept", "d/new", "--json", cwd=project).stdout)
    assert (undone["sandbox"], host("head -1 a; tail -1 a", project)) == ("undone", "1\nlater\n")
    with pytest.raises(InvalidInput, match="no apply"):
        client.undo_apply(project)


def test_an_apply_to_a_branch_can_be_undone(box, project):
    box.copy_in(project)
    sh(box, edit("a", 1, "x"))
    apply(box, branch="fix")
    assert box.undo_apply().branch == "fix"
    assert host("git branch --list fix", project) == ""
    assert apply(box, branch="fix") == ["a"]


DYING_APPLY = """
import os, signal, sys
from fumehood.orchestrator import Client
rename, left = os.rename, int(sys.argv[2])
def rename_or_die(*arguments, **options):
    global left
    if options and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(*arguments, **options)
os.rename = rename_or_die
with Client().sandbox(sys.argv[1]).changes() as changes:
    changes.apply()
"""


@pytest.mark.parametrize(("renames", "then"), [(1, "undo"), (2, "undo"), (3, "apply")])
def test_an_apply_that_was_killed_halfway_is_taken_back(client, project, renames, then):
    before = tree(project)
    box = client.sandbox("killed", inputs=project)
    sh(box, "echo x >>a; echo x >>b; echo x >c")
    died = subprocess.run([sys.executable, "-c", DYING_APPLY, "killed", str(renames)])
    assert (died.returncode, tree(project) != before) == (-signal.SIGKILL, True)
    with pytest.raises(Failure, match="cut off halfway"):
        box.sync()
    if then == "undo":
        box.undo_apply()
        assert tree(project) == before
    assert apply(box) == ["a", "b", "c"]
    assert host("ls -A", project) == ".git\na\nb\nc\n"
    box.remove()


@pytest.mark.parametrize(
    ("attribute", "outcome"),
    [
        ("merge=binary", "as binary"),
        ("-merge", "as binary"),
        ("merge=own", "driver own"),
        ("merge=union", ""),
    ],
)
def test_merge_attributes_are_heeded_or_refused_by_name(box, project, attribute, outcome):
    host(f"echo 'a {attribute}' >.gitattributes; git config merge.own.driver 'touch ran'", project)
    box.copy_in(project)
    sh(box, "echo agent >>a")
    host(edit("a", 1, "mine") if outcome else "echo mine >>a", project)
    if outcome:
        with pytest.raises(Failure, match=outcome):
            apply(box)
    else:
        apply(box)
        assert host("tail -2 a", project) == "mine\nagent\n"
    assert not (project / "ran").exists()


def test_a_binary_patch_applies_in_a_sha256_repository(box, tmp_path):
    host(
        "git init -q --object-format=sha256; printf '\\0a' >f; git add f; git commit -qm a",
        tmp_path,
    )
    box.copy_in(tmp_path)
    sh(box, "printf '\\0b' >f")
    with box.changes() as changes:
        subprocess.run(["git", "apply"], input=changes.patch(), cwd=tmp_path, check=True)
    assert (tmp_path / "f").read_bytes() == b"\0b"


def test_a_branch_has_no_modes_where_they_mean_nothing_and_is_signed(box, project):
    key = project.parent / "key"
    host(
        f"""ssh-keygen -qt ed25519 -N '' -f {key}; git config gpg.format ssh; git config user.signingKey {key}
        git config commit.gpgSign true; git config core.fileMode false; chmod +x a b""",
        project,
    )
    box.copy_in(project)
    sh(box, "echo x >>a")
    apply(box, branch="fix")
    assert host("git diff --summary main fix; git diff --name-only main fix", project) == "a\n"
    assert "BEGIN SSH SIGNATURE" in host("git cat-file commit fix", project)


def test_an_old_git_is_refused_by_its_version(box, project, monkeypatch):
    host(
        "mkdir bin; printf '#!/bin/sh\\necho git version 2.17.1' >bin/git; chmod +x bin/git",
        project.parent,
    )
    monkeypatch.setenv("PATH", f"{project.parent}/bin:{os.environ['PATH']}")
    with pytest.raises(Failure, match=r"git 2\.30 or later, not 2\.17"):
        box.copy_in(project)


@pytest.fixture(scope="module")
def new_git(tmp_path_factory):
    """Return a folder with a git that has the newer formats of a repository."""
    folder = tmp_path_factory.mktemp("git")
    host(
        "micromamba create -q -y -p $PWD/env -c conda-forge 'git>=2.48'; mkdir bin; ln -s ../env/bin/git bin",
        folder,
    )
    return folder / "bin"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "making",
    [
        "git init -qb main --ref-format=reftable",
        "git init -qb main; git config core.repositoryFormatVersion 1; git config extensions.relativeWorktrees true",
    ],
)
def test_a_repository_in_a_newer_format_works_inside(box, tmp_path, new_git, monkeypatch, making):
    monkeypatch.setenv("PATH", f"{new_git}:{os.environ['PATH']}")
    host(f"{making}; {IDENTITY}; seq 30 >a; git add .; git commit -qm first", tmp_path)
    box.copy_in(tmp_path)
    host("echo b >b; git add b; git commit -qm second", tmp_path)
    box.sync()
    assert (
        sh(box, "echo x >>a; git commit -qam agents; git log --format=%s")
        == "agents\nsecond\nfirst\n"
    )
    apply(box, branch="fix")
    assert host("git log --format=%s fix", tmp_path) == "agents\nsecond\nfirst\n"
