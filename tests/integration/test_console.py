"""The console in a real browser. Every text that a user, a model or a sandbox gives is hostile."""

import json
import re
import shlex
import signal
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from fumehood.orchestrator.server.console.console_routes import VIEWS
from tests.support.browser import PHONE, Console, chromium
from tests.support.fake_api import DONE, bash, text, turn_of, use
from tests.support.fleet import FUMEHOOD, fumehood, until
from tests.support.helpers import host
from tests.support.served import ALL_SCOPES, obey

EVIL = "\"'><img src=x data-evil onerror=alert(1)>{{7*7}}"
QUOTED = shlex.quote(EVIL)
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def sign_in(browser, served):
    consoles = []

    def opened(member, **options):
        consoles.append(Console(browser, served.url, member and member.token, **options))
        return consoles[-1]

    yield opened
    served.model.script = obey
    for console in consoles:
        console.close()


@pytest.fixture
def ana(served):
    return served.member(scopes=ALL_SCOPES)


def finished(member, task, **options):
    run = member.client.submit(task, **options)
    run.wait()
    return run


def test_a_run_is_started_followed_approved_denied_steered_and_cancelled(sign_in, served, ana):
    console = sign_in(ana)
    console.shows("There are no runs yet")
    console.page.keyboard.press("n")
    slow = "echo first-$((1+1)); until [ -e go ]; do sleep 0.1; done"
    console.field("Task").fill(f"{EVIL}\n$ echo {QUOTED}\n$ {slow}\n$ sleep 600")
    console.field("Tools that need approval").fill("bash")
    console.field("Hosts to allow").fill(EVIL)
    console.press("Start")
    expect(console.page.get_by_role("alert")).to_contain_text("<img")
    console.field("Hosts to allow").fill("")
    console.press("Start")

    phone = sign_in(served.member(ana.tenant, "bo", ["approve"]), viewport=PHONE)
    phone.shows(f"echo {QUOTED}", phone.page.locator(".approval"))
    assert phone.accessibility_faults() == []
    assert not phone.is_wider_than_its_window()
    phone.field("Reason").fill(EVIL)
    phone.press("Deny")
    console.shows("bo denied this call.")
    console.shows(EVIL, console.turn(1).locator(".output"))

    console.field("Message to the agent").fill(f"Half a thought {EVIL}")
    console.shows(slow, console.page.locator(".approval"))
    console.press("Approve")
    expect(console.page.locator("#live")).to_have_text("first-2\n")
    expect(console.field("Message to the agent")).to_have_value(f"Half a thought {EVIL}")
    console.field("Message to the agent").press("Control+Enter")
    expect(console.field("Message to the agent")).to_have_value("")
    run = ana.client.find_run(console.page.url.rpartition("/")[2])
    run.sandbox.spawn(["touch", "go"]).wait()
    console.shows(f"Half a thought {EVIL}", console.turn(2))

    console.shows("sleep 600", console.page.locator(".approval"))
    console.press("Cancel the run")
    console.press("Keep it")
    assert run.info()["status"] == "waiting"
    console.press("Cancel the run")
    console.press("Cancel the run", console.page.locator("#confirm"))
    console.shows("Ended: cancelled")


