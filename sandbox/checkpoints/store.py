"""Where checkpoints are kept: a folder, or S3-compatible storage. Every failure is an OSError."""

import contextlib
import datetime
import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol

from fumehood.sandbox import space
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, InvalidInput
from fumehood.tools.text import one_line

ID_PREFIX = "store-"  # of the empty objects whose names identify a store


class Store(Protocol):
    """Named objects that never change."""

    def put(self, name: str, data: IO[bytes]) -> None:
        """Return only once the whole object would survive a power cut."""

    def get(self, name: str) -> Iterator[bytes]: ...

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

    def put(self, name: str, data: IO[bytes]) -> None:
        # Nothing refers to an object before this returns, so a half-written one is only garbage.
        if name.startswith(ID_PREFIX):  # later, a missing folder means a missing disk
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            _sync(self._path.parent)
        if space.free_bytes(self._path) < data.seek(0, os.SEEK_END) + space.HEADROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))
        data.seek(0)
        try:
            with open(self._path / name, "wb") as file:
                shutil.copyfileobj(data, file, wire.CHUNK)
                file.flush()
                os.fsync(file.fileno())
            _sync(self._path)
        except OSError:
            self.delete(name)
            raise

    def get(self, name: str) -> Iterator[bytes]:
        with open(self._path / name, "rb") as file:
            yield from iter(lambda: file.read(wire.CHUNK), b"")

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
        os.fsync(fd)
    finally:
        os.close(fd)


class Bucket:
    """Takes its endpoint and credentials from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import S3Store
        except ImportError:
            raise Failure("An s3:// store needs fumehood's `s3` extra. Install it.") from None
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or ""
        retries: Any = {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=10)}
        with _as_os_error():
            self._bucket = S3Store.from_url(
                url,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": "600s",
                    "read_timeout": "20s",
                },
                retry_config=retries,
            )

    def put(self, name: str, data: IO[bytes]) -> None:
        small = data.seek(0, os.SEEK_END) <= 4 * wire.CHUNK
        data.seek(0)
        with _as_os_error():
            body = data.read() if small else iter(lambda: data.read(wire.CHUNK), b"")
            self._bucket.put(name, body, max_concurrency=2)

    def get(self, name: str) -> Iterator[bytes]:
        with _as_os_error():
            yield from (bytes(chunk) for chunk in self._bucket.get(name).stream(wire.CHUNK))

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
        raise OSError(one_line(str(error).partition("\n")[0], 300)) from None


class StoreIds:
    """The ids of a worker's store. A sandbox saved to another one is refused, not opened empty.

    Workers that start together on an empty store may each give it one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.known: list[str] = []

    def look(self) -> list[str]:
        """Raises `OSError`."""
        self.known = self.known or sorted(n for n in self._store.sizes() if n.startswith(ID_PREFIX))
        return self.known

    def confirm(self, expected: str | None) -> str:
        """The id to save under. Raises `Failure` unless this is the store that was `expected`."""
        if expected and expected not in self.known:
            self.known = []
        try:
            if not self.look() and not expected:
                self._store.put(new := ID_PREFIX + secrets.token_hex(6), io.BytesIO())
                self.known = [new]
        except OSError as error:
            raise store_failure("opening", error) from None
        if expected and expected not in self.known:
            raise Failure(
                "This sandbox's checkpoints are not in the worker's store. Give every worker the "
                "same FUMEHOOD_STORE."
            )
        return expected or self.known[0]

    @contextlib.contextmanager
    def using(self, expected: str | None) -> Iterator[str]:
        """`confirm`. After a failure the store may have been swapped, so it is looked at again."""
        try:
            yield self.confirm(expected)
        except Failure:
            self.known = []
            raise


def store_failure(doing: str, error: Exception) -> Failure:
    advice = "Check FUMEHOOD_STORE."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        advice = "Free some space, for instance with `fumehood rm` and `fumehood gc`."
    return Failure(f"The checkpoint store failed while {doing}: {error}. {advice}")
