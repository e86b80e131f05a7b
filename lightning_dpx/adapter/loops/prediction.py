"""The prediction loop: predictions come back unsliced and in order, and writers run once, on rank 0."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from typing_extensions import override

from lightning_dpx.adapter.hooks import takes_iterator
from lightning_dpx.adapter.lightning_types import _PREDICT_OUTPUT, BasePredictionWriter, _PredictionLoop
from lightning_dpx.adapter.loops.base import Loop
from lightning_dpx.adapter.namespace import callbacks_of, find
from lightning_dpx.adapter.slice_dealing import DealtBatch, Outcome, SliceDealer, index_for_hooks
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.patching import Patches
from lightning_dpx.slices.step import SliceStep
from lightning_dpx.step.base import Step


class _Joined(NamedTuple):
    """A batch as one device would have had it."""

    outputs: object
    inputs: object
    indices: list[int]


class PredictionLoop(Loop, _PredictionLoop):
    """The prediction loop, which joins the ranks' predictions batch by batch."""

    dealer: SliceDealer
    stage_name: str = "predict"
    batch_writers: Sequence[Callable[..., None]] = ()
    has_epoch_writer: bool = False

    @override
    def setup_data(self) -> None:
        self.loaders.set_up(self, "predict", super().setup_data)

    @override
    def run(self) -> _PREDICT_OUTPUT | None:
        """Predict, with Lightning's calls of the writers switched off. ``_record`` calls them, with joined batches."""
        writers: list[BasePredictionWriter] = callbacks_of(self.trainer, "BasePredictionWriter")
        self.batch_writers = [writer.on_predict_batch_end for writer in writers if writer.interval.on_batch]
        self.has_epoch_writer = any(writer.interval.on_epoch for writer in writers)
        with Patches() as patches:
            for writer in [] if takes_iterator(self.steps.parallelism.module, "predict_step") else writers:
                patches.mute(writer, "on_predict_batch_end")
                if self.steps.parallelism.group.rank != 0:
                    patches.mute(writer, "on_predict_epoch_end")
            return super().run()

    @property
    def _keeps_outputs(self) -> bool:
        return self.return_predictions or self.has_epoch_writer

    @override
    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        return self.has_epoch_writer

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
            if self._keeps_outputs or self.batch_writers:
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
        self.steps.signals.stop_if_asked()

    @override
    def on_run_end(self) -> _PREDICT_OUTPUT | None:
        self.dealer.finish(self)
        return super().on_run_end()

    # Sliced batches

    def _gather(self, step: SliceStep) -> _Joined:
        group = self.steps.parallelism.group
        own = [
            (micro_batch.rows, self._on_host(output), micro_batch.batch if self.batch_writers else None)
            for micro_batch, output in zip(step.real_micro_batches(), step.outputs)
        ]
        # Slices share one list of indices. Where the project shards, each rank has its own.
        is_sharded = step.loaded.idle_ranks is not None
        indices = step.loaded.index_list() if is_sharded or group.rank == 0 else []
        by_rank = group.exchange("gathering predictions", (own, indices))
        rows, outputs, inputs = zip(*(part for parts, _ in by_rank for part in parts))
        return _Joined(
            self._join(outputs, rows, "predictions"),
            self._join(inputs, rows, "inputs"),
            [index for _, some in by_rank for index in some],
        )

    def _join(self, parts: Sequence[object], rows: Sequence[int], what: str) -> object:
        try:
            return merge(parts, rows)
        except UnmergeableError as error:
            self.steps.parallelism.notes.warn(
                f"joining {what}",
                f"A batch's {what} come as a list with one item for each slice, because {error}. To get them batched "
                "as on one device, use tensors whose other dimensions are fixed, or lists with one item a sample.",
            )
            return list(parts)

    # Dealt batches

    def share_dealt(self, batch: DealtBatch) -> _Joined | None:
        if not (self._keeps_outputs or self.batch_writers):
            return None
        inputs = batch.loaded.micro_batches[0][0].batch if self.batch_writers else None
        return _Joined(self._on_host(batch.output), inputs, batch.loaded.index_list())

    def record_dealt(self, batch: DealtBatch, outcome: Outcome) -> None:
        if isinstance(outcome.shared, _Joined):
            self._record(outcome.shared, batch.batch_idx, batch.dataloader_idx)

    # Both

    def _on_host(self, value: object) -> object:
        return find(self.trainer, "utilities.move_data_to_device")(value, "cpu")

    def _record(self, joined: _Joined, batch_idx: int, dataloader_idx: int) -> None:
        if self._keeps_outputs:
            self._predictions[dataloader_idx].append(joined.outputs)
        if self.has_epoch_writer:
            self.epoch_batch_indices[dataloader_idx].append(joined.indices)
        if self.batch_writers and self.steps.parallelism.group.rank == 0:
            self.current_batch_indices = joined.indices
            arguments = self._build_kwargs(joined.inputs, batch_idx, index_for_hooks(self, dataloader_idx))
            for write in self.batch_writers:
                write(self.trainer, self.steps.parallelism.module, joined.outputs, *arguments.values())
