"""Writes a tar of the Python that runs this file, bash, a grep, and the libraries of them all.

It is run as a script, by the worker's Python or by that of the default image. `runtime.py` unpacks
the tar into a volume, for images that lack these programs.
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

# Files and folders of the standard library with these names are left out, as no guest needs them.
_UNUSED = re.compile(
    r"(site|dist)-packages|tests?|idlelib|tkinter|turtle.*|ensurepip|lib2to3|pydoc_data|config-.*"
    r"|distutils|sitecustomize.*|.*\.opt-\d\.pyc|(_tkinter|_test|_xx|xx|_curses|readline|_g?dbm).*"
)
# A line of ldd's output has a library's name, which may be missing, and then its path.
_LDD_LINE = re.compile(r"^\s+(?:(\S+) => )?(/\S+) \(0x", re.MULTILINE)


def _find_programs() -> dict[str, str]:
    """Return the paths of Python, bash, and rg and grep if installed, by their archive names.

    Exits with a message if there is no bash.
    """
    programs = {"bin/python3": sys.executable}
    for name in ("bash", "rg", "grep"):
        if path := shutil.which(name):
            programs[f"bin/{name}"] = path
    if "bin/bash" not in programs:
        sys.exit("there is no bash")
    return programs


def _find_modules(source_folder: str, archive_folder: str) -> dict[str, str]:
    """Return the paths of the files below `source_folder`, by their names below `archive_folder`.

    The parts of Python's standard library that no guest needs are left out.
    """
    modules = {}
    for folder, subfolders, names in os.walk(source_folder):
        subfolders[:] = [name for name in subfolders if not _UNUSED.fullmatch(name)]
        for name in names:
            path = f"{folder}/{name}"
            if not _UNUSED.fullmatch(name) and os.path.isfile(path):
                modules[f"{archive_folder}/{os.path.relpath(path, source_folder)}"] = path
    return modules


def _find_shared_libraries(binaries: list[str]) -> dict[str, str]:
    """Return the paths of the shared libraries that `binaries` need, by their archive names.

    The dynamic loader is among them, as "ld.so". Exits with a message if there is none.
    """
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries: dict[str, str] = {}
    for name, path in _LDD_LINE.findall(listing):
        is_loader = os.path.basename(path).startswith(("ld-", "ld64"))
        archive_name = "ld.so" if is_loader else f"lib/{os.path.basename(name or path)}"
        libraries.setdefault(archive_name, path)
    if "ld.so" not in libraries:
        sys.exit("its Python has no dynamic loader")
    return libraries


def _find_runtime_files() -> dict[str, str]:
    """Return the path on this machine of every file to pack, keyed by its name in the archive."""
    files = _find_programs()
    stdlib = os.path.dirname(os.__file__)
    stdlib_in_archive = f"{sys.platlibdir}/{os.path.basename(stdlib)}"
    extension_modules = sysconfig.get_config_var("DESTSHARED") or ""
    files.update(_find_modules(stdlib, stdlib_in_archive))
    files.update(_find_modules(extension_modules, f"{stdlib_in_archive}/lib-dynload"))
    binaries = [
        path for name, path in files.items() if name.startswith("bin/") or name.endswith(".so")
    ]
    for name, path in _find_shared_libraries(binaries).items():
        files.setdefault(name, path)
    return files


def main() -> None:
    """Write a tar of Python, bash, a grep and their libraries to stdout."""
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for name, path in sorted(_find_runtime_files().items()):
            with open(path, "rb") as file:
                data = file.read()
            member = tarfile.TarInfo(name)
            member.mode = 0o755
            member.size = len(data)
            # Python trusts a compiled file only while its source keeps its modification time.
            member.mtime = int(os.stat(path).st_mtime)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main()
