"""Where a sandbox's writable folders are. It is chosen once, and kept with its checkpoints."""

import posixpath
import re
from typing import Any, NamedTuple

from fumehood.sandbox.config.values import MIB, quoted
from fumehood.sandbox.guest import wire
from fumehood.tools.result import InvalidInput

MIN_FOLDER_QUOTA = 16 * MIB
# Something else is mounted at each of these, so no folder may be at, in or above one.
_RESERVED = ("/proc", "/sys", "/dev", "/tmp", "/var/tmp", wire.HOME, wire.RUN, wire.RUNTIME)
# A mount at one of these would hide the system's files. A mount further inside is fine.
_SYSTEM_FOLDERS = ("/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/usr/bin", "/usr/lib")
# A mount's path is absolute and of modest size, with no colon, comma or control character.
_MOUNTABLE_PATH = re.compile(r"(/[^/:,\x00-\x1f]{1,255}){1,30}")


class Layout(NamedTuple):
    """The paths of a sandbox's writable folders, of which none is inside another.

    The defaults are the folders of a sandbox that 0.1.0 stored.
    """

    workdir: str = wire.WORKSPACE
    home: str = wire.HOME
    # The other folders are /var/tmp and the image's volumes.
    others: tuple[str, ...] = ()

    @property
    def saved(self) -> tuple[str, ...]:
        """Return the paths of the folders that a checkpoint holds."""
        return (self.workdir, self.home, "/tmp", *self.others)

    def sizes(self, disk: int) -> dict[str, int]:
        """Return each saved folder's quota in bytes, by its path.

        The workspace gets `disk`. Each other folder gets half of that, but at least 16 MiB.
        """
        quotas = dict.fromkeys(self.saved, max(disk // 2, MIN_FOLDER_QUOTA))
        quotas[self.workdir] = disk
        return quotas


def overlap(one: str, other: str) -> bool:
    """Return whether two folders are the same, or one of them is inside the other."""
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def is_mountable(path: str) -> bool:
    """Return whether a writable folder can be mounted at `path` in a sandbox.

    The path must be absolute and normalised, and clear of the system's and fumehood's own folders.
    """
    if not _MOUNTABLE_PATH.fullmatch(path) or posixpath.normpath(path) != path:
        return False
    if path in _SYSTEM_FOLDERS:
        return False
    return not any(overlap(path, reserved) for reserved in _RESERVED)


def parse_workdir(value: Any, name: str) -> str:
    """Return the path that a user gave for the workspace, without a trailing slash.

    Raises `InvalidInput`, which calls the option `name`, if no folder can be mounted there.
    """
    path = value.strip().rstrip("/") if isinstance(value, str) else ""
    if not is_mountable(path):
        raise InvalidInput(
            f"{name} must be an absolute path such as /app, apart from the system's own folders "
            f"and /tmp, not {quoted(value)}"
        )
    return path
