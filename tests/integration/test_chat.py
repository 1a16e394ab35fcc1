"""A conversation: streamed words, steering, undoing, and a project's instructions."""

import threading

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fake_api import DONE, Reply, bash, results, text, use
from tests.support.fleet import backend_of, until
from tests.support.helpers import Terminal, host, sh
from tests.support.websites import Site, page

READY = b"Ctrl-D leaves"
WAITS = "echo waits-$((6 * 7)); until [ -e /tmp/go ]; do sleep .05; done; echo finished"


@pytest.fixture
def project(tmp_path):
    host("mkdir p; cd p; git init -q; echo old >f", tmp_path)
    return tmp_path / "p"


def said(request):
    """The texts of the last message, other than results."""
    content = request["messages"][-1]["content"]
    return [content] if isinstance(content, str) else [b["text"] for b in content if "text" in b]


def held_back(words, release, before=lambda: None):
    """A reply whose text has been sent, and whose end waits."""

    def edit(events):
        before()
        yield from events[:-3]
        release.wait(200)
        yield from events[-3:]

    return Reply([text(words)], edit=edit)


def test_a_chat_edits_applies_is_steered_stops_and_undoes(client, model, project):
    edit = use("edit", file_path="f", old_string="old", new_string="new")
    api = model(
        [
            *([edit, bash("sleep 1000 & echo $! >/tmp/job")], [text("Edited it.")]),
            *([bash(f"kill -0 $(</tmp/job) && {WAITS}")], [text("Steered.")]),
            [bash("echo wrong >f; echo hangs-$((6 * 7)); sleep 1000")],
            *([bash("cat f")], [text("The end.")]),
        ]
    )
    chat = Terminal("chat", "--in", project)
    chat.expect(READY)
    chat.type(b"Edit it.\r")
    for shown in ("\x1b[31m  │ -old".encode(), b"+new", b"Edited it."):
        chat.expect(shown)
    run = client.find_run("last")
    until(lambda: run.info()["status"] == "done")
    for keys, shown in [
        (b"/diff\r", b"+new"),
        (b"/apply\r", b"applied to"),
        (b"/cost\r", b"output"),
        (b"/nope\r", b"no command /nope"),
        (b"Wait.\r", b"waits-42"),
        (b"Use tabs.\r", b"next results"),
    ]:
        chat.type(keys)
        chat.expect(shown)
    assert (project / "f").read_text() == "new\n"
    with run.sandbox.spawn(["touch", "/tmp/go"]) as beside:
        beside.wait()
    chat.expect(b"Steered.")
    assert "finished" in results(api.requests[3])[0]["content"]
    assert "Use tabs." in said(api.requests[3])[0]
    until(lambda: run.info()["status"] == "done")
    for keys, shown in [
        (b"Break it.\r", b"hangs-42"),
        (b"\x03", b"stopped"),
        (b"/undo\r", b"undone: Break it."),
        (b"", b"have ended"),
        (b"", READY),
        (b"\x1b[A\x1b[A", b"Break"),  # from the history
        (b"\x01Do not \r", b"The end."),
    ]:
        chat.type(keys)
        chat.expect(shown)
    assert said(api.requests[5]) == ["Do not Break it."]
    assert "hangs" not in str(api.requests[5])
    assert results(api.requests[6])[0]["content"].startswith("new\n")
    chat.type(b"/exit\r")
    assert (chat.finish(), chat.at_last) == (0, chat.at_first)
    until(lambda: not client.sandbox_info(run.id).worker)


def test_a_chat_that_was_killed_goes_on_with_its_turn(fleet, model):
    fleet.worker()
    api = model([[bash(f"echo once >>f; {WAITS}; cat f")], [text("Went on.")]])
    chat = Terminal("chat", env=fleet.env | api.env)
    chat.expect(READY)
    chat.type(b"Go.\r")
    chat.expect(b"waits-42")
    chat.process.kill()
    chat.finish()
    run = fleet.client.find_run("last")
    with run.sandbox.spawn(["touch", "/tmp/go"]) as beside:
        beside.wait()
    assert "Went on." in fleet.cli("chat", run.id, env=api.env).stderr
    assert results(api.requests[1])[0]["content"].endswith("finished\nonce\n")


def test_a_piped_chat_is_plain(cli, model, project):
    api = model([[use("write", file_path="f", content="new\n")], DONE, [text("Two.")]])
    done = cli("chat", "--in", project, stdin=b"\xef\xbb\xbfOne\r\n\r\n/DIFF\r\nTwo\r\n")
    assert [said(api.requests[n]) for n in (0, 2)] == [["One"], ["Two"]]
    assert ("+new" in done.stdout, "\x1b" in done.stdout + done.stderr) == (True, False)


def test_words_show_while_the_model_writes_also_in_logs(client, model):
    watched, release = threading.Event(), threading.Event()
    model([held_back("So far\nand \x1b]0;title\a", release, lambda: watched.wait(200))])
    screens = [Terminal("run", "Go.")]
    screens[0].expect(b"no network")
    screens.append(Terminal("logs", "-f", client.find_run("last").id))
    screens[1].expect(b"no network")
    watched.set()
    for screen in screens:
        screen.expect(b"So far")
        assert b" tokens" in screen.screen
    release.set()
    for screen in screens:
        assert screen.finish() == 0
        assert (screen.screen.count(b"So far"), b"\x1b]" in screen.screen) == (1, False)