def test_each_turn_has_its_diff_files_pictures_hosts_link_and_fork(sign_in, served, ana):
    name = EVIL + ".txt"
    svg = "<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9' onload='alert(1)'/>"
    run = finished(
        ana,
        f"$ mkdir d; echo one {QUOTED} >d/{shlex.quote(name)}\n"
        f"$ echo two >>d/{shlex.quote(name)}; curl -s http://refused.example.com\n"
        f"$ echo {PNG} | base64 -d >dot.png; echo {shlex.quote(svg)} >x.svg; rm -r d\n"
        "$ echo '[x](javascript:alert(1)) ![y](http://example.com/y.png) <script>1</script>'",
        labels={"note": EVIL},
    )
    console = sign_in(ana)
    console.go(f"/runs/{run.id}?turn=2")
    expect(console.turn(2)).to_be_focused()
    expect(console.turn(2).locator(".plus")).to_have_text(["+two\n"])
    console.shows("refused.example.com:80", console.turn(2))
    console.page.keyboard.press("j")
    expect(console.turn(3)).to_be_focused()
    expect(console.turn(3).locator("img")).to_have_count(2)
    assert console.turn(3).locator("img").first.evaluate("image => image.naturalWidth") == 1

    console.turn(1).get_by_role("link", name="Files").click()
    console.page.get_by_role("link", name="d/").click()
    console.page.get_by_role("link", name=name).click()
    expect(console.page.locator(".source span")).to_have_text([f"one {EVIL}"])
    console.field("After turn").fill("2")
    console.press("Show")
    expect(console.page.locator(".source span")).to_have_text([f"one {EVIL}", "two"])
    console.go(f"/runs/{run.id}/files?file=dot.png")
    expect(console.page.locator("main img")).to_have_attribute(
        "src", f"data:image/png;base64,{PNG}"
    )

    console.page.get_by_role("link", name="Changes").click()
    console.field("From after turn").fill("2")
    console.field("To after turn").fill("1")
    console.press("Compare")
    expect(console.page.locator(".minus")).to_have_text(["-two\n"])

    console.go(f"/runs/{run.id}")
    with console.page.expect_download() as download:
        console.press("Download the patch")
    assert download.value.path().read_text() == ana.cli("diff", run.id).stdout

    served.model.script = lambda request: DONE
    console.press("Fork", console.turn(1))
    console.field("A new instruction").fill(f"Otherwise {EVIL}")
    console.press("Start the fork")
    console.shows(f"Otherwise {EVIL}", console.turn(1))
    console.shows("Ended: done", console.turn(2))
    fork = ana.client.find_run(console.page.url.rpartition("/")[2])
    assert fork.sandbox.read_bytes(f"d/{name}") == f"one {EVIL}\n".encode()
    expect(console.page.locator(".tree a")).to_have_text([run.id, fork.id])


def test_an_answer_counts_only_for_the_call_that_was_shown(sign_in, served, ana):
    def submit(command):
        run = ana.client.submit(f"$ {command}", id="nightly", approve="bash")
        until(lambda: run.info()["awaiting"])
        return run

    first = submit("echo harmless")
    console = sign_in(ana)
    is_off_at_first = """() => new Promise(done => new MutationObserver(() => {
        const button = document.querySelector(".approval .primary");
        if (button) setTimeout(() => done(button.disabled));
    }).observe(document.body, {childList: true, subtree: true}))"""
    console.go("/batches")
    console.page.evaluate("setTimeout(() => (location.hash = '/runs'), 500)")
    assert console.page.evaluate(is_off_at_first)
    console.page.route("**/console/views/**", lambda route: route.abort())
    first.remove()
    second = submit("touch other")
    console.press("Approve")
    console.shows("another call waits now")
    assert second.info()["awaiting"]


def test_later_changes_are_not_credited_to_a_turn_and_odd_files_open(served, ana):
    odd = r"printf 'a\fb\n%02500d\n' 0 >$'bad\377'"
    run = finished(ana, f"$ echo one >f; {odd}")
    run.sandbox.write_bytes("mine", b"by hand")

    def view(path):
        return ana.http.get(f"/console/views/runs/{run.id}/{path}").raise_for_status().text

    assert "mine" in view("compare") and "mine" in view("files")
    run.resume("$ echo two >f").wait()
    run.undo()
    assert "mine" not in view("files?turn=2")
    assert "<span>two</span>" in view("files?turn=4&file=f")
    assert "<span>one</span>" in view("files?file=f")
    assert "file=bad%FF" in view("files")
    shown = view("files?file=bad%FF")
    assert "and 500 more characters" in shown and "<span>b</span>" not in shown


def test_children_show_in_the_tree(sign_in, served, ana, tmp_path):
    (tmp_path / "helper.toml").write_text('description = "Helps."')

    def delegate(request):
        is_lead = any(tool["name"] == "agent_helper" for tool in request["tools"])
        return [use("agent_helper", task=EVIL)] if is_lead and not turn_of(request) else DONE

    served.model.script = delegate
    run = finished(ana, "Lead.", subagents=[tmp_path / "helper.toml"])
    console = sign_in(ana)
    console.go(f"/runs/{run.children()[0].id}")
    expect(console.page.locator(".tree a")).to_have_text([run.id, run.children()[0].id])


