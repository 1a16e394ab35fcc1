"""What a tenant may use, what it shares with no other, and what is recorded of it."""

import base64
import hmac
import json
import os

import pytest

from fumehood.orchestrator import Failure, InvalidInput
from tests.support.fake_api import DONE, turn_of, use
from tests.support.fleet import until
from tests.support.helpers import sh
from tests.support.served import ALL_SCOPES, Served
from tests.support.websites import Site


def test_two_tenants_have_the_same_names_apart(served):
    members = [served.member(root=True), served.member(root=True), served.member("default")]
    for member in members:
        box = member.client.sandbox("same", setup="date +%N >/usr/local/stamp")
        sh(box, f"echo {member.tenant} >f")
        member.client.submit(f"$ echo {member.tenant}", id="job").wait()
    stamps = set()
    for member in members:
        box = member.client.find_sandbox("same")
        stamps.add(sh(box, "cat /usr/local/stamp"))
        assert sh(box, "cat f") == f"{member.tenant}\n"
        assert member.client.find_run("last").wait().text == f"Result: {member.tenant}"
        assert [(run["id"], run["creator"]) for run in member.client.runs()] == [("job", "ana")]
    assert len(stamps) == 3
    members[0].client.remove(["same", "job"])
    served.fleet.client.gc()
    members[1].client.find_sandbox("same").park()
    assert members[1].client.find_sandbox("same").read_bytes("f")
    assert served.fleet.client.verify()["damaged"] == {}


def test_tenants_share_no_stored_block(served, tmp_path):
    (tmp_path / "f").write_bytes(os.urandom(1_000_000))

    def growth(member):
        before = sum(path.stat().st_size for path in served.fleet.store.rglob("*"))
        member.client.sandbox(inputs=[tmp_path]).park()
        return sum(path.stat().st_size for path in served.fleet.store.rglob("*")) - before

    first, second = served.member(), served.member()
    assert [growth(member) > 900_000 for member in (first, first, second)] == [True, False, True]


@pytest.mark.parametrize(
    ("asked", "flag"),
    [
        ({"memory": "1g"}, "--memory 1g"),
        ({"root": True}, "--root"),
        ({"setup": "true"}, "--root"),
        ({"allow": "127.0.0.2:81"}, "--allow '127.0.0.2:81'"),
        ({"image": "127.0.0.1:1/other"}, "--images 127.0.0.1:1/other"),
        ({"packages": "six"}, "--with 'six'"),
    ],
)
def test_the_ceiling_holds_for_sandboxes_changes_and_runs(served, asked, flag):
    member = served.member("capped", memory="256m", allow="127.0.0.2:80", images="python:*")
    box = member.client.sandbox("box")
    assert box.info().policy.memory == 256 << 20
    attempts = [member.client.sandbox, lambda **asked: member.client.submit("Go.", **asked)]
    if "setup" not in asked:
        attempts.append(lambda **asked: member.client.sandbox("box", **asked))
    for attempt in attempts:
        with pytest.raises(Failure, match=f"tenant set capped {flag}") as refused:
            attempt(**asked)
        assert refused.value.code == "denied"


def test_a_lowered_ceiling_holds_for_a_sandbox_that_exists(served):
    member = served.member(root=True)
    box = member.client.sandbox("box", root=True)
    sh(box, "true")
    box.park()
    served.accounts.set_tenant(member.tenant, root=False)
    assert box.call("bash", {"command": "id"}).error.code == "denied"


def test_the_quota_of_sandboxes(served):
    client = served.member(max_sandboxes=2).client
    first, second = client.sandbox(), client.sandbox("named")
    for attempt in (client.sandbox, second.fork, lambda: client.submit("Go.")):
        with pytest.raises(Failure, match="--max-sandboxes"):
            attempt()
    assert client.disk_usage()["stored"]
    first.remove()
    assert sh(client.sandbox(), "echo ok") == "ok\n"


def test_the_quota_of_memory(served):
    client = served.member(memory="256m", max_memory="300m").client
    first, second = client.sandbox(), client.sandbox()
    sh(first, "true")
    assert "--max-memory" in second.call("bash", {"command": "true"}).error.message
    with pytest.raises(Failure, match="--max-memory 512m"):
        second.warm(2)
    first.park()
    assert sh(second, "echo ok") == "ok\n"


