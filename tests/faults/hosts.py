"""Several hosts on one machine: network namespaces on a bridge, which is in this process's own.

Run it under `unshare --net`, so that the machine's network is left alone.
"""

import contextlib
import os
import secrets
import subprocess
from pathlib import Path

import redis

from tests.support.engine import OwnEngine
from tests.support.fleet import FUMEHOOD, REDIS_SERVER, until
from tests.support.seaweed import Seaweed

# A packet for this hardware address reaches nobody, and its sender is not told.
_NOWHERE = "02:00:00:00:00:99"


class Host:
    def __init__(self, number, prefix=()):
        self.address, self.prefix = f"10.99.0.{number}", prefix

    def ip(self, command, check=True):
        subprocess.run([*self.prefix, "ip", *command.split()], check=check, capture_output=True)

    @property
    def _device(self):
        return "eth0" if self.prefix else "bridge"

    def stop_sending_to(self, other):
        self.ip(f"neigh replace {other.address} lladdr {_NOWHERE} dev {self._device}")

    def send_again_to(self, other):
        self.ip(f"neigh del {other.address} dev {self._device}", check=False)


class Hosts(contextlib.ExitStack):
    """Three hosts with a Redis and a Sentinel each, one with S3 and the callers, and the workers'."""

    def __init__(self, folder, workers):
        super().__init__()
        self.folder, self.password = Path(folder), secrets.token_hex(8)
        self._worker_count, self._log_count = workers, 0

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start()
            on_failure.pop_all()
        return self

    def _start(self):
        self.hub = Host(1)
        assert not subprocess.check_output(["ip", "address", "show", "up"]), (
            "this network is in use"
        )
        for command in ("link set lo up", "link add bridge type bridge", "link set bridge up"):
            self.hub.ip(command)
        self.hub.ip(f"addr add {self.hub.address}/24 dev bridge")
        self.redis_hosts = [self._new_host(10 + number) for number in range(3)]
        self.worker_hosts = [self._new_host(20 + number) for number in range(self._worker_count)]
        sentinels = ",".join(host.address for host in self.redis_hosts)
        self.url = f"redis+sentinel://:{self.password}@{sentinels}/main"
        store = Seaweed(self.folder, self.spawn, self.hub.address)
        self.env = os.environ | store.env | {"FUMEHOOD_REDIS_URL": self.url, "NO_PROXY": "*"}
        self.env["FUMEHOOD_HOME"] = str(self.folder / "home")
        store.start()
        for host in self.redis_hosts:
            self._configure_redis(host)
            self.start_redis(host)
        until(self.is_redis_whole)
        for host in self.redis_hosts:
            sentinel = [REDIS_SERVER, host.folder / "sentinel.conf", "--sentinel"]
            self.spawn([*host.prefix, *sentinel], cwd=host.folder)
        for host in self.worker_hosts:
            host.engine = self.enter_context(OwnEngine(self.folder, prefix=host.prefix))
            self._give_own_default_image(host)

    def spawn(self, command, env=None, **options):
        self._log_count += 1
        log = self.folder / f"process-{self._log_count}.log"
        with open(log, "ab") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                env=getattr(self, "env", os.environ) | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                **options,
            )
        process.log = log
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _new_host(self, number):
        pid = self.spawn(["unshare", "--net", "sleep", "infinity"]).pid
        until(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        host = Host(number, ("nsenter", f"--net=/proc/{pid}/ns/net"))
        self.hub.ip(f"link add host{number} type veth peer name eth0 netns {pid}")
        self.hub.ip(f"link set host{number} master bridge up")
        for command in (
            "link set lo up",
            "link set eth0 up",
            f"addr add {host.address}/24 dev eth0",
        ):
            host.ip(command)
        return host

    def _configure_redis(self, host):
        first = self.redis_hosts[0]
        host.folder = self.folder / host.address
        host.folder.mkdir()
        host.redis = redis.Redis(host.address, password=self.password, socket_timeout=1, retry=None)
        (host.folder / "redis.conf").write_text(
            f"bind {host.address}\nrequirepass {self.password}\nmasterauth {self.password}\n"
            'appendonly yes\nappendfsync always\nsave ""\nmin-replicas-to-write 1\n'
            "repl-diskless-sync-delay 0\n"
            + ("" if host is first else f"replicaof {first.address} 6379\n")
        )
        (host.folder / "sentinel.conf").write_text(
            f"bind {host.address}\nsentinel monitor main {first.address} 6379 2\n"
            f"sentinel auth-pass main {self.password}\nsentinel down-after-milliseconds main 2000\n"
            "sentinel failover-timeout main 4000\n"
        )

    def start_redis(self, host):
        command = [*host.prefix, REDIS_SERVER, host.folder / "redis.conf"]
        host.process = self.spawn(command, cwd=host.folder)

    def master(self):
        """Return the host of the Redis that has both others as replicas in step, or None."""
        for host in self.redis_hosts:
            with contextlib.suppress(redis.RedisError):
                info = host.redis.info("replication")
                if info["role"] == "master" and info.get("min_slaves_good_slaves") == 2:
                    return host
        return None

    def is_redis_whole(self):
        return self.master() is not None

    def _give_own_default_image(self, host):
        """Each engine builds its own default image, so no two have the same one."""
        api, tag = host.engine.api, os.environ["FUMEHOOD_IMAGE"]
        container = api.create_container(tag, "true")
        api.commit(container, *tag.split(":"), changes=[f"LABEL built-on={host.address}"])
        api.remove_container(container)

    def start_worker(self, host, *flags):
        command = [*host.prefix, FUMEHOOD, "worker", "--warm", "0", *flags]
        host.process = self.spawn(command, host.engine.env)