def test_the_list_is_live_and_filters_and_shows_no_other_tenant(sign_in, served, ana, tmp_path):
    host("mkdir 'Shop <b>'; touch 'Shop <b>/a'", tmp_path)
    stranger = served.member()
    secret = finished(stranger, "A secret.")
    console = sign_in(ana)
    finished(ana, f"Mend the cart {EVIL}", inputs=tmp_path / "Shop <b>", labels={"team": "web"})
    finished(served.member(ana.tenant, "bo"), "Write notes", check="false")
    tasks = console.page.locator("a.stop")
    expect(tasks).to_have_text(["Write notes", f"Mend the cart {EVIL}"])
    for label, value, first in [
        ("Search", "CART", "Mend"),
        ("Person", "bo", "Write"),
        ("Project", "shop <b>", "Mend"),
        ("Label", "team=web", "Mend"),
    ]:
        console.field(label).fill(value)
        expect(tasks).to_have_text([re.compile(f"^{first}")])
        expect(console.field(label)).to_be_focused()
        console.field(label).fill("")
        expect(tasks).to_have_count(2)
    console.field("Status").select_option("failed")
    expect(tasks).to_have_text(["Write notes"])
    console.field("Search").fill(EVIL)
    console.shows("No run matches")
    console.page.reload()
    expect(console.field("Search")).to_have_value(EVIL)
    console.go(f"/runs/{secret.id}")
    console.shows("there is no run")


def test_a_dropped_connection_loses_no_turn(sign_in, served, ana):
    served.model.script = lambda request: (
        [
            text(f"Word {turn_of(request) + 1}."),
            bash("until [ -e go ]; do sleep 0.1; done; date +%N"),
        ]
        if turn_of(request) < 70
        else DONE
    )
    run = ana.client.submit("Count.")
    console = sign_in(ana)
    console.go(f"/runs/{run.id}")
    console.shows("Word 1.")
    served.server.kill()
    served.server.wait()
    console.shows("The server does not answer")
    served.server = served.start_server(served.port)
    console.context.set_offline(True)
    until(lambda: ana.client.run_by_id(run.id))
    run.sandbox.spawn(["touch", "go"]).wait()
    run.wait()
    console.context.set_offline(False)
    every_turn = ["Start", *(f"Turn {number}" for number in range(1, 72))]
    headings = console.page.locator(".step h2")
    expect(headings).to_have_text(every_turn)
    expect(console.page.locator(".step .output")).to_have_count(70)
    expect(console.page.locator("#offline")).to_be_hidden()

    console.go(f"/runs/{run.id}")
    expect(headings).to_have_text(every_turn[-12:])
    console.press("Show what came before turn 60")
    console.press("Show what came before turn 10")
    expect(headings).to_have_text(every_turn)
    console.go(f"/runs/{run.id}?turn=30")
    console.shows("Word 30.", console.turn(30))
    console.press("Show later turns")
    expect(headings).to_have_text(every_turn[29:])


def test_a_port_has_another_origin_no_login_and_ends_with_its_token(sign_in, served, ana):
    page = "<script>document.write(`seen: ${localStorage.length} ${document.cookie}${opener}`)</script>"
    services = {"web": {"command": "python3 -m http.server 8000", "ready": 8000}}
    run = finished(ana, f"$ echo '{page}' >index.html", services=services)
    console = sign_in(ana)
    console.go(f"/runs/{run.id}")
    console.field("A port in the sandbox").fill("8001")
    console.press("Get a link")
    console.shows("nothing in the sandbox listens on port 8001")
    console.field("A port in the sandbox").fill("8000")
    console.press("Get a link")
    with console.context.expect_page() as opening:
        console.page.get_by_role("link", name="Open the page").click()
    tab = opening.value
    expect(tab.locator("body")).to_have_text("seen: 0 null")
    assert console.context.cookies() == []
    ask = "url => fetch(url, {credentials: 'include'}).then(reply => reply.status, () => 'refused')"
    assert tab.evaluate(ask, "/v1/me") == 404  # That is the sandbox's own server.
    assert tab.evaluate(ask, f"{served.url}/v1/me") == "refused"
    served.accounts.revoke_token(ana.id)
    assert tab.reload().status == 401
    console.shows("revoked")


def test_a_made_up_link_shows_nothing_but_a_view(sign_in, served, ana):
    box = ana.client.sandbox("box")
    box.write_bytes("x.html", b"<p data-evil>Planted</p>")
    console = sign_in(ana)
    for path in ("/../../v1/sandboxes/box/file?path=x.html", "/%2e%2e/%2e%2e/", "//example.com"):
        console.go(path)
        console.shows("That cannot be shown")
    assert "frame-ancestors 'none'" in httpx.get(served.url).headers["content-security-policy"]


