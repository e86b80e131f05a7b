"""Which of a Trainer's objects gets which subclass."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_dpx.adapter.connectors import CheckpointConnector, DataConnector, HeldResults, LoggerConnector
from lightning_dpx.adapter.grafting import graft
from lightning_dpx.adapter.loaders import give_back_loaders
from lightning_dpx.adapter.loops.evaluation import EvaluationLoop, ValidationInFit
from lightning_dpx.adapter.loops.fit import AutomaticOptimization, EpochLoop, FitLoop
from lightning_dpx.adapter.loops.prediction import PredictionLoop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True, kw_only=True)
class Grafts:
    fit_loop: FitLoop
    epoch_loop: EpochLoop
    optimization: AutomaticOptimization
    validation_in_fit: ValidationInFit
    evaluation: EvaluationLoop
    prediction: PredictionLoop
    logger_connector: LoggerConnector
    checkpoint_connector: CheckpointConnector
    results: HeldResults

    def apply(self, trainer: Trainer, undo: ExitStack) -> None:
        epoch_loop = trainer.fit_loop.epoch_loop
        loading_loops = (
            (trainer.fit_loop, self.fit_loop),
            (epoch_loop.val_loop, self.validation_in_fit),
            (trainer.validate_loop, self.evaluation),
            (trainer.test_loop, self.evaluation),
            (trainer.predict_loop, self.prediction),
        )
        for loop, ours in loading_loops:
            graft(loop, ours, undo)
            undo.callback(give_back_loaders, loop)
        graft(epoch_loop, self.epoch_loop, undo)
        graft(epoch_loop.automatic_optimization, self.optimization, undo)
        graft(trainer._logger_connector, self.logger_connector, undo)
        graft(trainer._checkpoint_connector, self.checkpoint_connector, undo)
        graft(trainer._data_connector, DataConnector(), undo)
        for results in self.results.logs.results.values():
            graft(results, self.results, undo)
