"""The validation and test loops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from typing_extensions import override

from lightning_dpx.adapter.averaging import ValidationWeights
from lightning_dpx.adapter.dealing import Dealer, DealtBatch, Outcome
from lightning_dpx.adapter.grafting import Graft
from lightning_dpx.adapter.hooks import UserHooks
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.results import Logs
from lightning_dpx.adapter.signals import Signals
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.parallel.base import Parallelism

if TYPE_CHECKING:
    from lightning.pytorch.loops import _EvaluationLoop
    from lightning.pytorch.trainer.connectors.logger_connector.result import _OUT_DICT
else:
    _EvaluationLoop = object


@dataclass(eq=False, repr=False, kw_only=True)
class EvaluationLoop(Graft, _EvaluationLoop):
    parallelism: Parallelism
    loaders: Loaders
    steps: Steps
    logs: Logs
    signals: Signals
    hooks: UserHooks
    dealer: Dealer

    @property
    def stage_name(self) -> str:
        """As in the names of its hooks."""
        return "test" if self._stage == "test" else "validation"

    def step_of_run(self) -> int:
        return 0

    @override
    def setup_data(self) -> None:
        self.loaders.set_up(self, "test" if self._stage == "test" else "val", super().setup_data)

    @override
    def on_run_start(self) -> None:
        self.logs.rows_seen[False] = 0
        self.steps.views.enter(self.steps.views.evaluation)
        self.parallelism.before_evaluation()
        super().on_run_start()
        self.steps.agree(f"the start of {self.stage_name}")

    @override
    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        if dataloader_iter is not None:
            with self.steps.fetching_its_own((self.stage_name, self.step_of_run(), self.batch_progress.current.ready)):
                super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        else:
            counters = (self.batch_progress.total, self.batch_progress.current)
            step = partial(self._step_on, batch, batch_idx, dataloader_idx)
            self.steps.run_batch(self.steps.views.evaluation, step, counters)
        self.signals.stop_if_asked()

    def _step_on(self, fetched: object, batch_idx: int, dataloader_idx: int) -> None:
        place = (self.stage_name, self.step_of_run(), dataloader_idx, batch_idx)
        watched = self.hooks.watch_batches(self.stage_name)
        loaded, _ = self.steps.combine(fetched, self.stage_name)
        if loaded.is_dealt:
            self.dealer.add(self, loaded, place, batch_idx, dataloader_idx)
            return
        self.dealer.finish(self)
        batch = self.steps.take(loaded, place, dataloader_idx, watched=watched)
        super()._evaluation_step(batch, batch_idx, dataloader_idx, None)

    @override
    def _store_dataloader_outputs(self) -> None:
        self.dealer.finish(self)
        super()._store_dataloader_outputs()

    @override
    def on_run_end(self) -> list[_OUT_DICT]:
        results = super().on_run_end()
        self.steps.agree(f"the end of {self.stage_name}")
        return results

    def share_dealt(self, batch: DealtBatch) -> None:
        """Other processes need only its logs."""

    def record_dealt(self, batch: DealtBatch, outcome: Outcome) -> None:
        """Play a dealt batch's logs to Lightning, as the end of its own step would."""
        logging = self.trainer._logger_connector
        logging.on_batch_start(None, batch.index_for_hooks)
        self.logs.apply(outcome.logs)
        logging.on_batch_end()
        if not self.trainer.sanity_checking:
            self._has_run = True
            logging.update_eval_step_metrics(self._seen_batches_per_dataloader[batch.dataloader_idx])
            self._seen_batches_per_dataloader[batch.dataloader_idx] += 1


@dataclass(eq=False, repr=False, kw_only=True)
class ValidationInFit(EvaluationLoop):
    progress: Progress
    validation_weights: ValidationWeights

    @override
    def step_of_run(self) -> int:
        return self.trainer.global_step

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
        self.steps.views.enter(self.steps.views.training)
        return results
