"""Seams in the prediction loop: predictions come back whole and in order, and writers run once, on rank 0."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_dpx.data.feed import Load
from lightning_dpx.data.merging import UnmergeableError, merge
from lightning_dpx.patching import Patches
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.dealing import Dealer, DealtBatch, Outcome
from lightning_dpx.strategies.seams.fetching import own_fetching
from lightning_dpx.strategies.seams.signals import stop_if_asked
from lightning_dpx.sync.busy import among_the_busy, wait_for_the_busy

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


class _Whole(NamedTuple):
    """A batch as one device would have had it."""

    outputs: Any
    inputs: Any
    indices: list[Any]


def install(run: "Run") -> None:
    if run.trainer.state.fn != "predict":
        return
    if host.takes_iterator(run.module, "predict_step"):
        run.patches.wrap(run.trainer.predict_loop, "_predict_step", partial(_step_that_fetches, run))
    else:
        _Predictions(run)


def _step_that_fetches(run: "Run", step: Callable[..., None], *args: Any) -> None:
    loop = run.trainer.predict_loop
    with own_fetching(run, ("predict", loop.batch_progress.current.ready)):
        step(*args)
    stop_if_asked(run)


def _index_list(load: Load) -> list[Any]:
    if load.indices is None:
        return []
    return list(load.indices.tolist() if hasattr(load.indices, "tolist") else load.indices)


class _Predictions:
    def __init__(self, run: "Run") -> None:
        self._run, self._loop = run, run.trainer.predict_loop
        writers = host.callbacks_of(run.trainer, "BasePredictionWriter")
        self._batch_writers = [writer.on_predict_batch_end for writer in writers]
        self._by_batch = any(writer.interval.on_batch for writer in writers)
        self._by_epoch = any(writer.interval.on_epoch for writer in writers)
        self._watched = host.has_user_hook(run.trainer, ("on_predict_batch_start", "on_predict_batch_end"))
        self._dealer = Dealer(run, self._loop, "predict", share=self._share_dealt, record=self._record_dealt)
        run.patches.wrap(self._loop, "_predict_step", self._step)
        run.patches.before(self._loop, "on_run_end", self._dealer.finish)
        run.patches.replace(self._loop, "_store_data_for_prediction_writer", lambda *_: self._by_epoch)
        for writer in writers:
            run.patches.mute(writer, "on_predict_batch_end")
            run.patches.wrap(writer, "on_predict_epoch_end", lambda write, *args: run.group.rank or write(*args))

    @property
    def _keeps_outputs(self) -> bool:
        return bool(self._loop.return_predictions or self._by_epoch)

    def _step(self, step: Callable[..., None], load: Load, batch_idx: int, dataloader_idx: int, _: Any) -> None:
        run = self._run
        place = ("predict", dataloader_idx, batch_idx)
        if load.is_dealt:
            self._dealer.add(load, place, batch_idx, dataloader_idx)
            return
        self._dealer.finish()
        batch = run.take(load, place, dataloader_idx, watched=self._watched)
        if run.batch.rows:
            self._step_with_rows(partial(step, batch, batch_idx, dataloader_idx, None))
            if self._keeps_outputs:
                self._loop._predictions[dataloader_idx].pop()  # Of this process alone.
        else:
            self._step_without_rows(batch_idx, dataloader_idx)
        if self._keeps_outputs or self._by_batch:
            self._record(self._gather(), batch_idx, dataloader_idx)
        run.release()
        stop_if_asked(run)

    def _step_with_rows(self, step: Callable[[], None]) -> None:
        """Idle processes run no batch hooks, so what those exchange stays among the others."""
        run = self._run
        idle = run.batch.idle_devices()
        if not (idle and self._watched and run.group.size > 1):
            step()
            return
        with ExitStack() as hooks, Patches() as patches:
            patches.before(run.strategy, "predict_step", hooks.close)
            patches.after(
                run.strategy, "predict_step", lambda: hooks.enter_context(among_the_busy(run.crew.home, idle))
            )
            hooks.enter_context(among_the_busy(run.crew.home, idle))
            step()

    def _step_without_rows(self, batch_idx: int, dataloader_idx: int) -> None:
        run, loop = self._run, self._loop
        hook_arguments = loop._build_kwargs(None, batch_idx, dataloader_idx if loop.num_dataloaders > 1 else None)
        if self._watched:
            wait_for_the_busy(run.group)
        run.strategy.predict_step(*loop._build_step_args_from_hook_kwargs(hook_arguments, "predict_step"))
        if self._watched:
            wait_for_the_busy(run.group)

    def _record(self, whole: _Whole, batch_idx: int, dataloader_idx: int) -> None:
        run, loop = self._run, self._loop
        if self._keeps_outputs:
            loop._predictions[dataloader_idx].append(whole.outputs)
        if self._by_epoch:
            loop.epoch_batch_indices[dataloader_idx].append(whole.indices)
        if self._by_batch and run.group.rank == 0:
            loop.current_batch_indices = whole.indices
            arguments = loop._build_kwargs(
                whole.inputs, batch_idx, dataloader_idx if loop.num_dataloaders > 1 else None
            )
            for write in self._batch_writers:
                write(run.trainer, run.module, whole.outputs, *arguments.values())

    def _share_dealt(self, batch: DealtBatch) -> _Whole | None:
        if not (self._keeps_outputs or self._by_batch):
            return None
        inputs = batch.load.pieces[0][0].batch if self._by_batch else None
        return _Whole(host.to_device(self._run.trainer, batch.output, "cpu"), inputs, _index_list(batch.load))

    def _record_dealt(self, batch: DealtBatch, outcome: Outcome) -> None:
        if outcome.shared is not None:
            self._record(outcome.shared, batch.batch_idx, batch.dataloader_idx)

    def _gather(self) -> _Whole:
        run = self._run
        own = [
            (piece.rows, host.to_device(run.trainer, output, "cpu"), piece.batch if self._by_batch else None)
            for piece, output in zip(run.batch.real_pieces(), run.stepper.outputs)
        ]
        # Slices share one list of indices. Where the project shards, each rank has its own.
        is_sharded = run.batch.load.idle_ranks is not None
        indices = _index_list(run.batch.load) if is_sharded or run.group.rank == 0 else []
        ranks = run.group.exchange("gathering predictions", (own, indices))
        rows, outputs, batches = zip(*(piece for pieces, _ in ranks for piece in pieces))
        return _Whole(
            self._join(outputs, rows, "predictions"),
            self._join(batches, rows, "inputs"),
            [index for _, some in ranks for index in some],
        )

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
