"""Which addresses are this machine's, and which belong to the internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

GLOBAL_UNICAST, NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Python takes these for public: the IETF's own block, and the agent of each Azure machine.
ALSO_PRIVATE = ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")


def is_loopback(host: str) -> bool:
    """By its spelling alone, since whoever owns a name decides what it resolves to."""
    try:
        return _unwrapped(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def is_public(text: str) -> bool:
    address = _unwrapped(text)
    if isinstance(address, IPv6Address):
        if address in NAT64:
            return is_public(str(IPv4Address(address.packed[-4:])))
        if address.sixtofour:
            return is_public(str(address.sixtofour))
        return address in GLOBAL_UNICAST and address.is_global
    is_listed = any(address in network for network in ALSO_PRIVATE)
    return address.is_global and not (address.is_multicast or is_listed)


def _unwrapped(text: str) -> IPv4Address | IPv6Address:
    address = ip_address(text)
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
