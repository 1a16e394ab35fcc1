"""Decides each connection that leaves a sandbox, and keeps the record of them."""

import re
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from fumehood.sandbox.config.values import show_size
from fumehood.sandbox.contract.allowlist import (
    DEFAULT_PORTS,
    Rule,
    as_address,
    endpoint,
    is_public,
    normal_host,
)
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.sandbox.contract.worker_config import DEFAULT_MAX_BYTES, Secret
from fumehood.sandbox.egress.upstream import Upstream
from fumehood.tools.result import Failure, NetworkAttempt
from fumehood.tools.text import one_line

# Beyond this many records for one call, further hosts are counted together.
_MAX_RECORDS = 200
_MAX_HOST_CHARACTERS = 255
# A name is internal if it has no dot, or ends in a number or in a suffix of private networks.
_INTERNAL_NAME = re.compile(
    r"[^.]+|.*\.(internal|local|localhost|localdomain|lan|corp|home|arpa|svc|\d+)"
)


def resolve(host: str, port: int) -> list[str]:
    """Look a host up in DNS, and return its IP addresses. Raises `OSError`."""
    answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in answers]


@dataclass(frozen=True)
class Egress:
    """A worker's network settings, which apply to all its sandboxes."""

    # These are the rules of the worker's ceiling. A private address that one names may be reached.
    rules: Sequence[Rule] = ()
    secrets: Sequence[Secret] = ()
    # A sandbox may move this many bytes from one result to the next.
    max_bytes: int = DEFAULT_MAX_BYTES
    resolver: Callable[[str, int], list[str]] = resolve
    upstream: Upstream = field(default_factory=lambda: Upstream({}))
    # If true, a rule that names an internal host may have it resolved by the upstream proxy.
    reaches_internal_names: bool = True
    # This is called before each connection and each chunk. It may wait, or raise `Failure`.
    before_traffic: Callable[[], None] = lambda: None

    def for_tenant(self, tenant: Tenant) -> "Egress":
        """Return these settings with only a tenant's secrets, and its own ways to private hosts."""
        secrets = [secret for secret in self.secrets if secret.tenant == tenant.name]
        if not tenant.has_ceiling:
            return replace(self, secrets=secrets)
        are_hosts_named = not any("*" in rule.host for rule in tenant.rules)
        return replace(
            self, rules=tenant.rules, secrets=secrets, reaches_internal_names=are_hosts_named
        )

    def for_public_hosts_only(self) -> "Egress":
        """Return these settings without the secrets, and without any way to a private host."""
        return replace(self, rules=(), secrets=(), reaches_internal_names=False)