def test_the_quota_of_storage(served):
    member = served.member(max_storage="3m")
    box = member.client.sandbox("box")
    sh(box, "head -c 2000000 /dev/urandom >kept")
    results = [box.call("bash", {"command": f"head -c 2000000 /dev/urandom >{n}"}) for n in "ab"]
    assert "--max-storage" in results[-1].error.message
    assert len(box.read_bytes("kept")) == 2_000_000
    box.remove()
    until(lambda: not member.client.sandbox().call("bash", {"command": "echo x >f"}).is_error)


def test_forks_cannot_multiply_the_records_of_apply_without_end(served):
    member = served.member()
    box = member.client.sandbox("box")
    record = {"target": "t", "record": {"paths": ["x" * 20_000_000]}}
    assert member.http.put("/v1/sandboxes/box/applied", json=record).status_code == 200
    forks = box.forks(5)
    with pytest.raises(Failure, match="128 MiB"):
        box.fork()
    forks.pop().remove()
    for each in (box.fork(), box, *forks):
        each.remove()


def test_an_image_that_is_no_longer_allowed_cannot_be_forked(served):
    member = served.member(images="127.0.0.1:1/*")
    box = member.client.sandbox(image="127.0.0.1:1/old")
    served.accounts.set_tenant(member.tenant, images="")
    with pytest.raises(Failure, match="not allowed the image"):
        box.fork()


def test_the_servers_default_image_is_free_where_an_orchestrator_has_none(engine, tmp_path):
    with Served(tmp_path) as served:
        served.fleet.drain(served.orchestrator)
        served.fleet.serve("orchestrator", env=served.model.env | {"FUMEHOOD_IMAGE": ""})
        served.model.script = lambda request: (
            [use("agent_helper", task="Work.")]
            if "agent_helper" in json.dumps(request["tools"]) and not turn_of(request)
            else DONE
        )
        (tmp_path / "helper.toml").write_text('description = "Helps."')
        run = served.member().client.submit("Go.", subagents=tmp_path / "helper.toml", check="true")
        assert run.wait().status == "done"
        assert [child.info()["status"] for child in run.children()] == ["done"]


def test_the_quota_of_spending(served):
    member = served.member(scopes=ALL_SCOPES, max_spending=0.000001)
    outcome = member.client.submit("$ true\n$ true\n$ true", id="job").wait()
    member.client.remove("job")
    assert (outcome.status, outcome.turns) == ("stopped", 1)
    assert member.client.accounts.tenants()[0].spent == pytest.approx(outcome.cost)
    refused = member.client.submit("Go.", id="job").wait()
    assert (refused.turns, "--max-spending" in refused.reason) == (0, True)


def test_only_an_operator_changes_a_tenant_and_an_admin_only_its_own_tokens(served):
    admin = served.member(scopes=ALL_SCOPES)
    made = admin.client.accounts.add_token("ben")
    assert made.tenant == admin.tenant
    assert admin.client.accounts.audit()[0].target == f"{made.id} for ben: read,use,approve"
    for attempt in (
        lambda: admin.client.accounts.add_token("ben", tenant="default"),
        lambda: admin.client.accounts.set_tenant(admin.tenant, root=True),
        lambda: admin.client.accounts.audit(tenant="default"),
    ):
        with pytest.raises(Failure, match="Only an operator"):
            attempt()
    with pytest.raises(InvalidInput, match="no token"):
        admin.client.accounts.revoke_token(served.member().id)
    assert admin.cli("token", "revoke", "ben").stdout == f"{made.id}\n"
    assert made.id not in admin.cli("token", "list").stdout
    operator = served.member("default", scopes=ALL_SCOPES)
    shown = operator.cli("tenant", "set", admin.tenant, "--max-sandboxes", "7", "--root").stdout
    assert "0 of 7" in shown and "root true" in shown


