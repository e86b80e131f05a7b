"""Run a few steps and note what was in them. The weights are held still, so that rounding cannot build up."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.adapter.namespace import find, namespace_of
from lightning_dpx.diagnostics.dry_run import BARE_TRAINER
from lightning_dpx.exact.batch_norm import batch_norm_layers
from lightning_dpx.strategies.factory import make_strategy
from lightning_dpx.supervision.trial import on_processes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_dpx.strategies.assembly import Assembly
    from lightning_dpx.strategies.base import SameRun

_ENTRIES = 4096  # Of each gradient, evenly spread.


@dataclass
class Step:
    """What went into one optimizer step."""

    sizes: list[int] = field(default_factory=list)
    indices: list[str | None] = field(default_factory=list)
    energy: float = 0.0  # The sum of squares of the inputs, after collation.
    losses: list[float] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)
    parts: list[dict[str, Tensor]] = field(default_factory=list)  # The gradient of each micro-batch on its own.


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    single_precision: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Trial:
    model: torch.nn.Module
    data: object
    strategy: str
    devices: int
    steps: int
    options: dict[str, Any]
    settings: dict[str, Any]
    precision: str = "64-true"
    freeze_batch_norm: bool = False

    def record(self, **changes: Any) -> Recording:
        trial = replace(self, **changes)
        ranks = on_processes(partial(_record_rank, trial), 1 if trial.strategy == "dpx_dp" else trial.devices)
        for other in ranks[1:]:
            for step, theirs in zip(ranks[0].steps, other.steps):
                step.energy += theirs.energy
                step.parts += theirs.parts
        return ranks[0]


def _parts(trainer: Trainer) -> Assembly:
    return cast("SameRun", trainer.strategy).parts


def _sample(gradient: Tensor) -> Tensor:
    flat = gradient.detach().to_dense().flatten()
    return flat[:: max(1, len(flat) // _ENTRIES) | 1].double().clone()


class _Recorder:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.recording = Recording()
        self._step = Step()

    def on_train_start(self, trainer: Trainer, module: torch.nn.Module) -> None:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._on_gradient, name))
        for layer in batch_norm_layers(module).values() if self._trial.freeze_batch_norm else ():
            layer.eval()
        self.recording.notes = _parts(trainer).parallelism.notes.by_topic

    def _on_gradient(self, name: str, gradient: Tensor) -> None:
        if self._step.parts:
            part = self._step.parts[-1]
            part[name] = part.get(name, 0) + _sample(gradient)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        batch = _parts(trainer).steps.batch
        step = self._step
        assert batch is not None
        step.sizes.append(batch.loaded.size)
        step.indices.append(None if batch.loaded.indices is None else repr(list(batch.loaded.indices)))
        tensors: list[Tensor] = []
        apply_to_collection(
            [micro_batch.batch for micro_batch in batch.real_micro_batches()], Tensor, tensors.append, allow_frozen=True
        )
        step.energy += sum(tensor.double().square().sum().item() for tensor in tensors if tensor.is_floating_point())

    def on_before_backward(self, trainer: Trainer, module: torch.nn.Module, loss: Tensor) -> None:
        self._step.parts.append({})
        self.recording.single_precision |= loss.dtype != torch.float64

    def on_after_backward(self, trainer: Trainer, module: torch.nn.Module) -> None:
        self._step.losses.append(float(_parts(trainer).steps.last_loss))

    def on_before_optimizer_step(
        self, trainer: Trainer, module: torch.nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                self._step.gradients[name] = _sample(parameter.grad)
                self._step.norms[name] = parameter.grad.norm().item()
                parameter.grad = None
        self.recording.steps.append(self._step)
        self._step = Step()


def _record_rank(trial: Trial) -> Recording:
    namespace = namespace_of(trial.model)
    recorder = _Recorder(trial)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    hooks = {name: getattr(recorder, name) for name in vars(_Recorder) if name.startswith("on_")}
    environment = find(namespace, "plugins.environments.LightningEnvironment")()
    try:
        trainer = importlib.import_module(namespace).Trainer(
            **{
                **trial.settings,
                **BARE_TRAINER,
                "strategy": make_strategy(trial.strategy, namespace, **trial.options, cluster_environment=environment),
                "devices": trial.devices,
                "precision": trial.precision,
                "limit_val_batches": 0,
                "callbacks": [
                    find(namespace, "callbacks.LambdaCallback")(**hooks, on_train_batch_end=partial(_stop, trial))
                ],
                "max_epochs": trial.settings.get("max_epochs") or trial.steps,
            }
        )
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(trial.model, trial.data)
    except Exception as error:
        recorder.recording.error = f"{type(error).__name__}: {error}"
    return recorder.recording


def _stop(trial: Trial, trainer: Trainer, *_: object) -> None:
    trainer.should_stop |= trainer.global_step >= trial.steps
