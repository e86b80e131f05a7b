"""One call of fit, validate, test or predict, in one process: the parts, and what they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_dpx.call_seeds import Seeds
from lightning_dpx.checkpoint.entry import Entry
from lightning_dpx.checkpoint.finite import FiniteGuard
from lightning_dpx.data.feed import Load
from lightning_dpx.data.shared_memory import lacks_shared_memory, shared_memory_error
from lightning_dpx.errors import ConfigurationError, Notes, say
from lightning_dpx.options import Options
from lightning_dpx.patching import Patches
from lightning_dpx.seeding import derive_seed, seed_all, seed_like_lightning
from lightning_dpx.strategies.backward import Backward
from lightning_dpx.strategies.batches import Batch
from lightning_dpx.strategies.crew import Crew
from lightning_dpx.strategies.loaders import Loaders
from lightning_dpx.strategies.optimizers import Optimizers
from lightning_dpx.strategies.planning import make_plan
from lightning_dpx.strategies.seams import host, install
from lightning_dpx.strategies.seams.progress import Progress
from lightning_dpx.strategies.seams.results import Logs
from lightning_dpx.strategies.seams.signals import stop_if_asked
from lightning_dpx.strategies.step import Stepper
from lightning_dpx.sync.lazy_layers import seed_lazy_layers
from lightning_dpx.sync.metrics import Metrics, Snapshot, metric_holders
from lightning_dpx.sync.reports import REQUEUE, STOP
from lightning_dpx.sync.seat import seated


class Run:
    batch: Batch

    def __init__(self, strategy: Any, trainer: Any, crew: Crew, name: str, *, fit: "Run | None") -> None:
        """``fit`` is the strategy's last fit, whose position a checkpoint saved after a later test still holds."""
        self.strategy, self.trainer, self.crew, self.group, self.name = strategy, trainer, crew, crew.group, name
        self.options: Options = strategy.options
        self.trains = trainer.state.fn == "fit"
        self.fit = self if self.trains else fit
        self.accelerator, self.nodes, self.processes = crew.home.device.type, trainer.num_nodes, crew.group.size
        self.notes, self.patches = Notes(speaks=self.group.rank == 0), Patches()
        self.loaders = Loaders(self, opted_out=host.opted_out(trainer), tunes_workers=strategy.tunes_workers)
        self.optimizers, self.stepper = Optimizers(self), Stepper(self)
        self.logs, self.progress = Logs(self), Progress(self)
        self.metrics, self.guard = Metrics({}), FiniteGuard({})
        self.seeds: Seeds = strategy.seeds
        self.accumulating = False  # Inside block_backward_sync.
        self.backward: Backward | None = None  # Of the closure under way, in automatic optimization.
        self.started = False  # The first batch has arrived, so waiting can be a stall.
        self.expects_out_of_memory = False  # While the Tuner tries batch sizes.
        self.failed = False
        self.last_written: str | None = None  # The latest checkpoint, on rank 0.
        self.last_loss = 0.0  # Of the latest global batch.
        self.nonfinite_losses = 0
        self.signals = 0  # Flags that this rank has raised.
        self.requeue_signals = 0  # That this rank has got. Another rank may have got the same one earlier.
        self.requeues = 0
        self.agreed = 0  # Flags that all ranks know of.
        self._before_stand_in: Snapshot | None = None
        self._announced = False

    @property
    def module(self) -> Any:
        return self.strategy.lightning_module

    @property
    def is_double(self) -> bool:
        return bool(self.module.dtype == torch.float64)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.patches, seated(self.crew.home):
            install.before_setup(self)
            self.patches.callback(self.loaders.close)
            try:
                yield
                self.agree(f"the end of {self.trainer.state.fn.value}")
                stop_if_asked(self)
            except BaseException as error:
                self.failed = not host.is_orderly_exit(error)
                self.progress.validation_weights.swap_back()  # Callbacks may save once more, in on_exception.
                if self.failed and self.trains:
                    self.progress.roll_back()
                if lacks_shared_memory(error):
                    raise shared_memory_error() from error
                raise

    def choose_seeds(self, saved: Entry | None) -> None:
        """A checkpoint brings the base seed. Only a fit that goes on from it takes the call's seed too."""
        saved_base = saved.seed if saved else None
        saved_call = saved.call_seed if saved and self.trains else None
        seeds = self.strategy.call.seeds(saved_base, saved_call)
        self.seeds = self.strategy.seeds = self.group.broadcast("sharing the seed", seeds)

    def seed_for_setup(self) -> None:
        """Exactly as ``seed_everything`` would."""
        seed_like_lightning(self.seeds.base)

    def seed_after_setup(self) -> None:
        """``configure_model`` and the start hooks draw anew in each call. The first call goes on from ``setup``."""
        if self.seeds.call != self.seeds.base:
            self.seed_hooks("after setup")

    def seed_hooks(self, *place: int | str) -> None:
        """Seed all ranks alike for code between steps."""
        seed_all(derive_seed(self.seeds.call, *place), self.crew.home.device)

    def set_up(self) -> None:
        """Call once the module is on its device, before the optimizers are made."""
        module = self.module
        if self.trains and self.options.micro_batch_size is not None and not module.automatic_optimization:
            raise ConfigurationError(
                f"micro_batch_size={self.options.micro_batch_size!r} calls training_step once for each piece, and "
                "under manual optimization each call would step the optimizer. Leave micro_batch_size out."
            )
        self.crew.lazy_layers = seed_lazy_layers(module, self.seeds.call, self.crew.home.device, self.patches)
        self.crew.set_up(module, self.notes, self.patches, training=self.trains)
        self.metrics = Metrics(metric_holders(module, self.trainer.callbacks))
        self.metrics.install(self.group, [seat.module for seat in self.crew.seats[1:]], self.patches)
        self.guard = FiniteGuard(module.state_dict() if self.trains and self.group.rank == 0 else {})
        if (scaler := getattr(self.strategy.precision_plugin, "scaler", None)) is not None and self.trains:
            scaler.scale(torch.zeros((), device=self.crew.home.device))  # It starts lazily, which threads would race.
        install.for_module(self)

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            plan = make_plan(self)
            if self.group.rank == 0:
                say(str(plan))

    def take(self, load: Load, place: tuple[int | str, ...], dataloader_idx: int = 0, *, watched: bool) -> Any:
        """Begin a global batch, and return what Lightning is to handle as its batch."""
        self.batch = Batch(self, load, place, dataloader_idx, watched=watched)
        self.started |= not self.trainer.sanity_checking
        self.crew.home.standing_in = not self.batch.rows
        may_stand_in = self.crew.home.standing_in or (self.options.micro_batch_size == "auto" and self.group.size > 1)
        self._before_stand_in = self.metrics.snapshot() if may_stand_in else None
        return self.batch.for_lightning

    def release(self) -> None:
        """End the global batch. What a stand-in added to metrics, in the step or in its hooks, is taken back."""
        if self._before_stand_in is not None and not self.batch.rows:
            self._before_stand_in.restore()
        self._before_stand_in, self.crew.home.standing_in, self.stepper.outputs = None, False, []
        self.logs.rows_seen[self.trainer.training] += self.batch.rows
        del self.batch

    def abandon_batch(self) -> None:
        """Forget a step that has failed, in order to go on."""
        self.crew.gradients.discard()
        self.progress.pending_gradients = False
        if hasattr(self, "batch"):
            self.release()

    def flags(self) -> int:
        flags = self.signals
        if self.trainer.should_stop:
            flags |= STOP
        if self.requeue_signals > self.requeues:
            flags |= REQUEUE
        return flags

    def obey(self, flags: int) -> None:
        self.agreed |= flags & ~STOP
        if flags & STOP:
            self.trainer.should_stop = True

    def agree(self, where: str) -> None:
        """Meet the other ranks between steps, to reduce what hooks have logged and to share flags."""
        self.obey(self.logs.flush(where, self.flags()))
