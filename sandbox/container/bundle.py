"""Our Python modules as one message, so that an image needs nothing but python3 and bash."""

import functools
import re
from pathlib import Path

from fumehood import tools
from fumehood.sandbox import guest
from fumehood.sandbox.contract import filestream

# Reads a ten-digit length and that much Python from stdin, and no byte more.
BOOT = """import os
def r(n):
 b=b''
 while len(b)<n:b+=os.read(0,n-len(b)) or os._exit(0)
 return b
exec(r(int(r(10))))"""

_GUEST, _TOOLS = Path(guest.__file__).parent, Path(tools.__file__).parent
_PUBLIC = (
    "from fumehood.tools.typeschema import Field\n"
    "from fumehood.tools.decorator import ToolError, TransientError, tool"
)


def _message(sources: dict[str, str], entry: str) -> bytes:
    packages = {name[: dot.start()] for name in sources for dot in re.finditer(r"\.", name)}
    sources = dict.fromkeys(sorted(packages), "") | sources
    code = f"{(_GUEST / 'loader.py').read_text()}\nstart({sources!r}, {entry!r})".encode()
    return b"%010d" % len(code) + code


def _tools(*names: str) -> dict[str, str]:
    return {
        f"fumehood.tools.{name}": (_TOOLS / f"{name.replace('.', '/')}.py").read_text()
        for name in names
    }


@functools.cache
def guest_program() -> bytes:
    sources = _tools("in_sandbox.files", "in_sandbox.search", "in_sandbox.images")
    sources[filestream.__name__] = Path(filestream.__file__).read_text()
    for path in _GUEST.rglob("*.py"):
        if path.stem not in ("messages", "__init__"):
            parts = path.relative_to(_GUEST).with_suffix("").parts
            sources[".".join([guest.__name__, *parts])] = path.read_text()
    return _message(sources, f"{guest.__name__}.main")


@functools.cache
def users_tool_program() -> bytes:
    sources = {"fumehood.tools": _PUBLIC, **_tools("decorator", "typeschema", "in_sandbox.runner")}
    return _message(sources, "fumehood.tools.in_sandbox.runner")
