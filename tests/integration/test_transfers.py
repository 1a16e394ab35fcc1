"""Bulk bytes: they stream past Redis's log, and readers of the store need no container."""

import hashlib
import io
import os
import subprocess

import pytest

from fumehood.orchestrator import Failure
from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import derived, host, sh, tree

MARK = b"not-for-the-log"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "big").write_bytes(MARK + os.urandom(20_000_000))
    (folder / "small.txt").write_bytes(MARK + b"\n")
    return folder


def received(fleet):
    return fleet.redis.info()["total_net_input_bytes"]


def test_no_file_enters_the_log_of_redis_and_none_is_sent_twice(fleet, project, tmp_path):
    fleet.worker()
    box, data = fleet.client.sandbox("x"), (project / "big").read_bytes()
    box.copy_in(project)
    before = received(fleet)
    with fleet.client.sandbox() as other:
        other.copy_in(project)
        assert sh(other, "wc -c <big") == f"{len(data)}\n"
    assert received(fleet) - before < 200_000

    box.write_bytes("copy", data)
    assert box.read_bytes("copy") == box.exec(["cat"], data).stdout == data
    sh(box, "rm copy; echo more >>small.txt")
    box.export(tmp_path / "out")
    assert tree(tmp_path / "out")["big"][0] == data
    assert MARK.decode() in fleet.cli("diff", "x").stdout
    log = b"".join(path.read_bytes() for path in fleet.folder.glob("appendonlydir/*"))
    assert b"fumehood:box:x" in log
    assert MARK not in log and len(log) < 500_000


def test_the_store_is_read_with_no_image_and_no_free_slot(fleet, engine, project, tmp_path):
    fleet.worker("--capacity", "1")
    box = fleet.client.sandbox(
        "x", image=(image := derived(engine, "fumehood-test:gone", "ENV A=1"))
    )
    box.copy_in(project)
    sh(box, "echo new >small.txt; mkdir locked; echo secret >locked/f; chmod 0 locked/f locked")
    box.park()
    until(lambda: not fleet.containers())
    engine.images.remove(image)
    sh(fleet.client.sandbox("busy"), "sleep 99 &")
    containers = fleet.containers()
    patch = fleet.cli("diff", "x").stdout
    assert "+new\n" in patch and "+secret\n" in patch
    fleet.cli("cp", "x:locked", tmp_path / "out")
    fleet.cli("apply", "x")
    assert (tmp_path / "out/f").read_text() == (project / "locked/f").read_text() == "secret\n"
    assert fleet.containers() == containers


def test_what_no_checkpoint_holds_is_copied_from_a_container(box, tmp_path):
    sh(box, "mkdir real; echo 1 >real/f; ln -s real link")
    box.export(tmp_path, "link/f")
    box.export(tmp_path, "/etc/passwd")
    assert (tmp_path / "f").read_text() == "1\n"
    assert (tmp_path / "passwd").read_text().startswith("root:")
    for missing in ("nothing", "/etc/nothing"):
        with pytest.raises(Failure, match="No such file"):
            box.export(tmp_path, missing)
    assert sorted(os.listdir(tmp_path)) == ["f", "passwd"]


def test_new_folders_are_ignored_by_the_rules_for_folders(box, project):
    host("printf 'out/\\nlogs/*\\n!logs/keep\\n' >.gitignore; echo 1 >was-file", project)
    box.copy_in(project)
    sh(
        box,
        """mkdir -p out/a logs new/out new/env env; touch out/a/f logs/{x,keep} new/{f,out/f} {new/,}env/{f,pyvenv.cfg}
        rm was-file; mkdir was-file; touch was-file/f; echo f >was-file/.gitignore""",
    )
    with box.changes() as changes:
        assert {file["path"]: file["status"] for file in changes.summary()} == {
            "logs/keep": "added",
            "new/f": "added",
            "was-file": "deleted",
            "was-file/.gitignore": "added",
        }


def test_stdin_is_read_only_as_far_as_the_program_wants(cli):
    script = f"yes | {FUMEHOOD} exec -- head -1; echo ${{PIPESTATUS[1]}}"
    assert (
        subprocess.run(["bash", "-c", script], capture_output=True, timeout=60).stdout == b"y\n0\n"
    )
    never_ends = subprocess.Popen([FUMEHOOD, "exec", "true"], stdin=subprocess.PIPE)
    assert never_ends.wait(60) == 0
    never_ends.stdin.close()


