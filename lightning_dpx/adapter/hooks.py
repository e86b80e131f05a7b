"""Which hooks the user has written, and how to call hooks as Lightning does."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any, TypeGuard

from lightning_dpx.adapter.lightning_types import LightningModule, Trainer
from lightning_dpx.adapter.namespace import NAMESPACES, all_callbacks, callbacks_of, find
from lightning_dpx.adapter.reading import uses_arguments
from lightning_dpx.patching import Override, attributes_set
from lightning_dpx.step.base import BatchHooks

# Hooks around a training step that can log or stop. A run that has none needs only the step's own exchange.
AROUND_TRAINING_STEP = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "lr_scheduler_step",
)
BEFORE_VALIDATION = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
STAGES = {"training_step": "train", "validation_step": "validation", "test_step": "test", "predict_step": "predict"}
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LIGHTNINGS_MODULES = tuple(f"{namespace}." for namespace in NAMESPACES)


class UserHooks:
    """The hooks that the module or a callback has from outside Lightning."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self.around: dict[str, BatchHooks] = {}  # By the name of the step.

    def scan(self, trainer: Trainer) -> None:
        """Call once all callbacks are known."""
        holders = (trainer.lightning_module, *all_callbacks(trainer))
        names = (*AROUND_TRAINING_STEP, *BEFORE_VALIDATION)
        self._names = {name for holder in holders for name in names if is_users(getattr(holder, name, None))}
        for step in STAGES:
            use_batch = bool(callbacks_of(trainer, "ThroughputMonitor"))  # It hands the batch to the user's code.
            use_outputs = False
            for holder, name in (hooks := batch_hooks_of(trainer, step)):
                self._names.add(name)
                first = 0 if holder is holders[0] else 2  # A callback's start with the Trainer and the module.
                is_end = name.endswith("_end")  # Then the outputs come before the batch.
                use_outputs |= is_end and uses_arguments(getattr(holder, name), [first])
                use_batch |= uses_arguments(getattr(holder, name), [first + is_end])
            self.around[step] = BatchHooks(bool(hooks), use_batch, use_outputs)

    def any_of(self, *names: str) -> bool:
        return not self._names.isdisjoint(names)


def hook_holders(trainer: Trainer) -> list[object]:
    """The module, the callbacks, and the datamodule if there is one."""
    return [trainer.lightning_module, *all_callbacks(trainer), *filter(None, [vars(trainer)["datamodule"]])]


def batch_hooks_of(trainer: Trainer, step: str) -> list[tuple[object, str]]:
    """The user's batch-start and batch-end hooks around a step, as their holders and names."""
    return users_hooks(trainer, [f"on_{STAGES[step]}_batch_{end}" for end in ("start", "end")])


def users_hooks(trainer: Trainer, names: Sequence[str]) -> list[tuple[object, str]]:
    """Those of these hooks that the user has written, as their holders and names."""
    holders = (trainer.lightning_module, *all_callbacks(trainer))
    return [(holder, name) for holder in holders for name in names if is_users(getattr(holder, name, None))]


def has_transfer_hooks(trainer: Trainer) -> bool:
    """Whether the module or the datamodule has a hook of the user's for bringing batches to the device."""
    holders = (trainer.lightning_module, vars(trainer)["datamodule"])
    return any(is_users(getattr(holder, name, None)) for holder in holders for name in _TRANSFER)


def is_users(hook: object) -> TypeGuard[Callable[..., object]]:
    """Whether a hook or a class was written outside Lightning."""
    return callable(hook) and not _origin(hook).startswith(_LIGHTNINGS_MODULES)


def _origin(hook: Any) -> str:
    """The module in which its code stands. ``functools.wraps`` can give a function any other's ``__module__``."""
    if isinstance(hook, type):
        return hook.__module__
    function = hook.__func__ if isinstance(hook, MethodType) else hook
    module = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    is_decorator = isinstance(hook, Override) or module.startswith(("lightning_utilities.", "torch."))
    return _origin(function.__wrapped__) if is_decorator and hasattr(function, "__wrapped__") else module


def overrides(holder: object, name: str) -> bool:
    """Whether a module's or callback's hook is more than the empty one of Lightning's base class."""
    return not _origin(getattr(holder, name)).endswith((".core.hooks", ".callbacks.callback"))


def takes_iterator(module: object, hook: str) -> bool:
    """Whether a step fetches its own batches."""
    step = getattr(module, hook)
    return callable(step) and "dataloader_iter" in inspect.signature(step).parameters


def call_callbacks(trainer: Trainer, name: str, *args: object) -> None:
    """Call a hook on all callbacks, as Lightning does."""
    find(trainer, "trainer.call._call_callback_hooks")(trainer, name, *args)


def call_hooks(trainer: Trainer, name: str, *args: object) -> None:
    """The callbacks' hooks, and then the module's."""
    call_callbacks(trainer, name, *args)
    find(trainer, "trainer.call._call_lightning_module_hook")(trainer, name, *args)


def as_in_hook(module: LightningModule, name: str | None) -> AbstractContextManager[None]:
    """``self.log`` goes by the hook that it is called from."""
    return attributes_set(module, {"_current_fx_name": name})


def has_compiled_steps(module: object) -> bool:
    """Whether the LightningModule itself was given to ``torch.compile``."""
    return getattr(module, "_compiler_ctx", None) is not None
