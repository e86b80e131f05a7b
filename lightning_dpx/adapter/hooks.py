"""Which hooks the user has written, and how to call hooks as Lightning does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeGuard

from lightning_dpx.adapter.namespace import NAMESPACES, all_callbacks, callbacks_of, find
from lightning_dpx.step.reading import uses_arguments

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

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
_AROUND_OTHER_STEPS = tuple(
    f"on_{stage}_batch_{end}" for stage in ("validation", "test", "predict") for end in ("start", "end")
)
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LIGHTNINGS_MODULES = tuple(f"{namespace}." for namespace in NAMESPACES)


class UserHooks:
    """The hooks that the module or a callback has from outside Lightning."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._using_batch: set[str] = set()
        self._using_outputs: set[str] = set()

    def scan(self, trainer: Trainer) -> None:
        """Call once all callbacks are known."""
        module = trainer.lightning_module
        for holder in (module, *all_callbacks(trainer)):
            for name in (*AROUND_TRAINING_STEP, *BEFORE_VALIDATION, *_AROUND_OTHER_STEPS):
                if not is_users(hook := getattr(holder, name, None)):
                    continue
                self._names.add(name)
                first = 0 if holder is module else 2  # A callback's start with the Trainer and the module.
                is_end = name.endswith("_batch_end")  # Then the outputs come before the batch.
                if is_end and uses_arguments(hook, [first]):
                    self._using_outputs.add(name)
                if "_batch_" in name and uses_arguments(hook, [first + is_end]):
                    self._using_batch.add(name)
        if callbacks_of(trainer, "ThroughputMonitor"):  # It hands the batch to the user's code.
            self._using_batch.update(f"on_{stage}_batch_end" for stage in ("train", "validation", "test"))

    def use_batches(self, stage: str) -> bool:
        """Whether any does something with a batch, and is not only called with it."""
        return not self._using_batch.isdisjoint((f"on_{stage}_batch_start", f"on_{stage}_batch_end"))

    def use_outputs(self, stage: str) -> bool:
        return f"on_{stage}_batch_end" in self._using_outputs

    def any_of(self, *names: str) -> bool:
        return not self._names.isdisjoint(names)

    def watch_batches(self, stage: str) -> bool:
        return self.any_of(f"on_{stage}_batch_start", f"on_{stage}_batch_end")


def has_transfer_hooks(trainer: Trainer) -> bool:
    holders = (trainer.lightning_module, vars(trainer)["datamodule"])
    return any(is_users(getattr(holder, name, None)) for holder in holders for name in _TRANSFER)


def is_users(hook: object) -> TypeGuard[Callable[..., object]]:
    return callable(hook) and not _origin(getattr(hook, "__wrapped__", hook)).startswith(_LIGHTNINGS_MODULES)


def _origin(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def overrides(holder: object, name: str) -> bool:
    """Whether a module's or callback's hook is more than the empty one of Lightning's base class."""
    return not _origin(getattr(holder, name)).endswith((".core.hooks", ".callbacks.callback"))


def takes_iterator(module: object, hook: str) -> bool:
    """Whether a step fetches its own batches."""
    step = getattr(module, hook)
    return callable(step) and "dataloader_iter" in inspect.signature(step).parameters


def call_callbacks(trainer: Trainer, name: str, *args: object) -> None:
    find(trainer, "trainer.call._call_callback_hooks")(trainer, name, *args)


def call_hooks(trainer: Trainer, name: str, *args: object) -> None:
    """The callbacks' hooks, and then the module's."""
    call_callbacks(trainer, name, *args)
    find(trainer, "trainer.call._call_lightning_module_hook")(trainer, name, *args)


@contextmanager
def as_in_hook(module: LightningModule, name: str) -> Iterator[None]:
    """``self.log`` goes by the hook that it is called from."""
    outer = module._current_fx_name
    module._current_fx_name = name
    yield
    module._current_fx_name = outer


def has_compiled_steps(module: object) -> bool:
    return getattr(module, "_compiler_ctx", None) is not None
