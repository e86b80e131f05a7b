"""The sliced loader of a DataLoader that batches an iterable dataset."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lightning_dpx.data.cutting import rows_of
from lightning_dpx.data.loader_copy import stop_workers, worker_settings
from lightning_dpx.data.sliced_loader import Context, Cursor, GlobalBatch, MicroBatch, as_micro_batches
from lightning_dpx.data.streams import libraries
from lightning_dpx.data.streams.base import StreamLoader
from lightning_dpx.data.streams.own_state import is_stateful
from lightning_dpx.data.streams.reader import Item, Samples, peek
from lightning_dpx.data.streams.seeds import StreamSeeder
from lightning_dpx.data.streams.workers import Collation, Cutter, Instructions, SeededStream, uncollated
from lightning_dpx.patching import Patches, attributes_set
from lightning_dpx.plan import Verdict


class _Readers(Enum):
    """Which ranks read an unsharded stream."""

    ALL = auto()
    ALL_IF_ALIKE = auto()  # Under stream_is="whole", until the first items have been compared.
    RANK_0 = auto()  # It sends each batch to the others.


class SampleStream(StreamLoader):
    """The sliced loader of a stream of samples. It keeps the number of workers, which shapes the batches."""

    def __init__(self, loader: DataLoader, name: str, context: Context, global_batch: int, *, is_divided: bool) -> None:
        super().__init__(loader, name, context, is_divided=is_divided)
        self.global_batch_size = global_batch
        self._instructions = Instructions(self.workers)
        self._seeder = StreamSeeder(loader.dataset)
        collate, self._wrap_collate = libraries.split_collate(loader.collate_fn)
        self.collates_rows_alone = collate is default_collate
        self._cutter = Cutter(collate, context.layout, self._instructions)
        self._source: Any = loader  # A loader that counts what it yields must do the reading itself.
        if not is_stateful(loader):
            self._source = copy.copy(loader)
            self._source._iterator = None
        self._iterator: object = None
        is_said_alike = context.options.stream_is == "whole" and context.group.size > 1
        self._readers = _Readers.ALL_IF_ALIKE if is_said_alike else _Readers.ALL

    @property
    def _regroups(self) -> bool:
        """Whether global batches are put together from several of the loader's."""
        return self.verdict != "sharded" and self.global_batch_size != self._own_size

    def decide(self, verdict: Verdict, reason: str) -> None:
        was_regrouped = self.verdict == "undecided" and self._regroups
        super().decide(verdict, reason)
        if self._regroups and self.samples is not None:
            self.length = self._batches_of(self.samples)
        elif was_regrouped and self.length is not None:
            self.context.notes.warn(
                f"length of {self.name}",
                f"The {self.name} stream turned out to be sharded after its epoch was set to {self.length} batches. "
                f"If its length of {self.samples} counts one rank's samples, the rest are left out. Pass "
                'stream_is="sharded".',
            )

    def _batches_of(self, samples: int) -> int:
        assert self.global_batch_size
        return samples // self.global_batch_size if self.loader.drop_last else -(-samples // self.global_batch_size)

    def batches_before(self, cursor: Cursor) -> int:
        if self._regroups and self.length is not None and self.samples is not None and cursor.samples is not None:
            return self.length - self._batches_of(max(0, self.samples - cursor.samples))
        return super().batches_before(cursor)

    def close(self) -> None:
        stop_workers(self._source)

    # The loader

    @contextmanager
    def _rerouted(self) -> Iterator[None]:
        """Give our dataset and collation to an iterator that is made in the block. The loader keeps its own."""
        loader = self._source
        dataset = SeededStream(self._seeder, self._instructions, is_read_again=libraries.is_from(loader, "torchdata"))
        settings = worker_settings(loader, self.workers, self._wrap_collate(self._cutter))
        settings.update(dataset=dataset, pin_memory=self.pins_memory, drop_last=loader.drop_last and not self._regroups)
        if self.workers:
            self._seeder.before_workers_start()
        # Workers that outlive a pass start alike in whichever epoch, so that a resume finds them as they were.
        seed = self._seeds(self.pass_seed(0, 0) if loader.persistent_workers else self._seed).workers
        if seed is not None:
            settings["generator"].manual_seed(seed)

        def make_iterator(make: Callable[[], object]) -> object:
            with attributes_set(loader, settings):
                self._iterator = make()
            return self._iterator

        if loader._iterator is not None and loader._iterator is not self._iterator:  # The user's own is dropped.
            # torchdata starts an iterator when it is asked for its state, and the next pass would use that one.
            pending = loader.state_dict() if getattr(loader, "_initial_iter_for_state_dict", False) else None
            stop_workers(loader)
            if pending is not None:
                loader.load_state_dict(pending)
        with Patches() as patches:
            patches.wrap(loader, "_get_iterator", make_iterator)
            yield
        if loader._iterator is None:
            self._iterator = None  # Its workers end with the pass.

    def _start_pass(self) -> object:
        with self._rerouted():
            return iter(self._source)

    def _open(self, taken: Mapping[int, int]) -> Iterator[Item]:
        self._instructions.begin_pass(self._seeds(self._seed), taken)
        self._instruct_workers()
        with self._rerouted():  # A loader whose __iter__ is a generator makes its iterator at the first item.
            _, items = peek(iter(self._source))
        return items

    def _instruct_workers(self) -> None:
        """Tell the workers what to collate: nothing while that is open, or while this process needs the samples."""
        is_probing = self.collates_unsliced and self.context.view.is_probing
        is_open = self.verdict == "undecided" or self._readers is not _Readers.ALL or is_probing
        if is_open or self._regroups or self.context.options.micro_batch_size == "auto":
            collation = Collation.LATER
        else:
            collation = Collation.UNSLICED if self._never_slices or self.collates_unsliced else Collation.SLICE
        self._instructions.collation.value = collation
        self._instructions.compares_rows.value = self._compares_rows or self._readers is _Readers.ALL_IF_ALIKE

    @property
    def _never_slices(self) -> bool:
        return self.verdict == "sharded" or self.is_dealt

    # A pass

    def _probe(self, first: Item | None) -> None:
        super()._probe(first)
        if self._readers is _Readers.ALL_IF_ALIKE and (differ := self._first_items_differ(first)) is not None:
            self._readers = _Readers.RANK_0 if differ else _Readers.ALL
            if differ:
                self.reason = "an unsharded stream that does not repeat itself, so rank 0 reads it for all"
        self._instruct_workers()

    def read(self, start: Cursor) -> Iterator[GlobalBatch]:
        reads = self.context.group.rank == 0 or self._readers is not _Readers.RANK_0
        items = self._items_from(start) if reads else iter(())
        if self.verdict == "sharded":
            full = (item for item in items if item.size == self._own_size or not self.loader.drop_last)
            yield from self._in_lockstep(full, start)
            return
        if self._regroups:
            items = self._regrouped(items)
        if self._readers is _Readers.RANK_0:
            items = self._relayed(items, start)
        for global_batch in self._unsharded(items, start, deals=self.is_dealt):
            if self.context.view.may_change:
                self._instruct_workers()
            yield global_batch

    def _skip(self, items: Iterator[Item], start: Cursor) -> tuple[Item | None, Iterator[Item]]:
        if not self._regroups:
            return super()._skip(items, start)
        assert self.global_batch_size
        left = start.batches * self.global_batch_size if start.samples is None else start.samples
        last = None
        while left > 0 and (last := next(items, None)) is not None:
            left -= last.size
        if left < 0 and last is not None and last.samples is not None:
            rest = last._replace(size=-left, samples=Samples(last.samples.items[left:]))
            items = chain([rest], items)
        return last, items

    def _regrouped(self, items: Iterator[Item]) -> Iterator[Item]:
        held: list[object] = []
        item = None
        for item in items:
            assert item.samples is not None and item.bookmark is not None
            for number, sample in enumerate(item.samples.items, 1):
                held.append(sample)
                if len(held) == self.global_batch_size:
                    # The loader has no state for a place within one of its batches.
                    bookmark = item.bookmark if number == item.size else replace(item.bookmark, state=None)
                    yield uncollated(held)._replace(bookmark=bookmark)
                    held = []
        if held and item is not None and not self.loader.drop_last:
            yield uncollated(held)._replace(bookmark=item.bookmark)

    def _relayed(self, items: Iterator[Item], start: Cursor) -> Iterator[Item]:
        group = self.context.group
        if group.rank != 0:
            items = iter(())
            self.close()
            seeds = self._seeds(self.pass_seed(self.epoch, start.lap))
            self._instructions.begin_pass(seeds, {})  # Collation is seeded from them.
        while (item := group.broadcast(f"reading the {self.name} loader", next(items, None))) is not None:
            yield item

    def _global_batch(self, item: Item, cursor: Cursor) -> GlobalBatch:
        layout = self.context.layout
        is_unsliced = item.is_unsliced
        batches = item.micro_batches
        if batches is None:
            is_unsliced = self._never_slices or self.collates_unsliced
            batches = self._cutter.cut(item, unsliced=is_unsliced)
        is_for_view = is_unsliced and not self._never_slices
        return GlobalBatch(
            as_micro_batches(layout.row_ranges(item.size, sharded=is_unsliced), batches),
            item.size,
            cursor,
            hash((item.size, item.checksum)),
            recut=partial(self._recut, item) if item.samples is not None or is_for_view else None,
            micro_batch_size=layout.micro_batch_size,
            bookmark=item.bookmark,
            form="unsliced" if is_for_view else "sliced",
            load=None if item.samples is None or self._never_slices else partial(self._cutter.collate, item),
        )

    def _recut(self, item: Item) -> list[list[MicroBatch]]:
        row_ranges = self.context.layout.row_ranges(item.size, sharded=self._never_slices)
        if item.micro_batches is None:
            return as_micro_batches(row_ranges, self._cutter.cut(item, unsliced=self._never_slices))
        # It was collated ahead for the global view, which has ended since.
        windows = [each.window for own in row_ranges for each in own]
        return as_micro_batches(row_ranges, [rows_of(item.micro_batches[0], item.size, each) for each in windows])
