"""Lightning as the framework around a step: precision, transfer hooks and backward hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor, nn

from lightning_dpx.adapter.choosing import has_compiled_code
from lightning_dpx.adapter.hooks import batch_hooks_of, is_users
from lightning_dpx.adapter.lightning_types import LightningModule, Trainer
from lightning_dpx.adapter.loaders import STEP_OF_STAGE
from lightning_dpx.adapter.namespace import all_callbacks
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.reading import Reading
from lightning_dpx.data.sliced_loader import UserBatch
from lightning_dpx.devices import as_current
from lightning_dpx.errors import is_projects
from lightning_dpx.step.framework import BackwardRequest
from lightning_dpx.step.snapshot import STATEFUL, Snapshot

_STEP_CONTEXTS = {step: f"{stage}_step_context" for stage, step in STEP_OF_STAGE.items()}


def fields_of_a_replica(device: torch.device) -> dict[str, object]:
    """What a LightningModule's copy on another device must not take from the original."""
    return {"_device": device, "_metric_attributes": None, "_current_fx_name": None}


def _is_state(value: object) -> bool:
    """Whether a global may be where a step counts its calls or keeps results. A library's objects are left alone."""
    return isinstance(value, STATEFUL) or (is_projects(type(value).__module__) and not isinstance(value, type))


class LightningFramework:
    """Lightning's side of ``step.framework.Framework``."""

    def __init__(
        self, trainer: Trainer, optimizers: Optimizers, around_step: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._around_step = around_step
        self._trainer = trainer
        self._optimizers = optimizers
        self._precision = trainer.precision_plugin
        self._has_called_before_backward = False

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    def transfer(self, module: nn.Module, batch: UserBatch, device: torch.device, dataloader_idx: int) -> UserBatch:
        """What Lightning's loops do to a batch before the step, with a replica's hooks in the place of the module's."""
        selector = self._trainer._data_connector._datahook_selector
        assert selector is not None

        def call(name: str, *args: object) -> UserBatch:
            owner: object = selector.get_instance(name)
            if owner is self._trainer.lightning_module:
                owner = module
            return getattr(owner, name)(*args, dataloader_idx)

        with as_current(device):
            batch = call("on_before_batch_transfer", self._precision.convert_input(batch))
            batch = call("transfer_batch_to_device", batch, device)
            return call("on_after_batch_transfer", batch)

    def call_step(self, module: nn.Module, hook: str, *args: object) -> object:
        cast("LightningModule", module)._current_fx_name = hook  # self.log asks its own module, which may be a replica.
        with getattr(self._precision, _STEP_CONTEXTS[hook])(), self._around_step():
            return getattr(module, hook)(*args)

    def leave_step(self) -> None:
        """Undo what a step that has failed leaves behind in Lightning."""
        self._trainer.lightning_module._current_fx_name = None
        self._has_called_before_backward = False

    def snapshot(self, hook: str) -> Snapshot:
        trainer = self._trainer
        module = trainer.lightning_module
        callbacks = [each for each in all_callbacks(trainer) if is_users(type(each))]
        hooks = [getattr(module, hook), *(getattr(*each) for each in batch_hooks_of(trainer, hook))]
        variables = Reading(hooks, [module, *callbacks], follows_objects=False).variables
        values = (variable.get() for variable in variables)
        roots = [module, *callbacks, *variables, *filter(_is_state, values)]

        of_optimizers: list[object] = [config.scheduler for config in trainer.lr_scheduler_configs]
        of_optimizers += [optimizer.param_groups for optimizer in trainer.optimizers]  # A step may set the rate.
        steps_optimizers = hook == "training_step" and not module.automatic_optimization
        if steps_optimizers:
            of_optimizers += [*trainer.optimizers, self._optimizers.steps, getattr(self._precision, "scaler", None)]
        return Snapshot(roots, of_optimizers, with_weights=steps_optimizers)

    def has_compiled_code(self) -> bool:
        return has_compiled_code(self._trainer.lightning_module)

    def default_dtype(self) -> AbstractContextManager[object]:
        return self._precision.tensor_init_context()

    def rounding(self, device: torch.device) -> float:
        if "16" in str(self._precision.precision):
            return 0.1
        return 1e-4 if device.type == "cpu" else 1e-2  # GPUs may multiply in TensorFloat-32.

    def start_scaler(self, device: torch.device) -> None:
        """Start the gradient scaler now. It starts lazily, which threads would race for."""
        self.prepare_loss(torch.zeros((), device=device), with_hooks=False)

    def prepare_loss(self, loss: Tensor, *, with_hooks: bool) -> Tensor:
        if with_hooks:
            self._has_called_before_backward = True
            return self._precision.pre_backward(loss, self._trainer.lightning_module)
        scaler: torch.amp.GradScaler | None = getattr(self._precision, "scaler", None)
        return loss if scaler is None else scaler.scale(loss)

    def backward(self, loss: Tensor, module: nn.Module, request: BackwardRequest) -> None:
        own = cast("LightningModule", module)
        self._precision.backward(loss, own, request.optimizer, *request.args, **request.kwargs)

    def after_backward(self, loss: Tensor | None, request: BackwardRequest) -> None:
        """Show hooks and the gradient scaler a backward, also on a rank that had no loss of its own."""
        if loss is not None:
            if not self._has_called_before_backward:
                self.prepare_loss(loss / request.accumulation, with_hooks=True)
            self._precision.post_backward(loss, self._trainer.lightning_module)
        self._has_called_before_backward = False
