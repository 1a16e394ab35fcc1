"""Collects the output of a program that `exec` runs, on whichever side its caller is."""

import dataclasses
import io

from fumehood.orchestrator.api.interface import OnOutput
from fumehood.orchestrator.api.replies import Completed
from fumehood.sandbox.contract.protocol import STDERR, STDOUT


class CapturedOutput:
    """Keeps a program's output if it is to `capture`, and passes that on as it comes."""

    def __init__(self, capture: bool, on_output: OnOutput | None) -> None:
        self._buffers = {STDOUT: io.BytesIO(), STDERR: io.BytesIO()} if capture else {}
        self._on_output = on_output

    def add(self, stream: int, offset: int, data: bytes) -> None:
        """Take some output, as an `OnOutput` does. What lay at or after its offset is dropped."""
        if self._on_output:
            self._on_output(stream, offset, data)
        if buffer := self._buffers.get(stream):
            buffer.seek(offset)
            buffer.truncate()
            buffer.write(data)

    def complete(self, ending: Completed) -> Completed:
        """Return how the program ended, with the output that was kept."""
        if not self._buffers:
            return ending
        stdout, stderr = (buffer.getvalue() for buffer in self._buffers.values())
        return dataclasses.replace(ending, stdout=stdout, stderr=stderr)
