import base64
import json

import pytest

from tests.support.helpers import PNG, derived, sh


def test_read_numbers_lines_and_takes_ranges(box):
    box.write_bytes("f", b"\xef\xbb\xbfone\r\ntwo\r\n\x1b[1mthree")
    assert (
        box.call("read", {"file_path": "f"}).content
        == "     1\tone\n     2\ttwo\n     3\t\\x1b[1mthree"
    )
    assert box.call("read", {"file_path": "f", "view_range": [2, 2]}).content == "     2\ttwo"
    assert "3 lines" in box.call("read", {"file_path": "f", "view_range": [9, -1]}).error.message


def test_read_of_a_large_file_says_where_to_go_on(box):
    sh(box, "seq 100000 >many; head -c 90M /dev/zero | tr '\\0' x >wide")
    content = box.call("read", {"file_path": "many"}).content
    last = int(content.split("\n")[-2].split()[0])
    assert len(content) <= 30_000
    assert f"view_range [{last + 1}, 0]" in content
    assert "line cut" in box.call("read", {"file_path": "wide"}).content


def test_read_gives_an_image_by_its_content(box):
    box.write_bytes("misnamed.jpg", PNG)
    source = box.call("read", {"file_path": "misnamed.jpg"}).content[1]["source"]
    assert (source["media_type"], base64.b64decode(source["data"])) == ("image/png", PNG)
    for broken, hint in ((PNG[:40], "ends early"), (PNG[:18] + b"\x23" + PNG[19:], "8,000 pixels")):
        box.write_bytes("bad.png", broken)
        assert hint in box.call("read", {"file_path": "bad.png"}).error.message
    box.write_bytes("huge.png", PNG + bytes(4 << 20))
    assert "limit for an image" in box.call("read", {"file_path": "huge.png"}).error.message


@pytest.mark.parametrize("path", ["pipe", "/dev/urandom", "/tmp", "absent", "/bin/bash", "loop"])
def test_read_refuses_with_the_path(shared_box, path):
    sh(shared_box, "mkfifo pipe; ln -sfn loop loop")
    error = shared_box.call("read", {"file_path": path}, 5).error
    assert error.code == "tool_failed"
    assert path in error.message


def test_write_makes_folders_and_keeps_links_and_modes(box):
    sh(
        box,
        "mkdir d; cd d; echo a long old text >real; chmod 750 real; ln -s real soft; ln real hard",
    )
    assert box.call("write", {"file_path": "soft", "content": "new"}).success
    assert box.call("write", {"file_path": "~/a/b/c", "content": "é" * 200_000}).success
    assert sh(box, "cat hard; stat -c ' %a' real; wc -c <~/a/b/c") == "new 750\n400000\n"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"\xff\r\n\tx = 1\r\n", "1", "2", b"\xff\r\n\tx = 2\r\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "a\nz\nb", b"a\r\nz\r\nb\r\nc\r\n"),
        (b"a\nb\r\n", "a\n", "z\n", b"z\nb\r\n"),
        (b"\xef\xbb\xbfx", "x", r"\1$&", b"\xef\xbb\xbf\\1$&"),
    ],
)
def test_edit_changes_only_what_it_matched(shared_box, before, old, new, after):
    shared_box.write_bytes("e", before)
    assert shared_box.call("edit", {"file_path": "e", "old_string": old, "new_string": new}).success
    assert shared_box.read_bytes("e") == after


def test_edit_needs_exactly_one_match(box):
    box.write_bytes("e", b"aaa b b")
    for old in ("b", "aa", "missing"):
        assert box.call("edit", {"file_path": "e", "old_string": old, "new_string": "x"}).is_error
    box.call("edit", {"file_path": "e", "old_string": "b", "new_string": "x", "replace_all": True})
    assert box.read_bytes("e") == b"aaa x x"


def test_glob_and_grep(box):
    sh(
        box,
        "git init -q; mkdir -p s/t; echo needle | tee a.c s/t/b.h .hidden skip.log; echo '*.log' >.gitignore; ln -s . s/loop; touch -d 2001-01-01 a.c",
    )
    assert box.call("glob", {"pattern": "**/*.{c,h}"}).content == "s/t/b.h\na.c"
    assert box.call("glob", {"pattern": "/workspace/*.c"}).content == "/workspace/a.c"
    found = box.call("grep", {"pattern": "ne+dle"}).content.split("\n")
    assert sorted(found) == [".hidden:1:needle", "a.c:1:needle", "s/t/b.h:1:needle"]
    assert box.call("grep", {"pattern": "--files"}).content == "No matches."
    assert box.call("grep", {"pattern": "("}).error.code == "tool_failed"


@pytest.mark.parametrize(
    ("tool", "arguments", "code", "hint"),
    [
        ("edit", {"file_path": "f"}, "invalid_input", "old_string"),
        ("bash", {}, "invalid_input", "command"),
        ("bash", {"cmd": "ls"}, "invalid_input", "command"),
        ("bash", "ls", "invalid_input", "object"),
        ("bash", {"command": "a\0b"}, "invalid_input", "NUL"),
        ("bash", {"command": "\ud800"}, "invalid_input", "surrogate"),
        ("bash", {"command": "ls", "timeout_ms": -1}, "invalid_input", "minimum"),
        ("bash", {"command": b"ls"}, "invalid_input", "JSON"),
        ("bash", {"command": "x" * 1_000_001}, "invalid_input", "too long"),
        ("read", {"file_path": "f", "view_range": [1]}, "invalid_input", "view_range"),
        ("python", {}, "unknown_tool", "bash, read"),
        ("web_fetch", {"url": "http://example.com"}, "unknown_tool", "--web"),
    ],
    ids=range(12),
)
def test_a_wrong_call_says_what_would_work(shared_box, tool, arguments, code, hint):
    result = shared_box.call(tool, arguments)
    assert (result.is_error, result.success, result.error.code) == (True, False, code)
    assert hint in result.content
    assert len(result.content) < 1000


