"""The sliced loader of a map-style DataLoader: indices are sliced first, so each rank loads only its own samples."""

import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import DataLoader, DistributedSampler

from lightning_dpx.data.cutting import collates_rows_alone
from lightning_dpx.data.fingerprint import index_checksum
from lightning_dpx.data.loader_copy import SampleRequest, fetches_in_batches, request_loader, stop_workers
from lightning_dpx.data.lockstep import in_lockstep
from lightning_dpx.data.merging import count_rows
from lightning_dpx.data.order import Order, is_index_list
from lightning_dpx.data.sliced_loader import (
    Context,
    Cursor,
    Form,
    GlobalBatch,
    MicroBatch,
    SlicedLoader,
    as_micro_batches,
)
from lightning_dpx.data.slicing import RowRange
from lightning_dpx.data.turns import has_own_generator, in_turns
from lightning_dpx.errors import IdleDevicesWarning
from lightning_dpx.seeding import derive_seed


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
    def __init__(self, loader: DataLoader, name: str, context: Context, order: Order, *, sharded: bool) -> None:
        super().__init__(loader, name, context)
        self.order = order
        self._sharded = sharded
        self.length = order.length()
        self.global_batch_size = order.batch_size
        if sharded:
            self.global_batch_size = order.batch_size and order.batch_size * context.group.size
        self.collates_rows_alone = collates_rows_alone(loader) and not fetches_in_batches(loader.dataset)
        self._takes_turns = context.group.size > 1 and not has_own_generator(loader.collate_fn)
        self._sample_requests = _RequestSampler(self)
        self._copy: DataLoader | None = None

    @property
    def can_reshard(self) -> bool:
        """A DistributedSampler deals one permutation out to the ranks in turn."""
        return any(isinstance(part, DistributedSampler) for part in self.order.parts)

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

    def read(self, start: Cursor) -> Iterator[GlobalBatch]:
        if self._sharded:
            return in_lockstep(self, self._global_batches(start._replace(samples=None)), start)
        if self.collates_whole and self._takes_turns:
            return in_turns(self, self._global_batches(start), self._load_whole)
        return self._global_batches(start)

    def _load_whole(self, global_batch: GlobalBatch) -> None:
        """For a batch that cannot be sent."""
        assert global_batch.load is not None
        self._takes_turns = False
        self.context.notes.warn(
            f"loaded whole {self.name}",
            f"A batch of the {self.name} loader cannot be pickled, or is too large to send, so every rank loads and "
            "collates all of it. The result is the same, but loading does not get faster with more devices.",
            IdleDevicesWarning,
        )
        whole = [RowRange(0, global_batch.size)]
        global_batch.micro_batches = as_micro_batches([whole], global_batch.load(whole))
        global_batch.form = "whole"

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
        for batch in self._loader_copy():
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
            if self.collates_whole:
                form = "cut" if takes_turns and is_index_list(indices) else "whole"
            is_whole = self._sharded or is_dealt or form != "sliced"
            if not is_index_list(indices) and (layout.micro_batch_size or (layout.devices > 1 and not is_whole)):
                self._refuse_finished(indices)
            if not size:
                raise self.refusal("its batch sampler yields an empty batch")
            row_ranges = layout.row_ranges(size, sharded=is_whole)
            if (is_dealt or form == "cut") and not layout.is_dealt_here(number):
                row_ranges = []
            request = _PendingBatch(indices, seed, position, row_ranges, layout.micro_batch_size, is_dealt, form)
            requests.append(request)
            yield from _sample_requests(request)
            position += size

    def _global_batch(self, request: _PendingBatch, batches: list[object], lap: int, done: int) -> GlobalBatch:
        if not is_index_list(request.indices):
            micro_batches = [[MicroBatch(batch, 0, count_rows(batch) or 1)] for batch in batches]
            rows = sum(micro_batch.rows for (micro_batch,) in micro_batches)
            return GlobalBatch(
                micro_batches,
                rows,
                Cursor(lap, done, request.position + 1),
                recut=partial(self._refuse_finished, request.indices) if request.form == "whole" else None,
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
        return list(request_loader(self.loader, sample_requests, num_workers=0))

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


def _sample_requests(request: _PendingBatch) -> list[SampleRequest]:
    if not is_index_list(request.indices):
        return [SampleRequest(request.indices, request.seed, request.position)] if request.row_ranges else []
    windows = [row_range.window for row_ranges in request.row_ranges for row_range in row_ranges]
    return [SampleRequest(request.indices[window], request.seed, request.position + window.start) for window in windows]
