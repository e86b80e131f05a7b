"""The sliced loader of any iterable of finished batches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NoReturn

from lightning_dpx.data.fingerprint import row_checksums, sparse_checksum
from lightning_dpx.data.merging import count_rows
from lightning_dpx.data.sliced_loader import Context, Cursor, GlobalBatch, MicroBatch
from lightning_dpx.data.streams.base import StreamLoader
from lightning_dpx.data.streams.reader import Item
from lightning_dpx.data.streams.seeds import StreamSeeder
from lightning_dpx.plan import Verdict


class BatchStream(StreamLoader):
    """The sliced loader of finished batches.

    They cannot be split, so they must be sharded or dealt, or have one device or the global view.
    """

    is_too_small_to_slice = True

    def __init__(self, loader: object, name: str, context: Context, *, is_divided: bool) -> None:
        super().__init__(loader, name, context, is_divided=is_divided)
        self.global_batch_size = self._own_size
        self._seeder = StreamSeeder(loader)

    def decide(self, verdict: Verdict, reason: str) -> None:
        super().decide(verdict, reason)
        if self.trains:
            self._refuse_to_split()

    def say_if_devices_idle(self) -> None:
        self._refuse_to_split()

    def _refuse_to_split(self) -> None:
        context = self.context
        needs_slices = self.verdict == "sliced" and context.layout.devices > 1
        if (needs_slices and not (self.is_dealt or self.collates_unsliced)) or context.options.micro_batch_size:
            self._refuse()

    def _refuse(self) -> NoReturn:
        raise self.refusal("it hands over finished batches")

    def _open(self, taken: Mapping[int, int]) -> Iterator[Item]:
        for batch in self._seeder.items(self._seeds(self._seed), self._seed, 0, taken.get(0, 0)):
            size = count_rows(batch) or 1
            rows = row_checksums(batch, size) if self._compares_rows else ()
            yield Item(size, sparse_checksum(batch), micro_batches=[batch], row_checksums=rows)

    def read(self, start: Cursor) -> Iterator[GlobalBatch]:
        items = self._items_from(start)
        if self.collates_unsliced:
            for global_batch in self._unsharded(items, start, deals=False):
                yield replace(global_batch, form="unsliced", recut=self._refuse)
        elif self.is_dealt:
            yield from self._unsharded(items, start, deals=True)
        else:
            self._refuse_to_split()
            yield from self._in_lockstep(items, start)

    def _global_batch(self, item: Item, cursor: Cursor) -> GlobalBatch:
        assert item.micro_batches is not None
        micro_batch = MicroBatch(item.micro_batches[0], 0, item.size)
        return GlobalBatch([[micro_batch]], item.size, cursor, hash((item.size, item.checksum)), bookmark=item.bookmark)