def test_a_file_in_another_encoding_is_never_given_a_second(box):
    box.write_bytes("s", old := "// 表示 TODO\n".encode("shift_jis"))
    shown = box.call("read", {"file_path": "s"}).text
    assert "not UTF-8" in shown
    for tool, arguments in (
        ("edit", {"old_string": "TODO", "new_string": "保存"}),
        ("edit", {"old_string": "\\", "new_string": "/"}),  # the second byte of 表
        ("write", {"content": shown}),
    ):
        assert "not UTF-8" in box.call(tool, {"file_path": "s", **arguments}).error.message
    assert box.call("edit", {"file_path": "s", "old_string": "TODO", "new_string": "DONE"}).success
    assert box.read_bytes("s") == old.replace(b"TODO", b"DONE")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_and_line_endings_are_hidden_and_kept(shared_box, encoding):
    box, path = shared_box, {"file_path": "marked"}
    box.write_bytes("marked", "\ufeffé\r\ntwo\r\n".encode(encoding))
    assert box.call("read", path).text == "     1\té\n     2\ttwo"
    box.call("write", path | {"content": "é\n2\n"}).checked()
    box.call("edit", path | {"old_string": "2", "new_string": "2\nü"}).checked()
    assert box.read_bytes("marked") == "\ufeffé\r\n2\r\nü\r\n".encode(encoding)


def test_edit_matches_what_read_showed_whatever_the_line_endings(box):
    for before, old, new, after in (
        (b"one\ntwo\r\nthree", "one\ntwo\nthree", "1\n2\n3", b"1\n2\r\n3"),
        (b"a\nb\n-\r\na\r\nb\r\n", "a\nb", "a\nz\nb", b"a\nz\nb\n-\r\na\r\nz\r\nb\r\n"),
        (b"a\r\nb", "\nb", "\nc", b"a\r\nc"),
    ):
        box.write_bytes("e", before)
        edit = {
            "file_path": "e",
            "old_string": old,
            "new_string": new,
            "replace_all": b"-" in before,
        }
        box.call("edit", edit).checked()
        assert box.read_bytes("e") == after


def test_a_name_that_only_looks_the_same_is_suggested(box):
    box.write_bytes(real := "cafe\u0301/Shot 9\u202fAM.txt", b"x")
    assert real in box.call("read", {"file_path": "caf\xe9/Shot 9 AM.txt"}).error.message
    assert "Did you mean" not in box.call("read", {"file_path": "other"}).error.message


@pytest.mark.parametrize("hide_rg", [False, True])
def test_searches_show_what_was_looked_for(client, engine, hide_rg):
    image = derived(engine, "fumehood-test:no-rg", "RUN rm /usr/bin/rg") if hide_rg else None
    with client.sandbox(image=image) as box:
        sh(
            box,
            "mkdir -p .venv 'app/[id]' app/i; set -f; touch -d 2001-01-01 main.py; touch .venv/{1..600}.py app/{i,[id]}/page.tsx\n"
            "printf 'é%.0s' {1..24000} >long; echo ' needle end' >>long; echo .venv >.gitignore",
        )
        assert box.call("glob", {"pattern": "**/*.py"}).text.startswith("main.py\n.venv/")
        assert "app/[id]/page.tsx" in box.call("glob", {"pattern": "app/[id]/*.tsx"}).text
        assert box.call("glob", {"pattern": r"app/\[id\]/*.tsx"}).text == "app/[id]/page.tsx"
        found = box.call("grep", {"pattern": "ne+dle"}).text
        assert found.startswith("long:1:[23,501 characters left out] é") and found.endswith(
            "needle end"
        )


def test_read_of_a_notebook_gives_cells_and_pictures(box):
    picture = {"output_type": "display_data", "data": {"image/png": base64.b64encode(PNG).decode()}}
    printed = {"output_type": "stream", "text": ["one\n", "two\n"]}
    cells = [
        {"cell_type": "markdown", "source": ["# Title"]},
        {"cell_type": "code", "source": "plot()", "outputs": [printed, picture]},
    ]
    box.write_bytes("n.IPYNB", b"\xef\xbb\xbf" + json.dumps({"cells": cells}).encode())
    words, image = box.call("read", {"file_path": "n.IPYNB"}).content
    assert (
        "# Title\n" in words["text"] and "plot()\n--- output\none\ntwo\n[picture" in words["text"]
    )
    assert base64.b64decode(image["source"]["data"]) == PNG
    assert "plot" not in box.call("read", {"file_path": "n.IPYNB", "view_range": [1, 1]}).content
    box.write_bytes("broken.ipynb", b'{"cells": <<<<<<<')
    assert "<<<" in box.call("read", {"file_path": "broken.ipynb"}).content
