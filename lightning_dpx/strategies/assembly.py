"""The one place that builds the parts of a fit, validate, test or predict. It is passed to none of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lightning_dpx.adapter import callbacks, patches, tuner
from lightning_dpx.adapter.averaging import ValidationWeights
from lightning_dpx.adapter.choosing import Selectors, look_at_code
from lightning_dpx.adapter.class_swap import swap_class
from lightning_dpx.adapter.connectors import HeldResults, swap_connectors
from lightning_dpx.adapter.fit_entry import FitEntry
from lightning_dpx.adapter.framework import LightningFramework
from lightning_dpx.adapter.hooks import UserHooks
from lightning_dpx.adapter.lightning_types import LightningModule, Trainer
from lightning_dpx.adapter.loaders import Loaders, give_back_loaders
from lightning_dpx.adapter.lone_metrics import keep_lone_metrics_local
from lightning_dpx.adapter.loops.evaluation import EvaluationLoop, ValidationInFit
from lightning_dpx.adapter.loops.fit import AutomaticOptimization, EpochLoop, FitLoop
from lightning_dpx.adapter.loops.prediction import PredictionLoop
from lightning_dpx.adapter.namespace import all_callbacks, is_orderly_exit
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.results import Logs
from lightning_dpx.adapter.resume import Resume
from lightning_dpx.adapter.saving import Saver
from lightning_dpx.adapter.signals import Signals
from lightning_dpx.adapter.slice_dealing import SliceDealer
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.call_seeds import HookSeeder, Seeds
from lightning_dpx.checkpoint.entry import Entry
from lightning_dpx.comm.rank import acting_as
from lightning_dpx.compiling.dynamo import missing_names, watching_dynamo
from lightning_dpx.compiling.graph import lower
from lightning_dpx.data.loader_copy import explain_shared_memory
from lightning_dpx.data.sliced_loader import Context
from lightning_dpx.errors import ConfigurationError, say
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches
from lightning_dpx.plan import Plan
from lightning_dpx.strategies.planning import Topology, make_plan
from lightning_dpx.sync.lazy_layers import seed_lazy_layers
from lightning_dpx.sync.meta import require_set
from lightning_dpx.sync.metrics import Metrics
from lightning_dpx.view.autograd import watching_autograd
from lightning_dpx.view.generation import watch_generation


@dataclass(eq=False)
class Assembly:
    """The parts of one call in one process, in the order in which they depend on each other."""

    _trainer: Trainer
    _module: LightningModule
    parallelism: Parallelism
    _topology: Topology
    _seeds: Seeds
    _saved: Entry  # Of the checkpoint that the call starts from.
    latest_fit: FitEntry | None
    _tunes_workers: bool

    def __post_init__(self) -> None:
        trainer, module, parallelism, seeds = self._trainer, self._module, self.parallelism, self._seeds
        group = parallelism.group
        assert trainer.state.fn is not None
        self.trains = trainer.state.fn == "fit"
        self._patches = Patches()
        self._has_announced = False
        self._has_weights = False
        self.metrics = metrics = Metrics()
        self.selectors = selectors = Selectors.of_call(trainer.state.fn, parallelism, self._saved)
        if group.size > 1 and selectors.is_any_global:
            keep_lone_metrics_local()

        self.seeder = HookSeeder(seeds, parallelism.home.device)
        hooks = UserHooks()
        self.validation_weights = ValidationWeights(module, hooks)
        signals = Signals(trainer, group, self.validation_weights)
        logs = Logs(trainer, parallelism, metrics)
        context = Context(
            options=parallelism.options,
            layout=parallelism.layout,
            group=group,
            seed=seeds.call,
            notes=parallelism.notes,
            local_processes=parallelism.local_processes,
            on_gpu=parallelism.home.device.type == "cuda",
            tunes_workers=self._tunes_workers,
        )
        self.loaders = loaders = Loaders(trainer, context, self.seeder, selectors)
        self.optimizers = optimizers = Optimizers(trainer, parallelism, loaders, self._patches)
        framework = LightningFramework(trainer, optimizers, parallelism.around_step)
        self.steps = Steps(
            trainer, parallelism, framework, metrics, logs, optimizers, signals, hooks, selectors, seeds.call
        )
        self.dealer = SliceDealer(trainer, self.steps)
        self.progress = Progress(trainer, loaders, logs, metrics, optimizers)
        self.resume = Resume(trainer, parallelism, self.progress)
        if self.trains:
            self.latest_fit = FitEntry(trainer, parallelism, self.progress, self.resume, seeds, selectors)
        self.saver = Saver(trainer, group, seeds, self.latest_fit)

    def _swap_classes(self) -> None:
        """Make the Trainer's loops and connectors instances of our subclasses."""
        trainer = self._trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        swap = partial(swap_class, parts=vars(self), undo=self._patches)
        for loop, ours in (
            (trainer.fit_loop, FitLoop),
            (epoch_loop.val_loop, ValidationInFit),
            (trainer.validate_loop, EvaluationLoop),
            (trainer.test_loop, EvaluationLoop),
            (trainer.predict_loop, PredictionLoop),
        ):
            swap(loop, ours)
            self._patches.callback(give_back_loaders, loop)
        swap(epoch_loop, EpochLoop)
        swap(epoch_loop.automatic_optimization, AutomaticOptimization)
        swap_connectors(trainer, swap)
        for results in self.steps.logs.results.values():
            swap(results, HeldResults)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the Trainer work through these parts for the length of a block."""
        with self._patches, acting_as(self.parallelism.home):
            self._swap_classes()
            self._patches.callback(self.loaders.close)
            self._patches.callback(self.steps.dealing.close)
            self._patches.enter_context(self.steps.rank_watch.of_collectives())
            try:
                yield
                assert self._trainer.state.fn is not None
                self.steps.agree(f"the end of {self._trainer.state.fn.value}")
                self.steps.signals.stop_if_asked()
            except BaseException as error:
                self._prepare_for_last_save(error)
                explain_shared_memory(error)
                raise

    def _prepare_for_last_save(self, error: BaseException) -> None:
        """Go back to a state that can be resumed, since callbacks may save once more in ``on_exception``."""
        has_failed = not is_orderly_exit(error)
        if not (has_failed and self.parallelism.shards_weights):  # Then nothing can be saved.
            self.validation_weights.swap_back()
        self.parallelism.release_weights(has_failed=has_failed)
        if self.trains and has_failed and not self.parallelism.shards_weights:
            self.progress.roll_back(
                has_all_ranks=not self.parallelism.group.broken,
                has_trained_weights=not self.validation_weights.are_out_of_reach(),
            )

    def set_up_callbacks(self) -> None:
        """Call once the module has added its own, before their ``setup``."""
        tuner.agree_on_batch_size(self._trainer, self.parallelism.group, self.steps, self._patches)
        callbacks.fix_spike_detection(self._trainer)

    def place_weights(self) -> None:
        """Give the weights their type and their memory, and shard them. Only the first call counts."""
        if not self._has_weights:
            self._has_weights = True
            callbacks.refuse_meta_averages(self._trainer)
            self._trainer.precision_plugin.convert_module(self._module)
            self.parallelism.place_weights(self._seeds.call, self._patches)

    def release_weights(self) -> None:
        """Call before Lightning moves the module to the host. After a failure, that has been done."""
        are_used = self.trains and self._module.automatic_optimization and not self.optimizers.has_pending_gradients
        self.parallelism.release_weights(has_failed=False, keeps_gradients=not are_used)

    def set_up_module(self) -> None:
        """Call once the module is on its device, before the optimizers are made."""
        trainer = self._trainer
        module = self._module
        parallelism = self.parallelism
        is_manual = not module.automatic_optimization
        micro_batch_size = parallelism.options.micro_batch_size
        if self.trains and is_manual and micro_batch_size is not None:
            raise ConfigurationError(
                f"micro_batch_size={micro_batch_size!r} calls training_step once a micro-batch, and under manual "
                "optimization each call would step the optimizer. Leave micro_batch_size out."
            )
        steps = self.steps
        require_set(parallelism.from_meta, parallelism.group)
        look_at_code(trainer, self.selectors, parallelism.notes)
        if self.selectors.is_any_global or parallelism.shards_weights:
            self._patches.enter_context(
                watching_autograd(lambda: None if steps.current is None else steps.current.view)
            )
        if self.selectors.is_any_global:
            watch_generation(module, self._patches)
            if not missing_names():
                self._patches.enter_context(watching_dynamo(lower))
        steps.hooks.scan(trainer)
        seed_lazy_layers(module, self._seeds.call, parallelism.home.device, self._patches)
        parallelism.set_up(self._patches, training=self.trains, manual_optimization=is_manual)
        self.metrics.install(module, all_callbacks(trainer), parallelism.group, self._patches)
        steps.enter(self.selectors.active)
        patches.for_every_call(trainer, steps, self._patches)
        if not self.trains:
            return

        self.saver.guard_weights()
        parallelism.meet_before_write()
        steps.framework.start_scaler(parallelism.home.device)
        self.progress.set_up()
        callbacks.restore_unsaved_state(trainer, self._patches)
        patches.for_fit(trainer, steps, self.progress, self.saver, self.validation_weights, self._patches)

    def plan(self) -> Plan:
        return make_plan(self._trainer, self._topology, self.steps, self.loaders, self._seeds)

    def announce(self) -> None:
        """Print the plan, once a call."""
        if self._has_announced:
            return
        self._has_announced = True
        plan = self.plan()
        if self.parallelism.group.rank == 0:
            say(str(plan))
