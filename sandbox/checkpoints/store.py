"""The store, where checkpoints are kept: a folder, or S3-compatible storage."""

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

# A store's id is the name of an empty object in it, which starts with this prefix.
ID_PREFIX = "store-"
# A range of an object's bytes is its start and its end. The end is not included.
Range = tuple[int, int]

_MAX_ERROR_LENGTH = 400
# The first of these variables that is set gives S3's endpoint.
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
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
    """A set of named objects, which never change. Methods raise `OSError` for every failure."""

    def put(self, name: str, data: bytes) -> None:
        """Store an object, and return only once all of it would survive a power cut."""

    def read(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        """Return the bytes of each range of an object. Raises `FileNotFoundError` if missing."""

    def uncache(self, name: str) -> None:
        """Drop an object from this machine's memory, because it will not be read soon."""

    def size(self, name: str) -> int | None:
        """Return an object's size in bytes, or None if it is missing."""

    def delete(self, name: str) -> None:
        """Delete an object. A missing one is no error."""

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of every object, keyed by name."""


def open_store(place: str, stack: str) -> Store:
    """Return the store at `place`, which is a folder, a `file://` URL or `s3://bucket/prefix`.

    `stack` is the id of the Redis. Each Redis has its own subfolder, so that one stack's `gc`
    cannot harm another's objects. Raises `InvalidInput` for any other kind of URL.
    """
    if place.startswith("s3://"):
        return BucketStore(f"{place.rstrip('/')}/{stack}")
    folder = place.removeprefix("file://")
    if "://" in folder:
        raise InvalidInput(f"FUMEHOOD_STORE must be a folder or s3://bucket/prefix, not {place}")
    return FolderStore(Path(folder, stack))


class FolderStore:
    """A `Store` in a folder, with a file for each object.

    It leaves some room free on its disk, which a Redis may share.
    """

    def __init__(self, path: Path) -> None:
        """Use the folder at `path`. It is made when the store's id is put."""
        self._path = path

    def put(self, name: str, data: bytes) -> None:
        """Write an object as a file, and sync the file and the folder to disk.

        Raises `OSError` on any failure, and also if the disk would be left with too little room.
        """
        # Nothing refers to an object before this returns, so a half-written one is only garbage.
        if name.startswith(ID_PREFIX):
            # Only a new store's id makes the folder. Later, a missing folder means a missing disk.
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            _sync_folder(self._path.parent)
        if disk.free_bytes(self._path) < len(data) + disk.HEADROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))
        try:
            with open(self._path / name, "wb") as file:
                file.write(data)
                file.flush()
                disk.flush_to_disk(file.fileno())
            _sync_folder(self._path)
        except OSError:
            self.delete(name)
            raise

    def read(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        """Return the bytes of each range of an object. Raises `FileNotFoundError` if missing."""
        with open(self._path / name, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), end - start, start) for start, end in ranges]

    def uncache(self, name: str) -> None:
        """Ask Linux to drop an object from its page cache. On other systems, do nothing."""
        if sys.platform == "linux":
            with open(self._path / name, "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def size(self, name: str) -> int | None:
        """Return an object's size in bytes, or None if it is missing."""
        with contextlib.suppress(FileNotFoundError):
            return (self._path / name).stat().st_size
        return None

    def delete(self, name: str) -> None:
        """Delete an object's file. A missing one is no error."""
        (self._path / name).unlink(missing_ok=True)

    def sizes(self) -> dict[str, int]:
        """Return the size of every object, by name. A missing folder has no objects."""
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self._path.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    found[path.name] = path.stat().st_size
        return found


def _sync_folder(folder: Path) -> None:
    """Flush a folder's list of names to disk, so that a new name survives a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        disk.flush_to_disk(fd)
    finally:
        os.close(fd)


class BucketStore:
    """A `Store` in an S3 bucket. The endpoint and credentials come from the AWS_* variables."""

    def __init__(self, url: str) -> None:
        """Make a client for `url`, which is `s3://bucket/prefix`.

        Raises `Failure` if the `s3` extra is not installed, or if AWS_PROFILE is set without keys.
        """
        try:
            from obstore.store import S3Store
        except ImportError:
            raise Failure("An s3:// store needs fumehood's `s3` extra. Install it.") from None
        if os.environ.get("AWS_PROFILE") and not os.environ.get("AWS_ACCESS_KEY_ID"):
            raise Failure(
                "An s3:// store does not read AWS_PROFILE. Unset it, or give the profile's keys "
                'with `eval "$(aws configure export-credentials --format env)"`.'
            )
        with _as_os_error():
            self._bucket = S3Store.from_url(
                url,
                client_options={
                    "allow_http": _s3_endpoint().startswith("http://"),
                    "timeout": "60s",
                    "read_timeout": "20s",
                },
                retry_config=_RETRIES,
            )

    def put(self, name: str, data: bytes) -> None:
        """Upload an object in one request."""
        with _as_os_error():
            self._bucket.put(name, data, use_multipart=False)

    def read(self, name: str, ranges: Sequence[Range]) -> list[bytes]:
        """Download each range of an object. Raises `FileNotFoundError` if the object is missing."""
        starts, ends = zip(*ranges, strict=True)
        with _as_os_error():
            return [bytes(part) for part in self._bucket.get_ranges(name, starts=starts, ends=ends)]

    def uncache(self, name: str) -> None:
        """Do nothing, because this machine does not cache a bucket's objects."""

    def size(self, name: str) -> int | None:
        """Return an object's size in bytes, or None if it is missing."""
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            return self._bucket.head(name)["size"]
        return None

    def delete(self, name: str) -> None:
        """Delete an object from the bucket. A missing one is no error."""
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._bucket.delete(name)

    def sizes(self) -> dict[str, int]:
        """Return the size of every object under the prefix, by name."""
        with _as_os_error():
            return {row["path"]: row["size"] for page in self._bucket.list() for row in page}


def _s3_endpoint() -> str:
    """Return the URL of the S3 endpoint that the environment sets, or "" if it sets none."""
    for variable in _ENDPOINT_VARIABLES:
        if endpoint := os.environ.get(variable):
            return endpoint
    return ""


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Turn the S3 client's errors inside the `with` into an `OSError` with a one-line cause."""
    from obstore.exceptions import BaseError

    try:
        yield
    except BaseError as error:
        # Only these two parts of S3's answer are quoted, since the rest may hold the token.
        matches = (re.search(f"<{tag}>([^<]*)", str(error)) for tag in ("Code", "Message"))
        cause = ": ".join(match[1] for match in matches if match)
        first_line = str(error).partition("\n")[0]
        raise OSError(one_line(cause or first_line, _MAX_ERROR_LENGTH)) from None


class StoreIds:
    """Finds and remembers the ids of a worker's store.

    They let a worker refuse a sandbox that was saved to another store, rather than open it empty.
    A store gets one id. Workers of 0.1.0 could each give it their own, and then the first in sorted
    order counts.
    """

    def __init__(self, store: Store, catalog: Catalog) -> None:
        """Start with no id known. `catalog` provides the lock under which a store gets its id."""
        self._store = store
        self._catalog = catalog
        # The ids that were last found in the store, sorted.
        self.known: list[str] = []

    def list_ids(self) -> list[str]:
        """Return the store's ids, sorted. A new store has none.

        The store is listed only if no id is remembered. Raises `OSError` if that fails.
        """
        if not self.known:
            self.known = sorted(name for name in self._store.sizes() if name.startswith(ID_PREFIX))
        return self.known

    def confirm(self, expected: str | None) -> str:
        """Check that this is the right store for a sandbox, and return the id to work under.

        `expected` is the id of the store that has the sandbox's checkpoints, or None if it has none
        yet. In that case a store without an id is given one. Raises `Failure` if the store fails,
        or is not the expected one.
        """
        if expected and expected not in self.known:
            self.known = []
        try:
            known = self.list_ids()
            if not known and not expected:
                known = self._create_id()
        except OSError as error:
            raise store_failure("opening", error) from None
        if expected and expected not in known:
            raise Failure(
                "This sandbox's checkpoints are not in the worker's store. Give every worker the "
                "same FUMEHOOD_STORE."
            )
        return known[0]

    def _create_id(self) -> list[str]:
        """Give the store an id, unless another worker just has, and return the store's ids.

        Raises `OSError` if the store fails.
        """
        with self._catalog.locks.lock("new-store"):
            known = self.list_ids()
            if not known:
                new_id = ID_PREFIX + secrets.token_hex(6)
                self._store.put(new_id, b"")
                known = [new_id]
                self.known = known
            return known

    def forget(self) -> None:
        """Forget the remembered ids, because after a failure the store may have been swapped."""
        self.known = []


def store_failure(doing: str, error: Exception) -> Failure:
    """Return the `Failure` that tells the user of an error in the store, with advice.

    `doing` is a word such as "saving", which completes "The checkpoint store failed while".
    """
    advice = "Check FUMEHOOD_STORE."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        advice = "Free some space, for instance with `fumehood rm` and `fumehood gc`."
    return Failure(f"The checkpoint store failed while {doing}: {error}. {advice}")
