"""Turns the URL of a Redis, or of the Sentinels that watch one, into a way to connect to it."""

import re
import sys
from typing import Any
from urllib.parse import SplitResult, urlsplit

import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool

from fumehood.tools.result import InvalidInput

REPLY_SECONDS = 10
_CONNECT_SECONDS = 3
# A Sentinel that is silent for this long gives way to the next.
_SENTINEL_SECONDS = 1
_SENTINEL_PORT = 26379
_SENTINEL_SUFFIX = "+sentinel"
_CONNECTION_OPTIONS: dict[str, Any] = {
    "socket_timeout": REPLY_SECONDS,
    "socket_connect_timeout": _CONNECT_SECONDS,
    "max_connections": sys.maxsize,
    "driver_info": None,
}
_MALFORMED_URL = (
    "FUMEHOOD_REDIS_URL must look like redis://:password@host:6379/0, rediss://..., "
    "redis+sentinel://:password@host1,host2/name or unix:///path, with special characters in the "
    "password percent-encoded"
)


def pool_for(url: str) -> redis.ConnectionPool:
    """Return a pool that makes connections to a URL. Raises `InvalidInput` if it is malformed."""
    try:
        parts = urlsplit(url)
        if parts.scheme.endswith(_SENTINEL_SUFFIX):
            pool = _sentinel_pool(parts)
        else:
            # redis-py would take a path that is not a number for the database 0.
            if parts.scheme != "unix" and not re.fullmatch(r"/?\d*/?", parts.path):
                raise ValueError("the path is not a database's number")
            lower_case_url = parts.scheme + url[len(parts.scheme) :]
            pool = redis.ConnectionPool.from_url(lower_case_url, **_CONNECTION_OPTIONS)
        # Our replies are read in the shapes of the older protocol, and as bytes.
        pool.connection_kwargs.update(protocol=2, decode_responses=False)
        pool.make_connection()  # This refuses an option that redis-py does not know.
    except (ValueError, TypeError, redis.RedisError):
        raise InvalidInput(_MALFORMED_URL) from None
    return pool


def _sentinel_pool(url: SplitResult) -> redis.ConnectionPool:
    """Return a pool whose connections each ask the Sentinels for the master. Raises `ValueError`.

    The URL's path is the master's name, and then perhaps a database. Its login is the master's.
    """
    path = re.fullmatch(r"/([\w.-]+)(/\d*)?/?", url.path)
    if not path:
        raise ValueError("the path does not name a master")
    login, at_sign, hosts = url.netloc.rpartition("@")
    scheme = url.scheme.removesuffix(_SENTINEL_SUFFIX)
    given: dict[str, Any] = parse_url(f"{scheme}://{login}{at_sign}{path[2] or ''}?{url.query}")
    uses_tls = bool(given.pop("connection_class", None))
    for_sentinels = {name: value for name, value in given.items() if name.startswith("ssl_")}
    for_sentinels |= {
        "ssl": uses_tls,
        "username": given.pop("sentinel_username", None),
        "password": given.pop("sentinel_password", None),
        "socket_timeout": _SENTINEL_SECONDS,
        "socket_connect_timeout": _SENTINEL_SECONDS,
    }
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not all(address.hostname for address in addresses):
        raise ValueError("a Sentinel has no host")
    places = [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses]
    sentinels = Sentinel(places, sentinel_kwargs=for_sentinels)
    options = _CONNECTION_OPTIONS | given
    return SentinelConnectionPool(path[1], sentinels, ssl=uses_tls, **options)  # type: ignore[no-untyped-call]
