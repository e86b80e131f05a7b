"""What the ranks must settle through the job's store before gloo can connect them, and who is missing there."""

import contextlib
import ipaddress
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch.distributed as dist

from lightning_dpx.errors import DPXError, say
from lightning_dpx.supervision.deadlines import if_longer_than
from lightning_dpx.supervision.stalls import name_ranks

PATIENCE = 30.0
_INTERFACE = "GLOO_SOCKET_IFNAME"


@contextlib.contextmanager
def joined_store(rank: int, size: int, timeout: timedelta) -> Iterator[dist.Store]:
    """Connect to a fresh part of the job's store, and name the ranks that have not come if the block takes long.

    The wait goes on after the report, since a large job can be slow to start.
    """
    with if_longer_than(PATIENCE, lambda: _report_missing(rank, size)):
        store = dist.PrefixStore("dpx", next(dist.rendezvous("env://", rank, size, timeout=timeout))[0])
        store.set(f"here/{rank}", "")
        yield _fresh_store(store, rank, size, timeout)
        store.delete_key(f"here/{rank}")  # The store may outlive a restart.


def _report_missing(rank: int, size: int) -> None:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Rank 0 cannot check in while it waits to open the store for all, unless torchrun hosts that.
    first = 0 if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 1
    try:
        store = dist.PrefixStore("dpx", dist.TCPStore(address, port, timeout=timedelta(seconds=5)))
        missing = [other for other in range(first, size) if other != rank and not store.check([f"here/{other}"])]
    except RuntimeError:
        missing = [0]  # It hosts the store.
    speaker = min(set(range(size)) - set(missing))
    if not missing or (rank != speaker and missing != [0]):
        return
    remedy = "Check that every node has started, and can reach that address."
    if "SLURM_NTASKS" in os.environ:
        remedy = f"SLURM's variables promise {size} tasks, and only srun starts them: write `srun python ...`. {remedy}"
    waited = f"rank {rank} of {size} has waited {PATIENCE:g} s at {address}:{port}"
    say(f"dpx: {waited}, and {name_ranks(missing)} has not come. {remedy}", sys.stderr)


def _fresh_store(shared: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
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
