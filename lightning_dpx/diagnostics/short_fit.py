"""A short fit of the user's model on the CPU, in processes of its own, so that the caller's objects stay untouched."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import socket
import sys
import time
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.diagnostics.dry_run import bare_trainer
from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.seeding import seed_like_lightning
from lightning_dpx.strategies.factory import make_strategy
from lightning_dpx.supervision.subprocesses import on_processes

T = TypeVar("T")

STOCK = "stock Lightning"
STOCK_DDP = "stock DDP"
# These would make a fit go on after its steps, or end it by the clock.
_NO_OTHER_ENDS = {"min_epochs": None, "min_steps": None, "max_time": None}
_STOCK_TIMEOUT = timedelta(minutes=5)  # Stock DDP hangs where its ranks take different paths.


@dataclass(frozen=True, kw_only=True)
class ShortFit:
    """All that is needed to run a few steps of a model, under one strategy and device count."""

    model: torch.nn.Module
    data: object
    val_data: object
    strategy: str  # "dpx_ddp", "dpx_dp", "dpx_fsdp", STOCK or STOCK_DDP
    devices: int
    steps: int
    options: dict[str, Any]  # The strategy's.
    settings: dict[str, Any]  # The Trainer's.
    progress: Progress
    folder: Path  # Where recorded fits share their gradients.
    precision: str = "64-true"
    purpose: str = ""  # For the progress display.

    def with_options(self, **changes: Any) -> ShortFit:
        """A copy with other options. ``strategy`` counts as one here, as it does in a call of ``verify``."""
        strategy = changes.pop("strategy", self.strategy)
        changes |= {} if strategy == "dpx_fsdp" else {"shard_units": "auto"}
        return replace(self, strategy=strategy, options={**self.options, **changes})

    def run(self, watcher: object, outcome: T, **settings: Any) -> list[T]:
        """Fit in new processes, with the watcher's methods as a callback's hooks.

        Returns each rank's copy of ``outcome``, which the watcher fills in, with the fit's error as its ``error``.
        """
        processes = 1 if self.strategy == "dpx_dp" else self.devices
        return on_processes(partial(self._as_rank, watcher, outcome, settings), processes)

    def _as_rank(self, watcher: object, outcome: T, settings: dict[str, Any]) -> T:
        gc.freeze()  # Collecting the parent's objects would copy their pages, which takes longer than a small fit.
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        if (
            self.strategy == STOCK_DDP
        ):  # Its native code advises against find_unused_parameters, which is not the user's.
            if sys.stderr is sys.__stderr__:
                sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        if not (is_first := os.environ["LOCAL_RANK"] == "0"):
            _wait_for_rank_zero()
        progress = replace(self.progress, is_shown=self.progress.is_shown and is_first)
        namespace = namespace_of(self.model)
        callback = find(namespace, "callbacks.LambdaCallback")
        hooks = {name: getattr(watcher, name) for name in dir(watcher) if name.startswith(("on_", "setup"))}
        name = f"{self.strategy} on {self.devices} device{'s' * (self.devices > 1)}"
        settings = {**self.settings, **_NO_OTHER_ENDS, "devices": self.devices, "precision": self.precision, **settings}
        settings["max_epochs"] = settings.get("max_epochs") or self.steps
        try:
            with progress.task(f"{name}, {self.purpose}" if self.purpose else name, self.steps) as show:
                shower = callback(on_train_batch_end=lambda trainer, *_: show(trainer.global_step))
                settings |= {"strategy": self._make_strategy(namespace), "callbacks": [callback(**hooks), shower]}
                with bare_trainer(namespace, **settings) as trainer, contextlib.redirect_stdout(io.StringIO()):
                    trainer.fit(self.model, self.data, self.val_data)
        except Exception as error:
            vars(outcome)["error"] = f"{type(error).__name__}: {error}".rstrip(".")
        return outcome

    def _make_strategy(self, namespace: str) -> object:
        environment = find(namespace, "plugins.environments.LightningEnvironment")()
        if self.strategy not in (STOCK, STOCK_DDP):
            return make_strategy(self.strategy, namespace, **self.options, cluster_environment=environment)
        seed_like_lightning(self.options["seed"])
        os.environ["PL_GLOBAL_SEED"] = str(self.options["seed"])
        if self.strategy == STOCK:
            return "auto"
        ddp = find(namespace, "strategies.DDPStrategy")
        return ddp(cluster_environment=environment, find_unused_parameters=True, timeout=_STOCK_TIMEOUT)


def _wait_for_rank_zero() -> None:
    """Wait until the store is open, because a rank that connects too early backs off for up to a second."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address):
            return
        time.sleep(0.005)
