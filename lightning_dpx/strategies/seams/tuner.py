"""Lightning's Tuner on several ranks: one batch size, agreed by all."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_dpx.errors import OutOfStepError
from lightning_dpx.patching import Patches, attributes_set
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.step import is_out_of_memory

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run

_OUT_OF_MEMORY = "out of memory in a trial batch size"


class _Undistributed:
    """The accelerator connector, as the batch-size finder wants to see it."""

    is_distributed = False

    def __init__(self, connector: Any) -> None:
        self._connector = connector

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connector, name)


def _as_on_one_device(check: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    connector = trainer._accelerator_connector
    is_ours = hasattr(trainer.strategy, "run_here")
    with attributes_set(trainer, {"_accelerator_connector": _Undistributed(connector) if is_ours else connector}):
        check(trainer, *args, **kwargs)


def allow_batch_size_search(namespace: str) -> None:
    """The Tuner refuses any DDPStrategy before the strategy is called. Its check stays as it is for the others."""
    names = vars(importlib.import_module(f"{namespace}.tuner.tuning"))
    check = names["_check_scale_batch_size_configuration"]
    if not isinstance(check, partial):
        names["_check_scale_batch_size_configuration"] = partial(_as_on_one_device, check)


def install(run: "Run") -> None:
    """Call once the callbacks are known, before their ``setup``."""
    for finder in host.callbacks_of(run.trainer, "BatchSizeFinder"):
        run.patches.wrap(finder, "setup", _as_on_one_device)
        run.patches.wrap(finder, "scale_batch_size", partial(_search, run))


def _search(run: "Run", search: Callable[..., None], trainer: Any, module: Any) -> None:
    with Patches() as patches, attributes_set(run, {"expects_out_of_memory": True}):
        # Each rank makes up its own name for the temporary checkpoint, and rank 0 writes it.
        patches.wrap(trainer._checkpoint_connector, "restore", lambda load, path: load(run.strategy.broadcast(path)))
        patches.wrap(trainer._active_loop, "run", partial(_trial, run))
        search(trainer, module)


def _trial(run: "Run", steps: Callable[[], Any]) -> Any:
    """A rank that runs out of memory says so in its next exchange, which the others meet wherever they are."""
    try:
        result = steps()
        run.group.exchange("the end of a trial batch size")
    except OutOfStepError as error:
        if _OUT_OF_MEMORY not in str(error):
            raise
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        with suppress(OutOfStepError):
            run.group.exchange(_OUT_OF_MEMORY)
    else:
        return result
    run.abandon_batch()
    raise torch.OutOfMemoryError("CUDA or the CPU is out of memory on at least one rank.")  # Lightning's words for it.


def findings(trainer: Any) -> list[Any]:
    """What the Tuner's callback has found, for the parent of spawned ranks."""
    finder = trainer.callbacks[0]
    return [getattr(finder, "optimal_batch_size", None), getattr(finder, "optimal_lr", None)]


def adopt_findings(trainer: Any, found: list[Any]) -> None:
    finder = trainer.callbacks[0]
    batch_size, rates = found
    if batch_size is not None:
        finder.optimal_batch_size = batch_size
        host.set_hyperparameter(trainer, finder._batch_arg_name, batch_size)
    if rates is not None:
        finder.optimal_lr = rates
        if finder._update_attr and (rate := rates.suggestion()) is not None:
            name_of = host.find(trainer.strategy.namespace, "tuner.lr_finder._determine_lr_attr_name")
            host.set_hyperparameter(trainer, name_of(trainer.lightning_module, finder._attr_name), rate)
