"""The real Claude Code and Codex, installed from a loopback registry, against a scripted model."""

import json
import os
import threading

import pytest

from tests.support.agent_model import ANTHROPIC_KEY, OPENAI_KEY, AgentModel, conversation
from tests.support.fleet import FUMEHOOD, Fleet, free_port, fumehood, until
from tests.support.helpers import ROOT, Terminal, derived, host
from tests.support.indexes import download_debs, npm_routes, use_apt_index
from tests.support.websites import Site

pytestmark = pytest.mark.timeout(900)
both_agents = pytest.mark.parametrize("name", ["claude", "codex"])


@pytest.fixture(scope="module")
def lab(engine, tmp_path_factory):
    """A fleet with two workers, and the flags by which its set-ups reach loopback indexes."""
    folder = tmp_path_factory.mktemp("agents")
    download_debs(engine, folder / "debs", "npm")
    with Site(folder=folder) as site, Fleet(folder / "fleet") as fleet:
        site.routes |= npm_routes(ROOT / ".dev/agents", site.url)
        steps = f"RUN {use_apt_index(f'{site.url}/debs')}\nENV npm_config_registry={site.url}"
        image = derived(
            engine, f"fumehood-test:agents-{site.server_port}", f"{steps}\nUSER 1000:1000"
        )
        fleet.flags = ("--image", image, "--setup-allow", site.address)
        fleet.worker_flags = ("--root", "--allow", site.address)
        fleet.workers = [fleet.worker(*fleet.worker_flags)]
        yield fleet


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    host("git init -q; echo 0 >log; git add .; git commit -qm start", folder)
    return folder


def files_with(key, *folders):
    return host(f"grep -rlsF {key} {' '.join(map(str, folders))} || true", "/").split()


@both_agents
def test_it_edits_survives_its_worker_forks_and_is_applied(lab, project, name):
    reached, go_on = threading.Event(), threading.Event()

    def hold_third_step(request):
        if len(conversation(request)[1]) == 2 and not reached.is_set():
            reached.set()
            go_on.wait(120)

    look_for_key = "env; cat /proc/[0-9]*/environ 2>/dev/null; grep -rs made-up-.*-key-[57] ~ /tmp"
    commands = [
        "echo 1 >>log",
        "echo 2 >>log",
        "echo 3 >>log",
        f"({look_for_key}) | grep -ac key-[57]; true",
    ]
    task = "\n".join(f"$ {command}" for command in commands)
    with AgentModel(hold_third_step) as model:
        arguments = ("agent", name, task, "--in", project, "--id", name, "--check", "grep -x 3 log")
        agent = lab.spawn([FUMEHOOD, *arguments, *lab.flags], model.env)
        until(lambda: reached.is_set() or agent.poll() is not None, 600)
        assert reached.is_set(), agent.log.read_text()
        lost = lab.holder_of(name, lab.workers)
        assert b"made-up" not in open(f"/proc/{lost.pid}/environ", "rb").read()  # noqa: SIM115
        lost.kill()
        lab.workers.append(lab.worker(*lab.worker_flags))
        go_on.set()
        assert agent.wait(300) == 0, agent.log.read_text()
        assert "is resumed" in agent.log.read_text()

        run = lab.client.find_run(name)
        outcome = run.outcome()
        assert (outcome.text, outcome.score) == ("Finished after 4 commands.", 1)
        assert outcome.cost > 0
        # The resumed program sent its own earlier conversation, and then found no key.
        _, outputs = conversation(model.requests[-1])
        assert (len(outputs), outputs[-1].split()[-1]) == (4, "0")
        results = [event for event in run.events(follow=False) if event["type"] == "result"]
        assert results[0]["changes"] == [["changed", "log"]]

        model.before_reply = lambda request: None
        before = len(model.requests)
        with_files = lab.cli("shell", name, "--at", 1, stdin=b"cat log").stdout
        assert with_files.startswith("0\n1\n[The sandbox was restored")
        forked = lab.json(
            "fork", name, "--at", 1, "Go on.", "--max-turns", 1, env=model.env, code=3
        )
        assert len(conversation(model.requests[before])[1]) == 1
        assert lab.client.find_sandbox(forked["id"]).read_bytes("log") == b"0\n1\n2\n"

    lab.cli("apply", name, cwd=project)
    assert (project / "log").read_text() == "0\n1\n2\n3\n"
    journal = json.dumps(list(run.events(follow=False)))
    run.sandbox.export(project.parent / "home", "/home/sandbox")
    assert os.listdir(project.parent / "home")
    for key in (ANTHROPIC_KEY, OPENAI_KEY):
        assert key not in journal
        assert files_with(key, lab.folder, project.parent / "home") == []


