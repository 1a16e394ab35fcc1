import json
import os

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.helpers import host, sh, tree

EDITS = r"""echo agent >>a.txt; git commit -qam committed; rm gone; git add -u; chmod +x run.sh; mkdir -p new/deep
printf '\0\1\377' >new/deep/bin; echo x >$'odd "name"\n'$ODD_BYTE; ln -s a.txt link; : >empty; echo log >ignored.log
rm swap; mkdir swap; echo in >swap/f; rm -r dir; echo file >dir; printf 'a\r\nB' >crlf; rm -rf .git"""


@pytest.fixture
def odd_byte():
    """A part of a file's name that is not UTF-8, as bash writes it."""
    return r"$'\xff'"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    host(
        r"""git init -q; mkdir dir; for f in a.txt gone run.sh swap dir/f other; do echo $f >$f; done
        printf 'a\r\nb' >crlf; printf '*.log\r\nbuild/\r\n' >.gitignore; git add .; git commit -qm one
        echo uncommitted >>a.txt; echo untracked >untracked""",
        folder,
    )
    return folder


@pytest.fixture
def work(client, project):
    box = client.sandbox("work")
    box.copy_in(project)
    yield box
    box.remove()


def test_secrets_ignored_files_and_links_out_stay_out_and_are_named(cli, project):
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\\n" + "Zm9v" * 9
    host(
        f"""mkdir build; touch build/x x.log; echo T=hunter2 | tee .env dir/.ENV.local >.git-credentials; touch .env.example
        printf -- '{key}' >deploy; echo hunter2 >../outside; ln -s ../outside out; ln -s a.txt in; mkfifo pipe
        git remote add origin https://me:hunter2@example.com/r; git config http.extraHeader 'Auth: hunter2'
        echo tracked >kept.log; git add -f kept.log""",
        project,
    )
    look = "ls -A | xargs; tail -1 a.txt; git remote get-url origin; git log --format=%s; grep -rl hunter2 . || true"
    done = cli("exec", "--in", project, "--", "bash", "-c", look)
    assert done.stdout.split("\n") == [
        ".env.example .git .gitignore a.txt crlf dir gone in kept.log other run.sh swap untracked",
        "uncommitted",
        "https://example.com/r",
        "one",
        "",
    ]
    assert all(
        name in done.stderr
        for name in (".env", ".ENV.local", "deploy", "build/", "out", "pipe", ".git/config")
    )
    assert cli("exec", "--in", project, "--in-secrets", "cat", ".env").stdout == "T=hunter2\n"


def test_a_plain_folder_or_a_single_file_goes_in(box, tmp_path):
    host("mkdir plain; cd plain; echo skip >.gitignore; touch skip keep ../one", tmp_path)
    box.copy_in(tmp_path / "plain", tmp_path / "one")
    assert sh(box, "ls") == "keep\none\n"


def test_an_input_larger_than_the_disk_is_refused_with_the_flag(cli, tmp_path):
    host("truncate -s 100G huge", tmp_path)
    assert "--disk" in cli("exec", "--in", "huge", "true", code=2).stderr
    assert "absent" in cli("exec", "--in", "absent", "true", code=2).stderr


def test_the_diff_is_complete_and_applies_both_ways(cli, work, project, odd_byte, tmp_path):
    before = tree(project)
    assert cli("diff", "work").stdout == ""
    sh(work, f"ODD_BYTE={odd_byte}; {EDITS}")
    work.export(tmp_path / "wanted")
    wanted = {
        path: entry for path, entry in tree(tmp_path / "wanted").items() if path != "ignored.log"
    }
    (tmp_path / "patch").write_bytes(cli("diff", "work", text=False).stdout)
    assert "12 files changed" in cli("diff", "work", "--stat").stdout
    assert tree(project) == before
    host("cp -a project copy; cd copy; git apply ../patch", tmp_path)
    cli("apply", "work")
    assert tree(tmp_path / "copy") == tree(project) == wanted != before
    sh(work, "echo later >later")
    cli("apply", "work")
    assert tree(project) == wanted | {"later": (b"later\n", False)}


