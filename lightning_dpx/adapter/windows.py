"""The batches that come next in one of Lightning's loops, for a dealer to run ahead."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_dpx.adapter.hooks import as_in_hook
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.data.sliced_loader import GlobalBatch, SlicedLoader
from lightning_dpx.dealing.turns import Turn
from lightning_dpx.patching import attributes_set
from lightning_dpx.step.base import Batch
from lightning_dpx.step.framework import BackwardRequest


@dataclass(frozen=True, kw_only=True)
class Window:
    """The batch that a loop is about to run, and those that follow it before the loop does something else."""

    trainer: Trainer
    loader: SlicedLoader
    batch: Batch
    seed_at: Callable[[int], int]  # Of a batch, by its distance from the first.
    args_at: Callable[[int], tuple[object, ...]]  # The step's arguments after the batch.
    progress: Any  # Lightning's count of the loop's batches.
    left: float  # Batches of this loader.
    room: float
    dataloader_idx: int | None = None  # As logged names get it.
    request: BackwardRequest | None = None

    @property
    def first(self) -> GlobalBatch:
        assert isinstance(self.batch.fetched, GlobalBatch)
        return self.batch.fetched

    def turns(self, count: int) -> list[Turn]:
        asks_for_end = self.loader.length is None and count < self.left
        batches = [self.first, *self.loader.following(self.first, count - 1 + asks_for_end)]
        last = len(batches) - 1 if len(batches) < count + asks_for_end else self.left - 1
        counts = [dict(vars(each)) for each in (self.progress.total, self.progress.current)]
        return [
            Turn(
                self.batch._replace(fetched=loaded, seed=self.seed_at(offset)),
                loaded,
                self.args_at(offset),
                self.request,
                partial(self._in_place, counts, offset, is_last=offset == last),
            )
            for offset, loaded in enumerate(batches[:count])
        ]

    @contextmanager
    def _in_place(self, counts: list[dict[str, int]], offset: int, *, is_last: bool) -> Iterator[None]:
        trainer = self.trainer
        with ExitStack() as stack:
            for counter, before in zip((self.progress.total, self.progress.current), counts):
                now = {name: count + offset + (name in ("ready", "started")) for name, count in before.items()}
                stack.enter_context(attributes_set(counter, now))
            stack.enter_context(attributes_set(self.progress, {"is_last_batch": is_last}))
            stack.enter_context(attributes_set(trainer._results, {"dataloader_idx": self.dataloader_idx}))
            # At an epoch's first batch, self.log would reset the sums of what has been logged.
            stack.enter_context(attributes_set(trainer._logger_connector, {"_first_loop_iter": False}))
            stack.enter_context(as_in_hook(trainer.lightning_module, None))
            yield


def room_in_training(trainer: Trainer) -> float:
    """How many batches come before the next optimizer step, or before a validation that is due by their count."""
    loop = trainer.fit_loop.epoch_loop
    done = loop.batch_progress.current.ready
    window = trainer.accumulate_grad_batches
    room = min(window - done % window, trainer.num_training_batches - done)
    every = trainer.val_check_batch
    if every and math.isfinite(every) and loop._should_check_val_epoch():
        counted = loop.batch_progress.total.ready if trainer.check_val_every_n_epoch is None else done
        room = min(room, every - counted % every)
    return room
