"""Say who is missing while the ranks of a job wait for each other to start."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from lightning_dpx.errors import say
from lightning_dpx.supervision.deadlines import if_longer_than
from lightning_dpx.supervision.stalls import name_ranks

PATIENCE = 30.0


@contextmanager
def joined_store(rank: int, size: int, timeout: timedelta) -> Iterator[dist.Store]:
    """Connect to the job's store, and name the ranks that have not come if the block takes long.

    The wait goes on after the report, since a large job can be slow to start.
    """
    with if_longer_than(PATIENCE, lambda: _report(rank, size)):
        store = dist.PrefixStore("dpx", next(dist.rendezvous("env://", rank, size, timeout=timeout))[0])
        store.set(f"here/{rank}", "")
        yield store
        store.delete_key(f"here/{rank}")  # The store may outlive a restart.


def _missing(rank: int, size: int) -> list[int]:
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        store = dist.PrefixStore("dpx", dist.TCPStore(address, port, timeout=timedelta(seconds=5)))
    except RuntimeError:
        return [0]  # It hosts the store.
    # Rank 0 cannot check in while it waits to open the store for all, unless torchrun hosts that.
    first = 0 if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 1
    return [other for other in range(first, size) if other != rank and not store.check([f"here/{other}"])]


def _report(rank: int, size: int) -> None:
    missing = _missing(rank, size)
    speaker = min(set(range(size)) - set(missing))
    if not missing or (rank != speaker and missing != [0]):
        return
    remedy = "Check that every node has started, and can reach that address."
    if "SLURM_NTASKS" in os.environ:
        remedy = f"SLURM's variables promise {size} tasks, and only srun starts them: write `srun python ...`. {remedy}"
    where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    waited = f"rank {rank} of {size} has waited {PATIENCE:g} s at {where}"
    say(f"dpx: {waited}, and {name_ranks(missing)} has not come. {remedy}", sys.stderr)
