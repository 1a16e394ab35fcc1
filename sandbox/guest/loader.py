"""The first code that a sandbox runs: it makes modules sent as text or bytecode importable."""

from __future__ import annotations

import marshal
import sys
from importlib.machinery import ModuleSpec
from typing import Any


class SourceImporter:
    """A finder and loader for `sys.meta_path` that imports modules from strings."""

    def __init__(self, sources: dict[str, str], compiled: bytes) -> None:
        """Keep `sources`, which maps each module's full name to its source code.

        `compiled` is what `bytecode` gave in the same Python, or is empty.
        """
        self.sources = sources
        self.code: dict[str, Any] = marshal.loads(compiled) if compiled else {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of the module `name`, or None if it was not sent."""
        loader: Any = self
        was_sent = name in self.sources or name in self.code
        return ModuleSpec(name, loader, is_package=True) if was_sent else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which asks Python to create the module in its usual way."""

    def exec_module(self, module: Any) -> None:
        """Compile the module's source if need be, and run it in the module's namespace."""
        name = module.__name__
        if name not in self.code:
            self.code[name] = compile(self.sources[name], name, "exec")
        exec(self.code[name], vars(module))

    def bytecode(self) -> tuple[list[str], str]:
        """Return the names of the modules that have been imported, and their code in hex."""
        return list(self.code), marshal.dumps(self.code).hex()


def start(sources: dict[str, str], entry: str, compiled: bytes) -> None:
    """Make `sources` (code by module name) importable, and call `main` of the module `entry`."""
    sys.meta_path.insert(0, SourceImporter(sources, compiled))
    __import__(entry)
    sys.modules[entry].main()
