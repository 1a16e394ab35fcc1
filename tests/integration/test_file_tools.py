import base64

import pytest

from tests.support.helpers import PNG, sh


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
