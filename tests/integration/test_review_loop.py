"""Apply, sync and branches, used again and again with edits on both sides."""

import os
import random

import pytest

from fumehood.orchestrator import Failure
from tests.support.fake_api import DONE, bash
from tests.support.helpers import host, sh, tree


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    host(
        "git init -qb main; seq 50 >a; echo b >b; echo c >c; git add .; git commit -qm one", folder
    )
    return folder


@pytest.fixture
def work(client, project):
    box = client.sandbox("loop")
    box.copy_in(project)
    sh(box, "git config --global user.name Agent; git config --global user.email a@example.com")
    yield box
    box.remove()


def apply(box, *where, **how):
    with box.changes() as changes:
        return {file["path"]: file["status"] for file in changes.apply(*where, **how)}


def changed(box, **which):
    with box.changes(**which) as changes:
        return [file["path"] for file in changes.summary()]


def test_the_folder_follows_an_agent_that_takes_its_work_back(cli, work, project):
    before = tree(project)
    sh(work, "echo more >>a; echo new >new; rm b")
    assert apply(work) == {"a": "changed", "b": "deleted", "new": "added"}
    assert (changed(work), changed(work, unapplied=True)) == (["a", "b", "new"], [])
    assert cli("apply", "loop").stdout == "nothing changed\n"
    sh(work, "git checkout -q .; rm new")
    assert "-more" in cli("diff", "loop", "--unapplied").stdout
    assert apply(work) == {"a": "changed", "b": "added", "new": "deleted"}
    assert tree(project) == before


def test_edits_of_one_file_merge_and_a_conflict_names_its_lines(cli, work, project):
    sh(work, "sed -i 1s/.*/agent/ a")
    host("sed -i 40s/.*/user/ a; chmod +x a", project)
    apply(work)
    sh(work, "sed -i 1s/.*/again/ a")
    work.park()
    apply(work)
    lines = (project / "a").read_text().split()
    assert (lines[0], lines[39], os.access(project / "a", os.X_OK)) == ("again", "user", True)
    sh(work, "sed -i 20,21s/.*/agent/ a; touch other")
    host("sed -i '20,21s/.*/user/; 10a extra' a", project)
    before, inside = tree(project), sh(work, "cat a")
    for command in ("apply", "sync"):
        assert "a (both sides changed lines 21-22)" in cli(command, "loop", code=1).stderr
    assert (tree(project), sh(work, "cat a")) == (before, inside)
    assert "conflict a" in cli("sync", "loop", "--markers").stdout
    sh(work, "sed -i '/^<<<<<<< yours$/d; /^=======$/d; /^>>>>>>> agent$/d' a")
    apply(work)
    assert (project / "a").read_text().split()[20:24] == ["user", "user", "agent", "agent"]


def test_what_the_user_took_back_after_an_apply_stays_back(work, project):
    sh(work, "sed -i 1s/.*/agent/ a; echo new >new")
    apply(work)
    host("git checkout a; rm new", project)
    sh(work, "sed -i 30s/.*/later/ a")
    assert apply(work) == {"a": "changed"}
    assert (project / "a").read_text().split()[:30:29] == ["1", "later"]
    work.sync(drop=True)
    assert sh(work, "ls; head -1 a").startswith("a\nb\nc\n1\n[The user's own edits were")


def test_an_apply_after_a_rewind_takes_back_what_was_rewound(work, project):
    before, start = tree(project), work.checkpoints()[-1].number
    sh(work, "echo more >>a")
    apply(work)
    work.rewind(start)
    assert (apply(work), tree(project)) == ({"a": "changed"}, before)


def test_the_same_input_again_keeps_the_agents_work(cli, work, project):
    sh(work, "sed -i 1s/.*/agent/ a; echo agent >c; mkdir build; touch build/x")
    host("sed -i 40s/.*/user/ a; rm b; mkdir d; echo user >d/e", project)
    look = "sed -n '1p; 40p' a; cat c d/e; ls | xargs"
    done = cli("exec", "-s", "loop", "--in", project, "sh", "-c", look)
    assert done.stdout == "agent\nuser\nagent\nuser\na build c d\n"
    assert changed(work) == ["a", "build/x", "c"]
    assert work.sync() == []


def test_the_model_is_told_of_a_sync(client, model, project):
    api = model([[bash("echo agent >c")], DONE, [bash("cat b c")], DONE])
    run = client.start("Go.", inputs=[project])
    run.wait()
    host("echo user >b; rm a", project)
    assert run.sandbox.sync() == [
        {"path": "a", "status": "deleted"},
        {"path": "b", "status": "changed"},
    ]
    run.resume("More.").wait()
    assert "deleted a, changed b" in str(api.requests[2]["messages"][-2:])
    assert "user\\nagent" in str(api.requests[3]["messages"][-1])


