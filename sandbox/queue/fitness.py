"""Checks whether a Redis's version, permissions and settings can keep fumehood's promises."""

import contextlib
from typing import NamedTuple

import redis
from redis.exceptions import NoPermissionError

from fumehood.sandbox.queue import keys, replication
from fumehood.sandbox.queue.connection import Database, redis_words, text_fields

# This is the oldest version of Redis that has all our commands.
OLDEST = (6, 2)
# Any key of ours would do in `COMMANDS`, as they are never run.
_KEY = keys.STACK

# This lists every command that is sent or that a script calls, with arguments that parse.
COMMANDS = f"""
    BLMOVE {_KEY} {keys.RQ_QUEUES} LEFT LEFT 1, BLPOP {_KEY} 1, COPY {_KEY} {_KEY}, DEL {_KEY},
    EVALSHA 0 0, EXISTS {_KEY}, EXPIRE {_KEY} 1, GET {_KEY}, HDEL {_KEY} x, HEXISTS {_KEY} x,
    HGET {_KEY} x, HGETALL {_KEY}, HINCRBY {_KEY} x 1, HLEN {_KEY}, HMGET {_KEY} x, HSET {_KEY} x 1,
    HSETNX {_KEY} x 1, HVALS {_KEY}, HKEYS {_KEY}, HSCAN {_KEY} 0, SISMEMBER {_KEY} x,
    LINDEX {_KEY} 0, LLEN {_KEY}, LPOP {_KEY}, LPOS {_KEY} x, LRANGE {_KEY} 0 1, LREM {_KEY} 0 x,
    LTRIM {_KEY} 0 1, PERSIST {_KEY}, PEXPIRE {_KEY} 1, PTTL {_KEY}, PUBLISH {keys.NEWS} x,
    RPUSH {_KEY} x, SADD {_KEY} x, SCAN 0, SCRIPT LOAD x, SET {_KEY} x, SMEMBERS {_KEY},
    SRANDMEMBER {_KEY}, SREM {_KEY} x, SUBSCRIBE {keys.NEWS}, TIME, XADD {_KEY} * x 1,
    XREAD STREAMS {_KEY} 0, ZADD {_KEY} 1 x, ZCARD {_KEY}, ZPOPMIN {_KEY}, ZRANGE {_KEY} 0 1,
    ZRANGEBYSCORE {_KEY} 0 1, ZREM {_KEY} x, ZREMRANGEBYSCORE {_KEY} 0 1, ZREVRANGE {_KEY} 0 1,
    ZSCORE {_KEY} x, SCARD {_KEY}, ZREVRANGEBYSCORE {_KEY} 1 0
"""
# With these settings, Redis syncs each write to disk before it replies.
_SYNC_SETTINGS = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}


class Fitness(NamedTuple):
    """Says what is wrong with a Redis, in words for its operator. Both are "" if all is well."""

    # This says why fumehood cannot work with it at all.
    unusable: str
    # This says why a crash of it would lose writes, which an operator may accept.
    lossy: str

    def problem(self, accept_data_loss: bool) -> str:
        """Return why a worker must not use this Redis, or "" if it may."""
        if self.unusable or accept_data_loss or not self.lossy:
            return self.unusable
        return (
            f"{self.lossy} Change that. If the service does not let you, start workers "
            "with --accept-data-loss."
        )


def examine(db: Database) -> Fitness:
    """Return what is wrong with a Redis, without changing anything in it.

    Raises `Outage` if Redis cannot be reached.
    """
    info, config = db.retry(lambda: _read_settings(db))
    return Fitness(_why_unusable(db, info, config), _why_lossy(db, info, config))


def _why_unusable(db: Database, info: dict[str, str], config: dict[str, str]) -> str:
    """Return why fumehood cannot work with a Redis at all, or "" if it can.

    `info` and `config` are the server's answers to INFO and CONFIG GET.
    """
    where = f"Redis at {db.where}"
    version = info.get("redis_version", "")
    if version and tuple(map(int, version.split(".")[:2])) < OLDEST:
        return f"{where} is version {version}, which lacks BLMOVE. Use 6.2 or later."
    if info.get("cluster_enabled") == "1":
        return f"{where} is a cluster, where a script cannot touch many keys. Use one server."
    if refusal := db.retry(lambda: _first_refused_command(db)):
        return f"{where} refuses {refusal}. Allow it, or use a Redis of 6.2 or later."
    eviction = config.get("maxmemory-policy") or info.get("maxmemory_policy")
    if eviction not in ("noeviction", None):
        return (
            f"{where} has `maxmemory-policy {eviction}`, so it would drop sandboxes and results. "
            "Set it to noeviction."
        )
    return ""


def _why_lossy(db: Database, info: dict[str, str], config: dict[str, str]) -> str:
    """Return why a crash of a Redis would lose writes, or "" if it syncs every one.

    `info` and `config` are the server's answers to INFO and CONFIG GET.
    """
    where = f"Redis at {db.where}"
    if info.get("aof_enabled") == "0":
        config = config | {"appendonly": "no"}
    for name, needed in _SYNC_SETTINGS.items():
        found = config.get(name)
        if found != needed:
            fact = f"has `{name} {found}`" if found else f"does not reveal `{name}` to CONFIG GET"
            return f"{where} {fact}. Without `{name} {needed}`, a crash loses finished work."
    if not info:
        return f"{where} refuses INFO, so its replicas are unknown, and a failover may lose work."
    if info.get("connected_slaves", "0") != "0" and replication.GOOD_REPLICAS not in info:
        return (
            f"{where} has replicas. Without `min-replicas-to-write 1`, a failover loses "
            "finished work."
        )
    return ""


def _read_settings(db: Database) -> tuple[dict[str, str], dict[str, str]]:
    """Return a Redis's INFO, and its CONFIG about syncing and eviction, each by name.

    Either may be empty: managed services often hide CONFIG, and an ACL may hide INFO. Raises
    `redis.RedisError` if Redis is away or still loading its data.
    """
    info: dict[str, str] = {}
    config: dict[str, str] = {}
    with contextlib.suppress(redis.ResponseError):
        info = replication.info_fields(db.send_once(("INFO",), is_awaited=False)[0])
    # Until Redis has read its log, it says that it keeps none.
    if info.get("loading") == "1":
        raise redis.BusyLoadingError("it is loading its data")
    with contextlib.suppress(redis.ResponseError):
        for pattern in ("*append*", "maxmemory-policy"):
            config |= text_fields(db.send_once(("CONFIG", "GET", pattern), is_awaited=False)[0])
    return info, config


def _first_refused_command(db: Database) -> str:
    """Return the first command of ours that Redis refuses, in words, or "" if it takes them all.

    Redis checks a command's name and permissions as it joins a transaction, which we never run.
    """
    connection = db.connect()

    def send(*command: str) -> None:
        """Send a command, and raise if Redis refuses it."""
        connection.send_command(*command)
        connection.read_response()

    try:
        send("MULTI")
        for command in map(str.split, COMMANDS.split(",")):
            try:
                send(*command)
            except redis.ResponseError as error:
                words = redis_words(error)
                if isinstance(error, NoPermissionError) or "unknown command" in words:
                    return f"the command {command[0]} ({words[:200]})"
    except redis.ResponseError:
        pass  # Without a transaction, no command can be tried safely.
    finally:
        connection.disconnect()
    return ""
