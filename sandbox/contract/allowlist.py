"""Allow-list rules, and which addresses count as public. Pure functions."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from fumehood.sandbox.config.options import quoted
from fumehood.tools.result import InvalidInput

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.){0,126}[a-z0-9_-]{1,63}")
_RULE = re.compile(r"(\[[^\]]+\]|[^:]+)(?::(\d{1,5}))?")
_GLOBAL_V6 = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Cloud metadata services at addresses that some Python versions call global.
_METADATA = [ipaddress.ip_network(block) for block in ("168.63.129.16/32", "192.0.0.0/24")]


def as_address(host: str) -> Address | None:
    """The address that a host spells out, or None for a name."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_public(address: Address) -> bool:
    """False for private, loopback, link-local, multicast and metadata addresses."""
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(int(address) & 0xFFFFFFFF))
        if address not in _GLOBAL_V6 or address.sixtofour or address.teredo:
            return False
    return (
        address.is_global and not address.is_multicast and not any(address in b for b in _METADATA)
    )


def normal_host(host: str) -> str:
    """One spelling for each host. Raises ValueError for what is neither a name nor an address."""
    if (address := as_address(host)) and "%" not in host:
        return str(address)
    name = host.removesuffix(".").encode("idna").decode().lower()
    if not _NAME.fullmatch(name):
        raise ValueError(f"{host!r} is not a host name")
    return name


def endpoint(host: str, port: int | None) -> str:
    """A host and a port, as a rule writes them."""
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


@dataclass(frozen=True)
class Rule:
    """A name, `*.name`, `*` or an address, with one port or else 80 and 443."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Rule:
        """Raises `InvalidInput` that shows the forms."""
        text = text.strip()
        parts = _RULE.fullmatch(f"[{text}]" if as_address(text) and "[" not in text else text)
        try:
            if not parts or (parts[2] and not 0 < int(parts[2]) < 65536):
                raise ValueError
            host, wildcard = parts[1].removeprefix("*."), "*." * parts[1].startswith("*.")
            port = int(parts[2]) if parts[2] else None
            return cls("*" if parts[1] == "*" else wildcard + normal_host(host), port)
        except ValueError:
            raise InvalidInput(
                f"cannot allow {quoted(text)}: write HOST or HOST:PORT, such as example.com, "
                "*.example.com or example.com:8080"
            ) from None

    def __str__(self) -> str:
        return endpoint(self.host, self.port)

    @property
    def ports(self) -> tuple[int, ...]:
        """Those that the rule opens."""
        return (self.port,) if self.port else (80, 443)

    def matches(self, host: str, port: int) -> bool:
        """No wildcard matches a private address: that must be written out."""
        if port not in self.ports:
            return False
        if host == self.host:
            return True
        if address := as_address(host):
            return self.host == "*" and is_public(address)
        return self.host.startswith("*") and host.endswith(self.host[1:])


def covered(rule: Rule, rules: list[Rule]) -> bool:
    """Whether `rules` allow all that `rule` does."""
    return all(any(wider.matches(rule.host, port) for wider in rules) for port in rule.ports)
