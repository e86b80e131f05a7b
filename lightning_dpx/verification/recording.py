"""Run a few steps and note what was in them. The weights are held still, so that rounding cannot build up."""

import contextlib
import importlib
import io
import logging
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.strategies.dry_run import BARE_TRAINER
from lightning_dpx.strategies.factory import make_strategy, namespace_of
from lightning_dpx.strategies.seams import host
from lightning_dpx.supervision.trial import on_processes
from lightning_dpx.sync.batch_norm import batch_norm_layers

_ENTRIES = 4096  # Of each gradient, evenly spread.


@dataclass
class Step:
    """What went into one optimizer step."""

    sizes: list[int] = field(default_factory=list)
    indices: list[Any] = field(default_factory=list)
    energy: float = 0.0  # The sum of squares of the inputs, after collation.
    losses: list[float] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)
    parts: list[dict[str, Tensor]] = field(default_factory=list)  # The gradient of each piece on its own.


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    single_precision: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Trial:
    model: Any
    data: Any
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


def _sample(gradient: Tensor) -> Tensor:
    flat = gradient.detach().to_dense().flatten()
    return flat[:: max(1, len(flat) // _ENTRIES) | 1].double().clone()


class _Recorder:
    def __init__(self, trial: Trial) -> None:
        self._trial, self.recording, self._step = trial, Recording(), Step()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(self._on_gradient, name))
        for layer in batch_norm_layers(module).values() if self._trial.freeze_batch_norm else ():
            layer.eval()
        self.recording.notes = trainer.strategy.run.notes.by_topic

    def _on_gradient(self, name: str, gradient: Tensor) -> None:
        if self._step.parts:
            part = self._step.parts[-1]
            part[name] = part.get(name, 0) + _sample(gradient)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        batch, step = trainer.strategy.run.batch, self._step
        step.sizes.append(batch.load.size)
        step.indices.append(None if batch.load.indices is None else repr(list(batch.load.indices)))
        tensors: list[Tensor] = []
        apply_to_collection([piece.batch for piece in batch.real_pieces()], Tensor, tensors.append, allow_frozen=True)
        step.energy += sum(tensor.double().square().sum().item() for tensor in tensors if tensor.is_floating_point())

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self._step.parts.append({})
        self.recording.single_precision |= loss.dtype != torch.float64

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self._step.losses.append(trainer.strategy.run.last_loss)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                self._step.gradients[name], self._step.norms[name] = (
                    _sample(parameter.grad),
                    parameter.grad.norm().item(),
                )
                parameter.grad = None
        self.recording.steps.append(self._step)
        self._step = Step()


def _record_rank(trial: Trial) -> Recording:
    namespace, recorder = namespace_of(trial.model), _Recorder(trial)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    hooks = {name: getattr(recorder, name) for name in vars(_Recorder) if name.startswith("on_")}
    environment = host.find(namespace, "plugins.environments.LightningEnvironment")()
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
                    host.find(namespace, "callbacks.LambdaCallback")(**hooks, on_train_batch_end=partial(_stop, trial))
                ],
                "max_epochs": trial.settings.get("max_epochs") or trial.steps,
            }
        )
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.fit(trial.model, trial.data)
    except Exception as error:
        recorder.recording.error = f"{type(error).__name__}: {error}"
    return recorder.recording


def _stop(trial: Trial, trainer: Any, *_: Any) -> None:
    trainer.should_stop |= trainer.global_step >= trial.steps
