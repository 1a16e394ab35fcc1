"""The rules that say which hosts a sandbox may reach, and which addresses count as public.

These are pure functions: none of them looks up a name or touches the network.
"""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import InvalidInput

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.){0,126}[a-z0-9_-]{1,63}")
# The groups are the host, which may be an address in brackets, and the port if there is one.
_RULE = re.compile(r"(\[[^\]]+\]|[^:]+)(?::(\d{1,5}))?")
_MAX_PORT = 65535
# A rule that names no port allows these.
DEFAULT_PORTS = (80, 443)

_GLOBAL_V6 = ipaddress.ip_network("2000::/3")
# An address in this network stands for the IPv4 address in its last 32 bits.
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_LAST_32_BITS = 0xFFFFFFFF
# Cloud metadata services use these addresses, which some Python versions call global.
_METADATA = [ipaddress.ip_network(block) for block in ("168.63.129.16/32", "192.0.0.0/24")]


def as_address(host: str) -> Address | None:
    """Parse a host as an IP address, with or without brackets. Return None if it is not one.

    An IPv4-mapped IPv6 address is returned as the IPv4 address.
    """
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_public(address: Address) -> bool:
    """Return whether an address is on the public internet.

    Private, loopback, link-local, multicast, cloud metadata, 6to4 and Teredo addresses are not.
    """
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(int(address) & _LAST_32_BITS))
        if address not in _GLOBAL_V6 or address.sixtofour or address.teredo:
            return False
    if not address.is_global or address.is_multicast:
        return False
    return not any(address in network for network in _METADATA)


def normal_host(host: str) -> str:
    """Return the one spelling by which a host is compared with rules.

    An address gets its standard form. A name becomes lower-case ASCII with no final dot. Raises
    `ValueError` for what is neither, and for an IPv6 address with a zone, such as `%eth0`.
    """
    address = as_address(host)
    if address and "%" not in host:
        return str(address)
    name = host.removesuffix(".").encode("idna").decode().lower()
    if not _HOST_NAME.fullmatch(name):
        raise ValueError(f"{host!r} is not a host name")
    return name


def _normal_host_pattern(pattern: str) -> str:
    """Return the standard spelling of a rule's host, which may be `*` or start with `*.`.

    Raises `ValueError` if the rest is neither a name nor an address.
    """
    if pattern == "*":
        return pattern
    if pattern.startswith("*."):
        return "*." + normal_host(pattern.removeprefix("*."))
    return normal_host(pattern)


def endpoint(host: str, port: int | None) -> str:
    """Return `HOST:PORT`, or only the host if there is no port. An IPv6 address gets brackets."""
    if ":" in host:
        host = f"[{host}]"
    return f"{host}:{port}" if port else host


@dataclass(frozen=True)
class Rule:
    """One item of an allow-list.

    The host is a name, `*.name`, `*` or an address. With no port, the rule allows 80 and 443.
    """

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Rule:
        """Parse a rule that is written as `HOST` or `HOST:PORT`.

        Raises `InvalidInput`, with examples of the valid forms, for anything else.
        """
        text = text.strip()
        # Without brackets, the colons of an IPv6 address would be taken for the start of a port.
        is_bare_address = as_address(text) is not None and "[" not in text
        match = _RULE.fullmatch(f"[{text}]" if is_bare_address else text)
        try:
            if not match:
                raise ValueError
            host, digits = match.groups()
            port = int(digits) if digits else None
            if port is not None and not 0 < port <= _MAX_PORT:
                raise ValueError
            return cls(_normal_host_pattern(host), port)
        except ValueError:
            raise InvalidInput(
                f"cannot allow {quoted(text)}: write HOST or HOST:PORT, such as example.com, "
                "*.example.com or example.com:8080"
            ) from None

    def __str__(self) -> str:
        """Return the rule as a user writes it."""
        return endpoint(self.host, self.port)

    @property
    def ports(self) -> tuple[int, ...]:
        """Return the ports that the rule allows: its own, or else 80 and 443."""
        return (self.port,) if self.port else DEFAULT_PORTS

    def matches(self, host: str, port: int) -> bool:
        """Return whether the rule allows this port of a host, spelled as `normal_host` does.

        No wildcard matches a private address: a rule must write that address out.
        """
        if port not in self.ports:
            return False
        if host == self.host:
            return True
        if address := as_address(host):
            return self.host == "*" and is_public(address)
        return self.host.startswith("*") and host.endswith(self.host.removeprefix("*"))


def covered(rule: Rule, rules: list[Rule]) -> bool:
    """Return whether `rules`, taken together, allow every host and port that `rule` allows."""

    def is_allowed(port: int) -> bool:
        """Return whether one of `rules` allows this port of the host in `rule`."""
        return any(wider.matches(rule.host, port) for wider in rules)

    return all(is_allowed(port) for port in rule.ports)