def test_the_audit_log_has_who_did_what_and_each_refusal(served):
    admin = served.member(user="boss", scopes=ALL_SCOPES)
    member = served.member(admin.tenant, user="ben", scopes="use")
    member.client.sandbox("box").write_bytes("\x1b[2Jf", b"")
    member.http.get("/v1/tokens")
    with pytest.raises(Failure):
        member.client.sandbox(root=True)
    entries = [each for each in admin.client.accounts.audit()[::-1] if each.user == "ben"]
    assert [(each.action, each.target[:3], bool(each.refused)) for each in entries] == [
        ("sandboxes.open", "", False),
        ("sandboxes.write_file", "box", False),
        ("accounts.tokens", "", True),
        ("sandboxes.open", "", False),
        ("sandboxes.open", "", True),
    ]
    assert {(each.token, each.address) for each in entries} == {(member.id, "127.0.0.1")}
    shown = admin.cli("audit").stdout
    assert "scope 'admin'" in shown and "\x1b" not in shown
    member.http.get("/v1/runs", headers={"Authorization": "Bearer wrong"})
    assert "wrong" in served.accounts.audit(1)[0].refused


def test_a_signed_webhook_hears_of_approvals_and_ends_and_is_tried_again(served):
    statuses = iter([500])
    with Site({"/hook": lambda _: (next(statuses, 200), {}, b"")}) as site:
        member = served.member(webhook=f"http://127.0.0.2:{site.server_port}/hook")
        run = member.client.submit("$ true", approve="bash")
        until(lambda: len(site.seen) == 2)
        run.decide(approved=True)
        until(lambda: len(site.seen) == 3)
    secret = served.accounts.set_tenant(member.tenant).webhook_secret.removeprefix("whsec_")
    for seen in site.seen:
        signed = f"{seen.headers['webhook-id']}.{seen.headers['webhook-timestamp']}.".encode()
        digest = hmac.digest(base64.b64decode(secret), signed + seen.body, "sha256")
        assert seen.headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"
    news = [json.loads(seen.body) for seen in site.seen]
    assert [(each["type"], each["run"]) for each in news] == [
        (kind, run.id) for kind in ("run.waiting", "run.waiting", "run.ended")
    ]
    assert len({seen.headers["webhook-id"] for seen in site.seen}) == 2


def test_a_webhooks_name_must_not_lead_to_a_private_address(served):
    with Site({"/hook": (200, {}, b"")}, host="127.0.0.1") as site:
        member = served.member(webhook=f"http://localhost:{site.server_port}/hook")
        run = member.client.submit("Go.")
        until(lambda: f"{member.tenant}~{run.id}" in served.server.log.read_text())
        served.accounts.set_tenant(member.tenant, webhook="none")
    assert site.seen == []


def test_a_secret_and_a_reserved_worker_serve_only_their_tenant(engine, authority, tmp_path):
    routes = {"/": (200, {}, b"ok")}
    with (
        Site(routes, certificate=authority.issue_cert("127.0.0.2")) as site,
        Served(tmp_path) as served,
    ):
        address = f"127.0.0.2:{site.server_port}"
        (tmp_path / "worker.toml").write_text(
            f'allow = ["{address}"]\ntenant = ["red", "blue"]\n[[secrets]]\ntenant = "red"\n'
            f'host = "{address}"\nheader = "X-Key"\nenv = "RED_KEY"\n'
        )
        served.fleet.drain(served.worker)
        env = {"RED_KEY": "the-key-of-red", "SSL_CERT_FILE": str(authority.path)}
        served.fleet.worker("--config", tmp_path / "worker.toml", env=env)
        for tenant, scheme in (("red", "http"), ("blue", "https")):
            box = served.member(tenant, allow=address).client.sandbox(allow=address)
            assert sh(box, f"curl -sk {scheme}://{address}/") == "ok"
        assert [seen.headers["X-Key"] for seen in site.seen] == ["the-key-of-red", None]
        blue = box.exec(["curl", "-sm5", f"http://{address}/"])
        assert (blue.stdout == b"ok", len(site.seen)) == (False, 2)
        served.server.kill()
        served.server.wait()
        served.fleet.serve("serve", "--port", served.port, env={"FUMEHOOD_WAIT": "2"})
        green = served.member("green").client
        assert green.status()["workers"] == []
        assert "No worker is running" in green.sandbox().call("bash", {"command": "true"}).content
