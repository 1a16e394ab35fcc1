"""Where a sandbox's writable folders are. It is chosen once, and kept with its checkpoints."""

import posixpath
import re
from typing import Any, NamedTuple

from fumehood.sandbox.config.options import MIB, quoted
from fumehood.sandbox.guest import wire
from fumehood.tools.result import InvalidInput

_TAKEN = ("/proc", "/sys", "/dev", "/tmp", "/var/tmp", wire.HOME, wire.RUN, wire.RUNTIME)
_SYSTEMS_OWN = ("/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/usr/bin", "/usr/lib")


class Layout(NamedTuple):
    """No folder is inside another. The defaults are those of 0.1.0."""

    workdir: str = wire.WORKSPACE
    home: str = wire.HOME
    others: tuple[str, ...] = ()  # /var/tmp, and the image's volumes

    @property
    def saved(self) -> tuple[str, ...]:
        """The folders that a checkpoint holds."""
        return (self.workdir, self.home, "/tmp", *self.others)

    def sizes(self, disk: int) -> dict[str, int]:
        """The quota of each saved folder."""
        return dict.fromkeys(self.saved, max(disk // 2, 16 * MIB)) | {self.workdir: disk}


def overlap(one: str, other: str) -> bool:
    """Whether one of two folders is, or is inside, the other."""
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")


def is_free(path: str) -> bool:
    """Whether a folder can be mounted there."""
    is_plain = re.fullmatch(r"(/[^/:,\x00-\x1f]{1,255}){1,30}", path)
    is_normal = is_plain and posixpath.normpath(path) == path and path not in _SYSTEMS_OWN
    return bool(is_normal) and not any(overlap(path, taken) for taken in _TAKEN)


def parse_workdir(value: Any, name: str) -> str:
    """Raises `InvalidInput`."""
    path = value.strip().rstrip("/") if isinstance(value, str) else ""
    if not is_free(path):
        raise InvalidInput(
            f"{name} must be an absolute path such as /app, apart from the system's own folders "
            f"and /tmp, not {quoted(value)}"
        )
    return path
