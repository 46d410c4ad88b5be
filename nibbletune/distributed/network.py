"""How the ranks reach each other: the network interface for gloo, and the transports for NCCL."""

import ipaddress
import os
import socket
from typing import Any

import psutil
from accelerate.utils import check_cuda_p2p_ib_support

from nibbletune.io import console

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def avoid_broken_transports() -> None:
    """Turn off NCCL's peer-to-peer transfer on cards that have none.

    RTX 40 cards have none, but older drivers say that they do, and NCCL then hangs.
    accelerate's launcher turns it off for them. torchrun does not.
    """
    if check_cuda_p2p_ib_support():
        return
    unset = [name for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    if unset:
        console.notice(f"these cards have no peer-to-peer transfer, so {' and '.join(unset)} are set to 1.")


def choose_interface(store: Any, rank: int, size: int) -> None:
    """Give gloo the interface that reaches the first node. It would take that of the host's name, often loopback.

    The first node may know itself as loopback, and takes the way to the others.
    """
    is_set_by_user = _INTERFACE_VARIABLE in os.environ
    address = "127.0.0.1" if is_set_by_user else _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address{rank}", address)  # Another rank may be waiting for it.
    if is_set_by_user:
        return
    if _is_loopback(address):
        remote = _first_remote_address(store, size)
        if remote:
            address = _address_towards(remote)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ[_INTERFACE_VARIABLE] = interface


def _first_remote_address(store: Any, size: int) -> str | None:
    """The first address among the ranks' that is not loopback."""
    for rank in range(size):
        address = store.get(f"address{rank}").decode()
        if not _is_loopback(address):
            return address
    return None


def _address_towards(host: str) -> str:
    """This node's address on the route to `host`. Connecting a datagram socket looks that up, and sends nothing."""
    routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)  # IPv4 first.
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