def test_a_branch_keeps_the_agents_commits_and_grows(work, project):
    sh(work, "echo 1 >>b; git commit -qam 'First\n\nWhy.'; git mv c d; git commit -qm Second")
    sh(work, "echo loose >e; git config core.fsmonitor 'touch /tmp/ran; false'")
    host("echo later >later; git add later; git commit -qm later", project)
    assert apply(work, branch="fix").keys() == {"b", "c", "d", "e"}
    assert apply(work, branch="fix") == {}
    sh(work, "git add e; echo 2 >>b; git commit -qam Third")
    assert apply(work, branch="fix") == {"b": "changed"}
    assert host("git log --reverse --format=%s fix", project).splitlines() == [
        *("one", "First", "Second", "Apply changes from fumehood", "Third")
    ]
    assert host("git log -1 --format=%an:%b fix~3", project).strip() == "Agent:Why."
    assert host("git show fix:b; git fsck --strict; git status -s", project) == "b\n1\n2\n"
    apply(work, branch="one", squash=True)
    assert host("git rev-list --count one; git diff one fix", project) == "2\n"


def test_a_commit_cannot_carry_what_an_apply_would_refuse(work, project):
    sh(work, "echo x >.envrc; git add .; git commit -qm in; git rm -q .envrc; git commit -qm out")
    sh(work, "echo more >>b")
    with pytest.raises(Failure, match=r"\.envrc.*--squash"):
        apply(work, branch="fix")
    assert host("git branch --list fix", project) == ""


@pytest.mark.parametrize("seed", range(int(os.environ.get("REVIEW_SEEDS", "2"))))
def test_no_edit_of_either_side_is_ever_lost(client, tmp_path, seed):
    """Each edit sets one line to a new word. The sides' lines lie apart, so all can be merged."""
    chance, folder = random.Random(seed), tmp_path / "p"
    host("mkdir p; cd p; git init -q; for f in 0 1 2; do seq 60 >f$f; done", tmp_path)
    wanted = {f"f{n}": [str(line) for line in range(1, 61)] for n in range(3)}
    owned = {"agent": [], "user": []}

    def content(files):
        return "".join(f"{name}:{line}\n" for name in sorted(files) for line in files[name])

    look = "export LC_ALL=C; grep -H '' *"
    with client.sandbox() as box:
        box.copy_in(folder)
        sides = {"agent": lambda text: sh(box, text), "user": lambda text: host(text, folder)}
        for step in range(45):
            side, act = chance.choice(list(sides)), chance.random()
            if act < 0.4:
                name, line = (
                    f"f{chance.randrange(3)}",
                    chance.randrange(6) * 10 + 5 * (side == "user"),
                )
                wanted[name][line] = word = chance.choice([f"{side}{step}", str(line + 1)])
                sides[side](f"sed -i {line + 1}s/.*/{word}/ {name}")
            elif act < 0.52:
                name = chance.choice([*owned[side], f"{side}{step}"])
                owned[side], wanted[name] = sorted({*owned[side], name}), [str(step)]
                sides[side](f"echo {step} >{name}")
            elif act < 0.6 and owned[side]:
                del wanted[name := owned[side].pop()]
                sides[side](f"rm {name}")
            elif act < 0.64:
                box.park()
            elif act < 0.82:
                apply(box)
            else:
                box.sync()
        for step in chance.sample([box.sync, lambda: apply(box)], 2):
            step()
        assert box.exec(["sh", "-c", look]).stdout.decode() == host(look, folder) == content(wanted)
        assert (changed(box, unapplied=True), box.sync()) == ([], [])


def test_a_branch_after_a_sync_never_takes_back_the_users_work(work, project):
    sh(work, "sed -i 1s/.*/agent/ a; git commit -qam First")
    host("sed -i 40s/.*/user/ a; git commit -qam Mine", project)
    work.sync()
    apply(work, branch="fix")
    assert host("git log --format=%s main..fix; git diff --numstat main fix", project) == (
        "First\n1\t1\ta\n"
    )
    host("sed -i 45s/.*/uses-h/ a; echo h >h; git add .; git commit -qm Helper", project)
    work.sync()
    sh(work, "sed -i 10s/.*/more/ a; git commit -qam Second")
    apply(work, branch="fix")
    assert (
        host("git diff --numstat main fix; git log --format=%s fix..main", project) == "2\t2\ta\n"
    )
    host("git merge -q fix; sed -i 1s/.*/reworded/ a; git commit -qam Reword", project)
    sh(work, "sed -i 1s/.*/reworded/ a")
    work.sync()
    sh(work, "echo 2 >>b; git commit -qm Third b")
    apply(work, branch="next")
    assert host("git log --format=%s --name-only main..next", project).split() == ["Third", "b"]


def test_a_branch_after_an_apply_holds_only_what_is_new(work, project):
    sh(work, "sed -i 1s/.*/agent/ a")
    apply(work)
    host("git commit -qam Taken", project)
    work.sync()
    sh(work, "echo 2 >>b; git commit -qam Next")
    apply(work, branch="fix")
    assert host("git log --format=%s --name-only main..fix", project).split() == ["Next", "b"]


def test_a_file_that_is_now_ignored_is_not_deleted_and_two_new_ones_can_be_marked(work, project):
    host("echo mine >local.cfg", project)
    work.sync()
    host("echo local.cfg >.gitignore; echo user >new", project)
    sh(work, "echo agent | tee new >>local.cfg")
    work.sync(markers=True)
    assert work.read_bytes("local.cfg") == b"mine\nagent\n"
    assert work.read_bytes("new") == b"<<<<<<< yours\nuser\n=======\nagent\n>>>>>>> agent\n"
