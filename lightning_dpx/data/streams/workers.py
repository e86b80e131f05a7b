"""What runs in a stream's loader workers, or in this process if it has none: seeding each sample, and collating."""

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from itertools import chain
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from lightning_dpx.data.fingerprint import content_checksum, sparse_checksum
from lightning_dpx.data.generators import HeldGenerators
from lightning_dpx.data.loader_copy import DatasetProxy
from lightning_dpx.data.slicing import Layout, RowRange
from lightning_dpx.data.streams.own_state import is_stateful
from lightning_dpx.data.streams.reader import Item, Samples
from lightning_dpx.data.streams.seeds import PassSeeds, StreamSeeder
from lightning_dpx.seeding import derive_seed, seed_host


class Collation(IntEnum):
    LATER = 0  # Hand the samples over as they are.
    SLICE = 1
    WHOLE = 2


class Orders:
    """What a sliced loader tells its workers. It lies in shared memory, since workers can outlive a pass."""

    _SEEDS = slice(0, 3)
    _COLLATION, _COMPARES_ROWS, _TAKEN = range(3, 6)

    def __init__(self, workers: int) -> None:
        self._slots = torch.zeros(self._TAKEN + max(1, workers), dtype=torch.int64, device="cpu")
        if workers:
            self._slots.share_memory_()

    def begin_pass(self, seeds: PassSeeds, taken: Mapping[int, int]) -> None:
        self._slots[self._SEEDS] = torch.tensor([-1 if seed is None else seed for seed in seeds], device="cpu")
        for worker in range(len(self._slots) - self._TAKEN):
            self._slots[self._TAKEN + worker] = taken.get(worker, 0)

    def instruct(self, collation: Collation, *, compares_rows: bool) -> None:
        self._slots[self._COLLATION] = collation
        self._slots[self._COMPARES_ROWS] = compares_rows

    @property
    def seeds(self) -> PassSeeds:
        items, *others = self._slots[self._SEEDS].tolist()
        return PassSeeds(items, *(None if seed < 0 else seed for seed in others))

    @property
    def collation(self) -> Collation:
        return Collation(int(self._slots[self._COLLATION]))

    @property
    def compares_rows(self) -> bool:
        return bool(self._slots[self._COMPARES_ROWS])

    def taken(self, worker: int) -> int:
        return int(self._slots[self._TAKEN + worker])


def _worker_id() -> int:
    worker = get_worker_info()
    return 0 if worker is None else worker.id


def _share_state(source: Any, target: object) -> None:
    if is_stateful(source):
        vars(target).update(state_dict=source.state_dict, load_state_dict=source.load_state_dict)


class SeededStream(DatasetProxy, IterableDataset):
    """Seeds each sample by its place in its worker's stream."""

    _orders: Orders
    _seeder: StreamSeeder
    _is_read_again: bool

    def __init__(self, seeder: StreamSeeder, orders: Orders, *, is_read_again: bool) -> None:
        """``is_read_again``: the loader resumes a dataset that has no state by reading it from the start."""
        super().__init__(seeder.stream, _seeder=seeder, _orders=orders, _is_read_again=is_read_again)
        _share_state(seeder.stream, self)

    def __iter__(self) -> Iterator[Any]:
        worker = _worker_id()
        seeds = self._orders.seeds
        items = self._seeder.items(seeds, derive_seed(seeds.items, worker), worker)
        _share_state(items.source, items)
        if is_stateful(self._dataset) or is_stateful(items.source) or not self._is_read_again:
            items.count = self._orders.taken(worker)
        return items


class Cutter:
    """Stands in for the loader's ``collate_fn``: it collates this process's micro-batches, and no others."""

    def __init__(self, collate: Callable[[list[object]], object], layout: Layout, orders: Orders) -> None:
        self._collate = collate
        self._held = HeldGenerators("collate_fn", collate)
        self._layout = layout
        self._orders = orders

    def __call__(self, samples: list[object]) -> Item:
        rows = tuple(map(sparse_checksum, samples)) if self._orders.compares_rows else ()
        item = uncollated(samples)._replace(row_checksums=rows, worker=_worker_id())
        collation = self._orders.collation
        if collation == Collation.LATER:
            return item
        is_whole = collation == Collation.WHOLE
        return item._replace(samples=None, micro_batches=self.cut(item, whole=is_whole), is_whole=is_whole)

    def cut(self, item: Item, *, whole: bool) -> list[object]:
        return self.collate(item, list(chain.from_iterable(self._layout.row_ranges(item.size, sharded=whole))))

    def collate(self, item: Item, row_ranges: list[RowRange]) -> list[object]:
        assert item.samples is not None
        micro_batches = []
        self._held.refresh()
        with self._held.borrowed():
            for row_range in row_ranges:
                seed = derive_seed(self._orders.seeds.items, item.checksum, row_range.start)
                seed_host(seed)
                self._held.seed(seed)
                micro_batches.append(self._collate(item.samples.items[row_range.window]))
        return micro_batches


def uncollated(samples: list[object]) -> Item:
    return Item(len(samples), content_checksum(samples[0]), Samples(samples), taken=len(samples))
