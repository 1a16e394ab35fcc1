"""The first code that a sandbox runs: it makes modules sent as text importable."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import Any


class SourceImporter:
    """A finder and loader for `sys.meta_path` that imports modules from strings."""

    def __init__(self, sources: dict[str, str]) -> None:
        """Keep `sources`, which maps each module's full name to its source code."""
        self.sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of the module `name`, or None if its source was not sent."""
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in self.sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Return None, which asks Python to create the module in its usual way."""

    def exec_module(self, module: Any) -> None:
        """Compile the module's source and run it in the module's namespace."""
        name = module.__name__
        exec(compile(self.sources[name], name, "exec"), vars(module))


def start(sources: dict[str, str], entry: str) -> None:
    """Make `sources` (code by module name) importable, and call `main` of the module `entry`."""
    sys.meta_path.insert(0, SourceImporter(sources))
    __import__(entry)
    sys.modules[entry].main()
