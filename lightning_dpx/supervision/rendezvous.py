"""What the ranks must settle through the job's store before gloo can connect them."""

import contextlib
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch.distributed as dist

from lightning_dpx.errors import DPXError

_INTERFACE = "GLOO_SOCKET_IFNAME"


def fresh_store(shared: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of the store that no earlier set of workers has used.

    torchrun's store outlives a restart, and the dead workers' addresses in it would be dialled again. Its restart count
    differs between nodes, so rank 0 makes up a name, and gives it to each rank that draws a ticket.
    """
    if rank != 0:
        name = shared.get(f"name for ticket {shared.add('tickets', 1)}").decode()
        store = dist.PrefixStore(name, shared)
        store.add("joined", 1)
        return store

    name = secrets.token_hex(8)
    store = dist.PrefixStore(name, shared)
    deadline = time.monotonic() + timeout.total_seconds()
    answered = shared.add("answered", 0)
    while (joined := store.add("joined", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise DPXError(
                f"Only {joined + 1} of {size} ranks have come within {timeout}. Check that all nodes started."
            )
        drawn = shared.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            shared.set(f"name for ticket {ticket}", name)
        answered = shared.add("answered", drawn - answered)
        time.sleep(0.005)
    return store


def _own_address_towards(host: str) -> str | None:
    """The address from which this host reaches another. None over loopback, or without a route."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # A datagram socket sends nothing for this.
            address: str = probe.getsockname()[0]
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Pick gloo's network interface on a host whose name is a loopback address, as under Debian and Ubuntu.

    gloo would offer that address, which no other node can reach. Such a host takes the interface that leads to the
    first node, and the first node the one that leads to the last.
    """
    towards_first = _own_address_towards(os.environ["MASTER_ADDR"])
    if rank == size - 1:
        store.set("address of the last rank", towards_first or "")
    if _INTERFACE in os.environ or _own_address_towards(socket.gethostname()):
        return
    last = store.get("address of the last rank").decode()
    own = towards_first or (last and _own_address_towards(last))
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ[_INTERFACE] = name


@contextlib.contextmanager
def explaining_gloo() -> Iterator[None]:
    """Turn a failure of gloo to connect into an error that lists this host's interfaces."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        interfaces = ", ".join(psutil.net_if_addrs())
        raise DPXError(
            f"The ranks could not connect over gloo, which they need beside NCCL too ({str(error).strip()}). On each "
            f"node, set {_INTERFACE} to an interface that the other nodes can reach. Here it is "
            f"{os.environ.get(_INTERFACE, 'not set')}, and this host has: {interfaces}."
        ) from error
