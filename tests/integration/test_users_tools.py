import json
import os
import time

import pytest

from fumehood.orchestrator import InvalidInput
from tests.support.fake_api import DONE, results, use
from tests.support.helpers import sh

SOURCE = '''
import dataclasses, datetime, enum, os, time
from typing import Optional
from fumehood.tools import ToolError, TransientError, tool

class Colour(enum.Enum):
    RED = "red"

@dataclasses.dataclass
class Point:
    x: int
    y: int = 0

@tool
def typed(colour: Colour, points: list[Point], day: Optional[datetime.date] = None) -> Point:
    """Add points."""
    print("noise on stdout")
    return Point(sum(p.x for p in points), len(colour.name))

@tool(input_schema={"type": "object", "properties": {"n": {"const": 1}}}, description="Raw.")
async def raw(**given):
    return given

@tool(timeout=2)
def fail(how: str) -> int:
    """Fail in some way."""
    if how == "raise":
        return 1 // 0
    if how == "refuse":
        raise ToolError("not today")
    if how == "crash":
        os.abort()
    if how == "exit":
        raise SystemExit(0)
    if how == "hang":
        time.sleep(60)
    return {"shape": "one", "nan": float("nan"), "object": object()}[how]

@tool
def rows(count: int) -> dict:
    """Return much, and mention an error."""
    return {"error": "only a word", "rows": [{"n": n, "text": "é" * 50} for n in range(count)]}

def attempt(name):
    with open(name, "a") as file:
        file.write("x")
    if os.path.getsize(name) < 3:
        raise TransientError("busy")
    return os.path.getsize(name)

@tool(repeatable=True)
def flaky():
    """Work at the third try."""
    return attempt("flaky")

@tool
def risky():
    """Not safe to repeat."""
    return attempt("risky")

@tool(stateless=True)
def nap() -> list[float]:
    """Sleep."""
    began = time.time()
    time.sleep(1)
    return [began, time.time()]
'''


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "my_tools.py"
    path.write_bytes(b"\xef\xbb\xbf" + SOURCE.replace("\n", "\r\n").encode())
    return path


@pytest.fixture(scope="module")
def box(client, path):
    with client.sandbox(tools=path) as box:
        yield box


def test_arguments_arrive_as_their_types_and_the_model_gets_an_envelope(box):
    result = box.call("typed", {"colour": "red", "points": [{"x": 1}, {"x": 2.0}]})
    assert json.loads(result.content) == {"success": True, "data": {"x": 3, "y": 3}, "error": None}
    assert box.call("typed", {"colour": "blue", "points": []}).error.code == "invalid_input"


def test_what_only_the_type_can_rule_out_is_invalid_input(box):
    result = box.call("typed", {"colour": "red", "points": [], "day": "2026-02-30"})
    assert (result.error.code, "day" in result.error.message) == ("invalid_input", True)


def test_a_raw_schema_is_enforced(box):
    assert box.call("raw", {"n": 1}).data == {"n": 1}
    assert box.call("raw", {"n": 2}).error.code == "invalid_input"


@pytest.mark.parametrize(
    ("how", "code", "hint"),
    [
        ("raise", "tool_failed", "return 1 // 0"),
        ("refuse", "tool_failed", "not today"),
        ("crash", "tool_failed", "status 134"),
        ("exit", "tool_failed", "no answer"),
        ("hang", "timeout", "2 s"),
        ("shape", "tool_failed", "return shape"),
        ("nan", "tool_failed", "JSON"),
        ("object", "tool_failed", "JSON"),
    ],
)
def test_every_kind_of_failure_is_an_error_result(box, how, code, hint):
    result = box.call("fail", {"how": how})
    envelope = json.loads(result.content)
    assert (result.is_error, envelope["success"], envelope["error"]["code"]) == (True, False, code)
    assert hint in envelope["error"]["message"]


def test_a_long_result_stays_valid_json_and_says_what_was_cut(box):
    result = box.call("rows", {"count": 5000})
    envelope = json.loads(result.content)
    assert (result.success, len(result.data["rows"])) == (True, 5000)
    assert len(result.content) <= 30_000
    assert envelope["data"]["rows"][-1].endswith("more items")
    assert "truncated" in envelope


def test_only_a_repeatable_tool_is_tried_again(box):
    assert box.call("flaky", {}).data == 3
    assert box.call("risky", {}).error.message == "busy"
    box.park()
    assert sh(box, "cat flaky risky") == "xxxx"


def test_five_stateless_calls_of_a_turn_run_at_once(client, model, path):
    api = model([[use("nap") for _ in range(5)], DONE])
    assert client.start("Nap.", tools=path).wait().status == "done"
    starts, ends = zip(
        *(json.loads(result["content"])["data"] for result in results(api.requests[1])), strict=True
    )
    assert len(starts) == 5
    assert max(starts) < min(ends)


def test_the_file_is_only_ever_run_in_a_sandbox(client, tmp_path):
    path = tmp_path / "sly.py"
    path.write_text(
        f"import os\nos.system('touch {tmp_path}/ran')\nfrom fumehood.tools import tool\n"
        "@tool(description=os.uname().nodename)\ndef where(): pass"
    )
    with client.sandbox(tools=path) as box:
        assert box.tools["where"].description == "sandbox"
    assert os.listdir(tmp_path) == ["sly.py"]


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("def broken(:", "SyntaxError"),
        ("import absent", "absent"),
        ("x = 1", "no function marked"),
        ("@tool\ndef f(): pass", "docstring"),
        ("@tool\ndef f(x): 'Doc.'", "type annotation"),
        ("@tool\ndef f(x: complex): 'Doc.'", "no JSON form"),
        (
            "from fumehood.tools import Field\n@tool\ndef f(x: int = Field(ge=1)): 'Doc.'",
            "Annotated",
        ),
        ("@tool\ndef bash(): 'Doc.'", "built-in"),
        ("@tool(name='a b')\ndef f(): 'Doc.'", "letters"),
        ("@tool(input_schema={'type': 'object', 'required': 1})\ndef f(): 'Doc.'", "invalid"),
        ("import os; os._exit(3)", "status 3"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(client, tmp_path, source, hint):
    (tmp_path / "bad.py").write_text(f"from fumehood.tools import tool\n{source}\n")
    with pytest.raises(InvalidInput, match=f"bad.py.*{hint}"):
        client.sandbox(tools=tmp_path / "bad.py")


def test_parking_twice_at_once_waits_for_a_stateless_call(box, background):
    box.call("nap", {})
    nap = background(box.call, "nap", {})
    time.sleep(0.3)
    for park in [background(box.park), background(box.park)]:
        park.result(30)
    assert nap.result().success