def test_continue_steers_a_running_run_and_cancels_nothing(cli, client, model, background):
    release = threading.Event()
    api = model([[bash(WAITS)], held_back("Nearly done.", release), DONE])
    run = client.start("Go.")
    until(lambda: run.info()["turns"])
    sender = background(cli, "continue", run.id, "First.")
    until(lambda: backend_of(client).runs.mail(run.id))
    with run.sandbox.spawn(["touch", "/tmp/go"]) as beside:
        beside.wait()
    until(lambda: len(api.requests) == 2)
    assert run.send("Second.")  # while the model writes what it takes for its last words
    with pytest.raises(InvalidInput):
        run.undo()
    release.set()
    assert (run.wait().text, sender.result().stdout) == ("Done.", "Done.\n")
    assert results(api.requests[1])[0]["content"].endswith("finished\n")
    assert ("First." in said(api.requests[1])[0], "Second." in said(api.requests[2])[0]) == (
        True,
        True,
    )
    assert not run.send("Too late.")


def test_undo_goes_back_message_by_message(client, model, project):
    api = model([[bash("echo 1 >>f")], DONE, [bash("echo 2 >>f")], DONE, DONE])
    run = client.start("One.", inputs=[project])
    run.wait()
    run.resume("Two.").wait()
    assert (run.undo(), sh(run.sandbox, "cat f")) == ("Two.", "old\n1\n")
    assert (run.undo(), sh(run.sandbox, "cat f")) == ("One.", "old\n")
    with pytest.raises(InvalidInput, match="no message"):
        run.undo()
    assert run.resume("Three.").wait().text == "Done."
    assert (len(api.requests[-1]["messages"]), said(api.requests[-1])) == (1, ["Three."])


@pytest.mark.parametrize(
    ("making", "wanted", "announced"),
    [
        ("echo Tabs. >AGENTS.md; echo Spaces. >CLAUDE.md", "\nTabs.\n", "AGENTS.md"),
        (r"printf '\xef\xbb\xbfSpaces.\r\n' >claude.md", "\nSpaces.\n", "claude.md"),
        ("echo Linked. >rules; ln -s rules AGENTS.md", "\nLinked.\n", "AGENTS.md"),
        ("seq 1000000 >AGENTS.md", "The rest is left out", "first 32,000 characters"),
    ],
)
def test_a_projects_instructions_are_bounded_and_announced(
    cli, model, project, making, wanted, announced
):
    api = model([DONE, DONE])
    host(making, project)
    assert announced in cli("run", "--in", project, "Go.").stderr
    assert wanted in (system := api.requests[0]["system"])
    assert len(system) < 35_000
    cli("run", "--in", project, "--no-instructions", "Go.")
    assert "project_instructions" not in api.requests[1]["system"]


def test_a_folders_own_instructions_and_imports_come_when_they_apply(client, model, project):
    host(
        """mkdir -p docs services/billing; echo Tabs. >docs/rules.md; echo Outside. >../outside.md
        printf '@docs/rules.md\\n@../outside.md\\n@/etc/passwd' >CLAUDE.md
        echo Cents. >services/billing/AGENTS.md; touch services/billing/f""",
        project,
    )
    reading = use("read", file_path="services/billing/f")
    api = model([[bash("cat f")], [reading], [reading], DONE])
    client.start("Go.", inputs=[project]).wait()
    assert "Tabs." in api.requests[0]["system"]
    assert [str(request).count("Cents.") for request in api.requests] == [0, 0, 1, 1]
    assert not any(text in str(api.requests) for text in ("Outside.", "root:x"))


def test_undo_names_what_it_takes_and_redo_brings_it_back(cli, model, project):
    api = model([[bash("echo 1 >>f")], DONE, [bash("cat f mine")], DONE])
    script = b"One.\n!echo own >mine; cd /; echo shown\n/undo\n/redo\n/redo\nTwo.\n"
    done = cli("chat", "--in", project, stdin=script)
    assert "/undo takes back:\n  changed  f\n  added    mine\nundone: One." in done.stderr
    assert ("redone: One." in done.stderr, "shown" in done.stdout) == (True, True)
    assert "The user ran this" in str(api.requests[2]) and said(api.requests[2])[-1] == "Two."
    assert results(api.requests[3])[0]["content"].startswith("old\n1\nown\n")


def test_a_chat_allows_a_host_that_was_refused(cli, model):
    with Site({"/": page("reached")}) as site:
        api = model([[bash(f"curl -s {site.url}")], DONE] * 2)
        done = cli("chat", stdin=f"Get it.\n/allow {site.address}\nAgain.\n".encode())
    assert f"to allow it, type /allow {site.address}" in done.stderr
    assert "reached" in results(api.requests[3])[0]["content"]


def test_ctrl_d_is_heeded_while_the_chat_prints(client, model):
    model([[bash("while :; do seq 50; sleep .01; done")]])
    chat = Terminal("chat")
    chat.expect(READY)
    chat.type(b"Go.\r")
    chat.expect(b"49")
    chat.type(b"\x04")
    assert (chat.finish(), chat.at_last) == (0, chat.at_first)
