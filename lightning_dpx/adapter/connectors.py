"""Subclasses of the Trainer's connectors, and of the collection that ``self.log`` writes to."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import override

from lightning_dpx.adapter.class_swap import SwappedIn
from lightning_dpx.adapter.hooks import AROUND_TRAINING_STEP
from lightning_dpx.adapter.lightning_types import (
    _OUT_DICT,
    Trainer,
    _CheckpointConnector,
    _DataConnector,
    _LoggerConnector,
    _ResultCollection,
)
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.resume import Resume
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.data.sliced_loader import UserBatch
from lightning_dpx.dealing.guards import needs_order


class DataConnector(SwappedIn, _DataConnector):
    """Leaves the user's loaders as they are."""

    @override
    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: object) -> object:
        """Keep the loader, which Lightning would rebuild through its constructor with a DistributedSampler."""
        return dataloader


class CheckpointConnector(SwappedIn, _CheckpointConnector):
    """Loads a fit's position, once Lightning has restored its loops."""

    resume: Resume

    @override
    def restore_loops(self) -> None:
        super().restore_loops()
        if self._loaded_checkpoint and self.trainer.state.fn == "fit":
            self.resume.load(self._loaded_checkpoint)


class HeldResults(SwappedIn, _ResultCollection):
    """Sends ``self.log`` calls to ``Logs``, which reduces them before Lightning gets them."""

    steps: Steps

    @override
    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Tensor | Metric, **settings: object) -> None:
        self.steps.logs.hold(self.training, fx, name, value, settings)


class LoggerConnector(SwappedIn, _LoggerConnector):
    """Lets the ranks meet after a batch's hooks and after an epoch's, which is when Lightning calls it."""

    steps: Steps
    progress: Progress

    @property
    @override
    def callback_metrics(self) -> _OUT_DICT:
        needs_order("reads trainer.callback_metrics")
        return super().callback_metrics

    @property
    @override
    def logged_metrics(self) -> _OUT_DICT:
        needs_order("reads trainer.logged_metrics")
        return super().logged_metrics

    @property
    @override
    def progress_bar_metrics(self) -> dict[str, float]:
        needs_order("reads trainer.progress_bar_metrics")
        return super().progress_bar_metrics

    @override
    def on_batch_start(self, batch: UserBatch, dataloader_idx: int | None = None) -> None:
        if self.steps.current is not None:
            self.steps.current.before_hooks(batch)
        super().on_batch_start(batch, dataloader_idx)

    @override
    def on_batch_end(self) -> None:
        current = self.steps.current
        if self.trainer.training:
            self.progress.end_change()
            if self.steps.hooks.any_of(*AROUND_TRAINING_STEP):
                self.steps.agree("the end of a training batch")
        elif current is not None and current.batch.hooks.exist:
            self.steps.agree(f"the end of a {'test' if self.trainer.testing else 'validation'} batch")
        self.steps.release()
        super().on_batch_end()

    @override
    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self.steps.agree_on_epoch("the end of an epoch's batches")

    @override
    def on_epoch_end(self) -> None:
        self.steps.agree_on_epoch("the end of an epoch's hooks")
        super().on_epoch_end()


def swap_connectors(trainer: Trainer, swap: Callable[[object, type[SwappedIn]], None]) -> None:
    """Give the Trainer's connectors our classes."""
    swap(trainer._logger_connector, LoggerConnector)
    swap(trainer._checkpoint_connector, CheckpointConnector)
    swap(trainer._data_connector, DataConnector)