class Gate:
    """Decides which connections one sandbox may make, and records every attempt.

    A refusal is recorded, and raised as a `Failure` with the code `denied`.
    """

    def __init__(self, rules: list[Rule], egress: Egress) -> None:
        """Make a gate from a sandbox's allow-list `rules` and its worker's settings."""
        self._rules = rules
        self.egress = egress
        self._lock = threading.Lock()
        # The attempts are keyed by host, port and reason.
        self._attempts: dict[tuple[str, int, str], NetworkAttempt] = {}
        self._bytes_moved = 0

    def admit(
        self, host: str, port: int, connect_port: int | None = None, is_proxied: bool = False
    ) -> list[str]:
        """Check that the sandbox may reach `host` at `port`, and return the addresses to use.

        Connect to these, and never resolve the name again. `connect_port` is the port that will
        really be dialled, if it differs, as when a request with a secret is moved to HTTPS.

        If the connection `is_proxied`, an upstream proxy gets the name. The name then need not
        resolve here, and the list is empty if it does not. Where it does, all its addresses must
        pass. Raises a `denied` failure, or `OSError` if a name that must resolve does not.
        """
        try:
            host = normal_host(host)
        except ValueError:
            self.refuse(host, port, "it is not a valid host name")
        shown_port = None if port in DEFAULT_PORTS else port
        # The allow-list is checked first, since a DNS query would already carry data out.
        if not any(rule.matches(host, port) for rule in self._rules):
            self.refuse(host, port, "it is not an allowed host", endpoint(host, shown_port))
        port = connect_port or port
        self.egress.before_traffic()
        try:
            resolved = [host] if as_address(host) else self.egress.resolver(host, port)
        except OSError:
            if not is_proxied:
                self._record(host, port, allowed=True, reason="the name did not resolve")
                raise
            if self._is_forbidden_internal_name(host):
                self.refuse(host, port, "it is an internal name", endpoint(host, shown_port))
            self._record(host, port, allowed=True)
            return []
        addresses = [address for address in map(as_address, dict.fromkeys(resolved)) if address]
        usable = [
            address
            for address in addresses
            if is_public(address) or self._has_rule_for_address(str(address), port)
        ]
        if not usable or (is_proxied and usable != addresses):
            needed_rule = endpoint(str(addresses[0]), shown_port) if addresses else None
            self.refuse(host, port, "it resolves to a private or reserved address", needed_rule)
        self.egress.before_traffic()  # Resolving the name may have taken long.
        self._record(host, port, allowed=True)
        return [str(address) for address in usable]

    def _is_forbidden_internal_name(self, host: str) -> bool:
        """Return whether a host's name looks internal, and may not go to the upstream proxy.

        Such a name may go there only if a rule spells it out, and the settings permit that.
        """
        is_spelled_out = any(rule.host == host for rule in self._rules)
        if is_spelled_out and self.egress.reaches_internal_names:
            return False
        return bool(_INTERNAL_NAME.fullmatch(host))

    def _has_rule_for_address(self, address: str, port: int) -> bool:
        """Return whether a rule of the sandbox or of its worker allows an IP address and port."""
        return any(rule.matches(address, port) for rule in (*self._rules, *self.egress.rules))

    def refuse(self, host: str, port: int, reason: str, allow: str | None = None) -> NoReturn:
        """Record that a connection was refused for `reason`, and raise a `denied` failure.

        `allow` is the value of --allow that would permit the connection, if one would.
        """
        host = one_line(host, _MAX_HOST_CHARACTERS)
        flag = f"--allow {allow}" if allow else ""
        self._record(host, port, allowed=False, reason=reason, flag=flag)
        raise Failure(blocked_message(host, port, reason), "denied")

    def count(self, host: str, port: int, size: int) -> None:
        """Add `size` bytes to the call's traffic, and raise a `denied` failure past the limit."""
        self.egress.before_traffic()
        with self._lock:
            self._bytes_moved += size
        if self._bytes_moved > self.egress.max_bytes:
            self.refuse(host, port, f"the call has moved its {show_size(self.egress.max_bytes)}")

    def _record(
        self, host: str, port: int, allowed: bool, reason: str = "", flag: str = ""
    ) -> None:
        """Count one attempt to connect, in the record for its host, port and reason.

        `flag` is the flag that would allow a refused attempt. Once there are too many records,
        an attempt that would need a new one is counted under "(other hosts)".
        """
        with self._lock:
            if (host, port, reason) not in self._attempts and len(self._attempts) >= _MAX_RECORDS:
                host = "(other hosts)"
                port = 0
                reason = "" if allowed else "blocked"
                flag = ""
            new_record = NetworkAttempt(
                host=host, port=port, allowed=allowed, reason=reason, flag=flag, count=0
            )
            record = self._attempts.setdefault((host, port, reason), new_record)
            record["count"] += 1

    def take_attempts(self) -> list[NetworkAttempt]:
        """Return and forget the recorded attempts, and reset the count of bytes for a new call."""
        with self._lock:
            attempts = self._attempts
            self._attempts = {}
            self._bytes_moved = 0
        return list(attempts.values())


def blocked_message(host: str, port: int, reason: str) -> str:
    """Return the sentence that tells the model of a refused connection."""
    return f"The sandbox's network policy blocked {endpoint(host, port)}: {reason}."
