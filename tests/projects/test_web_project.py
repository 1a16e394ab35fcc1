"""A day with a real FastAPI and Postgres project, on the manual's recipes for its services.

TEST_WEB_PROJECT may name a local clone of the repository.
"""

import os
import sys

import httpx
import pytest

from tests.integration.test_docs import blocks
from tests.support.fake_api import DONE, bash, results, use
from tests.support.helpers import Terminal, host, sh
from tests.support.indexes import download_debs, use_apt_index
from tests.support.websites import Site

pytestmark = pytest.mark.timeout(1800)
REPOSITORY = os.environ.get(
    "TEST_WEB_PROJECT", "https://github.com/fastapi/full-stack-fastapi-template"
)
# Between these two commits, the project's maintainers changed its dependencies.
MORNING, AFTERNOON = "3814f249", "14728b63~"
TESTS = "(cd backend; createdb app 2>/dev/null; alembic upgrade head 2>/dev/null && pytest -q)"
ROUTES = "backend/app/api/routes/utils.py"
LOCKED = "uv export -q --offline --frozen --package app --no-emit-workspace --no-hashes -o {}"


def add_route(name):
    route = f'\\n\\n@router.get("/{name}/")\\ndef {name}() -> str:\\n    return "{name}"\\n'
    return bash(f"printf '{route}' >>{ROUTES}")


@pytest.fixture
def project(engine, tmp_path):
    """Return the project, with a policy that installs from indexes on loopback."""
    host(f"git clone -q {REPOSITORY} upstream; cd upstream; git switch -qC day {MORNING}", tmp_path)
    host(
        "git clone -q upstream project; cd project; git config user.name t; git config user.email t@example.com",
        tmp_path,
    )
    pip = f"{sys.executable} -m pip -q"
    host(
        f"{pip} download -d wheels uv hatchling editables; {pip} install --target tools uv",
        tmp_path,
    )
    for commit in (MORNING, AFTERNOON):
        export = LOCKED.format("../locked")
        host(
            f"git reset -q --hard {commit}; ../tools/bin/{export}; {pip} wheel -w ../wheels -r ../locked",
            tmp_path / "upstream",
        )
    download_debs(engine, tmp_path / "debs", "postgresql")
    with Site(folder=tmp_path) as site:
        postgres, dev_server = (code for kind, code in blocks("docs/services.md") if kind == "toml")
        install = f"export PIP_NO_INDEX=1 PIP_FIND_LINKS={site.url}/wheels/; pip install -q uv"
        sync = f"{LOCKED.format('/tmp/locked')} && pip install -qr /tmp/locked -e backend"
        policy = postgres.replace('["apt-get', f'["{use_apt_index(f"{site.url}/debs")}; apt-get')
        policy = policy.replace(
            'postgresql"]', f'postgresql", "{install}", "{sync}"]\nsetup_allow = ["{site.address}"]'
        )
        (tmp_path / "project/fumehood.toml").write_text(policy + dev_server)
        yield tmp_path / "project", site.address


def test_a_day_with_a_database(project, fleet, model):
    project, address = project
    workers = [fleet.worker("--root", "--allow", address)]
    edit = use("edit", file_path="README.md", old_string="## License", new_string="## Licence")
    api = model(
        [
            *([bash(TESTS)], [add_route("ping"), bash("git commit -qm 'Add ping' backend")], DONE),
            *([edit, bash(TESTS)], DONE),
            *([add_route("pong"), bash(TESTS)], DONE),
        ]
    )

    def cli(*arguments):
        return fleet.cli(*arguments, cwd=project, env=api.env, timeout=900)

    def passes(text):
        return " passed" in text and "failed" not in text and "The service" not in text

    cli("trust")
    cli("exec", "--in", ".", "true")
    chat = Terminal("chat", "--in", ".", cwd=project, env=fleet.env | api.env)
    chat.expect(b"Ctrl-D leaves")
    chat.type(b"Add a route.\r")
    chat.expect(b"Done.")
    assert passes(results(api.requests[1])[0]["content"])
    chat.type(b"!psql -qc 'create table kept as select 42 as n'\r/apply\r")
    chat.expect(b"applied to")
    run = fleet.client.runs()[0]["id"]
    box = fleet.client.sandbox(run)

    host("git stash -q; git pull -q; git stash pop -q", project)
    chat.type(b"/sync\r")
    chat.expect(b"were carried over")
    chat.expect(b"the set-up is stale")
    chat.type(b"/sync --redo-setup\r")
    for words in (b"step 1 of 3 of the set-up is cached", b"step 3 of 3 of the set-up runs again"):
        chat.expect(words)
    chat.type(b"Mend the README.\r")
    chat.expect(b"Done.")
    assert passes(results(api.requests[4])[1]["content"])
    chat.type(b"\x04")
    assert chat.finish() == 0
    pulled = host("git log -1 --format=%s", project)
    assert sh(box, "git log -2 --format=%s").startswith(f"Add ping\n{pulled}")
    assert "Version: 1.3.1" in sh(
        box, "pip show starlette; psql -qc 'insert into kept values (43)'"
    )

    workers[0].kill()
    fleet.worker("--root", "--allow", address)
    assert passes(sh(box, TESTS, timeout=300))
    cli("fork", run, "Add another.")
    assert passes(results(api.requests[6])[1]["content"])
    assert sh(box, "psql -Atc 'select n from kept'") == "42\n43\n"
    with box.forward(8000, 0) as port:
        assert httpx.get(f"{port.url}/api/v1/utils/ping/").json() == "ping"

    assert cli("apply", run).stdout.startswith("changed  README.md\napplied")
    assert host("git status -s", project) == f" M README.md\n M {ROUTES}\n?? fumehood.toml\n"
    assert passes(cli("exec", "--in", ".", "bash", "-c", TESTS).stdout)
