"""One loopback address that passes each connection to the next of several ports."""

import contextlib
import itertools
import socket
import threading


class Balancer:
    def __init__(self, ports):
        self._ports = itertools.cycle(ports)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_connections()

    def cut_connections(self):
        for each in list(self._sockets):
            self._hang_up(each)

    def _hang_up(self, each):
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        address = ("127.0.0.1", next(self._ports))
        with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
            self._sockets.add(client)
            back = threading.Thread(target=self._copy, args=(server, client), daemon=True)
            back.start()
            self._copy(client, server)
            back.join()
        self._sockets.discard(client)

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                target.sendall(data)
        self._hang_up(source)
        self._hang_up(target)
