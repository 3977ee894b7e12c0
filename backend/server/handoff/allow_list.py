"""Which prefill pods may be contacted. A header names the pod, so it could name anything."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple


class Address(NamedTuple):
    ip: IPv4Address | IPv6Address
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Raises ValueError unless it is ip:port. A host name could resolve to anything."""
        host, _, port = text.rpartition(":")
        if not (port.isascii() and port.isdigit() and 0 < int(port) < 2**16) or "%" in host:
            raise ValueError("not an IP address and a port")
        in_brackets = host.startswith("[") and host.endswith("]")
        return cls(IPv6Address(host[1:-1]) if in_brackets else IPv4Address(host), int(port))

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.ip.version == 6 else f"{self.ip}:{self.port}"


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        """Each entry is an IP address, ip:port or a CIDR range. Raises ValueError otherwise."""
        self._rules = [_rule(entry) for entry in entries]

    def find(self, host_port: str) -> Address | None:
        """The address, if it is well formed and allowed."""
        try:
            address = Address.parse(host_port)
        except ValueError:
            return None
        allowed = any(address.ip in network and port in (None, address.port) for network, port in self._rules)
        return address if allowed else None


def _rule(entry: str) -> tuple[IPv4Network | IPv6Network, int | None]:
    try:
        if entry.startswith("[") or entry.count(":") == 1:
            address = Address.parse(entry)
            return ip_network(address.ip), address.port
        return ip_network(entry, strict=False), None
    except ValueError:
        raise ValueError(f"{entry!r} is not an IP address, ip:port or a CIDR range") from None
