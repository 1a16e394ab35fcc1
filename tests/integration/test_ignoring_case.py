"""The tests of a project again, on a file system that ignores case, as a Mac's does. It needs root."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from fumehood.orchestrator import Failure
from tests.integration.test_project import *  # noqa: F403
from tests.support.helpers import host, sh

# Unlike a Mac, this file system lists every name in lower case. So .git/HEAD would go in as
# .git/head, and the one test that reads the history inside cannot pass here.
del test_secrets_ignored_files_and_links_out_stay_out_and_are_named  # noqa: F821


@pytest.fixture
def odd_byte():
    """As on a Mac, names must be UTF-8 here."""
    return "é"


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ntfs")
    host(
        """truncate -s 1G disk; mkntfs -qFQ disk; mkdir mount
        lowntfs-3g -o ignore_case,permissions disk mount""",
        folder,
    )
    yield folder / "mount"
    subprocess.run(["umount", "--lazy", folder / "mount"], check=True)


@pytest.fixture
def tmp_path(volume):
    folder = Path(tempfile.mkdtemp(dir=volume))
    assert folder.with_name(folder.name.upper()).exists()
    return folder


@pytest.mark.parametrize("rename", ["mv button.js Button.js", "mv src Src"])
def test_a_rename_that_changes_only_case_loses_nothing(box, tmp_path, rename):
    host("echo top >button.js; mkdir src; echo inner >src/f", tmp_path)
    box.copy_in(tmp_path)
    sh(box, rename)
    with box.changes() as changes:
        changes.apply()
    assert host("cat Button.js Src/f; ls -A | wc -l", tmp_path) == "top\ninner\n2\n"


def test_two_new_names_that_differ_only_by_case_are_refused(box, tmp_path):
    host("mkdir in out; echo 1 >in/f", tmp_path)
    box.copy_in(tmp_path / "in")
    sh(box, "echo lower >readme; echo upper >README")
    with box.changes() as changes, pytest.raises(Failure, match="case"):
        changes.apply()
    with pytest.raises(Failure, match="case"):
        box.export(tmp_path / "out")
    assert (os.listdir(tmp_path / "in"), os.listdir(tmp_path / "out")) == (["f"], [])
