"""Locks among all the processes of a stack. A lock is a lease, so it ends with its holder."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.scripts import Script

_RENEWALS_IN_A_LEASE = 5
_POLL_SECONDS = 0.05


class Locks:
    """Takes and reads the named locks of one database. Threads may share it."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._op = Script(db, "leases.lua")

    def holder(self, name: str) -> str:
        """Return the token that has a lock now, or an empty string if the lock is free."""
        token: bytes = self._db("GET", keys.LOCK + name) or b""
        return token.decode()

    @contextlib.contextmanager
    def lock(self, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[str]:
        """Take a lock for the block, and yield its token.

        `on_wait` is called again and again while another has the lock. If this process is silent
        for the lock's whole length, it loses the lock for good.
        """
        token = secrets.token_hex(8)
        while True:
            milliseconds = self._op("lock", name=name, token=token, acquire=True)
            if milliseconds:
                break
            on_wait()
            time.sleep(_POLL_SECONDS)
        released = threading.Event()

        def renew() -> None:
            """Renew the lock until it is released."""
            while not released.wait(milliseconds / 1000 / _RENEWALS_IN_A_LEASE):
                self._op("lock", name=name, token=token)

        threading.Thread(target=renew, name="lock", daemon=True).start()
        try:
            yield token
        finally:
            released.set()
            self._op("lock", name=name, token=token, release=True)
