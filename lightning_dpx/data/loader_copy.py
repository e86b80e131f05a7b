"""A private copy of the user's DataLoader, over a dataset that seeds each sample."""

import copy
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset, default_collate, default_convert

from lightning_dpx.data.sample_seeds import SeededCollate, SeededDataset
from lightning_dpx.data.small_batches import collate_for_sending
from lightning_dpx.errors import DPXError
from lightning_dpx.machine import free_shared_memory


def fetches_in_batches(dataset: Any) -> bool:
    """Whether a dataset has a ``__getitems__`` of its own. Those of torch's containers only loop."""
    fetch = getattr(type(dataset), "__getitems__", None)
    if fetch is Subset.__getitems__:
        return fetches_in_batches(dataset.dataset)
    if fetch is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(fetches_in_batches, parts.values() if isinstance(parts, dict) else parts))
    return callable(getattr(dataset, "__getitems__", None))


def _exit_when_parent_asks(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


def _start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    # Schedulers send SIGTERM to every process of a job. A worker that died of it would crash its rank before the
    # checkpoint is written, so it obeys only its parent.
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_asks, args=(os.getppid(),), daemon=True).start()
    if user_init is not None:
        user_init(worker_id)


def worker_settings(loader: DataLoader, num_workers: int, collate: Callable[..., object]) -> dict[str, Any]:
    """The attributes that make a loader read with this many of our workers. Their seeds come from its generator."""
    settings: dict[str, Any] = {
        "num_workers": num_workers,
        "collate_fn": collate,
        "worker_init_fn": partial(_start_worker, loader.worker_init_fn),
        "generator": torch.Generator(),  # Starting a pass draws from this one, not from the user's or the global one.
        "in_order": True,
        "check_worker_number_rationality": lambda: None,  # Workers that wait on storage may outnumber the cores.
    }
    if num_workers:
        settings.update(collate_fn=partial(collate_for_sending, collate), prefetch_factor=loader.prefetch_factor or 2)
    return settings


def copy_loader(
    loader: DataLoader, collate: Callable[..., object], *, num_workers: int, **changes: object
) -> DataLoader:
    """Copy a loader without calling its constructor, so as to keep any subclass and whatever that has set up."""
    clone = copy.copy(loader)
    vars(clone).update(worker_settings(loader, num_workers, collate), _iterator=None, **changes)
    if "next_iter_state" in vars(clone):  # torchdata would skip to a place that our order already starts from.
        vars(clone).update(next_iter_state=None, _initial_iter_for_state_dict=False)
    if not num_workers:
        vars(clone).update(prefetch_factor=None, persistent_workers=False, timeout=0)
        clone.multiprocessing_context = None
    return clone


def _columns(dataset: TensorDataset, indices: list[int]) -> list[torch.Tensor]:
    """A TensorDataset's batch with one lookup a tensor, where ``default_collate`` would stack single rows."""
    rows = torch.as_tensor(indices, dtype=torch.long, device="cpu")
    return [column[rows].contiguous() for column in dataset.tensors]


def _is_made_of_columns(loader: DataLoader) -> bool:
    dataset = loader.dataset
    # A subclass may call its own collate_fn.
    if type(loader) is not DataLoader or type(dataset) is not TensorDataset or loader.collate_fn is not default_collate:
        return False
    return all(
        type(each) is torch.Tensor and each.is_cpu and each.layout == torch.strided and each.is_contiguous()
        for each in dataset.tensors
    )


def request_loader(loader: DataLoader, sample_requests: Any, **changes: Any) -> DataLoader:
    """A copy of a map-style loader that yields one collated micro-batch for each request."""
    source: Any = loader.dataset
    collate: Any = loader.collate_fn
    if loader.batch_sampler is None:
        dataset = SeededDataset(source, source.__getitem__)
    elif _is_made_of_columns(loader):
        dataset, collate = SeededDataset(source, partial(_columns, source)), list
    else:
        dataset = SeededDataset(source, source.__getitems__ if fetches_in_batches(source) else None)
    if loader.collate_fn not in (default_collate, default_convert):
        collate = SeededCollate(collate, dataset)
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return copy_loader(loader, collate, dataset=dataset, **{slot: sample_requests}, **changes)


def stop_workers(loader: DataLoader | None) -> None:
    """End the workers that a loader has kept alive."""
    if loader is not None and getattr(loader, "_iterator", None) is not None:
        getattr(loader._iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None


def explain_shared_memory(error: BaseException) -> None:
    """Raise an error with the remedy in place of torch's, if a loader's workers have run out of shared memory."""
    signs = ("out of shared memory", "unable to allocate shared memory", " file </torch_")  # A file in /dev/shm.
    if isinstance(error, RuntimeError) and not isinstance(error, DPXError) and any(s in str(error) for s in signs):
        raise DPXError(
            "The loader's workers ran out of shared memory, through which they hand over their batches "
            f"({free_shared_memory() / 2**20:.0f} MB of /dev/shm is free now). Give the machine more, as with "
            "Docker's --shm-size, use fewer workers, or pass the strategy "
            'num_workers="auto", which stays within it.'
        ) from error
