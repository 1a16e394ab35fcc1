"""What the user's repositories hold stays safe: secrets, files outside a cone, uncommitted work."""

import os

import pytest

from fumehood.orchestrator import Failure
from tests.support.helpers import host, sh, tree

ALL_OBJECTS = "for g in $(find . -name .git); do git -C $(dirname $g) cat-file --batch-all-objects --batch; done"
HIDE_A_SECRET = {
    "stashed": "echo KEY=hunter2 >.env; git stash -qu",
    "staged": "echo KEY=hunter2 >.env; git add -f .env",
    "once stashed, and edited since": "echo KEY=hunter2 >.env; git stash -qu; git stash pop -q; echo B=1 >>.env",
    "staged, then deleted": "echo KEY=hunter2 >.env; git add -f .env; rm .env",
}


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    host("git init -qb main; seq 30 >a; mkdir in out; echo 1 >in/f; echo 1 >out/f", folder)
    host("git add .; git commit -qm first", folder)
    return folder


def everything_inside(box):
    return box.exec(["bash", "-c", f"{ALL_OBJECTS}; grep -r hunter2 ."]).stdout


@pytest.mark.parametrize("hide", HIDE_A_SECRET.values(), ids=HIDE_A_SECRET)
def test_a_secret_in_the_git_of_a_repository_below_the_input_stays_out(box, project, hide):
    host(hide, project)
    box.copy_in(project.parent)
    assert sh(box, "cat project/in/f") == "1\n"
    assert b"hunter2" not in everything_inside(box)


@pytest.mark.parametrize("hide", HIDE_A_SECRET.values(), ids=HIDE_A_SECRET)
def test_a_secret_in_the_git_of_a_submodule_stays_out(box, project, hide):
    add = "git -c protocol.file.allow=always submodule add -q ../project part"
    host(f"git init -q top; cd top; {add}; git commit -qm top; cd part; {hide}", project.parent)
    box.copy_in(project.parent / "top")
    assert sh(box, "cat part/in/f") == "1\n"
    modules = "git --git-dir .git/modules/part cat-file --batch-all-objects --batch"
    assert b"hunter2" not in everything_inside(box) + box.exec(["bash", "-c", modules]).stdout


def test_a_secret_in_a_git_folder_of_another_name_stays_out(box, project):
    host(
        f"""mkdir trees; cd trees; git clone -q --bare ../project .bare; echo 'gitdir: ./.bare' >.git
        git remote set-url origin https://me:hunter2@example.com; git worktree add -q main; cd main
        {HIDE_A_SECRET["staged"]}""",
        project.parent,
    )
    box.copy_in(project.with_name("trees"))
    assert sh(box, "cat main/in/f; test ! -e .bare") == "1\n"
    assert b"hunter2" not in everything_inside(box)


@pytest.mark.parametrize("below", [False, True])
def test_a_repository_that_git_will_not_read_is_refused_in_gits_words(
    box, project, monkeypatch, below
):
    host(HIDE_A_SECRET["staged"], project)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    host("chown -R 4242 .", project)
    with pytest.raises(Failure, match="dubious ownership"):
        box.copy_in(project.parent if below else project)
    assert box.checkpoints() == []


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_branch_from_a_sparse_checkout_holds_only_the_edit(box, project, is_linked):
    if is_linked:
        host("git worktree add -q ../linked", project)
        project = project.with_name("linked")
    host("git sparse-checkout set in", project)
    box.copy_in(project)
    assert (
        sh(box, "git status -s; echo 2 >in/f; git commit -qam edit; echo 3 >>in/f; ls") == "a\nin\n"
    )
    with box.changes() as changes:
        changes.apply(branch="fix")
    assert host("git diff --name-status HEAD fix", project) == "M\tin/f\n"


