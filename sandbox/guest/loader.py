"""The first code that a sandbox runs: it makes modules sent as text importable."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import Any


class Bundle:
    """An importer."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in self.sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        exec(compile(self.sources[name], name, "exec"), vars(module))


def start(sources: dict[str, str], entry: str) -> None:
    sys.meta_path.insert(0, Bundle(sources))
    __import__(entry)
    sys.modules[entry].main()
