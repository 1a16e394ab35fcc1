"""A large first input, which goes into its container while it is stored."""

import json
import os
import random

import pytest

from fumehood.orchestrator import Client, Failure, InvalidInput
from fumehood.orchestrator.api import send_upload
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FILE
from tests.support.fake_api import DONE, bash, results
from tests.support.fleet import until
from tests.support.helpers import host, sh, tree
from tests.support.trees import snapshot


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "big").write_bytes(os.urandom(12_000_000))
    host(
        "mkdir -p a/b empty; for n in $(seq 300); do seq $n >a/b/$n; done; : >nothing\n"
        "cp big a/twin; ln -s a/b/7 link; printf 'echo ran' >run; chmod +x run\n"
        "truncate -s 3M holes; echo end >>holes; echo KEY=1 >.env\n"
        "git init -q; git add a/b run .env; git commit -qm first; echo KEY=2 >.env",
        folder,
    )
    return folder


def answered(worker):
    lines = map(json.loads, worker.log.read_text().splitlines())
    return [(line["tool"], line["code"]) for line in lines if line["event"] == "call"]


@pytest.mark.parametrize("policy", [{}, {"workdir": "/app/src"}])
def test_it_is_the_same_as_one_that_was_stored_first(fleet, project, policy, tmp_path):
    worker = fleet.worker()
    for name in ("new", "stored"):
        sh(box := fleet.client.sandbox(name, **policy), "true")
        box.copy_in(project)
        assert [point.label for point in box.checkpoints()] == ["copy_in"]
        assert fleet.cli("diff", name).stdout == ""
        listing = "find . -printf '%p %y %m %T@ %l\\n' | sort; find . -type f | sort | xargs md5sum"
        seen = box.exec(["sh", "-c", listing]).stdout
        assert sh(box, "./run; cat .env; wc -l <link") == "ran\nKEY=1\n7\n"
        box.park()
        assert box.exec(["sh", "-c", listing]).stdout == seen
        box.export(tmp_path / name)
        assert tree(tmp_path / name) == tree(project) | {".env": (b"KEY=1\n", False)}
    assert [row for row in answered(worker) if row[0] in ("fill", "store_input")] == [
        ("fill", "ok")
    ] * 2


def test_later_changes_are_found_and_cost_what_they_changed(fleet, project):
    fleet.worker()
    box = fleet.client.sandbox("x", inputs=[project])
    sh(box, "echo more >>a/b/1; mv big moved; rm a/b/2")
    assert box.checkpoints()[-1].size < 64 * 1024
    seen = snapshot(box)
    box.park()
    assert snapshot(box) == seen
    with box.changes() as changes:
        changes.apply()
    assert host("cat a/b/1; ls moved a/b/2 big 2>/dev/null || :", project) == "1\nmore\nmoved\n"


def test_an_edit_right_after_it_stays(shared_fleet, project):
    def edit(line):
        if line.startswith("copied in"):
            sh(box, "echo edit >nothing; rm run")

    sh(box := shared_fleet.client.sandbox("x"), "true")
    with Client(shared_fleet.url, report=edit) as other:
        other.sandbox("x").copy_in(project)
    assert sh(box, "cat nothing; test ! -e run") == "edit\n"


@pytest.mark.parametrize(
    ("policy", "own"), [({"workdir": "/usr/share/base-files"}, {"motd"}), ({"root": True}, set())]
)
def test_it_is_one_checkpoint_with_the_images_files(fleet, project, policy, own):
    fleet.worker("--root")
    box = fleet.client.sandbox("x", inputs=[project], **policy)
    assert [point.label for point in box.checkpoints()] == ["copy_in"]
    box.park()
    assert {"big", *own} <= set(sh(box, "ls").split())


def test_none_of_several_goes_in_if_one_cannot_be_read(shared_fleet, project, tmp_path):
    (second := tmp_path / "second").touch()
    with Client(shared_fleet.url, report=lambda _: second.unlink(missing_ok=True)) as client:
        with pytest.raises(InvalidInput, match="second"):
            client.sandbox("x", inputs=[project, second])
        assert client.sandbox("x").checkpoints() == []


