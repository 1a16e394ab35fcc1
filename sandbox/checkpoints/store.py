"""Where checkpoints are kept: a folder, or S3-compatible storage. Every failure is an OSError."""

import contextlib
import datetime
import errno
import os
import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from fumehood.sandbox.config import disk
from fumehood.sandbox.queue.catalog import Catalog
from fumehood.tools.result import Failure, InvalidInput
from fumehood.tools.text import one_line

ID_PREFIX = "store-"  # of the empty objects whose names identify a store
Range = tuple[int, int]  # start and end

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With its last try, a request gives up within two minutes, which is before any caller does.
_RETRIES: Any = {
    "max_retries": 8,
    "retry_timeout": datetime.timedelta(seconds=45),
    "backoff": {
        "init_backoff": datetime.timedelta(seconds=0.5),
        "max_backoff": datetime.timedelta(seconds=10),
        "base": 3,
    },
}


class Store(Protocol):
    """Named objects that never change."""

    def put(self, name: str, data: bytes) -> None:
        """Return only once the whole object would survive a power cut."""

    def read(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        """Raises `FileNotFoundError` for a missing object."""

    def uncache(self, name: str) -> None:
        """Hear that an object will not be read soon."""

    def size(self, name: str) -> int | None:
        """None for a missing object."""

    def delete(self, name: str) -> None:
        """A missing object is no error."""

    def sizes(self) -> dict[str, int]: ...


def open_store(place: str, stack: str) -> Store:
    """Each Redis has its own folder, so that one stack's `gc` cannot harm another's objects."""
    if place.startswith("s3://"):
        return Bucket(f"{place.rstrip('/')}/{stack}")
    if "://" in place.removeprefix("file://"):
        raise InvalidInput(f"FUMEHOOD_STORE must be a folder or s3://bucket/prefix, not {place}")
    return Folder(Path(place.removeprefix("file://"), stack))


class Folder:
    """It leaves some room on its disk, which a Redis may share."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, name: str, data: bytes) -> None:
        # Nothing refers to an object before this returns, so a half-written one is only garbage.
        if name.startswith(ID_PREFIX):  # later, a missing folder means a missing disk
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            _sync(self._path.parent)
        if disk.free_bytes(self._path) < len(data) + disk.HEADROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))
        try:
            with open(self._path / name, "wb") as file:
                file.write(data)
                file.flush()
                disk.flush_to_disk(file.fileno())
            _sync(self._path)
        except OSError:
            self.delete(name)
            raise

    def read(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        with open(self._path / name, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), end - start, start) for start, end in ranges]

    def uncache(self, name: str) -> None:
        if sys.platform == "linux":
            with open(self._path / name, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def size(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._path / name).stat().st_size
        return None

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def sizes(self) -> dict[str, int]:
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self._path.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    found[path.name] = path.stat().st_size
        return found


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        disk.flush_to_disk(fd)
    finally:
        os.close(fd)


class Bucket:
    """Takes its endpoint and credentials from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise Failure("An s3:// store needs fumehood's `s3` extra. Install it.") from None
        if os.environ.get("AWS_PROFILE") and not os.environ.get("AWS_ACCESS_KEY_ID"):
            raise Failure(
                "An s3:// store does not read AWS_PROFILE. Unset it, or give the profile's keys "
                'with `eval "$(aws configure export-credentials --format env)"`.'
            )
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        with _as_os_error():
            self._bucket = S3Store.from_url(
                url,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": "60s",
                    "read_timeout": "20s",
                },
                retry_config=_RETRIES,
            )

    def put(self, name: str, data: bytes) -> None:
        with _as_os_error():
            self._bucket.put(name, data, use_multipart=False)

    def read(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        starts, ends = zip(*ranges, strict=True)
        with _as_os_error():
            return [bytes(part) for part in self._bucket.get_ranges(name, starts=starts, ends=ends)]

    def uncache(self, name: str) -> None:
        pass

    def size(self, name: str) -> int | None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            return self._bucket.head(name)["size"]
        return None

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._bucket.delete(name)

    def sizes(self) -> dict[str, int]:
        with _as_os_error():
            return {row["path"]: row["size"] for page in self._bucket.list() for row in page}


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    from obstore.exceptions import BaseError

    try:
        yield
    except BaseError as error:
        # Only these two parts of S3's answer are quoted, since the rest may hold the token.
        said = (re.search(f"<{tag}>([^<]*)", str(error)) for tag in ("Code", "Message"))
        cause = ": ".join(found[1] for found in said if found)
        raise OSError(one_line(cause or str(error).partition("\n")[0], 400)) from None


class StoreIds:
    """The ids of a worker's store. A sandbox saved to another one is refused, not opened empty.

    A store gets one id. Workers of 0.1.0 could each give it their own, and then the first counts.
    """

    def __init__(self, store: Store, catalog: Catalog) -> None:
        self._store, self._catalog = store, catalog
        self.known: list[str] = []

    def look(self) -> list[str]:
        """Raises `OSError`."""
        self.known = self.known or sorted(n for n in self._store.sizes() if n.startswith(ID_PREFIX))
        return self.known

    def confirm(self, expected: str | None) -> str:
        """The id to work under. Raises `Failure` unless this is the store that was `expected`."""
        if expected and expected not in self.known:
            self.known = []
        try:
            if not (known := self.look()) and not expected:
                with self._catalog.turn("new-store"):
                    if not (known := self.look()):
                        self._store.put(new := ID_PREFIX + secrets.token_hex(6), b"")
                        known = self.known = [new]
        except OSError as error:
            raise store_failure("opening", error) from None
        if expected and expected not in known:
            raise Failure(
                "This sandbox's checkpoints are not in the worker's store. Give every worker the "
                "same FUMEHOOD_STORE."
            )
        return known[0]

    def doubt(self) -> None:
        """After a failure the store may have been swapped, so it is looked at again."""
        self.known = []


def store_failure(doing: str, error: Exception) -> Failure:
    advice = "Check FUMEHOOD_STORE."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        advice = "Free some space, for instance with `fumehood rm` and `fumehood gc`."
    return Failure(f"The checkpoint store failed while {doing}: {error}. {advice}")
