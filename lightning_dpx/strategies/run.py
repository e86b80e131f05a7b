"""One call of fit, validate, test or predict, in one process: the parts, and what they share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from lightning_dpx.checkpoint.finite import FiniteGuard
from lightning_dpx.data.feed import Load
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.options import Options
from lightning_dpx.patching import Patches
from lightning_dpx.seeding import derive_seed, draw_seed, seed_all
from lightning_dpx.strategies import seams
from lightning_dpx.strategies.backward import Backward
from lightning_dpx.strategies.batches import Batch
from lightning_dpx.strategies.crew import Crew
from lightning_dpx.strategies.loaders import Loaders
from lightning_dpx.strategies.optimizers import Optimizers
from lightning_dpx.strategies.planning import make_plan
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.progress import Progress
from lightning_dpx.strategies.seams.results import Logs
from lightning_dpx.strategies.seams.signals import stop_if_asked
from lightning_dpx.strategies.step import Stepper
from lightning_dpx.sync.metrics import Metrics, Snapshot, metric_holders
from lightning_dpx.sync.reports import STOP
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
        self.seed = 0
        self.accumulating = False  # Inside block_backward_sync.
        self.backward: Backward | None = None  # Of the closure under way, in automatic optimization.
        self.started = False  # The first batch has arrived, so waiting can be a stall.
        self.failed = False
        self.last_loss = 0.0  # Of the latest global batch.
        self.nonfinite_losses = 0
        self.signals = 0  # Flags that this rank has raised.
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
            seams.install(self)
            self.patches.callback(self.loaders.close)
            try:
                yield
                self.agree(f"the end of {self.trainer.state.fn.value}")
                stop_if_asked(self)
            except BaseException as error:
                self.failed = not host.is_orderly_exit(error)
                if self.failed and self.trains:
                    self.progress.roll_back()
                raise

    def choose_seed(self, saved: int | None) -> None:
        """The checkpoint's seed, else the option, else seed_everything's, else one that rank 0 draws once."""
        known = (saved, self.options.seed, os.environ.get("PL_GLOBAL_SEED"), self.strategy.last_seed)
        seed = next((int(seed) for seed in known if seed is not None), None)
        self.seed = self.group.broadcast("sharing the seed", draw_seed() if seed is None else seed)
        self.strategy.last_seed = self.seed

    def seed_hooks(self, *place: int | str) -> None:
        """Seed all ranks alike for code between steps. With no place, exactly as ``seed_everything`` would."""
        if place:
            seed_all(derive_seed(self.seed, *place), self.crew.home.device)
        else:
            host.seed_like_lightning(self.seed)

    def set_up(self) -> None:
        """Call once the module is on its device, before the optimizers are made."""
        module = self.module
        if self.trains and self.options.micro_batch_size is not None and not module.automatic_optimization:
            raise ConfigurationError(
                f"micro_batch_size={self.options.micro_batch_size!r} calls training_step once for each piece, and "
                "under manual optimization each call would step the optimizer. Leave micro_batch_size out."
            )
        self.crew.set_up(module, self.notes, self.patches, training=self.trains)
        self.metrics = Metrics(metric_holders(module, self.trainer.callbacks))
        self.metrics.install(self.group, [seat.module for seat in self.crew.seats[1:]], self.patches)
        self.guard = FiniteGuard(module.state_dict() if self.trains and self.group.rank == 0 else {})
        if (scaler := getattr(self.strategy.precision_plugin, "scaler", None)) is not None and self.trains:
            scaler.scale(torch.zeros((), device=self.crew.home.device))  # It starts lazily, which threads would race.
        seams.install_for_module(self)

    def announce(self) -> None:
        if not self._announced:
            self._announced = True
            plan = make_plan(self)
            if self.group.rank == 0:
                tqdm.write(str(plan))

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

    def flags(self) -> int:
        return self.signals | (STOP if self.trainer.should_stop else 0)

    def obey(self, flags: int) -> None:
        self.agreed |= flags & ~STOP
        if flags & STOP:
            self.trainer.should_stop = True

    def agree(self, where: str) -> None:
        """Meet the other ranks between steps, to reduce what hooks have logged and to share flags."""
        self.obey(self.logs.flush(where, self.flags()))
