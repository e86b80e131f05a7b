"""Small questions to, and calls into, whichever Lightning namespace is running."""

import importlib
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

_STEP_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


def find(namespace: str, name: str) -> Any:
    """``find("pytorch_lightning", "callbacks.Timer")``."""
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"{namespace}.{module}"), attribute)


def opted_out(trainer: Any) -> bool:
    return not trainer._accelerator_connector.use_distributed_sampler


def is_whole_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def is_orderly_exit(error: BaseException) -> bool:
    """Whether all ranks leave the run together: after a SIGTERM's checkpoint, or at the end of Lightning's Tuner."""
    return type(error).__name__ in ("SIGTERMException", "_TunerExitException")


def seed_like_lightning(seed: int) -> None:
    """``seed_everything`` without its environment variables, which would change how stock strategies behave."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def optimizers_to_device(strategy: Any, optimizers: Any) -> None:
    find(strategy.namespace, "strategies.strategy._optimizers_to_device")(optimizers, strategy.root_device)


def has_user_hook(trainer: Any, names: Iterable[str], *, of_module: bool = True) -> bool:
    """Whether the module or a callback has one of these hooks from outside Lightning."""
    for holder in [trainer.lightning_module] * of_module + trainer.callbacks:
        for name in names:
            hook = getattr(holder, name, None)
            origin = getattr(getattr(hook, "__wrapped__", hook), "__module__", None) or ""
            if hook is not None and not origin.startswith(("lightning.pytorch.", "pytorch_lightning.")):
                return True
    return False


def call_step(strategy: Any, module: Any, hook: str, *args: Any) -> Any:
    module._current_fx_name = hook  # self.log asks its own module, which may be a replica.
    with getattr(strategy.precision_plugin, _STEP_CONTEXTS[hook])():
        return getattr(module, hook)(*args)


def transfer(trainer: Any, module: Any, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    """What Lightning's loops do to a batch before the step, with a replica's hooks in the place of the module's."""

    def hook(name: str) -> Any:
        owner = trainer._data_connector._datahook_selector.get_instance(name)
        return getattr(module if owner is trainer.lightning_module else owner, name)

    batch = hook("on_before_batch_transfer")(trainer.precision_plugin.convert_input(batch), dataloader_idx)
    batch = hook("transfer_batch_to_device")(batch, device, dataloader_idx)
    return hook("on_after_batch_transfer")(batch, dataloader_idx)
