"""The sliced loader of a map-style DataLoader: indices are sliced first, so each rank loads only its own samples."""

import gc
import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import DataLoader, DistributedSampler

from lightning_dpx.data.agreement import say_if_state_shapes_samples
from lightning_dpx.data.changes import ChangeWatch
from lightning_dpx.data.cutting import collates_rows_alone
from lightning_dpx.data.fingerprint import index_checksum
from lightning_dpx.data.loader_copy import fetches_in_batches, request_loader, stop_workers
from lightning_dpx.data.lockstep import in_lockstep
from lightning_dpx.data.merging import count_rows
from lightning_dpx.data.order import Order, is_index_list
from lightning_dpx.data.pooling import Pool
from lightning_dpx.data.sample_seeds import SampleRequest, only_looks_up
from lightning_dpx.data.sliced_loader import (
    Context,
    Cursor,
    Form,
    GlobalBatch,
    MicroBatch,
    SlicedLoader,
    as_micro_batches,
    load_unsliced,
)
from lightning_dpx.data.slicing import RowRange
from lightning_dpx.data.turns import in_turns
from lightning_dpx.errors import IdleDevicesWarning
from lightning_dpx.seeding import derive_seed

_MANY_ROWS = 1024


class _PendingBatch(NamedTuple):
    """A global batch whose requests have gone to the loader."""

    indices: Any
    seed: int
    position: int
    row_ranges: list[list[RowRange]]
    micro_batch_size: int | None
    is_dealt: bool
    form: Form


class _RequestSampler:
    """The sampler of the loader's copy, which workers that stay alive read anew in each pass."""

    def __init__(self, sliced: SlicedLoader) -> None:
        self.sliced = sliced
        self.current: Iterator[SampleRequest] = iter(())

    def __iter__(self) -> Iterator[SampleRequest]:
        return self.current

    def __len__(self) -> int:
        return len(self.sliced)


