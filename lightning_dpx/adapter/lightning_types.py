"""Lightning's classes by name, without importing either namespace: real for mypy, and ``object`` at run time.

They serve as annotations and as base classes. A namespace's binding, or ``swap_class``, supplies the real base.
"""

# ruff: noqa: F401

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.fabric.utilities.types import _Stateful
    from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
    from lightning.pytorch.callbacks import (
        BasePredictionWriter,
        BatchSizeFinder,
        EarlyStopping,
        LearningRateFinder,
        WeightAveraging,
    )
    from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.loop import _Loop
    from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult, _AutomaticOptimization
    from lightning.pytorch.loops.progress import _Progress, _ReadyCompletedTracker
    from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
    from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
    from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _OUT_DICT, _ResultCollection, _ResultMetric
    from lightning.pytorch.tuner.lr_finder import _LRFinder
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.types import _PREDICT_OUTPUT
else:

    def __getattr__(name: str) -> type:
        if not name.lstrip("_")[:1].isupper():  # No class, but a probe such as the import system's for __path__.
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return object