def test_every_view_needs_a_token_with_its_scope_and_its_own_tenant(served, ana):
    run = finished(ana, "Rest.")
    others = {"read": served.member(ana.tenant, scopes=["admin"])}
    others["use"] = others["admin"] = served.member(ana.tenant, scopes=["read"])
    stranger = served.member(scopes=ALL_SCOPES)
    for pattern, (scope, _) in VIEWS.items():
        path = "/console/views" + pattern.format(run=run.id)
        assert httpx.get(served.url + path).status_code == 401
        assert others[scope].http.get(path).status_code == 403
        seen = stranger.http.get(path)
        assert seen.status_code == 404 if "{run}" in pattern else f"runs/{run.id}" not in seen.text
        for value in ("-1", "9" * 30, "\0", "²", "99", EVIL):
            names = ("turn", "first", "last", "old", "new", "file", "folder", "after", "tenant")
            for name in (*names, "label", "status", "name") if scope != "admin" else names[-2:]:
                if "patch" not in path and "storage" not in path:
                    assert ana.http.get(path, params={name: value}).status_code < 500, (path, name)
    assert others["use"].http.post(f"/console/links/{run.id}?port=80").status_code == 403


def test_two_batches_side_by_side_the_fleet_and_every_screen_is_accessible(
    sign_in, served, ana, tmp_path
):
    lines = [{"id": "easy", "task": "$ touch a"}, {"id": "hard", "task": "$ touch b"}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
    batch = ("batch", "tasks.jsonl", "--samples", 2, "--check")
    ana.cli(*batch, "test -e a", "--out", "<b data-evil>", cwd=tmp_path, code=1)
    ana.cli(*batch, 'echo 0.5 >"$SCORE_FILE"', "--out", "second", cwd=tmp_path, code=1)
    console = sign_in(ana)
    console.page.keyboard.press("b")
    console.page.get_by_role("link", name="<b data-evil>").click()
    console.field("Beside").select_option(index=1)
    console.press("Compare")
    expect(console.page.locator(".sample")).to_have_text(
        ["✓", "✓", "0.50", "0.50", "✕", "✕", "0.50", "0.50"]
    )
    two_batches = console.page.url.partition("#")[2]
    console.page.locator(".sample").first.click()
    console.shows("test -e a")
    run = console.page.url.partition("#")[2]

    console.go("/fleet")
    expect(console.page.locator("#workers .status")).to_have_text(["ready"])
    console.shows("8 in all")
    console.page.get_by_role("link", name="Tokens").click()
    console.field("For").fill("cy")
    console.press("Make a token")
    expect(console.page.locator("output")).to_contain_text("e2b_")
    as_cy = {"Authorization": f"Bearer {console.page.locator('output').inner_text()}"}
    assert httpx.get(f"{served.url}/v1/me", headers=as_cy).json()["user"] == "cy"
    console.press("Revoke", console.page.get_by_role("row", name=re.compile("^cy")))
    console.press("Revoke", console.page.locator("#confirm"))
    expect(console.page.get_by_role("row", name=re.compile("^cy"))).to_have_count(0)
    assert httpx.get(f"{served.url}/v1/me", headers=as_cy).status_code == 401
    ana.http.get(f"/v1/sandboxes/none/file?path={EVIL}")
    console.page.get_by_role("link", name="Audit log").click()
    console.shows("accounts.revoke_token")
    console.shows(EVIL)

    screens = [path for path in VIEWS if "{" not in path and path != "/batch"]
    screens += [two_batches, run, f"{run}/compare", f"{run}/files?file=a", "/nowhere"]
    for each in (console, sign_in(ana, viewport=PHONE, color_scheme="dark")):
        for path in screens:
            each.go(path)
            assert (path, each.accessibility_faults()) == (path, [])
            assert not each.is_wider_than_its_window(), path
    assert sign_in(None).accessibility_faults() == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ui_signs_its_user_in_and_takes_its_token_back(browser, served, tmp_path, stop):
    opened = tmp_path / "opened"
    env = served.fleet.env | {"BROWSER": f"sh -c 'echo $0 >{opened}' %s", "FUMEHOOD_USER": "di"}
    with subprocess.Popen([FUMEHOOD, "ui"], env=env, stdout=subprocess.PIPE, text=True) as ui:
        try:
            url, _, token = ui.stdout.readline().strip().partition("/#token=")
            link = until(lambda: opened.exists() and opened.read_text().strip())
            assert token not in link
            console = Console(browser, url, None)
            console.page.goto(link)
            console.shows("di", console.page.locator("#account"))
            assert token not in console.page.url
            assert httpx.get(link).headers["location"] == "/"
            console.close()
        finally:
            ui.send_signal(stop)
    assert (
        httpx.get(f"{served.url}/v1/me", headers={"Authorization": f"Bearer {token}"}).status_code
        == 401
    )
    remote = fumehood("ui", "--no-open", env=served.member().env)
    assert remote.stdout == f"{served.url}\n"