def test_apply_refuses_whole_if_one_file_is_in_the_way(cli, work, project, odd_byte):
    sh(work, f"ODD_BYTE={odd_byte}; {EDITS}")
    host("echo mine >>gone", project)
    before = tree(project)
    assert "gone (the agent deleted it, and you changed" in cli("apply", "work", code=1).stderr
    assert tree(project) == before
    host("git checkout gone; touch dir/mine", project)
    before = tree(project)
    assert "Nothing was changed" in cli("apply", "work", code=1).stderr
    assert tree(project) == before
    assert not list(project.glob(".fumehood*"))


def test_apply_to_a_branch_leaves_the_working_files_alone(cli, work, project):
    sh(work, "echo agent >>a.txt; rm gone; echo new >new")
    before = tree(project), host("git status --short --branch", project)
    cli("apply", "work", "--branch", "fix")
    assert (tree(project), host("git status --short --branch", project)) == before
    assert host("git show --format= --name-status fix", project).split() == [
        "M",
        "a.txt",
        "D",
        "gone",
        "A",
        "new",
    ]
    assert host("git show fix:a.txt", project) == "a.txt\nuncommitted\nagent\n"
    assert host("git show --format= --name-only fix~", project).split() == ["a.txt", "untracked"]
    host("git branch theirs", project)
    assert "exists" in cli("apply", "work", "--branch", "theirs", code=1).stderr


@pytest.mark.parametrize(
    "command", ["ln -s /etc/passwd x", "ln -s ../up x", "mkdir hooks; echo evil >hooks/pre-commit"]
)
def test_apply_makes_no_link_out_and_no_hook(cli, work, project, command):
    host("git config core.hooksPath hooks", project)
    before = tree(project)
    sh(work, f"touch fine; {command}")
    assert "Nothing was applied" in cli("apply", "work", code=1).stderr
    assert tree(project) == before


def test_an_export_holds_only_harmless_files(box, tmp_path):
    sh(
        box,
        """git init -q; git init -q --bare bare; mkdir -p .GIT/hooks d; touch .GIT/hooks/x; echo x >suid; chmod 6777 suid
        mkfifo pipe; ln -s /etc abs; ln -s ../../up d/up; ln -s .. d/top; ln -s top/.. d/sly; ln -s ../suid d/fine""",
    )
    notes = box.export(out := tmp_path / "out")
    assert sorted(map(str.lower, tree(out))) == [
        "bare/description",
        "bare/head",
        "bare/info/exclude",
        "d/fine",
        "d/top",
        "suid",
    ]
    assert ((out / "suid").stat().st_mode & 0o7100, (out / "suid").stat().st_uid) == (
        0o100,
        os.getuid(),
    )
    assert all(
        any(note.endswith(name) for note in notes)
        for name in ("pipe", "abs", "d/sly", "bare/config")
    )


def test_an_export_never_writes_through_a_link_and_a_failed_one_says_so(cli, tmp_path):
    host(
        "mkdir out elsewhere; echo mine >elsewhere/f; ln -s ../elsewhere out/d; ln -s ../elsewhere/f out/f",
        tmp_path,
    )
    done = cli("exec", "--out", "out", "sh", "-c", "mkdir d; echo x | tee a d/f", code=1)
    assert ("a link or a file is in the way" in done.stderr, "exported" in done.stderr) == (
        True,
        False,
    )
    assert sorted(os.listdir(tmp_path / "out")) == ["d", "f"]
    cli("exec", "--out", "out", "sh", "-c", "echo x >f")
    assert [(tmp_path / name).read_text() for name in ("elsewhere/f", "out/f")] == ["mine\n", "x\n"]
    cli("exec", "--out", "out", "sh", "-c", "mkdir d; touch d/f; chmod 0 d/f", code=1)


