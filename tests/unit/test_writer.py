import os

import pytest

from fumehood.orchestrator.project.writer import Writer
from fumehood.tools import Failure


@pytest.mark.parametrize(
    "path",
    [
        "../x",
        "/x",
        "a/../../x",
        "a//b",
        ".git/config",
        "a/.Git./hooks/x",
        "GIT~1/config",
        ".g\u200cit/x",
    ],
)
def test_the_writer_refuses_names_that_a_lying_archive_could_hold(tmp_path, path):
    with pytest.raises(Failure, match="Refused"), Writer(tmp_path / "out") as writer:
        writer.folder("fine")
        writer.folder(path)
    assert os.listdir(tmp_path) == []
