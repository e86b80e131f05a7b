"""Between Lightning's loops and the step engine: the batch under way, and what becomes of a step's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_dpx.adapter.framework import LightningFramework
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.results import Logs
from lightning_dpx.adapter.signals import Signals
from lightning_dpx.adapter.views import Views
from lightning_dpx.comm.rank import Forward
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.devices import as_scalar
from lightning_dpx.exact.metrics import Metrics, Snapshot
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.seeding import Place, derive_seed
from lightning_dpx.step.batch import StepBatch
from lightning_dpx.step.engine import StepEngine, StepResult
from lightning_dpx.step.framework import BackwardRequest

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Steps:
    def __init__(
        self,
        trainer: Trainer,
        *,
        engine: StepEngine,
        parallelism: Parallelism,
        framework: LightningFramework,
        metrics: Metrics,
        logs: Logs,
        optimizers: Optimizers,
        signals: Signals,
        views: Views,
        seed: int,
    ) -> None:
        self.batch: StepBatch | None = None
        self.outputs: list[object] = []  # Of its real micro-batches.
        self.last_loss: Tensor | float = 0.0  # Of the latest global batch.
        self.has_started = False  # The first batch has arrived, so waiting can be a stall.
        self.expects_out_of_memory = False  # While the Tuner tries batch sizes.
        self.seed = seed
        self.views = views
        self._trainer = trainer
        self._engine = engine
        self._parallelism = parallelism
        self._framework = framework
        self._metrics = metrics
        self._logs = logs
        self._optimizers = optimizers
        self._signals = signals
        self._syncs_gradients = True
        self._request: BackwardRequest | None = None  # Of the closure under way, in automatic optimization.
        self._before_stand_in: Snapshot | None = None
        self._after_hooks: list[Callable[[], None]] = []

    # The batch under way

    def take(self, loaded: GlobalBatch, place: Place, dataloader_idx: int = 0, *, watched: bool) -> UserBatch:
        """Begin a global batch, and return what Lightning is to handle as its batch."""
        parallelism = self._parallelism
        batch = self.batch = self._logs.batch = StepBatch(
            loaded,
            parallelism,
            self._framework,
            seed=derive_seed(self.seed, *place),
            dataloader_idx=dataloader_idx,
            watched=watched,
            runs_stand_ins=not self._trainer.predicting,
        )
        self.has_started |= not self._trainer.sanity_checking
        start = loaded.micro_batches[0][0].start
        parallelism.home.forward = Forward(range(start, start + batch.rows))
        may_be_recut = parallelism.options.micro_batch_size == "auto" and parallelism.group.size > 1
        self._before_stand_in = self._metrics.snapshot() if may_be_recut or not batch.rows else None
        return batch.for_hooks

    def after_batch_hooks(self, action: Callable[[], None]) -> None:
        """Put ``action`` off until the batch is released."""
        self._after_hooks.append(action)

    def release(self) -> None:
        """End the global batch. What a stand-in added to metrics, in the step or in its hooks, is taken back."""
        if self.batch is None:
            return
        if self._before_stand_in is not None and not self.batch.rows:
            self._before_stand_in.restore()
        self._logs.rows_seen[self._trainer.training] += self.batch.rows
        self._parallelism.home.forward = Forward()
        self._before_stand_in = self.batch = self._logs.batch = None
        self.outputs = []
        while self._after_hooks:
            self._after_hooks.pop(0)()

    def abandon(self) -> None:
        """Forget a step that has failed, in order to go on."""
        self._parallelism.gradients.discard()
        self._optimizers.forget_backward()
        self._after_hooks.clear()
        self.release()

    @contextmanager
    def fetching_its_own(self, place: Place) -> Iterator[None]:
        """For a step that takes ``dataloader_iter``, whose batch is not known. Its logs must give their own sizes."""
        self.take(GlobalBatch([[MicroBatch(None, 0, 1)]], 1), place, watched=False)
        try:
            yield
        except StopIteration:  # From the step, which skips Lightning's end of the batch.
            self.release()
            raise
        self.release()

    def agree(self, where: str) -> None:
        """Meet the other ranks between steps, to reduce what hooks have logged and to share flags."""
        self._signals.obey(self._logs.flush(where, self._signals.flags()))

    def agree_on_epoch(self, where: str) -> None:
        self._engine.check_losses()
        self.agree(where)
        self._logs.compute_epoch_metrics()

    # Steps

    def evaluate(self, hook: str, args: tuple[object, ...]) -> object:
        assert self.batch is not None
        result = self._take_in(self._engine.evaluate(hook, self.batch, args))
        self.views.after_step()
        return result.output

    def train(self, args: tuple[object, ...]) -> object:
        assert self.batch is not None
        request = self._request
        result = self._take_in(self._engine.train(self.batch, args, request))
        self.views.after_step()
        if request is None:
            return result.output
        loss = self._after_backward(result.loss, request)
        return {**result.output, "loss": loss} if isinstance(result.output, dict) else None

    def manual_backward(self, loss: Tensor, request: BackwardRequest) -> Tensor:
        request = self._completed(request)
        self._after_backward(self._engine.manual_backward(loss, request), request)
        return loss.detach()

    def _take_in(self, result: StepResult) -> StepResult:
        self.outputs = result.outputs
        self._signals.obey(result.flags)
        return result

    def _after_backward(self, number: Tensor | float | None, request: BackwardRequest) -> Tensor | None:
        """Call the backward's hooks, and return the loss of the global batch as a tensor."""
        if number is None:
            self._framework.after_backward(None, request)
            return None
        self.last_loss = number
        is_double = self._trainer.lightning_module.dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        loss = as_scalar(number, dtype, self._parallelism.home.device)
        if request.wanted:
            self._optimizers.note_backward()
            self._framework.after_backward(loss, request)
        return loss

    def _completed(self, request: BackwardRequest) -> BackwardRequest:
        return replace(request, sync=self._syncs_gradients, expects_out_of_memory=self.expects_out_of_memory)

    @contextmanager
    def with_backward(self, request: BackwardRequest) -> Iterator[None]:
        """A training step in here runs its backward too."""
        self._request = self._completed(request)
        try:
            yield
        finally:
            self._request = None

    @contextmanager
    def without_gradient_sync(self) -> Iterator[None]:
        outer = self._syncs_gradients
        self._syncs_gradients = False
        try:
            yield
        finally:
            self._syncs_gradients = outer
