"""A fumehood.toml may be a stranger's."""

import json

import pytest

from tests.support.fake_api import DONE
from tests.support.websites import Site, page


@pytest.fixture
def site():
    with Site({"/": page("reached")}) as site:
        yield site


def test_a_file_may_tighten_and_needs_trust_for_the_rest(cli, site, tmp_path):
    keys = f'allow = "{site.address}"\ndisk = "8m"\npids = 9999\nruntime = "absent"\nwith = "absent"\nimage = "127.0.0.1:1/absent"'
    (tmp_path / "fumehood.toml").write_text(keys)
    done = cli("exec", "sh", "-c", f"curl -s {site.url}; df -h .")
    assert ("blocked" in done.stdout, "8.0M" in done.stdout, site.connections) == (True, True, 0)
    ignored = (
        "fumehood trust",
        site.address,
        "pids 9999",
        "runtime absent",
        "with absent",
        "image ",
    )
    assert all(part in done.stderr for part in ignored)


def test_trust_is_bound_to_the_folder_and_the_content(cli, site, tmp_path):
    def reaches(folder):
        return cli("exec", "curl", "-s", site.url, cwd=folder).stdout == "reached"

    mine, other = tmp_path / "mine", tmp_path / "other"
    for folder in (mine, other):
        folder.mkdir()
    (mine / "fumehood.toml").write_text(f'allow = "{site.address}"')
    (other / "fumehood.toml").symlink_to(mine / "fumehood.toml")
    assert site.address in cli("trust", cwd=mine).stdout
    assert (reaches(mine), reaches(other)) == (True, False)
    (mine / "fumehood.toml").write_text(f'allow = ["{site.address}", "example.com"]')
    assert not reaches(mine)
    assert "has changed" in cli("exec", "true", cwd=mine).stderr
    cli("trust", cwd=mine)
    assert reaches(mine)
    cli("trust", "--revoke", cwd=mine)
    assert not reaches(mine)
    assert "no fumehood.toml" in cli("trust", code=2).stderr


def test_a_strangers_file_does_not_change_a_named_sandbox(cli, client, site, tmp_path):
    cli("exec", "-s", "mine", "--disk", "8m", "true")
    before = client.sandbox_info("mine").policy
    (tmp_path / "fumehood.toml").write_text(f'allow = "{site.address}"\ndisk = "64m"\npids = 8')
    assert "disk 64m" in cli("exec", "-s", "mine", "true").stderr
    assert client.sandbox_info("mine").policy == before
    cli("rm", "mine")


def test_a_run_gets_no_network_from_a_strangers_file(cli, model, tmp_path):
    model([DONE])
    (tmp_path / "fumehood.toml").write_text('allow = "*"\nmemory = "100m"')
    cli("run", "Go.")
    start = json.loads(cli("logs", "last", "--json").stdout.splitlines()[1])
    assert (start["policy"]["allow"], start["policy"]["memory"]) == ([], 100 << 20)


def test_a_file_that_never_ends_is_refused_by_name(cli, tmp_path):
    (tmp_path / "fumehood.toml").symlink_to("/dev/zero")
    assert "fumehood.toml: it is not a regular file" in cli("exec", "true", code=2).stderr


def test_a_file_that_asks_for_gvisor_never_gets_less(cli, tmp_path):
    (tmp_path / "fumehood.toml").write_text('runtime = "runsc"')
    assert "fumehood trust" in cli("exec", "true", code=2).stderr
