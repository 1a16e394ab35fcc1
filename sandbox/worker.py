"""A worker: takes sandboxes while it has room, keeps its lease alive, and drains on request."""

import contextlib
import json
import logging
import os
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable

import redis

from fumehood.sandbox import jobs, keys, lockdown
from fumehood.sandbox.config import WorkerConfig
from fumehood.sandbox.connection import Connection, paired
from fumehood.sandbox.engine import STACK_LABEL, WORKER_LABEL, Engine
from fumehood.sandbox.holder import Holder
from fumehood.sandbox.host import Host
from fumehood.sandbox.janitor import Janitor
from fumehood.sandbox.ledger import Ledger, decoded
from fumehood.sandbox.live import LiveSandbox
from fumehood.sandbox.policy import Policy, parse_policy
from fumehood.tools.result import Failure, Json

LEASE_SECONDS = 4
_MEMORY_SHARE = 0.8  # of the engine's memory, above which no sandbox is admitted
log = logging.getLogger("fumehood")


class Worker:
    def __init__(self, url: str, config: WorkerConfig) -> None:
        self.id = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(3)}"
        engine = Engine(config.egress.max_connections)
        lockdown.check_engine(engine.info)
        self._ledger = Ledger(Connection(url, patience=float("inf")))
        self._host = Host(config, self._ledger, engine)
        engine.labels = {STACK_LABEL: self._host.stack, WORKER_LABEL: self.id}
        self._holders: dict[str, Holder] = {}
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def drain(self) -> None:
        """Take no more work; `run` returns once calls have finished and sandboxes are parked."""
        self._ledger.db.patience = 10
        self._host.draining.set()

    def on_signal(self, *_: object) -> None:
        """The first signal drains. Another cancels the calls that still run."""
        if self._host.draining.is_set():
            for holder in list(self._holders.values()):
                holder.cancel_calls()
        self.drain()

    def run(self, ready: Callable[[], None] = lambda: None) -> None:
        host = self._host
        with contextlib.suppress(ValueError, OSError):  # each sandbox needs a few descriptors
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10240, most))
        if host.config.metrics:
            host.metrics.serve(host.config.metrics, lambda: len(self._holders))
        self._beat()
        beating = self._every(1, self._beat)
        self._every(0, self._listen)
        self._every(0.25, self._make_room)
        self._every(2, Janitor(host).sweep)
        log.info("worker ready", extra={"worker": self.id, "capacity": host.config.capacity})
        ready()
        try:
            self._admit()
        finally:
            self.drain()
            for thread in self._threads:
                thread.join()
            host.pool.close()
            self._stopped.set()
            beating.join()
            self._ledger.db("DEL", keys.WORKER + self.id, keys.INBOX + self.id)
            self._ledger.op("sweep")
            log.info("worker stopped", extra={"worker": self.id})

    def _every(self, seconds: float, chore: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            while not self._stopped.wait(seconds):
                try:
                    chore()
                except Exception as error:
                    log.warning(
                        "chore failed", extra={"chore": chore.__name__, "error": str(error)}
                    )
                    self._stopped.wait(1)

        thread = threading.Thread(target=repeat, name=chore.__name__, daemon=True)
        thread.start()
        return thread

    def _memory(self) -> int:
        return sum(holder.box.memory for holder in list(self._holders.values()))

    def _short_of_memory(self) -> bool:
        total = self._host.engine.info["MemTotal"]
        return bool(self._memory() > total * _MEMORY_SHARE or _available(total) < total * 0.05)

    def _has_room(self) -> bool:
        held = len(self._holders)
        return held < self._host.config.capacity and not (held and self._short_of_memory())

    def _beat(self) -> None:
        host, holders = self._host, list(self._holders.values())
        state = {
            "id": self.id,
            "pid": os.getpid(),
            "sandboxes": len(holders),
            "busy": sum(bool(holder.calls) for holder in holders),
            "capacity": host.config.capacity,
            "warm": len(host.pool),
            "memory": self._memory(),
            "engine_memory": host.engine.info["MemTotal"],
            "draining": host.draining.is_set(),
            "policy": None if host.config.unlimited else host.config.ceiling.to_json(),
            "stores": host.marks,
        }
        self._ledger.op("beat", self.id, json.dumps(state), LEASE_SECONDS * 1000, host.stack)

    def _listen(self) -> None:
        if message := self._ledger.db("BLPOP", keys.INBOX + self.id, 1):
            what, token, *call_id = json.loads(message[1])
            holder = self._holders.get(token)
            if holder and what == "revoke":
                self._holders.pop(token, None)
                threading.Thread(target=holder.revoke, daemon=True).start()
            elif holder and (call := holder.calls.get(call_id[0])):
                call.cancel.set()

    def _make_room(self) -> None:
        """Park idle sandboxes when others wait or memory is short; those with servers last."""
        if self._has_room():
            return
        count, seconds = self._ledger.waiting()
        holders = list(self._holders.values())
        wanted = max(count * (seconds > 0.2), self._short_of_memory()) - sum(
            h.evicted for h in holders
        )
        idle = [
            h for h in holders if not h.evicted and h.idle_for() > (15 if h.box.background else 1)
        ]
        idle.sort(key=lambda holder: (holder.box.background, holder.idle_since))
        for holder in idle[: max(wanted, 0)]:
            holder.evicted = True

    def _admit(self) -> None:
        line = jobs.Line(self._ledger.db, keys.OPEN_QUEUE, jobs.open_sandbox, str)
        while not self._host.draining.is_set():
            try:
                if self._has_room():
                    line.serve_one(self._open)
                else:
                    time.sleep(0.02)
            except redis.RedisError:
                time.sleep(0.1)  # a sweep sends the job again
            except Exception as error:
                log.warning("open failed", extra={"error": repr(error)})
                time.sleep(1)

    def _open(self, _: str, name: str) -> None:
        if self._host.draining.is_set() or self._suits_another(name):
            self._ledger.op("decline", name)
            time.sleep(0.2)
            return
        token = secrets.token_hex(8)
        if not (claim := self._ledger.op("claim", name, self.id, token)):
            return
        record = decoded(paired(claim[0]))
        box = LiveSandbox(self._host, name, record, claim[1])
        holder = self._holders[token] = Holder(box, token, int(record.get("opens", 0)))
        thread = threading.Thread(target=self._hold, args=(holder,), name=name, daemon=True)
        thread.start()
        self._threads = [thread, *(other for other in self._threads if other.is_alive())]

    def _hold(self, holder: Holder) -> None:
        ids = {"worker": self.id, "sandbox": holder.box.name}
        log.info("opened", extra=ids)
        try:
            holder.serve()
            log.info("released", extra=ids)
        except Exception:
            log.exception("sandbox abandoned", extra=ids)
        finally:
            self._holders.pop(holder.token, None)

    def _suits_another(self, name: str) -> bool:
        """Whether this worker would refuse a sandbox that another would not."""
        record, config = self._ledger.box(name), self._host.config
        if not record:
            return False
        asked, store = json.loads(record["policy"]), record.get("store")
        with contextlib.suppress(Failure):
            config.ceiling.grant(asked, config.unlimited)
            if store:
                self._host.store_name(store)
            return False
        others = (w for w in self._ledger.workers() if w["id"] != self.id and not w["draining"])
        return any(_would_open(worker, asked, store) for worker in others)


def _would_open(worker: Json, asked: Json, store: str | None) -> bool:
    try:
        Policy(**parse_policy(worker["policy"] or {})).grant(asked, worker["policy"] is None)
    except Failure:
        return False
    return not store or store in worker["stores"]


def _available(engine_memory: int) -> float:
    """Free memory, if the engine is on this machine. It covers other workers and programs too."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        total, _, available = (int(next(file).split()[1]) * 1024 for _ in range(3))
        if total == engine_memory:
            return available
    return float("inf")
