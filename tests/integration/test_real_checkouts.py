"""Folders as people really have them: worktrees, filters, secrets and files that run themselves."""

import pytest

from tests.support.helpers import host, sh, tree

CREDENTIALS = """.kube/config terraform.tfstate prod.tfvars .docker/config.json .vault-token .my.cnf
    .config/gcloud/credentials.db .config/gh/hosts.yml .cargo/credentials.toml .gem/credentials
    .azure/msal_token_cache.json .s3cfg .streamlit/secrets.toml .dev.vars config/master.key
    .claude/.credentials.json deep/Terraform.TFSTATE.backup"""
SELF_RUNNING = """.claude/settings.json .mcp.json .vscode/tasks.json .envrc .husky/pre-commit
    .pre-commit-config.yaml .devcontainer/devcontainer.json .mise.toml .github/workflows/ci.yml
    web/.VSCode/tasks.json"""


def writing(paths, text):
    return "\n".join(f"mkdir -p $(dirname {path}); echo {text} >{path}" for path in paths.split())


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    host(
        """git init -qb main; mkdir part; seq 3 >part/f; echo hunter2 >outside; git add .
        git commit -qm 'Message from outside'""",
        folder,
    )
    return folder


def test_a_filtered_file_looks_clean_and_is_never_replaced_by_its_pointer(cli, box, project):
    host(
        """git config filter.lfs.clean "cat >/dev/null; echo version https://git-lfs.github.com/spec/v1"
        echo '*.bin filter=lfs' >.gitattributes; seq 1000 >big.bin; git add .; git commit -qm big""",
        project,
    )
    before = tree(project)
    box.copy_in(project)
    assert sh(box, "git status -s; git stash -q; git reset -q --hard; wc -l <big.bin") == "1000\n"
    assert cli("apply", box.name).stdout == "nothing changed\n"
    sh(box, "git show HEAD:big.bin >big.bin")
    assert "LFS pointer" in cli("apply", box.name, code=1).stderr
    assert tree(project) == before


def test_a_checkout_under_a_global_autocrlf_is_clean(cli, project, tmp_path):
    (config := tmp_path / "gitconfig").write_text("[core]\n\tautocrlf = true\n")
    host(f"GIT_CONFIG_GLOBAL={config} git clone -q project crlf", tmp_path)
    done = cli(
        *("exec", "--in", "crlf", "sh", "-c", "touch part/f; git status -s; wc -c <part/f"),
        env={"GIT_CONFIG_GLOBAL": str(config)},
    )
    assert done.stdout == "9\n"


@pytest.mark.parametrize(
    ("making", "folder"),
    [
        ("git worktree add -q ../linked", "linked"),
        (
            "git clone -q . ../l; git -c protocol.file.allow=always submodule -q add ../l",
            "project/l",
        ),
    ],
    ids=["worktree", "submodule"],
)
def test_git_works_in_a_folder_whose_repository_is_elsewhere(box, project, making, folder):
    host(making, project)
    host("echo mine >>part/f", project.parent / folder)
    box.copy_in(project.parent / folder)
    assert sh(box, "git log --format=%s; git status -s") == "Message from outside\n M part/f\n"


def test_an_ordinary_stash_goes_in(box, project):
    host("echo 4 >>part/f; touch new; git stash -qu; echo 5 >>part/f; git add .", project)
    box.copy_in(project)
    assert sh(box, "git status -s; git show stash:part/f | tail -1") == "M  part/f\n4\n"


def test_a_part_of_a_repository_has_git_and_nothing_from_outside(cli, box, project):
    box.copy_in(project / "part")
    everything = sh(box, "git status -s; git cat-file --batch-all-objects --batch | tr -d '\\0'")
    assert "1\n2\n3" in everything
    assert not any(word in everything for word in ("hunter2", "outside", "??"))
    sh(box, "echo 4 >>f; git -c user.name=A -c user.email=a@example.com commit -qam Four")
    cli("apply", box.name, "--branch", "fix")
    assert host("git show --format=%s --name-only fix", project).split() == ["Four", "part/f"]


def test_a_tracked_secret_goes_in_as_committed_and_its_edits_stay_out(cli, project):
    host("echo T=test >.env; git add .; git commit -qm env; echo T=real >.env", project)
    look = "cat .env; git status -s; grep -rl T=real . || true"
    done = cli("exec", "-s", "tracked", "--in", project, "sh", "-c", look)
    assert (done.stdout, ".env" in done.stderr) == ("T=test\n", True)
    assert cli("diff", "tracked").stdout == ""
    cli("sync", "tracked")
    assert (
        cli("exec", "-s", "tracked", "sh", "-c", f"{look}; echo T=agent >.env").stdout == "T=test\n"
    )
    cli("apply", "tracked", code=1)
    cli("cp", "tracked:", project)
    assert (project / ".env").read_text() == "T=real\n"
    cli("rm", "tracked")


def test_credentials_stay_out_and_one_can_be_let_in(cli, project):
    host(
        writing(CREDENTIALS, "swordfish") + "\necho 'npmAuthToken: swordfish' >.yarnrc.yml", project
    )
    look = ("sh", "-c", "grep -rl swordfish . || true")
    done = cli("exec", "--in", project, *look)
    assert done.stdout == ""
    assert [p for p in CREDENTIALS.split() if p.split("/")[0] not in done.stderr] == []
    for path in (".kube/config", ".config/gcloud/credentials.db"):
        assert cli("exec", "--in", project, "--let-in", path, *look).stdout == f"./{path}\n"
    assert "typo" in cli("exec", "--in", project, "--let-in", "typo", "true", code=2).stderr


def test_files_that_run_themselves_need_consent_by_name(cli, box, project, tmp_path):
    box.copy_in(project)
    sh(box, writing(SELF_RUNNING + " plain", "evil"))
    before, paths = tree(project), SELF_RUNNING.split()
    notes = box.export(tmp_path / "out")
    assert [path for path in paths if not any(path in note for note in notes)] == []
    assert tree(tmp_path / "out").keys() == {*before, "plain"}
    accepted = [word for path in paths for word in ("--accept", path)]
    for how in ((), ("--branch", "fix")):
        assert "--accept .claude/" in cli("apply", box.name, *how, *accepted[2:], code=1).stderr
    assert tree(project) == before
    cli("apply", box.name, *accepted)
    assert tree(project).keys() == {*before, *paths, "plain"}


def test_a_new_file_goes_to_the_folder_that_it_belongs_in(cli, box, project, tmp_path):
    host("mkdir -p q/lib; touch q/lib/x", tmp_path)
    box.copy_in(project, tmp_path / "q")
    sh(box, "touch lib/new")
    before = tree(project)
    assert f"belongs in {tmp_path}/q" in cli("apply", box.name, code=1).stderr
    assert tree(project) == before


@pytest.mark.parametrize(
    "steps",
    [
        "git add .env",
        "git add .env; git reset -q",
        "git stash -qu",
        "mv .env .npmrc; sed -i s/T/_authToken/ .npmrc; git add .; git stash -q",
    ],
)
def test_a_secret_that_was_staged_or_stashed_stays_out(cli, project, steps):
    host(f"echo T=swordfish >.env; {steps}", project)
    look = (
        "git log --format=%s; git cat-file --batch-all-objects --batch | grep -ac swordfish; true"
    )
    done = cli("exec", "--in", project, "sh", "-c", look)
    assert (done.stdout, "uncommitted secret" in done.stderr) == ("Message from outside\n0\n", True)
