"""Keeps a list of URLs from reaching this machine or its private network."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

NAT64 = ip_network("64:ff9b::/96")


class AddressPolicy:
    def __init__(self, allow_hosts: Sequence[str]) -> None:
        self.names = {host.lower().rstrip(".") for host in allow_hosts}
        self.permits = lru_cache(4096)(self._permits)
        self.networks = []
        for host in allow_hosts:
            with suppress(ValueError):
                self.networks.append(ip_network(host.strip("[]"), strict=False))

    def _permits(self, host: str, resolved: str) -> bool:
        if host.lower().rstrip(".") in self.names:
            return True
        address = _unwrapped(ip_address(resolved))
        public = address.is_global and not (address.is_multicast or address.is_reserved)
        return public or any(address in network for network in self.networks)


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one stands for, if any."""
    if isinstance(address, IPv4Address):
        return address
    if address in NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
