"""Each page's `sh` and `python` blocks run in order. A block that starts with `# name.ext` is a file."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from fumehood.orchestrator.cli import command_table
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
            for name in "usage tools python environments agents git services evals".split()  # noqa: SIM905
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


def masked(text):
    """Without what differs between two runs: the user's folder, numbers and widths."""
    return re.sub(r"\d+", "0", re.sub(r"[ \t]+", " ", re.sub(r"/\S*/hello\b", "/hello", text)))


def test_the_tutorial_prints_what_it_shows(engine, model, tmp_path):
    model(lambda request: DONE if turn_of(request) else [bash("sed -i s/Helo/Hello/ hello.py")])
    env = os.environ | {"FUMEHOOD_HOME": str(tmp_path / "home")}
    env["PATH"] = path_with_preloaded_command(tmp_path / "bin")
    session = "".join(code for language, code in blocks("docs/tutorial.md"))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.M)
    script = "".join(f"{command}\nprintf '\\0'\n" for command, _ in steps)
    try:
        done = subprocess.run(
            ["bash", "-ec", f"exec 2>&1\n{script}"],
            cwd=tmp_path,
            env=env,
            input="",
            capture_output=True,
            text=True,
        )
    finally:
        fumehood("down", env=env)
    assert done.returncode == 0, done.stdout
    for (command, shown), printed in zip(steps, done.stdout.split("\0")[:-1], strict=True):
        pattern = "(?:.*\n)*".join(map(re.escape, masked(shown).split("…\n")))
        assert re.fullmatch(pattern, masked(printed)), f"{command}\n{printed}"


def test_the_commands_that_need_a_person_or_a_network_have_real_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host("touch worker.toml servers.json", tmp_path)
    shown = "".join(code for page in PAGES for kind, code in blocks(page) if kind == "bash")
    lines = re.findall(r"^fumehood (.*)", shown.replace("\\\n", ""), re.M)
    assert len(lines) > 15
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        command_table.load(name).make_context(name, arguments)


def test_troubleshooting_quotes_real_messages():
    sources = (path for top in ("orchestrator", "sandbox") for path in (ROOT / top).rglob("*.py"))
    code = re.sub(r'"\n\s*f?"', "", "".join(path.read_text() for path in sources))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [message for message in quoted if message not in code] == []


def test_the_workers_configuration_loads_and_shows_the_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAMPLE_TOKEN", "token")
    (tmp_path / "worker.toml").write_text(dict(blocks("docs/deployment.md"))["toml"])
    config = worker_config.load(tmp_path / "worker.toml", {})
    for name in ("capacity", "idle", "warm", "max_bytes"):
        assert getattr(config.options, name) == getattr(worker_config.WorkerOptions(), name)
    assert len(config.secrets) == 1


@pytest.mark.parametrize(
    ("script", "page"), [("cli", "cli"), ("python", "python-reference"), ("http", "http-reference")]
)
def test_the_generated_pages_are_current(script, page):
    command = [sys.executable, ROOT / f"scripts/{script}_docs.py"]
    generated = subprocess.check_output(command, text=True)
    assert (ROOT / f"docs/{page}.md").read_text() == generated, "run `make docs`"


def test_links_name_real_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / (target or page.name), anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text())
    ]
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([^)#]+)", page.read_text())
    ]
    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []
