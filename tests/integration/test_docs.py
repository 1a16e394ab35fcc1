"""Each page's `sh` and `python` blocks run in order. A block that starts with `# name.ext` is a file."""

import json
import os
import re
import subprocess
import sys

import pytest

from fumehood.sandbox.contract import worker_config
from tests.support.fake_api import DONE, bash, turn_of
from tests.support.fleet import fumehood, path_with_preloaded_command
from tests.support.helpers import ROOT, host

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("usage", "tools", "python", "environments", "agents", "git", "services")
        ),
    ],
)
def test_the_examples_run(page, engine, model, tmp_path):
    model(
        lambda request: (
            DONE
            if turn_of(request)
            else [bash("echo x >>notes.md; sed -i s/False/True/ test_it.py")]
        )
    )
    host(
        "git init -q project; cd project; echo 'def test_it(): assert False' >test_it.py; git add .; git commit -qm one",
        tmp_path,
    )
    folder, env, ran = (
        tmp_path / "project",
        os.environ | {"FUMEHOOD_HOME": str(tmp_path / "home")},
        0,
    )
    env |= {"GIT_AUTHOR_NAME": "t", "GIT_COMMITTER_NAME": "t", "EMAIL": "t@example.com"}
    if page != "README.md":  # Its commands start just as a user's do.
        env["PATH"] = path_with_preloaded_command(tmp_path / "bin")
    try:
        for language, code in blocks(page):
            if name := re.match(r"# (\w+\.\w+)\n", code):
                (folder / name[1]).write_text(code)
            elif program := {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}.get(language):
                done = subprocess.run(
                    [*program, code], cwd=folder, env=env, input="", capture_output=True, text=True
                )
                assert done.returncode == 0, code + done.stderr
                ran += 1
            elif language == "json":
                json.loads(code)
    finally:
        fumehood("down", env=env)
    assert ran


def test_the_workers_configuration_loads_and_shows_the_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_TOKEN", "token")
    (tmp_path / "worker.toml").write_text(dict(blocks("docs/deployment.md"))["toml"])
    config = worker_config.load(tmp_path / "worker.toml", {})
    for name in ("capacity", "idle", "warm", "max_bytes"):
        assert getattr(config.options, name) == getattr(worker_config.WorkerOptions(), name)
    assert len(config.secrets) == 1


def test_the_generated_page_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/cli_docs.py"], text=True)
    assert (ROOT / "docs/cli.md").read_text() == generated, "run `make docs`"


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([^)#]+)", page.read_text())
    ]
    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []
