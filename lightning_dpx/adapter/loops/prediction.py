"""The prediction loop: predictions come back whole and in order, and writers run once, on rank 0."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from typing_extensions import override

from lightning_dpx.adapter.class_swap import SwappedIn
from lightning_dpx.adapter.dealing import Dealer, DealtBatch, Outcome, index_for_hooks
from lightning_dpx.adapter.hooks import takes_iterator
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.adapter.namespace import callbacks_of, find
from lightning_dpx.adapter.signals import Signals
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches
from lightning_dpx.slices.step import SliceStep
from lightning_dpx.step.base import Step

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import BasePredictionWriter
    from lightning.pytorch.loops import _PredictionLoop
    from lightning.pytorch.utilities.types import _PREDICT_OUTPUT
else:
    _PredictionLoop = object


class _Whole(NamedTuple):
    """A batch as one device would have had it."""

    outputs: object
    inputs: object
    indices: list[int]


@dataclass
class _Writers:
    by_batch: list[Callable[..., None]]
    by_epoch: bool = False


class PredictionLoop(SwappedIn, _PredictionLoop):
    """The prediction loop, which joins the ranks' predictions batch by batch."""

    parallelism: Parallelism
    loaders: Loaders
    steps: Steps
    signals: Signals
    dealer: Dealer
    stage_name: str = "predict"
    writers: _Writers | None = None  # None while Lightning runs them itself.

    @override
    def setup_data(self) -> None:
        self.loaders.set_up(self, "predict", super().setup_data)

    @override
    def run(self) -> _PREDICT_OUTPUT | None:
        """Writers are called from here, with whole batches. Lightning's own calls of them are switched off."""
        writers: list[BasePredictionWriter] = callbacks_of(self.trainer, "BasePredictionWriter")
        self.writers = _Writers(
            [writer.on_predict_batch_end for writer in writers if writer.interval.on_batch],
            any(writer.interval.on_epoch for writer in writers),
        )
        with Patches() as patches:
            for writer in [] if self._step_fetches else writers:
                patches.mute(writer, "on_predict_batch_end")
                if self.parallelism.group.rank != 0:
                    patches.mute(writer, "on_predict_epoch_end")
            results: _PREDICT_OUTPUT | None = super().run()
        return results

    @property
    def _step_fetches(self) -> bool:
        return takes_iterator(self.parallelism.module, "predict_step")

    @property
    def _keeps_outputs(self) -> bool:
        return self.return_predictions or (self.writers is not None and self.writers.by_epoch)

    @property
    def _writes_batches(self) -> bool:
        return self.writers is not None and bool(self.writers.by_batch)

    @override
    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        return self.writers is not None and self.writers.by_epoch

    @override
    def _predict_step(
        self, batch: GlobalBatch, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        lightnings = super()._predict_step
        place = ("predict", dataloader_idx, batch_idx)

        def run_batch(step: Step) -> None:
            assert isinstance(step, SliceStep)
            lightnings(step.for_hooks, batch_idx, dataloader_idx, None)
            if self._keeps_outputs:
                self._predictions[dataloader_idx].pop()  # Of this process alone.
            if self._keeps_outputs or self._writes_batches:
                self._record(self._gather(step), batch_idx, dataloader_idx)

        if dataloader_iter is not None:
            own = ("predict", self.batch_progress.current.ready)
            run = partial(lightnings, batch, batch_idx, dataloader_idx, dataloader_iter)
            self.steps.run("predict_step", None, own, lambda _: run())
        elif batch.is_dealt:
            self.dealer.add(self, batch, place, batch_idx, dataloader_idx)
        else:
            self.dealer.finish(self)
            self.steps.run("predict_step", batch, place, run_batch, dataloader_idx=dataloader_idx)
        self.signals.stop_if_asked()

    @override
    def on_run_end(self) -> _PREDICT_OUTPUT | None:
        self.dealer.finish(self)
        return super().on_run_end()

    # Sliced batches

    def _gather(self, step: SliceStep) -> _Whole:
        group = self.parallelism.group
        own = [
            (micro_batch.rows, self._on_host(output), micro_batch.batch if self._writes_batches else None)
            for micro_batch, output in zip(step.real_micro_batches(), step.outputs)
        ]
        # Slices share one list of indices. Where the project shards, each rank has its own.
        is_sharded = step.loaded.idle_ranks is not None
        indices = step.loaded.index_list() if is_sharded or group.rank == 0 else []
        by_rank = group.exchange("gathering predictions", (own, indices))
        rows, outputs, inputs = zip(*(part for parts, _ in by_rank for part in parts))
        return _Whole(
            self._join(outputs, rows, "predictions"),
            self._join(inputs, rows, "inputs"),
            [index for _, some in by_rank for index in some],
        )

    def _join(self, parts: Sequence[object], rows: Sequence[int], what: str) -> object:
        try:
            return merge(parts, rows)
        except UnmergeableError as error:
            self.parallelism.notes.warn(
                f"joining {what}",
                f"A batch's {what} come as a list with one item for each slice, because {error}. To get them batched "
                "as on one device, use tensors whose other dimensions are fixed, or lists with one item a sample.",
            )
            return list(parts)

    # Dealt batches

    def share_dealt(self, batch: DealtBatch) -> _Whole | None:
        if not (self._keeps_outputs or self._writes_batches):
            return None
        inputs = batch.loaded.micro_batches[0][0].batch if self._writes_batches else None
        return _Whole(self._on_host(batch.output), inputs, batch.loaded.index_list())

    def record_dealt(self, batch: DealtBatch, outcome: Outcome) -> None:
        if isinstance(outcome.shared, _Whole):
            self._record(outcome.shared, batch.batch_idx, batch.dataloader_idx)

    # Both

    def _on_host(self, value: object) -> object:
        return find(self.trainer, "utilities.move_data_to_device")(value, "cpu")

    def _record(self, whole: _Whole, batch_idx: int, dataloader_idx: int) -> None:
        assert self.writers is not None
        if self._keeps_outputs:
            self._predictions[dataloader_idx].append(whole.outputs)
        if self.writers.by_epoch:
            self.epoch_batch_indices[dataloader_idx].append(whole.indices)
        if self.writers.by_batch and self.parallelism.group.rank == 0:
            self.current_batch_indices = whole.indices
            arguments = self._build_kwargs(whole.inputs, batch_idx, index_for_hooks(self, dataloader_idx))
            for write in self.writers.by_batch:
                write(self.trainer, self.parallelism.module, whole.outputs, *arguments.values())
