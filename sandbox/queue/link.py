"""One socket to Redis, with hiredis to pack commands and parse replies.

Importing redis-py would be half of a short command's time. So it is used only to open the socket
of a URL that asks for TLS or has options.
"""

import contextlib
import functools
import select
import socket
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import hiredis

Command = tuple[Any, ...]
_CONNECT_SECONDS, _REPLY_SECONDS = 3, 10


class RedisError(Exception):
    """A command got no usable reply."""


class Lost(RedisError):
    """Redis cannot be reached, has hung up, or is not yet ready."""


class WrongPassword(Lost):
    """Redis wants another one, or none."""


class Refused(RedisError):
    """Redis answered with an error. The message starts with its code, such as NOPERM."""


class Address(NamedTuple):
    """How to open a socket to a Redis, and the commands that begin a conversation."""

    dial: Callable[[], socket.socket]
    greeting: list[Command]


def parse(url: str) -> Address:
    """Raises `ValueError`."""
    parts = urlsplit(url)
    given: dict[str, Any] = dict(parse_qsl(parts.query))
    if not url.lower().startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("no known scheme")
    if parts.scheme == "rediss" or given.keys() - {"db"}:
        dial = _dial_with_options(url)
    elif parts.scheme == "unix":
        dial = functools.partial(_dial_unix, unquote(parts.path))
    else:
        dial = functools.partial(_dial_tcp, parts.hostname or "localhost", parts.port or 6379)
    user = unquote(parts.username or "") or given.get("username")
    password = unquote(parts.password or "") or given.get("password", "")
    number = int(given.get("db") or (parts.scheme != "unix" and parts.path.strip("/")) or 0)
    greeting: list[Command] = []
    if user or password:
        greeting.append(("AUTH", user, password) if user else ("AUTH", password))
    if number:
        greeting.append(("SELECT", number))
    if name := given.get("client_name"):
        greeting.append(("CLIENT", "SETNAME", name))
    return Address(dial, greeting)


def _dial_unix(path: str) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        opened = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        opened.settimeout(_CONNECT_SECONDS)
        opened.connect(path)
        opened.settimeout(_REPLY_SECONDS)
        on_failure.pop_all()
    return opened


def _dial_tcp(host: str, port: int) -> socket.socket:
    opened = socket.create_connection((host, port), _CONNECT_SECONDS)
    opened.settimeout(_REPLY_SECONDS)
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Probes keep a router from forgetting an idle connection, and find one that it has.
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("KEEPIDLE", 30), ("KEEPALIVE", 30), ("KEEPINTVL", 5), ("KEEPCNT", 3)):
        if option := getattr(socket, f"TCP_{name}", None):  # the second is macOS's for the first
            opened.setsockopt(socket.IPPROTO_TCP, option, value)
    return opened


def _dial_with_options(url: str) -> Callable[[], socket.socket]:
    import redis

    pool: Any = redis.ConnectionPool.from_url(
        url,
        socket_timeout=_REPLY_SECONDS,
        socket_connect_timeout=_CONNECT_SECONDS,
        driver_info=None,
    )
    try:
        dialer = pool.make_connection()
    except (TypeError, redis.RedisError) as error:  # an option that it does not know
        raise ValueError(error) from None

    def dial() -> socket.socket:
        try:
            opened: socket.socket = dialer._connect()  # no public method gives the bare socket
        except redis.RedisError as error:
            raise OSError(error) from None
        return opened

    return dial


class Link:
    """For one thread at a time. Methods raise `RedisError`, and after `Lost` it must be closed."""

    def __init__(self, address: Address, buffer: int = 1 << 16) -> None:
        self._reader, self._buffer = hiredis.Reader(), bytearray(buffer)
        try:
            self._socket = address.dial()
        except (OSError, UnicodeError) as error:
            raise Lost(error) from None
        try:
            for command in address.greeting:
                self._greet(command)
        except BaseException:
            self.close()
            raise

    def _greet(self, command: Command) -> None:
        try:
            self.ask(command)
        except Refused as error:
            raise WrongPassword(error) if command[0] == "AUTH" else error from None

    def ask(self, command: Command) -> Any:
        """Send a command, and return its reply."""
        self.send(command)
        return self.read()

    def send(self, *commands: Command) -> None:
        """Each is to be followed by a `read`."""
        try:
            self._socket.sendall(b"".join(map(hiredis.pack_command, commands)))
        except OSError as error:
            raise Lost(error) from None

    def read(self) -> Any:
        """The next reply, as bytes, a number, None or a list of such."""
        try:
            while (reply := self._reader.gets()) is False:
                if not (size := self._socket.recv_into(self._buffer)):
                    raise Lost("it closed the connection")
                self._reader.feed(self._buffer, 0, size)  # type: ignore[arg-type]
        except (OSError, hiredis.ProtocolError) as error:
            raise Lost(error) from None
        if not isinstance(reply, hiredis.ReplyError):
            return reply
        if (said := str(reply)).startswith(("NOAUTH", "WRONGPASS")):
            raise WrongPassword(said)
        raise (Lost if said.startswith(("LOADING", "ERR max number of clients")) else Refused)(said)

    def has_news(self, seconds: float) -> bool:
        """Whether a reply begins within so long, or Redis hangs up."""
        decrypted = self._socket.pending() if hasattr(self._socket, "pending") else 0  # by TLS
        if self._reader.has_data() or decrypted:
            return True
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        return bool(waiting.poll(seconds * 1000))

    def close(self) -> None:
        """Never raises."""
        with contextlib.suppress(OSError):
            self._socket.close()