def test_many_sandboxes_get_the_same_one_at_once(fleet, project, background):
    fleet.worker()
    made = [background(fleet.client.sandbox, f"x{n}", inputs=[project]) for n in range(3)]
    for box in (future.result() for future in made):
        assert box.read_bytes("big") == (project / "big").read_bytes()
        assert len(box.checkpoints()) == 1
    assert sum(fleet.objects().values()) < 13_000_000


def fill(fleet, data, halfway):
    def records():
        yield filestream.meta(FILE, 0o644, 0, len(data)), b"/workspace/f", b""
        for offset in range(0, len(data), BLOCK_SIZE):
            if offset > 0.8 * len(data) and halfway:
                halfway.pop()()
            yield filestream.block_meta(offset), b"", data[offset : offset + BLOCK_SIZE]

    source = {"folder": "/project", "is_whole": True, "prefix": "", "rules": {}}
    sh(fleet.client.sandbox("x"), "true")  # so that no slow start makes it give up
    assert fleet.backend.transfers.fill(
        "x", source, lambda stream: send_upload.send(stream, records())
    )


@pytest.mark.parametrize("fault", ["connections", "redis", "worker"])
def test_one_that_is_cut_halfway_arrives_whole(fleet, fault):
    workers, box = [fleet.worker(), fleet.worker()], fleet.client.sandbox("x")
    cuts = {
        "connections": fleet.drop_connections,
        "redis": fleet.restart_redis,
        "worker": lambda: fleet.holder_of("x", workers).kill(),
    }
    fill(fleet, data := random.Random(1).randbytes(60 << 20), halfway := [cuts[fault]])
    assert (box.read_bytes("f") == data, halfway) == (True, [])
    box.park()
    assert box.read_bytes("f") == data


def test_half_of_one_is_never_left_behind(fleet):
    def fail():
        assert fleet.objects()
        raise OSError("the disk failed")

    fleet.worker()
    box = fleet.client.sandbox("x")
    with pytest.raises(OSError, match="the disk failed"):
        fill(fleet, os.urandom(80 << 20), [fail])
    assert (sh(box, "ls -A | wc -l"), box.checkpoints()) == ("0\n", [])
    box.remove()
    until(lambda: not fleet.objects())


def test_a_store_that_fails_leaves_the_sandbox_empty(fleet, project):
    fleet.worker()
    sh(fleet.client.sandbox("other"), "echo >f")
    box = fleet.client.sandbox("x")
    (folder := fleet.store / fleet.stack).rename(away := fleet.folder / "away")
    folder.touch()
    with pytest.raises(Failure, match="checkpoint store"):
        box.copy_in(project)
    folder.unlink()
    away.rename(folder)
    assert sh(box, "ls -A | wc -l") == "0\n"


def test_a_run_starts_from_it_and_does_not_see_the_checks_files(
    shared_fleet, project, model, tmp_path
):
    api = model([[bash("ls")], DONE, [bash("ls")], DONE])
    (tmp_path / "hidden").write_bytes(bytes(9 << 20))
    for inputs in ([project], []):
        run = shared_fleet.client.start(
            "Look.", inputs=inputs, check="ls hidden", check_in=tmp_path / "hidden"
        )
        assert run.wait().status == "done"
    first, second = (results(api.requests[n])[0]["content"] for n in (1, 3))
    assert "holes" in first and "hidden" not in first + second


def test_a_run_is_begun_with_no_free_slot_and_fails_late_with_no_image(
    fleet, project, model, background
):
    fleet.worker("--capacity", "1")
    model([DONE])
    busy = fleet.client.sandbox()
    sleeping = background(busy.call, "bash", {"command": "sleep 100"}, 100)
    fleet.await_call()
    run = fleet.client.start("Look.", inputs=[project])
    assert not sleeping.done()
    busy.remove()
    assert run.wait().status == "done"
    outcome = fleet.client.start("Look.", inputs=[project], image="127.0.0.1:1/absent").wait()
    assert outcome.exit_code == 125 and "127.0.0.1:1/absent" in outcome.reason
