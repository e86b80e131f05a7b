"""A short fit of the user's model on the CPU, in processes of its own, so that the caller's objects stay untouched."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import logging
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.diagnostics.dry_run import BARE_TRAINER
from lightning_dpx.diagnostics.progress import Progress, Task
from lightning_dpx.seeding import seed_like_lightning
from lightning_dpx.strategies.factory import make_strategy
from lightning_dpx.supervision.subprocesses import on_processes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

T = TypeVar("T")

STOCK = "stock"
# These would make a trial go on after its steps, or end it by the clock.
_NO_OTHER_ENDS = {"min_epochs": None, "min_steps": None, "max_time": None}
_STOCK_TIMEOUT = timedelta(minutes=5)  # Stock DDP hangs where its ranks take different paths.


@dataclass(frozen=True, kw_only=True)
class Trial:
    model: torch.nn.Module
    data: object
    val_data: object
    strategy: str  # "dpx_ddp", "dpx_dp" or STOCK
    devices: int
    steps: int
    options: dict[str, Any]  # The strategy's.
    settings: dict[str, Any]  # The Trainer's.
    progress: Progress
    precision: str = "64-true"
    purpose: str = ""  # For the progress display.

    def with_options(self, **changes: Any) -> Trial:
        """``strategy`` counts as an option here, as it does in a call of ``verify``."""
        strategy = changes.pop("strategy", self.strategy)
        return replace(self, strategy=strategy, options={**self.options, **changes})

    def on_ranks(self, function: Callable[[Trial], T]) -> list[T]:
        processes = 1 if self.strategy == "dpx_dp" else self.devices
        return on_processes(partial(_as_rank, self, function), processes)

    def fit(self, watcher: object, prepare: Callable[[Trainer], None] | None = None, **settings: object) -> str | None:
        """Call within ``on_ranks``. The watcher's ``on_...`` methods are a callback's. Returns the error, if any."""
        namespace = namespace_of(self.model)
        callback = find(namespace, "callbacks.LambdaCallback")
        hooks = {name: getattr(watcher, name) for name in dir(watcher) if name.startswith("on_")}
        task = self._task()
        shower = callback(on_train_batch_end=lambda trainer, *_: task.show(trainer.global_step))
        try:
            trainer = importlib.import_module(namespace).Trainer(
                **{
                    **self.settings,
                    **BARE_TRAINER,
                    **_NO_OTHER_ENDS,
                    "strategy": self._strategy(namespace),
                    "devices": self.devices,
                    "precision": self.precision,
                    "callbacks": [callback(**hooks), shower],
                    "max_epochs": self.settings.get("max_epochs") or self.steps,
                    **settings,
                }
            )
            if prepare is not None:
                prepare(trainer)
            with contextlib.redirect_stdout(io.StringIO()):
                trainer.fit(self.model, self.data, self.val_data)
        except Exception as error:
            return f"{type(error).__name__}: {error}".rstrip(".")
        finally:
            task.close()
        return None

    def _task(self) -> Task:
        who = "stock Lightning" if self.strategy == STOCK else self.strategy
        name = f"{who} on {self.devices} device{'s' * (self.devices > 1)}"
        if self.purpose:
            name += f", {self.purpose}"
        progress = self.progress if _is_first_process() else replace(self.progress, is_shown=False)
        return Task(progress, name, self.steps)

    def _strategy(self, namespace: str) -> object:
        environment = find(namespace, "plugins.environments.LightningEnvironment")()
        if self.strategy != STOCK:
            return make_strategy(self.strategy, namespace, **self.options, cluster_environment=environment)
        seed_like_lightning(self.options["seed"])
        os.environ["PL_GLOBAL_SEED"] = str(self.options["seed"])
        if self.devices == 1:
            return "auto"
        stock = find(namespace, "strategies.DDPStrategy")
        return stock(cluster_environment=environment, find_unused_parameters=True, timeout=_STOCK_TIMEOUT)


def _is_first_process() -> bool:
    return os.environ["LOCAL_RANK"] == "0"


def _as_rank(trial: Trial, function: Callable[[Trial], T]) -> T:
    gc.freeze()  # Collecting the parent's objects would copy their pages, which takes longer than a small trial.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if trial.strategy == STOCK and trial.devices > 1:
        _silence_native_warnings()
    if not _is_first_process():
        _wait_for_the_first()
    return function(trial)


def _silence_native_warnings() -> None:
    """Each rank of stock DDP would advise against find_unused_parameters, which the user has not set."""
    if sys.stderr is sys.__stderr__:
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _wait_for_the_first() -> None:
    """A rank that dials too early backs off for up to a second."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address):
            return
        time.sleep(0.005)
