"""The validation and test loops."""

from collections.abc import Iterator
from functools import partial

from typing_extensions import override

from lightning_dpx.adapter.averaging import ValidationWeights
from lightning_dpx.adapter.lightning_types import _OUT_DICT, _EvaluationLoop
from lightning_dpx.adapter.loops.base import Loop
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.slice_dealing import DealtBatch, Outcome, SliceDealer, index_for_hooks
from lightning_dpx.adapter.windows import Window
from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.seeding import derive_seed
from lightning_dpx.step.base import Batch


class EvaluationLoop(Loop, _EvaluationLoop):
    """The loop of validation or test, whose batches run as our steps or are dealt."""

    dealer: SliceDealer

    @property
    def stage_name(self) -> str:
        """The stage, as the names of its hooks spell it."""
        return "test" if self._stage == "test" else "validation"

    @override
    def setup_data(self) -> None:
        self.loaders.set_up(self, "test" if self._stage == "test" else "val", super().setup_data)

    @override
    def on_run_start(self) -> None:
        self.steps.logs.rows_seen[False] = 0
        self.steps.enter(self.steps.selectors.evaluation)
        self.steps.parallelism.before_evaluation()
        super().on_run_start()
        self.steps.agree(f"the start of {self.stage_name}")

    @override
    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        lightnings = super()._evaluation_step
        hook = f"{self.stage_name}_step"
        step_of_fit = self.trainer.global_step if self.trainer.state.fn == "fit" else 0  # The seeds depend on it.
        place = (self.stage_name, step_of_fit, dataloader_idx, batch_idx)
        if dataloader_iter is not None:
            own = (self.stage_name, step_of_fit, self.batch_progress.current.ready)
            self.steps.run(hook, None, own, lambda _: lightnings(batch, batch_idx, dataloader_idx, dataloader_iter))
        elif isinstance(batch, GlobalBatch) and batch.is_dealt:
            self.dealer.add(self, batch, place, batch_idx, dataloader_idx)
        else:
            self.dealer.finish(self)
            self.steps.run(
                hook,
                batch,
                place,
                lambda step: lightnings(step.for_hooks, batch_idx, dataloader_idx, None),
                dataloader_idx=dataloader_idx,
                counters=(self.batch_progress.total, self.batch_progress.current),
                window=partial(self._window, place) if self.steps.dealing.applies_to(self.stage_name, batch) else None,
            )
        self.steps.signals.stop_if_asked()

    def _window(self, place: tuple[str, int, int, int], batch: Batch) -> Window:
        """The batches from this one to its loader's end."""
        _, _, dataloader_idx, batch_idx = place
        index = index_for_hooks(self, dataloader_idx)
        left = self.max_batches[dataloader_idx] - batch_idx

        def args_at(offset: int) -> tuple[object, ...]:
            for_hooks = self._build_kwargs(None, batch_idx + offset, index)
            return self._build_step_args_from_hook_kwargs(for_hooks, batch.hook)[1:]

        return Window(
            trainer=self.trainer,
            loader=self.loaders.by_stage["test" if self._stage == "test" else "val"][dataloader_idx],
            batch=batch,
            seed_at=lambda offset: derive_seed(self.steps.seed, *place[:-1], batch_idx + offset),
            args_at=args_at,
            progress=self.batch_progress,
            left=left,
            room=left,
            dataloader_idx=index,
        )

    @override
    def _store_dataloader_outputs(self) -> None:
        self.steps.dealing.stop()
        self.dealer.finish(self)
        super()._store_dataloader_outputs()

    @override
    def on_run_end(self) -> list[_OUT_DICT]:
        results = super().on_run_end()
        self.steps.agree(f"the end of {self.stage_name}")
        return results

    def share_dealt(self, batch: DealtBatch) -> None:
        """Share nothing: other processes need only the batch's logs."""

    def record_dealt(self, batch: DealtBatch, outcome: Outcome) -> None:
        """Play a dealt batch's logs to Lightning, as the end of its own step would."""
        logging = self.trainer._logger_connector
        logging.on_batch_start(None, batch.index_for_hooks)
        self.steps.logs.apply(outcome.logs)
        logging.on_batch_end()
        if not self.trainer.sanity_checking:
            self._has_run = True
            logging.update_eval_step_metrics(self._seen_batches_per_dataloader[batch.dataloader_idx])
            self._seen_batches_per_dataloader[batch.dataloader_idx] += 1


class ValidationInFit(EvaluationLoop):
    """The validation loop within a fit, which also keeps the fit's position."""

    progress: Progress
    validation_weights: ValidationWeights

    @override
    def on_run_start(self) -> None:
        self.validation_weights.before_validation()
        self.progress.freeze()
        super().on_run_start()

    @override
    def _on_evaluation_epoch_end(self) -> None:
        counts = not self.trainer.sanity_checking
        if counts:
            self.progress.begin_change()
        super()._on_evaluation_epoch_end()
        self.progress.thaw()
        if counts:
            self.progress.reach("validated")

    @override
    def on_run_end(self) -> list[_OUT_DICT]:
        results = super().on_run_end()
        self.validation_weights.after_validation()
        self.steps.enter(self.steps.selectors.training)
        return results
