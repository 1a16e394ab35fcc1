"""Stands between processes and a socket that a test started, and can cut them off."""

import contextlib
import socket
import threading
from pathlib import Path


class Relay:
    """Listens at the Unix socket `path`. `target` is another such path, or a loopback port."""

    def __init__(self, path, target):
        self.path, self._target = Path(path), target
        self._links, self._listener = set(), None
        self.passed = 0  # bytes, both ways
        self.flowing = threading.Event()  # Clearing this holds all bytes back, with no error.
        self.flowing.set()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._listener = socket.create_server(str(self.path), family=socket.AF_UNIX, backlog=256)
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def cut(self):
        """Drop every connection. New ones are still taken."""
        for link in list(self._links):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=listener.accept()[:1], daemon=True).start()

    def _join(self, near):
        is_port = isinstance(self._target, int)
        with near, socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as far:
            if not far.connect_ex(("127.0.0.1", self._target) if is_port else self._target):
                self._links |= {near, far}
                back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                back.start()
                self._pump(near, far)
                back.join()
                self._links -= {near, far}

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                self.flowing.wait()
                sink.sendall(data)
                self.passed += len(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
