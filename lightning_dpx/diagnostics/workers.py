"""``find_num_workers``: the search behind ``num_workers="auto"``, for use without a Trainer."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_dpx.comm.group import Group, SoloGroup
from lightning_dpx.data import tuning
from lightning_dpx.data.indexed import IndexedLoader
from lightning_dpx.data.order import Order
from lightning_dpx.data.sliced_loader import Context
from lightning_dpx.data.slicing import Layout
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.options import Options
from lightning_dpx.supervision import job
from lightning_dpx.supervision.subprocesses import on_processes


def find_num_workers(
    data: DataLoader | Dataset,
    *,
    batch_size: int | None = None,
    devices: int = 1,
    candidates: Sequence[int] = tuning.CANDIDATES,
    time_limit: float = tuning.TIME_LIMIT,
    step_time: float = tuning.SHORTEST_STEP,
    cache: bool = True,
) -> int:
    """The fewest workers a process that load within 5% of the best count.

    Args:
        data: A loader, whose batch is the global one, or a dataset with ``batch_size``. A stream keeps its own count.
        devices: The ranks of a node, which all load their slices at once. For ``dpx_dp``, which has one pool, pass 1.
        candidates: The counts to try, as far as cores and memory allow.
        time_limit: Seconds that the search may take.
        step_time: Seconds that a training step takes, if you know. Loading faster than that gains nothing.
        cache: Whether an earlier result for this machine and dataset will do.
    """
    if not isinstance(data, DataLoader):
        if batch_size is None:
            raise ConfigurationError(f"find_num_workers got a {type(data).__name__}. Pass batch_size, or a DataLoader.")
        data = DataLoader(data, batch_size, shuffle=not isinstance(data, IterableDataset))
    if devices < 1 or time_limit <= 0 or not candidates or min(candidates) < 0:
        raise ConfigurationError(
            f"devices={devices}, time_limit={time_limit} and candidates={candidates} are not valid. Pass at least 1 "
            "device, a time above 0, and counts of 0 or more."
        )
    settings: dict[str, Any] = {"candidates": tuple(candidates), "time_limit": time_limit, "step_time": step_time}
    return search(data, devices, devices, use_cache=cache, **settings).workers


def search(loader: object, processes: int, world: int, *, times: int = 1, **settings: Any) -> tuning.Search:
    """Search on ``processes`` ranks of a job of ``world``. ``settings`` are those of ``tuning.search_workers``."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        reason = "a stream keeps its own count, which shapes its batches"
        return tuning.Search(getattr(loader, "num_workers", 0), (), reason)
    return on_processes(partial(_search_as_rank, loader, processes, world, times, **settings), processes)[0]


def _search_as_rank(loader: DataLoader, processes: int, world: int, times: int, **settings: Any) -> tuning.Search:
    rank = int(os.environ["LOCAL_RANK"])
    cpu = torch.device("cpu")
    timeout = timedelta(minutes=10)
    group: Group = SoloGroup()
    if processes > 1:
        job.connect("gloo", rank, processes, cpu, timeout)
        group = job.new_group(loader, cpu, timeout)
    layout = Layout(world, (rank,))
    notes = Notes(speaks=False)
    context = Context(options=Options(), layout=layout, group=group, seed=0, notes=notes, local_processes=processes)
    sliced = IndexedLoader(loader, "train", context, Order(loader, times=times), sharded=False)
    if rank != 0:
        settings.pop("on_trial", None)
    return tuning.search_workers(sliced, **settings)
