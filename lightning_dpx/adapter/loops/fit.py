"""The loops of a fit: over epochs, over an epoch's batches, and around one optimizer step."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import cast

from torch.optim import Optimizer
from typing_extensions import override

from lightning_dpx.adapter import versions
from lightning_dpx.adapter.class_swap import SwappedIn
from lightning_dpx.adapter.lightning_types import (
    Closure,
    ClosureResult,
    _AutomaticOptimization,
    _DataFetcher,
    _FitLoop,
    _TrainingEpochLoop,
)
from lightning_dpx.adapter.loops.base import Loop
from lightning_dpx.adapter.namespace import find
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.resume import Resume
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.adapter.windows import Window, room_in_training
from lightning_dpx.call_seeds import HookSeeder
from lightning_dpx.seeding import derive_seed
from lightning_dpx.step.base import Batch, Step
from lightning_dpx.step.framework import BackwardRequest


class FitLoop(Loop, _FitLoop):
    """The loop over epochs, with sliced loaders, seeded hooks and a resume from our own position."""

    progress: Progress
    resume: Resume
    seeder: HookSeeder

    @override
    def setup_data(self) -> None:
        self.loaders.set_up(self, "train", super().setup_data)

    @override
    def run(self) -> None:
        if self.resume.saved is not None:
            self.resume.enter_fit(self.resume.saved)
            if self.loaders.training and self.max_batches != 0 and self.done:
                self._run_remaining_hooks()
                return
        super().run()

    def _run_remaining_hooks(self) -> None:
        """End a resumed fit that has no step left.

        Lightning would skip it, and with it the hooks that were still due. One puts averaged weights into the model.
        """
        position = self.progress.position
        assert self.max_epochs is not None
        in_epoch = position.batches > 0 and (self.max_epochs == -1 or position.epoch < self.max_epochs)
        if in_epoch and position.ended != "nothing":
            self.resume.set_epoch(position.epoch + 1)
        if position.ended == "fit":
            return
        self.reset()
        self.on_run_start()
        if in_epoch and position.ended == "nothing":
            self.on_advance_start()
            self.advance()
            self.on_advance_end()
        self.on_run_end()

    @override
    def on_advance_start(self) -> None:
        self.steps.enter(self.steps.selectors.training)
        self.seeder.seed("epoch", self.trainer.current_epoch)
        with self.progress.changing(), self.resume.starting_epoch():
            super().on_advance_start()
        self.steps.agree("the start of an epoch")
        self.steps.parallelism.before_epoch()

    @override
    def on_advance_end(self) -> None:
        if self._data_fetcher is not None and self._data_fetcher.done:
            self.progress.exhaust()
        with self.progress.ending_epoch():
            self.seeder.seed("epoch end", self.trainer.current_epoch)
            super().on_advance_end()
            self.steps.parallelism.after_epoch()
        self.steps.signals.stop_if_asked()

    @override
    def on_run_end(self) -> None:
        with self.progress.changing():
            super().on_run_end()
        self.progress.end_fit()


class EpochLoop(Loop, _TrainingEpochLoop):
    """The loop over an epoch's batches, each of which runs as one of our steps."""

    progress: Progress
    resume: Resume
    has_validated: bool = False  # For the batch that a resume goes on from.

    @override
    def run(self, data_fetcher: _DataFetcher) -> None:
        super().run(data_fetcher)
        self.steps.dealing.stop()

    @override
    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        """Start the loaders, in the first epoch too, unlike Lightning: only now do they know their place."""
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch
        saved = self.resume.saved
        self.resume.saved = None
        self.progress.enter_epoch()
        if saved is not None:
            self.resume.restore_running_values(saved)
        if saved is None or not self.progress.position.batches:
            self.progress.start_at_first_batch()
            iter(data_fetcher)
            return

        self.resume.go_to_batch(saved.entry, data_fetcher)
        phase = self.progress.position.phase
        if phase != "settled":
            self.has_validated = phase == "validated"
            self.on_advance_end(data_fetcher)
            self.has_validated = False

    @override
    def advance(self, data_fetcher: _DataFetcher) -> None:
        lightnings = super().advance
        place = ("train", self.trainer.current_epoch, self.progress.position.batches)

        def run_batch(step: Step) -> None:
            self.progress.fetched = step.by_loader
            lightnings(cast("_DataFetcher", _Fetched((step.for_hooks, *indices), data_fetcher.done)))

        self.progress.before_batch()
        try:
            if self.loaders.training[0].unwraps:
                self.steps.run("training_step", None, place, lambda _: lightnings(data_fetcher))
            else:
                fetched, *indices = next(data_fetcher)
                window = self._window if self.steps.dealing.applies_to("train", fetched) else None
                self.steps.run("training_step", fetched, place, run_batch, counters=self._counters(), window=window)
        except StopIteration:
            self.progress.exhaust()
            raise

    def _window(self, batch: Batch) -> Window:
        """The batches from this one to the next optimizer step."""
        trainer = self.trainer
        epoch, number, first_idx = trainer.current_epoch, self.progress.position.batches, self.batch_idx + 1
        has_backward = trainer.lightning_module.automatic_optimization
        has_backward &= not self.automatic_optimization._skip_backward
        return Window(
            trainer=trainer,
            loader=self.loaders.training[0],
            batch=batch,
            seed_at=lambda offset: derive_seed(self.steps.seed, "train", epoch, number + offset),
            args_at=lambda offset: tuple(self._build_kwargs(OrderedDict(), None, first_idx + offset).values())[1:],
            progress=self.batch_progress,
            left=trainer.num_training_batches - first_idx,
            room=room_in_training(trainer) if has_backward else 1,
            request=BackwardRequest(optimizer=trainer.optimizers[0], accumulation=trainer.accumulate_grad_batches),
        )

    def _counters(self) -> list[object]:
        automatic = self.automatic_optimization.optim_progress.optimizer
        manual = self.manual_optimization.optim_step_progress
        progress = (self.batch_progress, automatic.step, automatic.zero_grad, manual)
        return [counter for each in progress for counter in (each.total, each.current)]

    @override
    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing: the flag is sent along with the step's report."""

    @override
    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if interval == "step" and not update_plateau_schedulers:  # Lightning's first call after a step.
            fetcher = self.trainer.fit_loop._data_fetcher
            assert fetcher is not None
            self.progress.stepped(is_last=self._num_ready_batches_reached() or fetcher.done)
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    @override
    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        is_due = super()._should_check_val_fx(data_fetcher) and not self.has_validated
        if versions.validates_by_the_clock(self.trainer):  # Each rank has its own.
            is_due = self.trainer.strategy.broadcast(is_due)
        if is_due:
            self.steps.dealing.stop()
        return is_due

    @override
    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        self.progress.reach("settled")
        self.progress.end_change()
        is_automatic = self.trainer.lightning_module.automatic_optimization
        if not (is_automatic and self.steps.optimizers.has_pending_gradients):  # Not while gradients accumulate.
            self.steps.signals.stop_if_asked()


@dataclass
class _Fetched:
    """A stand-in for Lightning's fetcher, which gives a batch that was taken from it already."""

    item: tuple[object, ...]
    done: bool

    def __next__(self) -> tuple[object, ...]:
        return self.item


class AutomaticOptimization(SwappedIn, _AutomaticOptimization):
    """Lightning's optimizer step, with a closure whose backward the step engine runs."""

    steps: Steps

    @override
    def _make_closure(self, kwargs: OrderedDict[str, object], optimizer: Optimizer, batch_idx: int) -> Closure:
        """Make a closure that leaves the forward, zero_grad and the backward to the step engine."""
        trainer = self.trainer
        closure = super()._make_closure(kwargs, optimizer, batch_idx)
        request = BackwardRequest(
            optimizer=optimizer,
            zero_grad=closure._zero_grad_fn,
            accumulation=trainer.accumulate_grad_batches,
            wanted=closure._backward_fn is not None,
        )

        def step() -> ClosureResult:
            with self.steps.with_backward(request):
                output = find(trainer, "trainer.call._call_strategy_hook")(trainer, "training_step", *kwargs.values())
            return self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

        closure._step_fn = step
        closure._zero_grad_fn = None
        closure._backward_fn = None
        return closure
