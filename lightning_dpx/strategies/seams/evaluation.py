"""Seams in the validation and test loops."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_dpx.data.combining import combine
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.dealing import Dealer, DealtBatch, Outcome
from lightning_dpx.strategies.seams.fetching import own_fetching
from lightning_dpx.strategies.seams.signals import stop_if_asked

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def install(run: "Run") -> None:
    if run.trainer.state.fn != "predict":
        _Evaluation(run)


class _Evaluation:
    def __init__(self, run: "Run") -> None:
        trainer, patches = run.trainer, run.patches
        self._run = run
        self._name = name = "test" if trainer.state.fn == "test" else "validation"
        if run.trains:
            loop = trainer.fit_loop.epoch_loop.val_loop
        else:
            loop = trainer.test_loop if name == "test" else trainer.validate_loop
        self._loop = loop
        self._watched = host.has_user_hook(trainer, (f"on_{name}_batch_start", f"on_{name}_batch_end"))
        self._dealer = Dealer(run, loop, name, share=lambda batch: None, record=self._record)
        patches.before(loop, "on_run_start", self._begin)
        patches.after(loop, "on_run_start", lambda: run.agree(f"the start of {name}"))
        patches.wrap(loop, "_evaluation_step", self._step)
        patches.before(loop, "_store_dataloader_outputs", self._dealer.finish)
        patches.before(trainer._logger_connector, "on_batch_end", self._end_batch)
        patches.after(loop, "on_run_end", lambda: run.agree(f"the end of {name}"))

    def _begin(self) -> None:
        self._run.logs.rows_seen[False] = 0
        self._run.crew.before_evaluation()

    def _step(self, step: Callable[..., None], batch: Any, batch_idx: int, dataloader_idx: int, iterator: Any) -> None:
        run = self._run
        place: tuple[int | str, ...] = (self._name, run.trainer.global_step if run.trains else 0)
        if iterator is not None:
            with own_fetching(run, (*place, self._loop.batch_progress.current.ready)):
                step(batch, batch_idx, dataloader_idx, iterator)
        else:
            place += (dataloader_idx, batch_idx)
            load, _ = combine(batch, run.crew.layout.devices, run.notes)
            if load.is_dealt:
                self._dealer.add(load, place, batch_idx, dataloader_idx)
                return
            self._dealer.finish()
            step(run.take(load, place, dataloader_idx, watched=self._watched), batch_idx, dataloader_idx, None)
        stop_if_asked(run)

    def _end_batch(self) -> None:
        run = self._run
        if not run.trainer.training and hasattr(run, "batch"):
            if self._watched:
                run.agree(f"the end of a {self._name} batch")
            run.release()

    def _record(self, batch: DealtBatch, outcome: Outcome) -> None:
        """Play a dealt batch's logs to Lightning, as the end of its own step would."""
        trainer, loop = self._run.trainer, self._loop
        logging = trainer._logger_connector
        logging.on_batch_start(None, self._dealer.loader_index(batch))
        self._run.logs.apply(outcome.logs)
        logging.on_batch_end()
        if not trainer.sanity_checking:
            loop._has_run = True
            logging.update_eval_step_metrics(loop._seen_batches_per_dataloader[batch.dataloader_idx])
            loop._seen_batches_per_dataloader[batch.dataloader_idx] += 1
