"""A private copy of the user's DataLoader, over a dataset that seeds each sample."""

import copy
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset, default_collate, default_convert

from lightning_dpx.data.generators import HeldGenerators, set_worker_seed
from lightning_dpx.data.pooling import Pool
from lightning_dpx.data.sample_seeds import SampleSeeder, load_with_seeds
from lightning_dpx.data.small_batches import collate_for_sending
from lightning_dpx.seeding import derive_seed, seed_host


class SampleRequest(NamedTuple):
    """What a worker needs to load one micro-batch. The seed travels with it, since workers can outlive an epoch."""

    indices: Any
    seed: int
    position: int  # Of the first sample in the epoch.
    pool: Pool | None = None  # Through which the ranks share the loading. Only without workers.


class DatasetProxy:
    """Passes attributes through, for ``worker_init_fn`` and loader subclasses that reach into the dataset."""

    _dataset: Any

    def __init__(self, dataset: object, **own: object) -> None:
        vars(self).update(own, _dataset=dataset)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)


def fetches_in_batches(dataset: Any) -> bool:
    """Whether a dataset has a ``__getitems__`` of its own. Those of torch's containers only loop."""
    fetch = getattr(type(dataset), "__getitems__", None)
    if fetch is Subset.__getitems__:
        return fetches_in_batches(dataset.dataset)
    if fetch is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(fetches_in_batches, parts.values() if isinstance(parts, dict) else parts))
    return callable(getattr(dataset, "__getitems__", None))


def only_looks_up(dataset: object) -> bool:
    """Whether a dataset is one of the containers whose samples cost nothing, and take no draws."""
    return only_looks_up(dataset.dataset) if type(dataset) is Subset else type(dataset) in (TensorDataset, list)


class SeededDataset(DatasetProxy):
    """A map-style dataset indexed by requests, which seeds the global generators and its own for each sample."""

    _seeder: SampleSeeder
    _held: HeldGenerators
    _latest: tuple[Callable[[], object], int]  # Loads the latest request again, and its seed.

    def __init__(self, dataset: object) -> None:
        held = HeldGenerators("dataset", dataset)
        super().__init__(dataset, _batched=fetches_in_batches(dataset), _seeder=SampleSeeder(), _held=held)

    def __getitem__(self, request: SampleRequest) -> object:
        return self._fetch(request, partial(self._at_once, self._dataset.__getitem__, request))

    def __getitems__(self, request: SampleRequest) -> object:
        if self._batched:
            return self._fetch(request, partial(self._at_once, self._dataset.__getitems__, request))
        if only_looks_up(self._dataset):
            return self._fetch(request, partial(self._looked_up, request))
        if request.pool is None:
            return self._fetch(request, partial(self._one_by_one, request, slice(0, None)))
        own_rows = partial(self._one_by_one, request)
        return self._fetch(request, partial(request.pool.samples, len(request.indices), own_rows))

    def _fetch(self, request: SampleRequest, load: Callable[[], object]) -> object:
        vars(self).update(_latest=(load, derive_seed(request.seed, request.position)))
        return load()

    def _seed_generators(self, seed: int) -> None:
        seed_host(seed)
        set_worker_seed(seed)
        self._held.seed(seed)

    def _looked_up(self, request: SampleRequest) -> list[object]:
        seed_host(derive_seed(request.seed, request.position))  # For the collate function.
        return [self._dataset[index] for index in request.indices]

    def _at_once(self, fetch: Callable[[Any], object], request: SampleRequest) -> object:
        def load() -> object:
            self._seed_generators(derive_seed(request.seed, request.position))
            return fetch(request.indices)

        return self._held.run(load)

    def _one_by_one(self, request: SampleRequest, rows: slice) -> list[object]:
        place = self._dataset, request.indices[rows], request.seed, request.position + rows.start
        return self._held.run(
            lambda: load_with_seeds(*place, self._seed_generators) if self._held.may_draw else self._seeder.load(*place)
        )


class _SeededCollate(DatasetProxy):
    """A collate function whose own generators are seeded for each batch of a ``SeededDataset``."""

    _held: HeldGenerators
    _source: SeededDataset

    def __init__(self, collate: object, source: SeededDataset) -> None:
        super().__init__(collate, _held=HeldGenerators("collate_fn", collate), _source=source)

    def __call__(self, samples: object) -> object:
        load_again, seed = self._source._latest
        unused = [samples]

        def collate() -> object:
            loaded = unused.pop() if unused else load_again()  # The first call may have changed them.
            self._held.seed(seed)
            return self._dataset(loaded)

        return self._held.run(collate)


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


def copy_loader(loader: DataLoader, *, num_workers: int, **changes: object) -> DataLoader:
    """Copy without calling the constructor, which keeps any subclass and whatever it set up."""
    clone = copy.copy(loader)
    vars(clone).update(worker_settings(loader, num_workers, loader.collate_fn), _iterator=None, **changes)
    if "next_iter_state" in vars(clone):  # torchdata would skip to a place that our order already starts from.
        vars(clone).update(next_iter_state=None, _initial_iter_for_state_dict=False)
    if not num_workers:
        vars(clone).update(prefetch_factor=None, persistent_workers=False, timeout=0)
        clone.multiprocessing_context = None
    return clone


class _Columns(DatasetProxy):
    """Gives a TensorDataset's batch with one lookup a tensor, where ``default_collate`` would stack single rows."""

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        rows = torch.as_tensor(indices, dtype=torch.long, device="cpu")
        return [column[rows].contiguous() for column in self._dataset.tensors]


def _as_it_is(batch: object) -> object:
    return batch


def _is_made_of_columns(loader: DataLoader) -> bool:
    dataset = loader.dataset
    if type(loader) is not DataLoader or loader.batch_sampler is None:  # A subclass may call its own collate_fn.
        return False
    if type(dataset) is not TensorDataset or loader.collate_fn is not default_collate:
        return False
    are_plain = (
        type(each) is torch.Tensor and each.is_cpu and each.layout == torch.strided for each in dataset.tensors
    )
    return all(are_plain) and all(each.is_contiguous() for each in dataset.tensors)


def request_loader(loader: DataLoader, sample_requests: Any, **changes: Any) -> DataLoader:
    """A copy of a map-style loader that yields one collated micro-batch for each request."""
    dataset = SeededDataset(loader.dataset)
    if _is_made_of_columns(loader):
        dataset = SeededDataset(_Columns(loader.dataset))
        loader = copy.copy(loader)
        vars(loader).update(collate_fn=_as_it_is)
    elif loader.collate_fn not in (default_collate, default_convert):
        loader = copy.copy(loader)
        vars(loader).update(collate_fn=_SeededCollate(loader.collate_fn, dataset))
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return copy_loader(loader, dataset=dataset, **{slot: sample_requests}, **changes)


def stop_workers(loader: DataLoader | None) -> None:
    if loader is not None and getattr(loader, "_iterator", None) is not None:
        getattr(loader._iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None
