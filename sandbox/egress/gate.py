"""Decides each connection that leaves a sandbox, and keeps the record of them."""

import re
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from fumehood.sandbox.config.options import show_size
from fumehood.sandbox.contract.allowlist import Rule, as_address, endpoint, is_public, normal_host
from fumehood.sandbox.contract.worker_config import Secret, WorkerConfig
from fumehood.sandbox.egress.upstream import Upstream
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

_MAX_RECORDS = 200
_INTERNAL = re.compile(
    r"[^.]+|.*\.(internal|local|localhost|localdomain|lan|corp|home|arpa|svc|\d+)"
)


def resolve(host: str, port: int) -> list[str]:
    return [str(row[4][0]) for row in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


@dataclass(frozen=True)
class Egress:
    """A worker's settings for all its sandboxes."""

    rules: Sequence[Rule] = ()  # its ceiling, where private addresses may be written out
    secrets: Sequence[Secret] = ()
    max_bytes: int = WorkerConfig.max_bytes  # from one result to the next
    resolver: Callable[[str, int], list[str]] = resolve
    upstream: Upstream = field(default_factory=lambda: Upstream({}))


class Gate:
    """A refusal is recorded, and raised as a `denied` failure."""

    def __init__(self, rules: list[Rule], egress: Egress) -> None:
        self._rules, self.egress = rules, egress
        self._lock = threading.Lock()
        self._attempts: dict[tuple[str, int, str], Json] = {}
        self._bytes = 0

    def admit(
        self, host: str, port: int, connect_port: int | None = None, is_proxied: bool = False
    ) -> list[str]:
        """The checked addresses for a host. Connect to these, and never resolve the name again.

        A proxy wants the name. If it `is_proxied`, that need not resolve here, but where it does,
        all its addresses must pass.
        """
        try:
            host = normal_host(host)
        except ValueError:
            self.refuse(host, port, "it is not a valid host name")
        shown_port = None if port in (80, 443) else port
        # The list comes first: a DNS query would already carry data out.
        if not any(rule.matches(host, port) for rule in self._rules):
            self.refuse(host, port, "it is not an allowed host", endpoint(host, shown_port))
        port = connect_port or port
        try:
            found = [host] if as_address(host) else self.egress.resolver(host, port)
        except OSError:
            if not is_proxied:
                self._record(host, port, True, "the name did not resolve")
                raise
            if _INTERNAL.fullmatch(host) and all(rule.host != host for rule in self._rules):
                self.refuse(host, port, "it is an internal name", endpoint(host, shown_port))
            self._record(host, port, True)
            return []
        addresses = [a for a in map(as_address, dict.fromkeys(found)) if a]
        written = [*self._rules, *self.egress.rules]
        usable = [
            a for a in addresses if is_public(a) or any(r.matches(str(a), port) for r in written)
        ]
        if not usable or (is_proxied and usable != addresses):
            flag = endpoint(str(addresses[0]), shown_port) if addresses else None
            self.refuse(host, port, "it resolves to a private or reserved address", flag)
        self._record(host, port, True)
        return [str(address) for address in usable]

    def refuse(self, host: str, port: int, reason: str, allow: str | None = None) -> NoReturn:
        host = one_line(host, 255)
        self._record(host, port, False, reason, f"--allow {allow}" if allow else "")
        raise Failure(blocked({"host": host, "port": port, "reason": reason}), "denied")

    def count(self, host: str, port: int, size: int) -> None:
        with self._lock:
            self._bytes += size
        if self._bytes > self.egress.max_bytes:
            self.refuse(host, port, f"the call has moved its {show_size(self.egress.max_bytes)}")

    def _record(
        self, host: str, port: int, allowed: bool, reason: str = "", flag: str = ""
    ) -> None:
        with self._lock:
            if (host, port, reason) not in self._attempts and len(self._attempts) >= _MAX_RECORDS:
                host, port, reason, flag = "(other hosts)", 0, "" if allowed else "blocked", ""
            attempt = {
                "host": host,
                "port": port,
                "allowed": allowed,
                "reason": reason,
                "flag": flag,
            }
            self._attempts.setdefault((host, port, reason), {**attempt, "count": 0})["count"] += 1

    def take_attempts(self) -> list[Json]:
        with self._lock:
            attempts, self._attempts, self._bytes = self._attempts, {}, 0
        return list(attempts.values())


def blocked(attempt: Json) -> str:
    """A refusal, as the model is told of it."""
    where = endpoint(attempt["host"], attempt["port"])
    return f"The sandbox's network policy blocked {where}: {attempt['reason']}."
