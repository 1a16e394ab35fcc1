"""The `python` tool keeps its variables, shows values and pictures, and says when it has lost them."""

import base64
import threading

import pytest

from tests.support.fake_api import DONE, results, use
from tests.support.fleet import until
from tests.support.helpers import PNG, sh, wheel

SHOW_PNG = f"from IPython.display import Image, display; display(Image({PNG!r}))"


@pytest.fixture
def box(client):
    with client.sandbox(tools="python,bash") as box:
        yield box


@pytest.fixture(scope="module")
def shared_box(client):
    with client.sandbox(tools="python") as box:
        yield box


def py(box, code, error=None, timeout=None, **more):
    result = box.call("python", {"code": code, **more}, timeout)
    assert (result.error and result.error.code) == error, result.content
    return result


def test_variables_last_and_values_output_and_errors_come_back(box):
    assert py(box, "x = 6").content == "(no output)"
    result = py(box, "import os; print('a', flush=True); x * 7")
    assert (result.content, result.data["value"]) == ("a\n42\n", "42")
    assert "from a child" in py(box, "os.system('echo from a child')").content
    failed = py(box, "y = 1\n1 / 0", "tool_failed")
    assert failed.data["exception"] == {"name": "ZeroDivisionError", "message": "division by zero"}
    assert "1 / 0" in failed.content and "\x1b" not in failed.content
    assert py(box, "x + y").data["value"] == "7"
    assert "StdinNotImplemented" in py(box, "input()", "tool_failed").content
    assert "required unless restart" in py(box, "", "invalid_input").content


def test_tables_and_pictures_are_shown(shared_box):
    table = (
        "class T:\n def _repr_html_(self): return '<table/>'\n def __repr__(self): return 'T'\nT()"
    )
    assert py(shared_box, table).data["results"] == [{"text/plain": "T", "text/html": "<table/>"}]
    _, picture = py(shared_box, SHOW_PNG).content
    assert base64.b64decode(picture["source"]["data"]) == PNG
    many = py(shared_box, f"for _ in range(9): {SHOW_PNG}").content
    assert (len(many), "was left out" in many[0]["text"]) == (9, True)
    assert "pictures were left out" in py(shared_box, f"{SHOW_PNG}; 1/0", "tool_failed").content


def test_a_flood_is_clipped_and_the_kernel_goes_on(shared_box):
    flood = py(shared_box, "for n in range(300_000): print(n)").content
    assert len(flood) < 50_000 and flood.endswith("299999\n")
    assert py(shared_box, "n").data["value"] == "299999"


def test_a_timeout_or_a_cancel_interrupts_and_keeps_the_variables(box):
    py(box, "import time; n = 0")
    assert "variables are kept" in py(box, "n = 1; time.sleep(99)", "timeout", 2).content
    stop = threading.Event()
    code = {"code": "print('go', flush=True); time.sleep(99)"}
    cancelled = box.call("python", code, on_output=lambda _: stop.set(), stop=stop)
    assert cancelled.error.code == "cancelled"
    sh(box, "sleep 99", "timeout", 1)
    assert py(box, "n").data["value"] == "1"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(99)", "timeout"),
        ("import os; os._exit(3)", "tool_failed"),
        ("hog = [b'x' * 10**7 for _ in range(99)]", "out_of_memory"),
    ],
)
def test_a_kernel_that_ends_says_so_and_is_replaced(client, code, error):
    with client.sandbox(memory="300m", tools="python") as box:
        py(box, "x = 1")
        seconds = 3 if error == "timeout" else None
        assert "variables and imports are gone" in py(box, code, error, seconds).content
        assert py(box, "'x' in globals()").data["value"] == "False"


def test_a_restart_or_a_kill_between_cells_gives_a_new_kernel(box):
    py(box, "x = 1")
    assert py(box, "'x' in globals()", restart=True).data["value"] == "False"
    sh(box, "pkill -9 -f ipykernel_launche[r]")
    until(lambda: sh(box, "pgrep -cf python-too[l].py; true") == "0\n")
    assert "had ended since the last cell" in py(box, "1").content


def test_files_are_saved_and_a_restore_says_that_the_variables_are_gone(box):
    written = py(box, "x = 1; open('f', 'w').write('one')")
    assert written.changes == [["added", "f"]]
    py(box, "open('f', 'w').write('two')")
    with box.fork() as fork:
        content = py(fork, "open('f').read()").content
        assert "'two'" in content and "variables" in content
    box.rewind(written.checkpoint)
    content = py(box, "open('f').read(), 'x' in globals()").content
    assert "('one', False)" in content and "variables" in content
    box.park()
    assert "variables" in py(box, "1").content
    assert py(box, "1").content == "1\n"


def test_the_kernel_has_the_shells_place_and_finds_what_pip_installs_later(box, tmp_path):
    wheel(tmp_path, "later", "VALUE = 5")
    box.copy_in(tmp_path)
    sh(box, "mkdir sub; cd sub; export A=b")
    assert py(box, "import os; os.getcwd(), os.environ['A']").content == "('/workspace/sub', 'b')\n"
    sh(box, "pip install -q --no-index ../*.whl")
    assert py(box, "import later; later.VALUE").data["value"] == "5"


def test_a_python_without_ipykernel_is_told_how_to_get_it(box):
    sh(box, "python3 -m venv --without-pip ~/env; . ~/env/bin/activate")
    assert "--with ipykernel" in py(box, "1", "tool_failed").content


def test_the_model_gets_it_only_by_name_and_approval_of_bash_covers_it(client, model):
    api = model([[use("python", code="x = 2")], [use("python", code="x * 21")], DONE])
    assert client.start("Go.", tools="python,bash").wait().status == "done"
    assert results(api.requests[2])[0]["content"] == "42\n"
    api = model([DONE])
    client.start("Go.").wait()
    assert "python" not in [tool["name"] for tool in api.requests[0]["tools"]]
    with client.sandbox(tools="python,bash", approve="bash") as box:
        py(box, "1", "denied")


def test_a_users_own_tool_may_still_be_called_python(client, tmp_path):
    source = 'from fumehood.tools import tool\n@tool\ndef python() -> int:\n "Mine."\n return 7'
    (tmp_path / "mine.py").write_text(source)
    with client.sandbox(tools=tmp_path / "mine.py") as box:
        assert box.call("python", {}).data == 7
