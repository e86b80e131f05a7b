"""Seams in the prediction loop: predictions come back whole and in order, and writers run once, on rank 0."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_dpx.data.feed import Load
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.signals import stop_if_asked

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    if run.trainer.state.fn == "predict":
        _Predictions(run)


class _Predictions:
    def __init__(self, run: "Run") -> None:
        self._run, self._loop = run, run.trainer.predict_loop
        writer_type = host.find(run.strategy.namespace, "callbacks.BasePredictionWriter")
        writers = [callback for callback in run.trainer.callbacks if isinstance(callback, writer_type)]
        self._by_batch = any(writer.interval.on_batch for writer in writers)
        self._by_epoch = any(writer.interval.on_epoch for writer in writers)
        self._watched = host.has_user_hook(run.trainer, ("on_predict_batch_start", "on_predict_batch_end"))
        self._to_host = host.find(run.strategy.namespace, "utilities.move_data_to_device")
        self._whole: dict[str, Any] | None = None
        run.patches.wrap(self._loop, "_predict_step", self._step)
        run.patches.replace(self._loop, "_store_data_for_prediction_writer", lambda *_: self._by_epoch)
        for writer in writers:
            run.patches.wrap(writer, "on_predict_batch_end", self._write_batch)
            run.patches.wrap(writer, "on_predict_epoch_end", lambda write, *args: run.group.rank or write(*args))

    def _step(self, step: Callable[..., None], load: Load, batch_idx: int, dataloader_idx: int, _: Any) -> None:
        run, loop = self._run, self._loop
        self._whole = None
        batch = run.take(load, ("predict", dataloader_idx, batch_idx), dataloader_idx, watched=self._watched)
        step(batch, batch_idx, dataloader_idx, None)
        if loop.return_predictions or self._by_epoch:
            loop._predictions[dataloader_idx][-1] = self._gather()["outputs"]
        if self._by_epoch:
            loop.epoch_batch_indices[dataloader_idx].append(self._gather()["indices"])
        run.release()
        stop_if_asked(run)

    def _write_batch(self, write: Callable[..., None], trainer: Any, module: Any, _: Any, __: Any, *args: Any) -> None:
        if self._by_batch:
            whole = self._gather()
            self._loop.current_batch_indices = whole["indices"]
            if self._run.group.rank == 0:
                write(trainer, module, whole["outputs"], whole["batch"], *args)

    def _gather(self) -> dict[str, Any]:
        if self._whole is None:
            run = self._run
            own = [
                (piece.rows, self._to_host(output, "cpu"), piece.batch if self._by_batch else None)
                for piece, output in zip(run.batch.real_pieces(), run.stepper.outputs)
            ]
            indices = run.batch.load.indices
            # Slices share one list of indices. Where the project shards, each rank has its own.
            sharded = indices is not None and len(indices) < run.batch.load.size
            indices = [] if indices is None else indices.tolist() if hasattr(indices, "tolist") else list(indices)
            ranks = run.group.exchange("gathering predictions", (own, indices if sharded or not run.group.rank else []))
            rows, outputs, batches = zip(*(piece for pieces, _ in ranks for piece in pieces))
            self._whole = {
                "outputs": self._join(outputs, rows, "predictions"),
                "batch": self._join(batches, rows, "inputs"),
                "indices": [index for _, some in ranks for index in some],
            }
        return self._whole

    def _join(self, parts: Any, rows: Any, what: str) -> Any:
        try:
            return merge(parts, rows)
        except UnmergeableError as error:
            self._run.notes.warn(
                f"joining {what}",
                f"A batch's {what} come as a list with one item for each slice, because {error}. To get them batched "
                "as on one device, use tensors whose other dimensions are fixed, or lists with one item a sample.",
            )
            return list(parts)
