"""Shorten an epoch to its first batches and its last.

The loaders keep their lengths, so schedules are those of the real run. What they give is noted on the way.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.data.fingerprint import content_checksum, row_checksums
from lightning_dpx.data.loader_copy import fetches_in_batches
from lightning_dpx.data.merging import count_rows
from lightning_dpx.data.probing import probe
from lightning_dpx.data.sample_seeds import Proxy, only_looks_up
from lightning_dpx.data.sliced_loader import Cursor, GlobalBatch, SlicedLoader, length_of
from lightning_dpx.diagnostics.observations import BatchChecksums, Pass, Recording
from lightning_dpx.diagnostics.short_fit import ShortFit

FIRST_VALIDATION_BATCHES = 10
STREAM_REACH = 100  # How many batches of a stream are read and dropped in search of its last.


def _is_map_style(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


class _StockLoader(Proxy):
    """A loader of stock Lightning's that keeps its length and attributes, and gives fewer batches."""

    _shorten: Callable[[Iterator[object]], Iterator[object]]

    def __iter__(self) -> Iterator[object]:
        return self._shorten(iter(self._wrapped))


@dataclass
class ShortEpoch:
    """Makes a Trainer's loaders skip from their first batches to their last, and records each pass."""

    _trainer: Trainer
    _fit: ShortFit
    _recording: Recording
    _loaders: Counter[str] = field(default_factory=Counter)  # How many each stage has had.
    _full_epoch: float | None = None  # In batches, once the Trainer's count has been cut.

    def shorten(self, process: Callable[[object], Any], loader: Any) -> object:
        """Shorten a loader. This wraps the strategy's ``process_dataloader``."""
        stage = "val" if self._trainer.validating else "train"
        name = f"{stage} {self._loaders[stage]}" if self._loaders[stage] else stage
        self._loaders[stage] += 1
        processed = process(loader)
        if isinstance(processed, SlicedLoader):
            vars(processed)["read"] = partial(self._read_sliced, name, processed, processed.read)
            is_default = getattr(loader, "collate_fn", default_collate) in (default_collate, default_convert)
            self._recording.has_own_collation |= not is_default or fetches_in_batches(getattr(loader, "dataset", None))
            if self._fit.devices > 1 and _is_map_style(loader) and not only_looks_up(loader.dataset):
                found = probe(loader)
                self._recording.dataset_state += [] if found is None else found.state_in_samples
            return processed
        reach = 0 if _is_map_style(loader) else STREAM_REACH
        return _StockLoader(processed, _shorten=partial(self._short_pass, name, length_of(processed), reach=reach))

    def _read_sliced(
        self, name: str, sliced: SlicedLoader, read: Callable[[Cursor], Iterator[GlobalBatch]], start: Cursor
    ) -> Iterator[GlobalBatch]:
        def seek(number: int) -> Iterator[GlobalBatch]:
            return read(Cursor(start.lap, number, samples=None))

        # Dealt batches go to the ranks in turn, which a gap would upset.
        if name.startswith("val") and self._fit.options.get("deal_batches") is True:
            return self._short_pass(name, sliced.length, read(start), reach=0)
        can_seek = _is_map_style(sliced.loader)
        return self._short_pass(name, sliced.length, read(start), reach=STREAM_REACH, seek=seek if can_seek else None)

    def _short_pass(
        self,
        name: str,
        length: int | None,
        batches: Iterator[Any],
        *,
        reach: int,
        seek: Callable[[int], Iterator[Any]] | None = None,
    ) -> Iterator[Any]:
        trainer = self._trainer
        own = Pass(length)
        if trainer.current_epoch == 0:
            self._recording.passes.setdefault(name, own)
        trains = name.startswith("train")
        enough = self._fit.steps if trains else max(FIRST_VALIDATION_BATCHES, self._fit.steps)
        done = 0
        for batch in batches:
            own.end = min(math.inf if length is None else length, self._limit(name))
            yield self._noted(own, done, batch)
            done += 1
            if (trainer.global_step if trains else done) >= enough:
                break
        else:
            own.length = own.end = done
            return

        if seek is not None and done + 1 < own.end < math.inf:
            if isinstance(batches, Generator):
                batches.close()
            number = int(own.end) - 1
            last = next(enumerate(seek(number), number), None)
        else:
            last = _read_on(own, batches, done, reach)
        if last is None:
            return
        if trains and length is not None and math.isfinite(trainer.num_training_batches):
            # The next batch becomes the last, so that Lightning steps on what has accumulated, and validates.
            self._full_epoch = self._full_epoch or trainer.num_training_batches
            ready = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            trainer.fit_loop.max_batches = trainer.val_check_batch = ready + 1
        yield self._noted(own, *last)

    def _limit(self, name: str) -> float:
        """The batches that the Trainer takes from this loader in an epoch."""
        if name.startswith("train"):
            return self._full_epoch or self._trainer.num_training_batches
        limits = self._trainer.num_val_batches
        return limits[int(name.partition(" ")[2] or 0) % len(limits)]

    def _noted(self, own: Pass, number: int, batch: Any) -> Any:
        own.batches[number] = BatchChecksums()
        if self._fit.devices == 1:
            collated = batch.micro_batches[0][0].batch if isinstance(batch, GlobalBatch) else batch
            rows = row_checksums(collated, count_rows(collated) or 1)
            own.batches[number] = BatchChecksums(content_checksum(collated), rows)
        return batch


def _read_on(own: Pass, batches: Iterator[Any], done: int, reach: int) -> tuple[int, Any] | None:
    """The last batch and its number or, if that is out of reach, a nearer one."""
    left = max(0, own.end - done)
    is_too_far = reach + 1 < left < math.inf
    wanted = 1 if is_too_far else int(min(left, reach + 1))
    kept = deque(enumerate(islice(batches, wanted), done), maxlen=1)
    read = kept[0][0] + 1 if kept else done
    if read < done + wanted:
        own.length = own.end = read
    return kept[0] if kept else None
