"""Writable folders on the engine's disk, each under a hard quota, for a large `disk`."""

from pathlib import Path
from typing import Any

import docker

from fumehood.sandbox.config.options import MIB, show_size
from fumehood.sandbox.container import loopdevices
from fumehood.sandbox.container.session import Session
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import MakeDisks
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

# Nothing need reach the disk in order, since a container is only a cache of its checkpoint.
_MOUNT_OPTIONS = "nosuid,nodev,strictatime,nobarrier,noinit_itable"


class NoDisk(Failure):
    """The engine cannot give a sandbox its disk. The message is a clause that says why."""


def reserve(policy: Policy) -> int:
    """What must stay free on the engine's disk, so that writes still in memory find room."""
    return min(policy.memory, 4096 * MIB) + 512 * MIB


def helper_options(image: str, runtime: str | None) -> tuple[Json, Json]:
    """Its `image` must be trusted, as it can open every loop device."""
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
        "device_cgroup_rules": ["b 7:* rwm"],
        "runtime": runtime,
        "log_config": docker.types.LogConfig(type="none"),
        "auto_remove": True,
    }
    return container, host


def make(helper: Session, policy: Policy, sizes: dict[str, int], uid: int) -> dict[str, Any]:
    """A mount for each folder, good while the helper lives. Raises `NoDisk` and `Broken`."""
    free = confirm(helper)
    if free < max(policy.disk, 2 * reserve(policy)):
        raise NoDisk(f"only {show_size(free)} of its disk is free")
    end = helper.run(MakeDisks(op="make_disks", sizes=list(sizes.values()), uid=uid), 60)
    if end["error"]:
        raise NoDisk(f"it gives no loop device ({one_line(end['error'], 200)})")
    return {
        path: docker.types.Mount(
            path,
            None,  # a volume with no name goes with its container
            no_copy=True,
            driver_config=docker.types.DriverConfig(
                "local", {"type": "ext4", "device": device, "o": _MOUNT_OPTIONS}
            ),
        )
        for path, device in zip(sizes, end["facts"]["devices"], strict=True)
    }


def confirm(helper: Session) -> int:
    """The engine's free space. Raises `Broken` if the helper has gone, and its devices with it."""
    return int(helper.run(MakeDisks(op="make_disks", sizes=[], uid=0), 30)["facts"]["free"])
