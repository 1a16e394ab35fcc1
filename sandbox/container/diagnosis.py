"""Finds the cause and the cure when a Docker engine cannot start a locked-down container.

Docker passes on the kernel's complaint, which seldom names what the user can change.
"""

import os
import re

from fumehood.tools.result import Json

_SELINUX_SWITCH = "/sys/fs/selinux/enforce"
_NO_DELEGATION = (
    "The engine's cgroup does not pass the memory, pids and cpu controllers on to containers, as "
    "happens with cgroup v2 and no systemd. In WSL, put `systemd=true` under `[boot]` in "
    "/etc/wsl.conf, and run `wsl --shutdown`. Inside a container, give that container "
    "`--privileged --cgroupns=private`, and start the engine with `make setup` or the docker:dind "
    "image."
)
_ROOTLESS_WITHOUT_DELEGATION = (
    "Rootless Docker needs cgroup v2, and systemd must pass it the controllers: put "
    "`Delegate=cpu cpuset io memory pids` under `[Service]` in "
    "/etc/systemd/system/user@.service.d/delegate.conf, and log in again."
)
_ROOTLESS_ON_OLD_KERNEL = (
    "This kernel does not let rootless Docker set kernel.shm_rmid_forced, without which shared "
    "memory would outlive its process. Upgrade the kernel, or use an engine that runs as root."
)
_SNAP = (
    "The snap of Docker cannot start a program with no-new-privileges, because of its AppArmor "
    "profile. Remove the snap, and install Docker Engine from your distribution or from Docker."
)
_SELINUX = (
    "SELinux may have refused it. `ausearch -m avc -ts recent` shows the rule; install or update "
    "the container-selinux package."
)
_OTHER_PLATFORM = (
    "The image is for another kind of processor. Use an image for the engine's own, or install "
    "emulation (qemu-user-static, or Rosetta) and set DOCKER_DEFAULT_PLATFORM, such as to "
    "linux/amd64, where the worker runs."
)


def has_security_option(engine_info: Json, name: str) -> bool:
    """Return whether `docker info` lists a security option, such as "rootless" or "selinux"."""
    options = engine_info.get("SecurityOptions") or ()
    return any(option.split(",")[0] == f"name={name}" for option in options)


def cure_for_missing_limits(engine_info: Json) -> str:
    """Return what to do about an engine that says it cannot limit memory, processes or CPU."""
    if has_security_option(engine_info, "rootless"):
        return _ROOTLESS_WITHOUT_DELEGATION
    if engine_info.get("CgroupVersion") == "2":
        return _NO_DELEGATION
    return "See the warnings of `docker info`."


def cure_for_refused_socket() -> str:
    """Return what to do when the engine's socket refuses this process."""
    cure = "Join the group that owns its socket, or set DOCKER_HOST to an engine that you may use."
    if os.path.exists(_SELINUX_SWITCH):
        return f"{cure} Under SELinux, a worker in a container needs `label=disable`."
    return cure


def cure_for(engine_info: Json, complaint: str) -> str:
    """Return the likely cause of a failed pull or start, with its cure, or "" if none is known.

    `complaint` is what Docker, the runtime or the container's first process said.
    """
    complaint = complaint.lower()
    is_refusal = "not permitted" in complaint or "permission denied" in complaint
    if re.search("no matching manifest|no match for platform|exec format error", complaint):
        return _OTHER_PLATFORM
    if re.search(r"cannot enter cgroupv2|cgroup\.subtree_control|\.max: no such file", complaint):
        return cure_for_missing_limits(engine_info | {"CgroupVersion": "2"})
    if "shm_rmid_forced" in complaint and has_security_option(engine_info, "rootless"):
        return _ROOTLESS_ON_OLD_KERNEL
    if is_refusal and str(engine_info.get("DockerRootDir")).startswith("/var/snap/"):
        return _SNAP
    if is_refusal and has_security_option(engine_info, "selinux"):
        return _SELINUX
    return ""
