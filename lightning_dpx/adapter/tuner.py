"""Lightning's Tuner on several ranks: one batch size, agreed by all."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch

from lightning_dpx.adapter.class_swap import SwappedIn, swap_class
from lightning_dpx.adapter.lightning_types import (
    BatchSizeFinder,
    LearningRateFinder,
    LightningModule,
    Trainer,
    _LRFinder,
)
from lightning_dpx.adapter.namespace import all_callbacks, callbacks_of, find, set_hyperparameter
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.comm.group import Group
from lightning_dpx.errors import OutOfStepError, is_out_of_memory
from lightning_dpx.patching import Patches, attributes_set

_OUT_OF_MEMORY = "out of memory while trying a batch size"


class _Undistributed(SwappedIn):
    """The accelerator connector, as the batch-size finder wants to see it."""

    is_distributed = False


def _as_on_one_device(check: Callable[..., None], trainer: Trainer, *args: object, **kwargs: object) -> None:
    with Patches() as patches:
        if hasattr(trainer.strategy, "run_here"):  # It is one of ours.
            swap_class(trainer._accelerator_connector, _Undistributed, {}, patches)
        check(trainer, *args, **kwargs)


def allow_batch_size_search(namespace: str) -> None:
    """Lift the Tuner's refusal of DDP for our strategies. It comes before the strategy is called."""
    names = vars(importlib.import_module(f"{namespace}.tuner.tuning"))
    check = names["_check_scale_batch_size_configuration"]
    if not isinstance(check, partial):
        names["_check_scale_batch_size_configuration"] = partial(_as_on_one_device, check)


def agree_on_batch_size(trainer: Trainer, group: Group, steps: Steps, patches: Patches) -> None:
    """Call once the callbacks are known, before their ``setup``."""
    for finder in callbacks_of(trainer, "BatchSizeFinder"):
        patches.wrap(finder, "setup", _as_on_one_device)
        patches.wrap(finder, "scale_batch_size", partial(_search, group, steps))


def _search(group: Group, steps: Steps, search: Callable[..., None], trainer: Trainer, module: LightningModule) -> None:
    with (
        Patches() as patches,
        attributes_set(steps.selectors.training, {"expects_out_of_memory": True}),
        attributes_set(steps.selectors.evaluation, {"expects_out_of_memory": True}),
        attributes_set(group, {"runs_ahead": False}),  # No GPU may enter a collective that another rank will lack.
    ):
        # Each rank makes up its own name for the temporary checkpoint, and rank 0 writes it.
        connector = trainer._checkpoint_connector
        patches.wrap(connector, "restore", lambda load, path: load(trainer.strategy.broadcast(path)))
        patches.wrap(trainer._active_loop, "run", partial(_try_batch_size, group, steps))
        search(trainer, module)


def _try_batch_size(group: Group, steps: Steps, run_loop: Callable[[], object]) -> object:
    """Run a few steps. A rank that runs out of memory says so in its next exchange, which the others meet."""
    try:
        result = run_loop()
        group.barrier("the end of trying a batch size")
    except OutOfStepError as error:
        if _OUT_OF_MEMORY not in str(error):
            raise
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        with suppress(OutOfStepError):
            group.barrier(_OUT_OF_MEMORY)
    else:
        return result
    steps.forget_failed_step()
    steps.optimizers.forget_backward()  # Of the gradients that have accumulated before it.
    raise torch.OutOfMemoryError("CUDA or the CPU is out of memory on at least one rank.")  # Lightning's words for it.


@dataclass(frozen=True)
class Findings:
    """What the Tuner's callback, which is the Trainer's first, has found in a spawned rank."""

    batch_size: int | None
    rates: _LRFinder | None

    @classmethod
    def of(cls, trainer: Trainer) -> "Findings":
        finder = all_callbacks(trainer)[0]
        return cls(getattr(finder, "optimal_batch_size", None), getattr(finder, "optimal_lr", None))

    def adopt(self, trainer: Trainer) -> None:
        if self.batch_size is not None:
            sizer = cast("BatchSizeFinder", all_callbacks(trainer)[0])
            sizer.optimal_batch_size = self.batch_size
            set_hyperparameter(trainer, sizer._batch_arg_name, self.batch_size)
        if self.rates is not None:
            finder = cast("LearningRateFinder", all_callbacks(trainer)[0])
            finder.optimal_lr = self.rates
            if finder._update_attr and (rate := self.rates.suggestion()) is not None:
                name_of = find(trainer, "tuner.lr_finder._determine_lr_attr_name")
                set_hyperparameter(trainer, name_of(trainer.lightning_module, finder._attr_name), rate)