class IndexedLoader(SlicedLoader):
    """The sliced loader of a map-style dataset."""

    loads_ahead = False  # Some rank has workers.

    def __init__(self, loader: DataLoader, name: str, context: Context, order: Order, *, sharded: bool) -> None:
        super().__init__(loader, name, context)
        self.order = order
        self._sharded = sharded
        self.length = order.length()
        self.global_batch_size = order.batch_size
        if sharded:
            self.global_batch_size = order.batch_size and order.batch_size * context.group.size
        self.collates_rows_alone = collates_rows_alone(loader) and not fetches_in_batches(loader.dataset)
        self._pool = Pool(context.group, f"reading the {name} loader", self._say_that_all_load_all)
        self._changes: ChangeWatch | None = None  # Only under workers that the strategy has added.
        self._sample_requests = _RequestSampler(self)
        self._copy: DataLoader | None = None
        self._has_loaded = False

    @property
    def can_reshard(self) -> bool:
        """True for a DistributedSampler, which deals one permutation out to the ranks in turn."""
        return any(isinstance(part, DistributedSampler) for part in self.order.parts)

    @property
    def _shares_loading(self) -> bool:
        return self.context.group.size > 1 and self._pool.is_open

    @property
    def _takes_turns(self) -> bool:
        """Turns load ahead, and each collates only some batches. Workers do both anyway."""
        return self._shares_loading and self.loads_ahead

    @property
    def _pools_samples(self) -> bool:
        is_plain = type(self.loader).__iter__ is DataLoader.__iter__  # Another may load ahead, or in a thread.
        return self._shares_loading and not self.loads_ahead and is_plain and not only_looks_up(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.order.set_epoch(epoch)

    def batches_before(self, cursor: Cursor) -> int:
        left = None if self._sharded else self.order.length(cursor)
        return super().batches_before(cursor) if left is None or self.length is None else self.length - left

    def replay(self, epochs: range) -> None:
        if self.order.may_keep_state and self.length is not None:
            for epoch in epochs:
                deque(self._batches(epoch, Cursor()), maxlen=0)

    def close(self) -> None:
        stop_workers(self._copy)
        if self._changes is not None:
            self._changes.close()

    def read(self, start: Cursor) -> Iterator[GlobalBatch]:
        if self._sharded:
            return in_lockstep(self, self._global_batches(start._replace(samples=None)), start)
        if self.collates_unsliced and self._takes_turns:
            return self._in_turns(start)
        return self._global_batches(start)

    def _in_turns(self, start: Cursor) -> Iterator[GlobalBatch]:
        def stop_sending(global_batch: GlobalBatch) -> None:
            self._pool.is_open = False
            self._say_that_all_load_all()
            load_unsliced(global_batch)

        for global_batch in in_turns(self, self._global_batches(start), stop_sending):
            if global_batch.form == "cut" and self._is_stale(global_batch.cursor.batches):
                load_unsliced(global_batch)
            if global_batch.form == "cut" and global_batch.size < self.context.group.size:
                global_batch.form = "unsliced"  # Every rank has got all of it.
            yield global_batch

    def _say_that_all_load_all(self) -> None:
        self.context.notes.warn(
            f"loaded by all {self.name}",
            f"A batch of the {self.name} loader cannot be pickled, or is too large to send, so every rank loads and "
            "collates all of it. The result is the same, but loading does not get faster with more devices.",
            IdleDevicesWarning,
        )

    def _is_stale(self, number: int) -> bool:
        return self._changes is not None and self._changes.is_batch_stale(number)

    def _batches(self, epoch: int | None, start: Cursor) -> Iterator[Any]:
        seed = derive_seed(self.pass_seed(epoch, start.lap), "order")
        # A project's own sharding sampler needs equal draws on all ranks, and its generators left as it set them.
        if self._sharded and not self.order.is_torch_only:
            return self.order.batches(seed, start)
        if self._sharded:
            seed = derive_seed(seed, self.context.group.rank)
        self.order.seed_private_generators(seed)
        return self.order.batches(seed, start)

    def _global_batches(self, start: Cursor) -> Iterator[GlobalBatch]:
        # Requests and micro-batches are matched by their order, so that a subclass's __iter__ sees ordinary batches.
        requests: deque[_PendingBatch] = deque()
        self._sample_requests.current = self._issue(start, requests)
        numbers = count(start.batches + 1)

        def dealt_to_others() -> Iterator[GlobalBatch]:
            while requests and not requests[0].row_ranges:
                yield self._global_batch(requests.popleft(), [], start.lap, next(numbers))

        batches = []
        for batch in self._start_pass(start):
            yield from dealt_to_others()
            if not requests:
                raise self.refusal("its __iter__ yields batches that its sampler did not ask for")
            batches.append(batch)
            if len(batches) == sum(map(len, requests[0].row_ranges)):
                yield self._global_batch(requests.popleft(), batches, start.lap, next(numbers))
                batches = []
        yield from dealt_to_others()
        if requests:
            raise self.refusal("its __iter__ leaves out batches that its sampler asked for")

    def _start_pass(self, start: Cursor) -> Iterator[object]:
        loader = self._loader_copy()
        # Every rank loads other samples, so its workers get other seeds.
        seed = derive_seed(self.pass_seed(self.epoch, start.lap), "workers", self.context.group.rank)
        assert loader.generator is not None
        loader.generator.manual_seed(seed)
        if self.workers and not self.loader.num_workers:
            if self._changes is not None:
                self._changes.close()
            self._changes = ChangeWatch(
                self.loader, self.name, self.context.notes, first=start.batches + 1, last=self.length
            )
        is_first_pass, self._has_loaded = not self._has_loaded, True
        batches: Iterator[object] = iter(loader)
        if self.workers:
            return batches
        if is_first_pass and self._shares_loading and self.context.group.rank == 0 and not self._sharded:
            batches = say_if_state_shapes_samples(self, batches)
        return batches if (self.order.batch_size or 0) < _MANY_ROWS else _without_full_collections(batches)

    def _issue(self, start: Cursor, requests: deque[_PendingBatch]) -> Iterator[SampleRequest]:
        layout = self.context.layout
        seed = derive_seed(self.pass_seed(self.epoch, start.lap), self.context.group.rank if self._sharded else 0)
        position = self.order.samples_before(start)
        takes_turns = self._takes_turns  # For the whole pass, since the ranks ask ahead by different amounts.
        for number, indices in enumerate(self._batches(self.epoch, start)):
            if self.loader.batch_sampler is not None and not is_index_list(indices):
                indices = list(indices)
            size = len(indices) if is_index_list(indices) else 1
            is_dealt = self.is_dealt or (self.may_deal and not self._sharded and not is_index_list(indices))
            form: Form = "sliced"
            if self.collates_unsliced:
                form = "cut" if takes_turns and is_index_list(indices) else "unsliced"
            is_unsliced = self._sharded or is_dealt or form != "sliced"
            if not is_index_list(indices) and (layout.micro_batch_size or (layout.devices > 1 and not is_unsliced)):
                self._refuse_finished(indices)
            if not size:
                raise self.refusal("its batch sampler yields an empty batch")
            row_ranges = layout.row_ranges(size, sharded=is_unsliced)
            if (is_dealt or form == "cut") and not layout.is_dealt_here(number):
                row_ranges = []
            request = _PendingBatch(indices, seed, position, row_ranges, layout.micro_batch_size, is_dealt, form)
            requests.append(request)
            is_pooled = form == "unsliced" and self._pools_samples and not (self._sharded or is_dealt)
            yield from _sample_requests(request, self._pool if is_pooled else None)
            position += size

    def _global_batch(self, request: _PendingBatch, batches: list[object], lap: int, done: int) -> GlobalBatch:
        if request.form != "cut" and batches and self._is_stale(done):
            batches = self._load(request, list(chain.from_iterable(request.row_ranges)))
        if not is_index_list(request.indices):
            micro_batches = [[MicroBatch(batch, 0, count_rows(batch) or 1)] for batch in batches]
            rows = sum(micro_batch.rows for (micro_batch,) in micro_batches)
            return GlobalBatch(
                micro_batches,
                rows,
                Cursor(lap, done, request.position + 1),
                recut=partial(self._refuse_finished, request.indices) if request.form == "unsliced" else None,
                is_dealt=request.is_dealt,
                form=request.form,
            )
        size = len(request.indices)
        return GlobalBatch(
            as_micro_batches(request.row_ranges, batches),
            size,
            Cursor(lap, done, request.position + size),
            index_checksum(request.indices),
            request.indices,
            partial(self._recut, request),
            request.micro_batch_size,
            is_dealt=request.is_dealt,
            form=request.form,
            load=None if self._sharded else partial(self._load, request),
        )

    def _refuse_finished(self, item: object) -> NoReturn:
        raise self.refusal(f"with batch_size=None, its sampler's item {item!r} stands for a whole batch")

    def _load(self, request: _PendingBatch, row_ranges: list[RowRange]) -> list[object]:
        sample_requests = _sample_requests(request._replace(row_ranges=[row_ranges]))
        was_current = self._changes is not None and not self._changes.has_changed(fully=True)
        batches = list(request_loader(self.loader, sample_requests, num_workers=0))
        if self._changes and was_current:  # What loading itself changes, such as a cache, spoils no worker's copy.
            self._changes.take_snapshot()
        return batches

    def _recut(self, request: _PendingBatch) -> list[list[MicroBatch]]:
        row_ranges = self.context.layout.row_ranges(len(request.indices), sharded=self._sharded)
        return as_micro_batches(row_ranges, self._load(request, list(chain.from_iterable(row_ranges))))

    def _loader_copy(self) -> DataLoader:
        """The copy to read from. Its workers outlive a pass only if the loader has ``persistent_workers``."""
        if self._copy is None:
            row_ranges = self.context.layout.row_ranges(self.order.batch_size or 1, sharded=self._sharded)
            ahead = math.ceil(2 * sum(map(len, row_ranges)) / max(1, self.workers))
            self._copy = request_loader(
                self.loader,
                self._sample_requests,
                num_workers=self.workers,
                pin_memory=self.pins_memory,
                prefetch_factor=max(self.loader.prefetch_factor or 2, ahead),
            )
        return self._copy


def _sample_requests(request: _PendingBatch, pool: Pool | None = None) -> list[SampleRequest]:
    indices, seed, position, *_ = request
    if not is_index_list(indices):
        return [SampleRequest(indices, seed, position)] if request.row_ranges else []
    windows = [row_range.window for row_ranges in request.row_ranges for row_range in row_ranges]
    return [SampleRequest(indices[window], seed, position + window.start, pool) for window in windows]


def _without_full_collections(batches: Iterator[object]) -> Iterator[object]:
    """While a batch loads, let Python's cycle collector look only at the youngest objects.

    Thousands of live samples would count as long-lived, and set off collections of the whole process, which take as
    long as the loading. What a sample leaves behind is still collected.
    """
    while True:
        youngest, *older = gc.get_threshold()
        gc.set_threshold(youngest, 2**30)
        try:
            batch = next(batches)
        except StopIteration:
            return
        finally:
            gc.set_threshold(youngest, *older)
        yield batch
