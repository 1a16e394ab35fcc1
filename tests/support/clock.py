"""A wall clock that jumps, for the processes that are started with its `env`."""

import subprocess
import sys
from pathlib import Path


class Clock:
    def __init__(self, folder):
        self._file, self._shift, library = Path(folder, "clock"), 0, Path(folder, "clock.so")
        source = Path(__file__).with_name("clock.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._file.write_bytes(bytes(8))
        self.env = {"LD_PRELOAD": str(library), "CLOCK_SHIFT": str(self._file)}

    def jump(self, seconds):
        self._shift += seconds
        with open(self._file, "r+b") as file:
            file.write(self._shift.to_bytes(8, sys.byteorder, signed=True))
