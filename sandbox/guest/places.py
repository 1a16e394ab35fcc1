"""Where this sandbox's folders and programs are. `configure` sets them, before any task."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import wire

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Hello

workdir, home = wire.WORKSPACE, wire.HOME
saved: list[str] = []
env: dict[str, str] = {}  # of the policy
_image_path = os.defpath


def configure(hello: Hello) -> None:
    global workdir, home, saved, env, _image_path
    workdir, home, saved, env = hello["workdir"], hello["home"], hello["saved"], hello["env"]
    _image_path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{home}/.local/bin:{_image_path}"
    os.environ.update(env)
    for folder in saved if hello["reserve"] else ():  # make a new ext4 look like a tmpfs
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(f"{folder}/lost+found")
            os.chmod(folder, 0o1777 if folder.endswith("/tmp") else 0o755)


def from_runtime(name: str) -> list[str] | None:
    """The command for a program of the runtime. Its libraries are named here, not in a variable."""
    if not os.path.exists(path := f"{wire.RUNTIME}/bin/{name}"):
        return None
    return [f"{wire.RUNTIME}/ld.so", "--library-path", f"{wire.RUNTIME}/lib", path]


def bash() -> list[str] | None:
    """The image's own if it has one, and never one that a command has put in a saved folder."""
    folders = [
        f for f in _image_path.split(":") if not f"{f}/".startswith(tuple(f"{s}/" for s in saved))
    ]
    found = shutil.which("bash", path=":".join(folders))
    return [found] if found else from_runtime("bash")


def python() -> list[str]:
    """For users' tools. The image's own has their packages, but it may be missing or too old."""
    if not (own := from_runtime("python3")):
        return ["python3"]
    check = ["python3", "-c", "import sys; sys.exit(sys.version_info < (3, 9))"]
    is_fit = shutil.which("python3") and not os.spawnvp(os.P_WAIT, check[0], check)
    return ["python3"] if is_fit else [*own, "-I"]


def searcher(name: str) -> list[str] | None:
    """rg or grep. The image's grep may be a small one that lacks options."""
    found = [name] if shutil.which(name) else None
    return (found or from_runtime(name)) if name == "rg" else (from_runtime(name) or found)
