"""Writes a tar of the Python that runs this file, bash, a grep, and the libraries of them all.

It is run as a script, by the worker's Python or by that of the default image.
"""

from __future__ import annotations

import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile

_UNUSED = re.compile(
    r"(site|dist)-packages|tests?|idlelib|tkinter|turtle.*|ensurepip|lib2to3|pydoc_data|config-.*"
    r"|distutils|sitecustomize.*|.*\.opt-\d\.pyc|(_tkinter|_test|_xx|xx|_curses|readline|_g?dbm).*"
)


def _files() -> dict[str, str]:
    """The source of each, by its name in the archive."""
    found = {"bin/python3": sys.executable}
    for name in ("bash", "rg", "grep"):
        if path := shutil.which(name):
            found[f"bin/{name}"] = path
    if "bin/bash" not in found:
        sys.exit("there is no bash")
    stdlib = os.path.dirname(os.__file__)
    inside = f"{sys.platlibdir}/{os.path.basename(stdlib)}"
    dynamic = sysconfig.get_config_var("DESTSHARED") or ""
    for top, to in ((stdlib, inside), (dynamic, f"{inside}/lib-dynload")):
        for folder, folders, names in os.walk(top):
            folders[:] = [name for name in folders if not _UNUSED.fullmatch(name)]
            for path in (f"{folder}/{name}" for name in names if not _UNUSED.fullmatch(name)):
                if os.path.isfile(path):
                    found[f"{to}/{os.path.relpath(path, top)}"] = path
    binaries = [
        path for name, path in found.items() if name.startswith("bin/") or name.endswith(".so")
    ]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for name, path in re.findall(r"^\s+(?:(\S+) => )?(/\S+) \(0x", linked, re.MULTILINE):
        is_loader = os.path.basename(path).startswith(("ld-", "ld64"))
        found.setdefault("ld.so" if is_loader else f"lib/{os.path.basename(name or path)}", path)
    if "ld.so" not in found:
        sys.exit("its Python has no dynamic loader")
    return found


def main() -> None:
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for name, path in sorted(_files().items()):
            with open(path, "rb") as file:
                member, data = tarfile.TarInfo(name), file.read()
                # Python trusts a compiled file only while its source keeps its time.
                member.mode, member.size, member.mtime = (
                    0o755,
                    len(data),
                    int(os.stat(path).st_mtime),
                )
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main()
