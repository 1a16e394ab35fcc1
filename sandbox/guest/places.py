"""Where this sandbox's folders and programs are. `configure` sets them, before any task."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import wire

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import Hello
    from fumehood.sandbox.guest.session_record import SessionRecord

workdir = wire.WORKSPACE
home = wire.HOME
# Checkpoints contain these folders.
saved_folders: list[str] = []
# The sandbox's policy sets these environment variables.
policy_env: dict[str, str] = {}
# The image's start-up files and its ENTRYPOINT set these variables, and define these functions.
_image_env: dict[str, str] = {}
image_functions = ""
# A set-up's variable wins over each of these of the policy's, while that still has this value.
_overridden: dict[str, str] = {}
# Mapping a file is sure to move its time of access, unless it was opened with O_NOATIME.
trusts_atime = True
# The guest may have this many inotify watches. Each task says anew how many.
max_watches = 0
# The last restore ended at this time. Any file that is used later gets a later time.
restored_at_ns = 0
# This is PATH as the image set it.
_image_path = os.defpath


def configure(hello: Hello) -> None:
    """Set this module's variables and the guest's environment from the worker's `hello`.

    If the saved folders are on disk, also make each new ext4 look like a tmpfs.
    """
    global workdir, home, saved_folders, policy_env, trusts_atime, _image_path
    workdir = hello["workdir"]
    home = hello["home"]
    saved_folders = hello["saved"]
    policy_env = hello["env"]
    trusts_atime = hello["trusts_atime"]
    _image_path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{home}/.local/bin:{_image_path}"
    os.environ.update(policy_env)
    if hello["hosts"]:
        with open("/etc/hosts", "w") as file:
            file.write(hello["hosts"])
        os.chmod("/etc/hosts", 0o644)
    is_on_disk = bool(hello["reserve"])
    if is_on_disk:
        for folder in saved_folders:
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(f"{folder}/lost+found")
                os.chmod(folder, 0o1777 if folder.endswith("/tmp") else 0o755)


def use_environment_of(record: SessionRecord) -> None:
    """Give later programs and shells what the image's start-up files and the set-up have set."""
    global image_functions, _overridden
    image_functions = record.functions
    _overridden = record.overridden
    use_entrypoint_variables(record.variables)


def use_entrypoint_variables(variables: dict[str, str]) -> None:
    """Give later programs more of the image's variables, except those that the policy sets."""
    _image_env.update(variables)
    os.environ.update(exported_variables())


def exported_variables() -> dict[str, str]:
    """Return the variables that every command gets, beyond those of the container itself."""
    of_policy = {
        name: value for name, value in policy_env.items() if _overridden.get(name) != value
    }
    return {**_image_env, **of_policy}


def _runtime_argv(name: str) -> list[str] | None:
    """Return the command that runs the program `name` of fumehood's runtime, or None if absent.

    The runtime's libraries are named in the command, not in an environment variable.
    """
    path = f"{wire.RUNTIME}/bin/{name}"
    if not os.path.exists(path):
        return None
    return [f"{wire.RUNTIME}/ld.so", "--library-path", f"{wire.RUNTIME}/lib", path]


def bash_argv() -> list[str] | None:
    """Return the command that runs the image's bash, or else the runtime's, or None if neither.

    A bash that a command has put in a saved folder is never chosen.
    """
    saved = tuple(f"{folder}/" for folder in saved_folders)
    folders = [folder for folder in _image_path.split(":") if not f"{folder}/".startswith(saved)]
    found = shutil.which("bash", path=":".join(folders))
    return [found] if found else _runtime_argv("bash")


def python_argv() -> list[str]:
    """Return the command that runs Python for users' tools.

    The image's Python is preferred, as it has their packages. The runtime's is used if the
    image's is missing or too old.
    """
    runtime_python = _runtime_argv("python3")
    if not runtime_python:
        return ["python3"]
    check = ["python3", "-c", "import sys; sys.exit(sys.version_info < (3, 9))"]
    if shutil.which("python3") and os.spawnvp(os.P_WAIT, check[0], check) == 0:
        return ["python3"]
    return [*runtime_python, "-I"]


def searcher_argv(name: str) -> list[str] | None:
    """Return the command that runs `name`, which is "rg" or "grep", or None if there is none.

    The image's rg is preferred to the runtime's. For grep the runtime's is preferred, as the
    image's may be a small one that lacks options.
    """
    in_image = [name] if shutil.which(name) else None
    if name == "rg":
        return in_image or _runtime_argv(name)
    return _runtime_argv(name) or in_image


def shared_memory_files() -> set[bytes]:
    """Return the paths of what is in /dev/shm."""
    folder = os.fsencode(wire.SHARED_MEMORY)
    try:
        return {folder + b"/" + name for name in os.listdir(folder)}
    except OSError:
        return set()