def test_cp(cli, work, tmp_path):
    (tmp_path / "mine").write_bytes(b"\0\xff")
    cli("cp", "mine", "work:/tmp/")
    cli("cp", "work:/tmp/mine", "back")
    cli("cp", "work:dir", "folder")
    assert ((tmp_path / "back").read_bytes(), os.listdir(tmp_path / "folder")) == (b"\0\xff", ["f"])
    assert json.loads(cli("cp", "--json", "work:absent", ".", code=1).stdout)["success"] is False
    with pytest.raises(InvalidInput, match="--in-secrets"):
        (tmp_path / ".env").touch()
        work.copy_in(tmp_path / ".env")


def test_a_sandbox_cannot_write_the_policy_of_the_next(cli, work, project):
    sh(work, "echo 'allow = \"*\"' >fumehood.toml")
    assert "+allow" in cli("diff", "work").stdout
    assert "policy of later" in cli("apply", "work", code=1).stderr
    assert "policy of later" in cli("cp", "work:", project).stderr
    assert not (project / "fumehood.toml").exists()
    host("echo 'pids = 99' >fumehood.toml", project)
    cli("exec", "--in", project, "--out", project / "out", "true")
    assert (project / "out/fumehood.toml").exists()


def test_exports_never_add_up_to_hooks_or_a_repository(box, project):
    host("git config core.hooksPath .githooks", project)
    sh(
        box,
        "mkdir -p .GitHooks a b src/{Head,hooks}; touch .GitHooks/pre-commit a/HEAD b/config src/{Head,hooks}/x",
    )
    box.export(project)
    sh(box, "rm a/HEAD b/config; touch a/config b/HEAD")
    box.export(project)
    written = set(map(str.lower, tree(project)))
    assert {".githooks/pre-commit", "a/config", "b/head"}.isdisjoint(written)
    assert {"a/head", "b/config", "src/hooks/x"} < written


def test_a_secret_that_was_left_out_is_never_replaced(cli, project):
    host("echo T=real >.env", project)
    done = cli("exec", "-s", "env", "--in", project, "--out", project, "sh", "-c", "echo T= >.env")
    assert "would replace a secret" in done.stderr
    assert "did not go in" in cli("apply", "env", code=1).stderr
    assert (project / ".env").read_text() == "T=real\n"
    cli("rm", "env")


def test_a_subfolder_keeps_its_repositorys_rules_and_paths(cli, project):
    host("echo mine >>.git/info/exclude; ln -s $PWD/dir/f dir/absolute", project)
    cli(
        "exec",
        "-s",
        "sub",
        "--in",
        ".",
        "sh",
        "-ec",
        "mkdir build; touch build/x x.log mine; echo new >>absolute",
        cwd=project / "dir",
    )
    (project / "patch").write_text(cli("diff", "sub").stdout)
    host("git apply ../patch", project / "dir")
    assert (sorted(os.listdir(project / "dir")), (project / "dir/f").read_text()) == (
        ["absolute", "f"],
        "dir/f\nnew\n",
    )
    cli("rm", "sub")


def test_a_branch_cannot_change_a_submodule(cli, project):
    host(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm lib",
        project,
    )
    cli("exec", "-s", "module", "--in", project, "sh", "-c", "echo more >>lib/other")
    assert "submodule" in cli("apply", "module", "--branch", "fix", code=1).stderr
    cli("apply", "module")
    assert (project / "lib/other").read_text() == "other\nmore\n"
    cli("rm", "module")


def test_several_inputs_never_get_mixed_up(cli, project, tmp_path):
    host("echo 1 | tee a.txt data.csv", tmp_path)
    assert "same file" in cli("exec", "--in", project, "--in", "a.txt", "true", code=2).stderr
    cli("exec", "-s", "two", "--in", "data.csv", "--in", project, "sh", "-c", "echo 2 >data.csv")
    assert f"came from {tmp_path}" in cli("apply", "two", code=1).stderr
    cli("rm", "two")