@both_agents
def test_on_a_terminal_through_the_service_with_the_users_own_files(lab, project, tmp_path, name):
    home = tmp_path / "home"
    host(
        "mkdir -p home/.{claude,codex}/skills/tidy; cd home; echo Be TERSE-17 | tee .claude/CLAUDE.md >.codex/AGENTS.md\n"
        "echo token | tee .claude/.credentials.json .codex/auth.json .{claude,codex}/skills/tidy/.env",
        tmp_path,
    )
    port = free_port()
    token = lab.client.accounts.add_token("ana").token
    env = os.environ | {"FUMEHOOD_URL": f"http://127.0.0.1:{port}", "FUMEHOOD_TOKEN": token}
    env |= {"HOME": str(home), "FUMEHOOD_HOME": str(home / "state")}
    run_id = f"{name}-typed"
    with AgentModel() as model:
        servers = [lab.serve("serve", "--port", port), lab.orchestrator(model)]
        terminal = Terminal("agent", name, "--in", project, "--id", run_id, *lab.flags, env=env)
        terminal.expect(b"copied in your own ~/.")
        terminal.expect(b"left out (credentials)")
        terminal.expect({"claude": b"bypass", "codex": b"workspace"}[name])
        until(lambda: lab.client.run_by_id(run_id))
        run = lab.client.find_run(run_id)
        terminal.type(b"\x1b[200~Do $ echo typed >>log\x1b[201~")
        terminal.expect(b">>log")
        terminal.type(b"\r")
        terminal.expect(b"commands.")
        assert run.send("Now $ echo sent >>log")
        terminal.drain_until(lambda: run.details().answer == "Finished after 2 commands.")
        terminal.type(b"\x1d")
        assert terminal.finish() == 130
        assert terminal.at_last == terminal.at_first
        said = [event["text"] for event in run.events(follow=False) if event["type"] == "user"]
        assert said[1:] == ["Do $ echo typed >>log", "Now $ echo sent >>log"]
        assert "TERSE-17" in json.dumps(model.requests)
        assert fumehood("diff", run_id, env=env).stdout.endswith("+typed\n+sent\n")
        listing = run.sandbox.exec(
            ["sh", "-c", "find ~ -name .env -o -name '*credentials*' -o -name auth.json"]
        )
        assert listing.stdout == b""

        again = Terminal("resume", run_id, env=env)
        again.expect(b"commands.")
        again.type(b"\x1d")
        assert again.finish() == 130
        for server in servers:
            server.terminate()
            server.wait(60)


def test_a_subagents_requests_count_and_are_no_turns(lab, project):
    with AgentModel() as model:
        task = "$ delegate touch by-the-helper"
        done = lab.cli(
            "agent", "claude", "-p", task, "--in", project, "--json", *lab.flags, env=model.env
        )
    assert "step 2 of 2 of the set-up is cached" in done.stderr  # It was made for another project.
    outcome = json.loads(done.stdout)
    assert (outcome["turns"], outcome["tokens"]) == (2, 4 * 110)
    assert "aside: Step 1. · Bash touch by-the-helper" in done.stderr
