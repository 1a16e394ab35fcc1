"""Whether a Redis can keep fumehood's promises: its version, its permissions and its settings."""

import contextlib
from typing import NamedTuple

from fumehood.sandbox.queue import keys
from fumehood.sandbox.queue.connection import Connection, decoded
from fumehood.sandbox.queue.link import Lost, Refused

OLDEST = (6, 2)
_K = keys.STACK

# Every command that is sent or that a script calls, with arguments that parse.
COMMANDS = f"""
    BLMOVE {_K} {keys.RQ_QUEUES} LEFT LEFT 1, BLPOP {_K} 1, COPY {_K} {_K}, DEL {_K},
    EVALSHA 0 0, EXISTS {_K}, EXPIRE {_K} 1, GET {_K}, HDEL {_K} x, HEXISTS {_K} x, HGET {_K} x,
    HGETALL {_K}, HINCRBY {_K} x 1, HLEN {_K}, HMGET {_K} x, HSET {_K} x 1, HSETNX {_K} x 1,
    HVALS {_K},
    HKEYS {_K}, HSCAN {_K} 0, SISMEMBER {_K} x,
    LINDEX {_K} 0, LLEN {_K}, LPOP {_K}, LPOS {_K} x, LRANGE {_K} 0 1, LREM {_K} 0 x,
    LTRIM {_K} 0 1, PERSIST {_K}, PEXPIRE {_K} 1, PTTL {_K}, PUBLISH {keys.NEWS} x, RPUSH {_K} x,
    SADD {_K} x, SCAN 0, SCRIPT LOAD x, SET {_K} x, SMEMBERS {_K}, SRANDMEMBER {_K}, SREM {_K} x,
    SUBSCRIBE {keys.NEWS}, TIME, XADD {_K} * x 1, XREAD STREAMS {_K} 0, ZADD {_K} 1 x, ZCARD {_K},
    ZPOPMIN {_K}, ZRANGE {_K} 0 1, ZRANGEBYSCORE {_K} 0 1, ZREM {_K} x, ZREMRANGEBYSCORE {_K} 0 1,
    ZREVRANGE {_K} 0 1, ZSCORE {_K} x
"""
_SYNCED = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}


class Fitness(NamedTuple):
    """What is wrong with a Redis, in words for its operator. Each is empty if nothing is."""

    unusable: str
    lossy: str  # a crash of it would lose writes, which an operator may accept

    def problem(self, accept_data_loss: bool) -> str:
        """Why a worker must not use it, or nothing."""
        if self.unusable or accept_data_loss or not self.lossy:
            return self.unusable
        return (
            f"{self.lossy} Change that. If the service cannot sync every write, start workers "
            "with --accept-data-loss."
        )


def examine(db: Connection) -> Fitness:
    """Changes nothing in Redis. Raises `Outage` if it cannot be reached."""
    info, config = db.persist(lambda: _settings(db))
    where, version = f"Redis at {db.where}", info.get("redis_version", "")
    eviction = config.get("maxmemory-policy") or info.get("maxmemory_policy")
    unusable = ""
    if version and tuple(map(int, version.split(".")[:2])) < OLDEST:
        unusable = f"{where} is version {version}, which lacks BLMOVE. Use 6.2 or later."
    elif info.get("cluster_enabled") == "1":
        unusable = f"{where} is a cluster, where a script cannot touch many keys. Use one server."
    elif refusal := db.persist(lambda: _refusal(db)):
        unusable = f"{where} refuses {refusal}. Allow it, or use a Redis of 6.2 or later."
    elif eviction not in ("noeviction", None):
        unusable = (
            f"{where} has `maxmemory-policy {eviction}`, so it would drop sandboxes and results. "
            "Set it to noeviction."
        )
    if info.get("aof_enabled") == "0":
        config["appendonly"] = "no"
    for name, right in _SYNCED.items():
        if (found := config.get(name)) != right:
            fact = f"has `{name} {found}`" if found else f"does not reveal `{name}` to CONFIG GET"
            lossy = f"{where} {fact}. Without `{name} {right}`, a crash loses finished work."
            return Fitness(unusable, lossy)
    return Fitness(unusable, "")


def _settings(db: Connection) -> tuple[dict[str, str], dict[str, str]]:
    """Managed services often hide CONFIG, and an ACL may hide INFO."""
    info: dict[str, str] = {}
    config: dict[str, str] = {}
    with contextlib.suppress(Refused):
        lines = db.together(("INFO",))[0].decode(errors="replace").splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
    if info.get("loading") == "1":  # until it has read its log, it says that it keeps none
        raise Lost("it is loading its data")
    with contextlib.suppress(Refused):
        for pattern in ("*append*", "maxmemory-policy"):
            config |= decoded(db.together(("CONFIG", "GET", pattern))[0])
    return info, config


def _refusal(db: Connection) -> str:
    """Redis checks a command's name and permissions as it joins a transaction, which we discard."""
    with contextlib.closing(db.new_link()) as link, contextlib.suppress(Refused):
        link.ask(("MULTI",))  # if even this is refused, nothing can be tried safely
        for command in map(str.split, COMMANDS.split(",")):
            try:
                link.ask(tuple(command))
            except Refused as error:
                if str(error).startswith("NOPERM") or "unknown command" in str(error):
                    return f"the command {command[0]} ({str(error)[:200]})"
    return ""
