"""Puts a sandbox's writable folders on the engine's disk, each under a hard quota.

This is for a policy whose `disk` is too large for memory. A helper container, which runs
`loopdevices.py`, makes a loop device for each folder.
"""

from pathlib import Path
from typing import Any

import docker

from fumehood.sandbox.config.values import MIB, show_size
from fumehood.sandbox.container import loopdevices
from fumehood.sandbox.container.session import Session
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import MakeDisks
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

# Writes need not reach the disk in order, since a container is only a cache of its checkpoint.
_MOUNT_OPTIONS = "nosuid,nodev,strictatime,nobarrier,noinit_itable"
# The reserve allows for at most this much of a sandbox's memory to be writes that await the disk.
_MAX_PENDING_WRITES = 4096 * MIB
_RESERVE_MARGIN = 512 * MIB
_MAKE_TIMEOUT_SECONDS = 60
_CONFIRM_TIMEOUT_SECONDS = 30
_MAX_ERROR_CHARACTERS = 200


class NoDisk(Failure):
    """The engine cannot give a sandbox its disk. The message is a clause that says why."""


def reserved_bytes(policy: Policy) -> int:
    """Return how many bytes must stay free on the engine's disk, for writes still in memory."""
    return min(policy.memory, _MAX_PENDING_WRITES) + _RESERVE_MARGIN


def helper_options(image: str, runtime: str | None) -> tuple[Json, Json]:
    """Return Docker's container options and host options for the helper that makes loop devices.

    `image` must be trusted, as the helper can open every loop device. `runtime` names a container
    runtime such as "runc", or is None for the engine's default.
    """
    container = {
        "image": image,
        "user": "0:0",
        "working_dir": "/",
        "entrypoint": ["python3", "-I", "-S", "-c", Path(loopdevices.__file__).read_text()],
        "command": ["fumehood-disks"],
        "stdin_open": True,
        "use_config_proxy": False,
    }
    host = {
        "network_mode": "none",
        "read_only": True,
        "mounts": [docker.types.Mount(loopdevices.SCRATCH, None)],
        "cap_drop": ["ALL"],
        "cap_add": ["MKNOD"],
        "devices": ["/dev/loop-control:/dev/loop-control:rw"],
        # Loop devices are the block devices with the major number 7.
        "device_cgroup_rules": ["b 7:* rwm"],
        "runtime": runtime,
        "log_config": docker.types.LogConfig(type="none"),
        "auto_remove": True,
    }
    return container, host


def make(helper: Session, policy: Policy, sizes: dict[str, int], owner: str) -> dict[str, Any]:
    """Have the helper container make a loop device for each folder, and return their mounts.

    `sizes` maps each folder's path to its quota in bytes, and `owner` is their UID:GID. The
    Docker mounts are keyed by the same paths, and can be mounted only while the helper lives.
    Raises `NoDisk` if the engine lacks space or loop devices, and `Broken` if the helper fails.
    """
    free = check_helper(helper)
    if free < max(policy.disk, 2 * reserved_bytes(policy)):
        raise NoDisk(f"only {show_size(free)} of its disk is free")
    task = MakeDisks(op="make_disks", sizes=list(sizes.values()), owner=owner)
    end = helper.run(task, _MAKE_TIMEOUT_SECONDS)
    if end["error"]:
        raise NoDisk(f"it gives no loop device ({one_line(end['error'], _MAX_ERROR_CHARACTERS)})")
    devices = end["facts"]["devices"]
    return {path: _device_mount(path, device) for path, device in zip(sizes, devices, strict=True)}


def _device_mount(path: str, device: str) -> Any:
    """Return the Docker mount that puts the ext4 file system on `device` at `path`."""
    driver = docker.types.DriverConfig(
        "local", {"type": "ext4", "device": device, "o": _MOUNT_OPTIONS}
    )
    # The volume gets no name, so that it is removed with its container.
    return docker.types.Mount(path, None, no_copy=True, driver_config=driver)


def check_helper(helper: Session) -> int:
    """Check that the helper container still answers, and return the engine's free disk bytes.

    Raises `Broken` if the helper has gone, and its loop devices with it.
    """
    no_disks = MakeDisks(op="make_disks", sizes=[], owner="")
    end = helper.run(no_disks, _CONFIRM_TIMEOUT_SECONDS)
    return int(end["facts"]["free"])
