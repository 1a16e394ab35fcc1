"""What `cp` and `--out` replace in a folder can be brought back."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fumehood.orchestrator import Failure, InvalidInput
from fumehood.orchestrator.project.write_back import undo_records
from tests.support.fleet import until
from tests.support.helpers import host, sh


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    host("mkdir out; cd out; echo mine >notes; chmod 600 notes; echo same >same", tmp_path)
    return tmp_path / "out"


def test_out_names_what_it_replaces_and_cp_brings_it_back(cli, folder):
    host("ln -s same was-link; echo mine >was-file", folder)
    work = "echo theirs | tee notes was-link >new; echo same >same; ln -s same was-file"
    told = cli("exec", "--out", folder, "--", "sh", "-c", work).stderr
    assert f"replaced notes, was-file, was-link; `fumehood cp --undo {folder}`" in told
    assert (folder / "notes").read_text() == "theirs\n"
    assert cli("cp", "--undo", cwd=folder).stdout.endswith(f"took back the copy to {folder}\n")
    shown = host("cat notes was-file new; readlink was-link; stat -c %a notes", folder)
    assert shown == "mine\nmine\ntheirs\nsame\n600\n"


def test_an_export_that_replaces_nothing_keeps_nothing(client, folder):
    with client.sandbox() as box:
        sh(box, "echo same >same; touch new")
        box.export(folder)
    with pytest.raises(InvalidInput, match="has kept no file that a copy to"):
        client.undo_export(folder)


def test_a_later_edit_stops_the_undo_and_an_apply_is_undone_apart(client, folder):
    with client.sandbox() as box:
        box.copy_in(folder)
        sh(box, "echo applied >same")
        with box.changes() as changes:
            changes.apply()
        sh(box, "echo theirs >notes")
        box.export(folder / "notes", "notes")
    assert [file["path"] for file in client.undo_apply(folder).files] == ["same"]
    (folder / "notes").write_text("edited\n")
    with pytest.raises(Failure, match="you have changed it since"):
        client.undo_export(folder)
    client.undo_export(folder / "notes", accept=["notes"])
    assert (folder / "notes").read_text() == "mine\n"


def test_an_edit_made_while_an_export_waits_for_another_is_kept_too(client, folder):
    with client.sandbox() as box, ThreadPoolExecutor() as pool:
        sh(box, "echo same >same")
        with undo_records.locked():
            export = pool.submit(box.export, folder)
            until(lambda: list(folder.glob(".fumehood-*/*")))
            time.sleep(0.3)
            (folder / "same").write_text("late\n")
        export.result()
    client.undo_export(folder)
    assert (folder / "same").read_text() == "late\n"


def test_earlier_exports_are_kept_within_a_bound(client, folder, monkeypatch):
    monkeypatch.setattr(undo_records, "_MAX_EXPORTS_BYTES", 250_000)
    with client.sandbox() as box:
        for letter in b"abcd":
            box.write_bytes("notes", bytes([letter]) * 100_000)
            box.export(folder)
    for letter in "cb":
        client.undo_export(folder)
        assert (folder / "notes").read_text() == letter * 100_000
    with pytest.raises(InvalidInput):
        client.undo_export(folder)


def test_large_exports_leave_other_folders_and_small_copies_their_undo(client, folder, monkeypatch):
    monkeypatch.setattr(undo_records, "_MAX_EXPORTS_BYTES", 50_000)
    (other := folder.with_name("other")).mkdir()
    (other / "model").write_bytes(b"0" * 100_000)
    with client.sandbox() as box:
        box.write_bytes("notes", b"theirs")
        box.export(folder / "notes", "notes")
        for letter, target in zip(b"abcd", (other, folder, folder, folder), strict=True):
            box.write_bytes("model", bytes([letter]) * 100_000)
            box.export(target / "model", "model")
    client.undo_export(other)
    client.undo_export(folder / "notes")
    assert (other / "model").read_bytes() == b"0" * 100_000
    assert (folder / "notes").read_text() == "mine\n"
    assert (folder / "model").read_bytes() == b"d" * 100_000


def test_a_record_that_cannot_be_written_takes_no_room(client, folder, monkeypatch):
    def fill_the_disk(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(undo_records, "flush_to_disk", fill_the_disk)
    with client.sandbox() as box, pytest.raises(Failure, match="No space left"):
        box.write_bytes("notes", b"theirs")
        box.export(folder)
    assert (folder / "notes").read_text() == "mine\n"
    assert host("ls -A $FUMEHOOD_HOME/exports", folder) == ""
