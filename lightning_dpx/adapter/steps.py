"""Between Lightning's loops and the step engine: the batch under way, and what becomes of a step's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_dpx.adapter.choosing import has_compiled_code, variables_of_step
from lightning_dpx.adapter.framework import LightningFramework
from lightning_dpx.adapter.hooks import UserHooks, is_users
from lightning_dpx.adapter.namespace import all_callbacks
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.rank_watch import RankWatch
from lightning_dpx.adapter.results import Logs
from lightning_dpx.adapter.signals import Signals
from lightning_dpx.comm.rank import Forward
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.devices import as_scalar
from lightning_dpx.exact.metrics import Metrics, Snapshot
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.seeding import Place, derive_seed, seed_all
from lightning_dpx.step.batch import StepBatch
from lightning_dpx.step.engine import StepEngine, StepResult
from lightning_dpx.step.framework import BackwardRequest
from lightning_dpx.step.parts_check import check_parts
from lightning_dpx.step.state import State
from lightning_dpx.step.trial import Trials
from lightning_dpx.step.views import Views
from lightning_dpx.view_choice import ViewChoice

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
        hooks: UserHooks,
        seed: int,
    ) -> None:
        self.batch: StepBatch | None = None
        self.outputs: list[object] = []  # Of its real micro-batches.
        self.last_loss: Tensor | float = 0.0  # Of the latest global batch.
        self.has_started = False  # The first batch has arrived, so waiting can be a stall.
        self.seed = seed
        self.views = views
        self.trials = Trials(views, parallelism)
        self.rank_watch = RankWatch(views, parallelism)
        self._hooks = hooks
        self._has_checked_parts = False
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

    def run_batch(self, choice: ViewChoice, batch: Callable[[], None], counters: Sequence[object]) -> None:
        """``batch`` fetches a global batch, has it taken, and runs it with its hooks. It may be called again.

        ``counters`` are the loop's, which are then set back.
        """
        self.views.enter(choice)
        if not choice.is_global and choice.last_used == "slice":
            batch()
            return
        counts = [(vars(counter), dict(vars(counter))) for counter in counters]
        with self.rank_watch.of_decorators():
            self.trials.run(batch, partial(self._forget_attempt, counts))

    def combine(self, fetched: object, stage: str) -> tuple[GlobalBatch, list[GlobalBatch | None]]:
        """One global batch from those of all loaders."""
        self.views.enter(self.views.choice)  # The loader may just have found a reason for slices.
        self.trials.begin(partial(self._state, "training_step" if stage == "train" else f"{stage}_step"))
        self.views.keeps_outputs = self._hooks.use_outputs(stage)
        return self.views.take(fetched, is_watched=self._hooks.use_batches(stage))

    def _state(self, hook: str) -> State:
        trainer = self._trainer
        module = trainer.lightning_module
        callbacks = [each for each in all_callbacks(trainer) if is_users(type(each))]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        roots = [module, *callbacks, *schedulers, *variables_of_step(trainer, hook)]
        roots += [optimizer.param_groups for optimizer in trainer.optimizers]  # A step may set the rate.
        steps_optimizers = hook == "training_step" and not module.automatic_optimization
        if steps_optimizers:
            roots += trainer.optimizers
            roots += [self._optimizers.steps, *filter(None, [getattr(trainer.precision_plugin, "scaler", None)])]
        return State(roots, with_weights=steps_optimizers)

    def _forget_attempt(self, counts: list[tuple[dict[str, int], dict[str, int]]]) -> None:
        for live, saved in counts:
            live.update(saved)
        self._logs.forget_held()
        self._after_hooks.clear()
        self._parallelism.home.forward = Forward()
        self._before_stand_in = self.batch = self._logs.batch = None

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
        return self._take_in(self._engine.evaluate(hook, self.batch, args)).output

    def train(self, args: tuple[object, ...]) -> object:
        assert self.batch is not None
        request = self._request
        result = self._take_in(self._engine.train(self.batch, args, request))
        if request is None:
            return result.output
        if not (self._has_checked_parts or self._parallelism.home.has_global_view):
            self._check_parts(self.batch, args)
        loss = self._after_backward(result.loss, request)
        return {**result.output, "loss": loss} if isinstance(result.output, dict) else None

    def _check_parts(self, batch: StepBatch, args: tuple[object, ...]) -> None:
        """After the first step on slices, unless that has already shown why the run depends on the device count."""
        self._has_checked_parts = True
        parallelism = self._parallelism
        is_said = not parallelism.notes.by_topic.keys().isdisjoint(("unknown denominator", "different denominators"))
        is_sharded = batch.loaded.idle_ranks is not None
        if parallelism.layout.devices == 1 or parallelism.group.rank or is_said or is_sharded:
            return
        if has_compiled_code(parallelism.module):  # Other shapes would have it compiled again.
            return
        state = partial(self._state, "training_step")
        with self.rank_watch.of_decorators():
            check_parts(parallelism, self._framework, batch.loaded, args, state, self.views.training.reason)
        seed_all(derive_seed(batch.seed, "after"), parallelism.home.device)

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
        may_fail = self.trials.tries_batch_sizes or self.views.choice.is_on_trial
        sync = self._syncs_gradients or self._hooks.any_of("on_after_backward")  # That hook may read `.grad`.
        return replace(request, sync=sync, may_fail=may_fail)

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
