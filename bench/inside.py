"""A terminal and a port, beside the plain ways to have them."""

import contextlib
import os
import pty
import socket
import subprocess
import sys
from collections.abc import Iterator

from bench import peers
from bench.measure import Action, bash, race, show, stack
from tests.support.fleet import FUMEHOOD, free_port, until

_ECHOES = ["sh", "-c", "stty raw -echo; printf R; cat"]
_SIZE = 256 << 20
_SERVER = f"""import socket, sys
server, block = socket.create_server(("127.0.0.1", int(sys.argv[1]))), bytes(1 << 20)
while True:
    with server.accept()[0] as peer:
        for _ in range({_SIZE >> 20}):
            peer.sendall(block)
"""


@contextlib.contextmanager
def _terminal(command: list[str], env: dict[str, str]) -> Iterator[Action]:
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)

    def keystroke() -> None:
        os.write(ours, b"x")
        if (echo := os.read(ours, 100)) != b"x":
            raise RuntimeError(f"expected x, got {echo!r}")

    try:
        while not os.read(ours, 4096).endswith(b"R"):
            pass
        yield keystroke
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def terminal() -> None:
    """A keystroke's echo, from one end of a pseudo-terminal and back."""
    with stack() as fleet, contextlib.ExitStack() as undo:
        fleet.worker()
        bash(fleet.client.sandbox("typed"), "true")
        plain = fleet.docker.containers.run(
            peers.IMAGE, "sleep 600", network_mode="none", detach=True
        )
        undo.callback(plain.remove, force=True)
        commands = {
            "fumehood attach": [FUMEHOOD, "attach", "typed", *_ECHOES],
            "docker exec -it": ["docker", "exec", "-it", plain.id, *_ECHOES],
        }
        keys = {name: undo.enter_context(_terminal(c, fleet.env)) for name, c in commands.items()}
        show(race({name: (key, 100) for name, key in keys.items()}), "docker exec -it")


def _download(port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as server:
        buffer = bytearray(1 << 20)
        if (size := sum(iter(lambda: server.recv_into(buffer), 0))) != _SIZE:
            raise RuntimeError(f"only {size} bytes came")


def port() -> None:
    """256 MiB from a server."""
    with stack() as fleet:
        fleet.worker()
        fleet.spawn([sys.executable, "-c", _SERVER, plain := free_port()])
        (box := fleet.client.sandbox()).write_bytes("server.py", _SERVER.encode())
        bash(box, "python3 server.py 8000 &")
        until(lambda: ":1F40" in bash(box, "cat /proc/net/tcp"))
        with box.forward(8000, 0) as forward:
            ports = {"fumehood forward": forward.port, "plain loopback": plain}
            samples = race({n: (lambda p=p: _download(p), 1) for n, p in ports.items()}, 5)
        show(samples, "plain loopback")
