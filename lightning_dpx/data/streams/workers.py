"""What runs in a stream's loader workers, or in this process if it has none: seeding each sample, and collating."""

from collections.abc import Callable, Iterator, Mapping
from ctypes import c_bool, c_int, c_int64
from enum import IntEnum
from itertools import chain
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from lightning_dpx.data.fingerprint import content_checksum, sparse_checksum
from lightning_dpx.data.generators import HeldGenerators
from lightning_dpx.data.sample_seeds import Proxy
from lightning_dpx.data.slicing import Layout, RowRange
from lightning_dpx.data.streams.own_state import is_stateful
from lightning_dpx.data.streams.reader import Item, Samples
from lightning_dpx.data.streams.seeds import PassSeeds, StreamSeeder
from lightning_dpx.seeding import derive_seed, seed_host


class Collation(IntEnum):
    """The part of a batch that a worker collates."""

    LATER = 0  # None: it hands the samples over as they are.
    SLICE = 1
    UNSLICED = 2


class Instructions:
    """A sliced loader's instructions for its workers. They lie in shared memory, since workers can outlive a pass."""

    def __init__(self, workers: int) -> None:
        self.collation = RawValue(c_int)
        self.compares_rows = RawValue(c_bool)
        self.taken = RawArray(c_int64, max(1, workers))  # By worker: the items that it has given before in this pass.
        self._seeds = RawArray(c_int64, len(PassSeeds._fields))

    def begin_pass(self, seeds: PassSeeds, taken: Mapping[int, int]) -> None:
        self._seeds[:] = [-1 if seed is None else seed for seed in seeds]
        self.taken[:] = [taken.get(worker, 0) for worker in range(len(self.taken))]

    @property
    def seeds(self) -> PassSeeds:
        return PassSeeds._make(None if seed < 0 else seed for seed in self._seeds)


def _worker_id() -> int:
    worker = get_worker_info()
    return 0 if worker is None else worker.id


def _share_state(source: Any, target: object) -> None:
    if is_stateful(source):
        vars(target).update(state_dict=source.state_dict, load_state_dict=source.load_state_dict)


class SeededStream(Proxy, IterableDataset):
    """A stream that seeds each sample by its place in its worker's share."""

    def __init__(self, seeder: StreamSeeder, instructions: Instructions, *, is_read_again: bool) -> None:
        """``is_read_again`` is for a loader that resumes a dataset without a state by reading it from the start."""
        super().__init__(seeder.stream, _seeder=seeder, _instructions=instructions, _is_read_again=is_read_again)
        _share_state(seeder.stream, self)

    def __iter__(self) -> Iterator[Any]:
        worker = _worker_id()
        seeds = self._instructions.seeds
        items = self._seeder.items(seeds, derive_seed(seeds.items, worker), worker)
        _share_state(items.source, items)
        if is_stateful(self._wrapped) or is_stateful(items.source) or not self._is_read_again:
            items.count = self._instructions.taken[worker]
        return items


class Cutter:
    """The stand-in for a loader's ``collate_fn``, which collates this process's micro-batches and no others."""

    def __init__(self, collate: Callable[[list[object]], object], layout: Layout, instructions: Instructions) -> None:
        self._collate = collate
        self._held = HeldGenerators("collate_fn", collate)
        self._layout = layout
        self._instructions = instructions

    def __call__(self, samples: list[object]) -> Item:
        rows = tuple(map(sparse_checksum, samples)) if self._instructions.compares_rows.value else ()
        item = uncollated(samples)._replace(row_checksums=rows, worker=_worker_id())
        collation = self._instructions.collation.value
        if collation == Collation.LATER:
            return item
        is_unsliced = collation == Collation.UNSLICED
        return item._replace(samples=None, micro_batches=self.cut(item, unsliced=is_unsliced), is_unsliced=is_unsliced)

    def cut(self, item: Item, *, unsliced: bool) -> list[object]:
        return self.collate(item, list(chain.from_iterable(self._layout.row_ranges(item.size, sharded=unsliced))))

    def collate(self, item: Item, row_ranges: list[RowRange]) -> list[object]:
        assert item.samples is not None
        micro_batches = []
        self._held.refresh()
        with self._held.borrowed():
            for row_range in row_ranges:
                seed = derive_seed(self._instructions.seeds.items, item.checksum, row_range.start)
                seed_host(seed)
                self._held.seed(seed)
                micro_batches.append(self._collate(item.samples.items[row_range.window]))
        return micro_batches


def uncollated(samples: list[object]) -> Item:
    return Item(len(samples), content_checksum(samples[0]), Samples(samples), taken=len(samples))
