"""A program that runs cells in a Jupyter kernel, and prints what they give as it comes.

Each line of stdin is a JSON object with a cell's "id", its "code", and the "env" that it alone has.
Each line of stdout is a JSON list of that id, the kind of a kernel's message, and its content. A
cell's last line has the kind "done". SIGINT interrupts the cell.
"""

from __future__ import annotations

import codecs
import json
import tempfile
from typing import Any

from fumehood.tools.in_sandbox import kernel_driver

_PASSED_ON = ("execute_input", "stream", "execute_result", "display_data", "error")
# No checkpoint holds this folder, so none has the kernel's sockets.
_SOCKET_FOLDER = "/dev/shm"
_SET_VARIABLES = """
import os
os.variables_before_cell = {{name: os.environ.get(name) for name in {env!r}}}
os.environ.update({env!r})
"""
_RESET_VARIABLES = """
import os
for name, value in os.variables_before_cell.items():
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})
"""


class _StreamedCell:
    """Prints each thing that one cell gives."""

    def __init__(self, cell_id: str) -> None:
        self._id = cell_id
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def print_line(self, kind: str, content: dict[str, Any]) -> None:
        """Print one line of the cell's."""
        print(json.dumps([self._id, kind, content]), flush=True)

    def write(self, data: bytes) -> None:
        """Pass on what a child process or some C code has printed."""
        if text := self._decoder.decode(data):
            self.print_line("stream", {"name": "stdout", "text": text})

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Pass on a message of the kernel, if it is of interest."""
        if kind in _PASSED_ON:
            self.print_line(kind, {**content, "code": ""})


def main() -> None:
    """Start a kernel, and run cells until stdin ends."""
    kernel = kernel_driver.Kernel(tempfile.mkdtemp(prefix="kernel-", dir=_SOCKET_FOLDER))
    while line := kernel.wait_for_line():
        request = json.loads(line)
        cell = _StreamedCell(request["id"])
        if request["env"]:
            kernel.run_unseen(_SET_VARIABLES.format(env=request["env"]))
        kernel.run(request["code"], cell)
        if request["env"]:
            kernel.run_unseen(_RESET_VARIABLES)
        cell.print_line("done", {})
