"""Small questions to, and calls into, whichever Lightning namespace is running."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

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


def callbacks_of(trainer: Any, *names: str) -> list[Any]:
    """The Trainer's callbacks that are instances of these classes of Lightning's."""
    kinds = tuple(find(trainer.strategy.namespace, f"callbacks.{name}") for name in names)
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def set_hyperparameter(trainer: Any, name: str, value: Any) -> None:
    """On the module, its hparams or the datamodule: wherever Lightning's Tuner would find it."""
    find(trainer.strategy.namespace, "utilities.parsing.lightning_setattr")(trainer.lightning_module, name, value)


def opted_out(trainer: Any) -> bool:
    return not trainer._accelerator_connector.use_distributed_sampler


def is_whole_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def is_orderly_exit(error: BaseException) -> bool:
    """Whether all ranks leave the run together: after a SIGTERM's checkpoint, or at the end of Lightning's Tuner."""
    return type(error).__name__ in ("SIGTERMException", "_TunerExitException")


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


def overrides(holder: object, name: str) -> bool:
    """Whether a module's or callback's hook is more than the empty one of Lightning's base class."""
    origin = getattr(getattr(holder, name), "__module__", None) or ""
    return not origin.endswith((".core.hooks", ".callbacks.callback"))


def takes_iterator(module: object, hook: str) -> bool:
    """Whether a step fetches its own batches."""
    step = getattr(module, hook)
    return callable(step) and "dataloader_iter" in inspect.signature(step).parameters


def call_as_hook(module: Any, hook: str, function: Callable[..., object], *args: Any) -> None:
    outer, module._current_fx_name = module._current_fx_name, hook
    function(*args)
    module._current_fx_name = outer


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


def after_successful_writes(io: Any, action: Callable[[], None]) -> None:
    """Queue ``action`` behind the writes of an ``AsyncCheckpointIO``. With any other plugin they are done."""
    writer = io
    while writer is not None and not hasattr(writer, "_executor"):
        writer = getattr(writer, "checkpoint_io", None)

    def guarded() -> None:
        if getattr(writer, "_error", None) is None:
            action()

    if writer is None or writer._executor is None:
        guarded()
    else:
        writer._executor.submit(guarded)


def call_hooks(trainer: Any, name: str, *args: Any) -> None:
    """The callbacks' hooks, and then the module's."""
    find(trainer.strategy.namespace, "trainer.call._call_callback_hooks")(trainer, name, *args)
    find(trainer.strategy.namespace, "trainer.call._call_lightning_module_hook")(trainer, name, *args)


def to_device(trainer: Any, value: Any, device: torch.device | str) -> Any:
    return find(trainer.strategy.namespace, "utilities.move_data_to_device")(value, device)