def test_the_command_line_passes_on_more_than_exec_can_capture(cli):
    script = f"head -c 300M /dev/zero | {FUMEHOOD} exec cat | wc -c"
    assert int(subprocess.check_output(["bash", "-c", script], timeout=120)) == 300 << 20


def test_a_file_that_cannot_fit_is_refused_before_it_is_sent(shared_fleet, tmp_path):
    sh(shared_fleet.client.sandbox("x"), "echo 1 >huge")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(3 << 30)
    before = received(shared_fleet)
    assert "No space left" in shared_fleet.cli("cp", tmp_path / "huge", "x:", code=1).stderr
    assert received(shared_fleet) - before < 20_000_000
    assert shared_fleet.client.sandbox("x").read_bytes("huge") == b"1\n"


class Pipe(io.BytesIO):
    """Calls `halfway` once, when so much has been read."""

    def __init__(self, data, halfway, is_seekable):
        super().__init__(data)
        self._at, self._halfway, self._is_seekable = len(data) // 2, halfway, is_seekable

    def seekable(self):
        return self._is_seekable

    def read(self, size=-1):
        if self._halfway and self.tell() > self._at:
            halfway, self._halfway = self._halfway, None
            halfway()
        return super().read(size)

    read1 = read


@pytest.mark.parametrize("fault", ["connections", "redis", "worker"])
def test_a_transfer_that_is_cut_halfway_arrives_whole(fleet, fault):
    workers, box, data = (
        [fleet.worker(), fleet.worker()],
        fleet.client.sandbox("x"),
        os.urandom(30 << 20),
    )

    def cut():
        if fault == "worker":
            fleet.holder_of("x", workers).kill()
            workers.append(fleet.worker())
        elif fault == "redis":
            fleet.restart_redis()
        else:
            fleet.drop_connections()

    box.write_bytes("f", Pipe(data, cut, is_seekable=True))
    done = box.exec(["sh", "-c", "cmp - f && md5sum <f"], Pipe(data, cut, is_seekable=False))
    assert done.stdout.split()[0].decode() == hashlib.md5(data).hexdigest()
    cuts = [cut]
    done = box.exec(["cat", "f"], on_output=lambda _, at, __: at > 9e6 and cuts and cuts.pop()())
    assert (done.stdout == data, cuts) == (True, [])


def test_half_an_input_is_never_taken_for_the_whole(box):
    def fail():
        raise OSError("the disk failed")

    sh(box, "echo old >f")
    data = bytes(20 << 20)
    with pytest.raises(OSError, match="the disk failed"):
        box.exec(["sh", "-c", "cat >f"], Pipe(data, fail, is_seekable=False))
    assert box.read_bytes("f") == b"old\n"
    with pytest.raises(OSError, match="the disk failed"):
        box.write_bytes("f", Pipe(data, fail, is_seekable=True))
    assert box.read_bytes("f") == b"old\n"


def test_an_input_that_does_not_fit_beside_the_files_changes_nothing(client, project):
    with client.sandbox(disk="32m") as box:
        sh(box, "head -c 20M /dev/zero >mine")
        with pytest.raises(Failure, match="does not fit, with disk 32m"):
            box.copy_in(project)
        assert sh(box, "ls") == "mine\n"


def test_a_hole_is_a_change_and_an_endless_one_is_left_out(box, project):
    (project / "empty").touch()
    box.copy_in(project)
    sh(box, "truncate -s 1M empty; truncate -s 100G image")
    with box.changes() as changes:
        assert changes.summary() == [{"path": "empty", "status": "changed"}]
        assert changes.left_out[0].endswith("image")
    with pytest.raises(Failure, match="with image, the files are larger"):
        box.export(project / "out")


def test_what_both_sides_deleted_is_no_change_after_a_second_input(box, project):
    box.copy_in(project)
    sh(box, "rm small.txt big")
    (project / "small.txt").unlink()
    box.copy_in(project)
    with box.changes() as changes:
        assert changes.summary() == [{"path": "big", "status": "deleted"}]