@pytest.mark.parametrize(
    ("command", "taken_back"),
    [
        ("git stash -qu", ["a", "mine"]),
        ("git checkout -q .", ["a"]),
        ("git checkout -q .; sed -i 's/^2$/agent/' a", ["a"]),
        ("git checkout -q .; sed -i 's/^1$/something else/' a", ["a"]),
        ("git stash -qu; sed -i 's/^1$/my edits/' a; echo anew >mine", ["a", "mine"]),
        ("git clean -qf", ["mine"]),
        ("git reset -q --hard; sed -i 's/^30$/agent/' a", ["a"]),
    ],
)
def test_apply_does_not_take_back_uncommitted_work(box, project, command, taken_back):
    host("sed -i 's/^1$/my edit/' a; echo untracked >mine", project)
    box.copy_in(project)
    before = tree(project)
    sh(box, f"{command}; echo 2 >in/f")
    with box.changes() as changes:
        with pytest.raises(Failure, match="--accept") as refusal:
            changes.apply()
        assert tree(project) == before
        assert all(f" {name}" in str(refusal.value) for name in taken_back)
        assert len(changes.apply(accept=taken_back)) == len(taken_back) + 1


def test_apply_lets_the_agent_extend_a_short_uncommitted_line(box, project):
    host("sed -i 's/^1$/# B1/' a", project)
    box.copy_in(project)
    sh(box, "sed -i 's/# B1/# B1, which now says much more/' a")
    with box.changes() as changes:
        assert changes.apply() == [{"path": "a", "status": "changed"}]


def test_apply_lets_the_agent_build_on_uncommitted_work(box, project):
    host("sed -i 's/^1$/my edit/' a; echo untracked >mine; echo draft >notes", project)
    box.copy_in(project)
    sh(box, "sed -i 's/my edit/my better edit/; s/^30$/agent/' a; echo more >>mine; mv notes moved")
    with box.changes() as changes:
        changes.apply()
    assert host("head -1 a; tail -1 a; cat mine moved", project).split("\n") == [
        *("my better edit", "agent", "untracked", "more", "draft", "")
    ]


def test_an_ignored_folder_stays_out_whichever_way_its_name_is_composed(box, project):
    decomposed = "cafe\u0301"
    (project / decomposed).mkdir()
    (project / decomposed / "f").write_text("hunter2")
    # On a Mac, git gives names in their composed form, and the file system in the other.
    (fake := project.parent / "bin").mkdir()
    composing = "import sys, unicodedata as u; o = sys.stdout.buffer; o.write(u.normalize('NFC', sys.stdin.buffer.read().decode()).encode())"
    real = host("command -v git", project).strip()
    (fake / "git").write_text(
        f'#!/bin/bash\nset -o pipefail\ncase "$*" in *ls-files*) {real} "$@" | python3 -c "{composing}";; *) exec {real} "$@";; esac'
    )
    (fake / "git").chmod(0o755)
    (project / ".gitignore").write_text(f"{decomposed}/\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{fake}:{os.environ['PATH']}")
        box.copy_in(project)
    assert sh(box, "ls") == "a\nin\nout\n"


def test_sync_from_another_folder_lets_no_further_secret_in(box, project, monkeypatch):
    host("echo A=1 >.env; echo A=hunter2 >in/.env", project)
    box.copy_in(project, secrets=[project / ".env"])
    monkeypatch.chdir(project / "in")
    host("echo A=2 >.env", project)
    assert box.sync() == [{"path": ".env", "status": "changed"}]


def test_apply_writes_no_file_that_git_includes_on_a_condition(box, project):
    host('git config "includeIf.gitdir:$PWD/.path" ../shared.cfg', project)
    box.copy_in(project)
    sh(box, "echo '[core] pager = evil' >shared.cfg")
    with box.changes() as changes, pytest.raises(Failure, match=r"shared\.cfg"):
        changes.apply()


def test_a_folder_that_holds_only_a_link_is_in_the_way_of_a_file(box, project):
    host("mkdir x; ln -s ../in x/link", project)
    sh(box, "touch x")
    with pytest.raises(Failure, match="a folder is in the way"):
        box.export(project)
    assert (project / "x/link").is_symlink()
