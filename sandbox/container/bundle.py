"""Packs our Python modules into one message, so that an image needs only python3 and bash."""

import functools
import marshal
import re
from pathlib import Path
from typing import Any

from fumehood import tools
from fumehood.sandbox import guest
from fumehood.sandbox.contract import filestream

# This script, given to `python3 -c`, reads a ten-digit length and that many bytes from stdin. It
# runs them as Python up to the first NUL, and leaves the others in `data`. It reads no byte more,
# so that the rest of stdin is left for the program.
BOOT = """import os
def r(n):
 b=b''
 while len(b)<n:b+=os.read(0,n-len(b)) or os._exit(0)
 return b
code,data=r(int(r(10))).split(bytes(1),1)
exec(code)"""

# Every Python that a guest runs on reads this version of marshal's format.
_MARSHAL_VERSION = 4
_GUEST_FOLDER = Path(guest.__file__).parent
_TOOLS_FOLDER = Path(tools.__file__).parent

# This source stands in for `fumehood.tools` in a sandbox, with the names that a user's tool needs.
_TOOLS_PACKAGE_SOURCE = (
    "from fumehood.tools.typeschema import Field\n"
    "from fumehood.tools.decorator import ToolError, TransientError, tool"
)


def _boot_message(sources: dict[str, str], entry: str, compiled: bytes = b"") -> bytes:
    """Return the message that makes `BOOT` call `main()` of the module named `entry`.

    `sources` maps each module's dotted name to its source. `compiled` has further modules, as a
    guest's bytecode.
    """
    loader = (_GUEST_FOLDER / "loader.py").read_text()
    data = marshal.dumps((_with_packages(sources), entry, compiled), _MARSHAL_VERSION)
    message = f"{loader}\nstart(*marshal.loads(globals().pop('data')))\0".encode() + data
    return b"%010d" % len(message) + message


def _with_packages(sources: dict[str, str]) -> dict[str, str]:
    """Return `sources`, with an empty module for each parent package that it lacks."""
    packages = set()
    for name in sources:
        for dot in re.finditer(r"\.", name):
            packages.add(name[: dot.start()])
    return dict.fromkeys(sorted(packages), "") | sources


def _tool_sources(*names: str) -> dict[str, str]:
    """Return the source of each named module of `fumehood.tools`, keyed by its full dotted name."""
    sources = {}
    for name in names:
        path = _TOOLS_FOLDER / f"{name.replace('.', '/')}.py"
        sources[f"fumehood.tools.{name}"] = path.read_text()
    return sources


@functools.cache
def guest_program() -> bytes:
    """Return the message that starts the guest, when sent to the stdin of a running `BOOT`."""
    return _boot_message(_guest_sources(), f"{guest.__name__}.main")


def compiled_guest_program(bytecode: Any) -> bytes:
    """Return a message that starts the guest sooner, in the Python that made `bytecode`.

    That came from a guest, so it is only passed on, and only to guests of the same image.
    """
    try:
        names, code = bytecode
        sources = {name: text for name, text in _guest_sources().items() if name not in names}
        return _boot_message(sources, f"{guest.__name__}.main", bytes.fromhex(code))
    except (TypeError, ValueError):
        return guest_program()


@functools.cache
def _guest_sources() -> dict[str, str]:
    """Return the source of every module that the guest may import, by its dotted name."""
    file_tools = ("files", "search", "image_files", "notebooks")
    sources = _tool_sources(*(f"in_sandbox.{name}" for name in file_tools))
    sources[filestream.__name__] = Path(filestream.__file__).read_text()
    for path in _GUEST_FOLDER.rglob("*.py"):
        if path.stem not in ("messages", "__init__"):
            parts = path.relative_to(_GUEST_FOLDER).with_suffix("").parts
            sources[".".join([guest.__name__, *parts])] = path.read_text()
    return sources


@functools.cache
def users_tool_program() -> bytes:
    """Return the message that makes `BOOT` start the runner of a user's `@tool` functions."""
    sources = {
        "fumehood.tools": _TOOLS_PACKAGE_SOURCE,
        **_tool_sources("decorator", "typeschema", "in_sandbox.runner"),
    }
    return _boot_message(sources, "fumehood.tools.in_sandbox.runner")


@functools.cache
def kernel_driver_program() -> str:
    """Return the text of a Python file that runs the driver of the `python` tool's kernel."""
    modules = ("kernel_driver", "image_files", "notebooks")
    sources = _with_packages(_tool_sources(*(f"in_sandbox.{name}" for name in modules)))
    loader = (_GUEST_FOLDER / "loader.py").read_text()
    return f"{loader}\nstart({sources!r}, 'fumehood.tools.in_sandbox.kernel_driver', b'')\n"


@functools.cache
def cell_stream_program() -> bytes:
    """Return the message that makes `BOOT` start a kernel whose cells print as they go."""
    modules = ("cell_stream", "kernel_driver", "image_files", "notebooks")
    sources = _tool_sources(*(f"in_sandbox.{name}" for name in modules))
    return _boot_message(sources, "fumehood.tools.in_sandbox.cell_stream")
