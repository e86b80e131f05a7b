"""Let runs train freely, and measure after each step how far their weights are from the one-device run's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.diagnostics.trial import STOCK, Trial
from lightning_dpx.errors import ConfigurationError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_ENTRIES = 4096  # Of each parameter, evenly spread.


@dataclass(frozen=True)
class Curve:
    """Distances by step, relative to the size of the one-device weights."""

    distances: dict[int, float]
    error: str | None = None  # That ended the run early.


@dataclass(frozen=True, kw_only=True)
class Drift:
    model: str
    strategy: str
    devices: int
    precision: str
    view: str | None
    dpx: Curve
    stock: Curve
    training: Curve  # How far the one-device run has moved from its start, which gives the others a scale.


@dataclass
class _Trace:
    steps: int
    weights: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # By step.
    view: str | None = None
    error: str | None = None

    def on_train_start(self, trainer: Trainer, module: nn.Module) -> None:
        self._note(0, module)
        if not any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            trainer.limit_val_batches = 0  # No scheduler waits for its values.

    def on_train_batch_end(self, trainer: Trainer, module: nn.Module, *_: object) -> None:
        if trainer.global_step not in self.weights:
            self._note(trainer.global_step, module)
        trainer.should_stop |= trainer.global_step >= self.steps

    def on_train_end(self, trainer: Trainer, module: nn.Module) -> None:
        self.view = getattr(getattr(trainer.strategy, "plan", None), "view", None)

    def _note(self, step: int, module: nn.Module) -> None:
        self.weights[step] = {name: _sample(each) for name, each in module.named_parameters() if not is_lazy(each)}


def _sample(parameter: Tensor) -> Tensor:
    """Scaled so that its norm estimates the whole tensor's."""
    dense = parameter.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).flatten()
    picked = flat[:: (len(flat) // _ENTRIES) | 1]
    return picked.double() * math.sqrt(len(flat) / max(1, len(picked)))


def _trace_rank(trial: Trial) -> _Trace:
    trace = _Trace(trial.steps)
    trace.error = trial.fit(trace)
    return trace


def _trace(trial: Trial) -> _Trace:
    return trial.on_ranks(_trace_rank)[0]


def _distance(reference: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    names = reference.keys() & other.keys()
    gap = math.hypot(*(float((reference[name] - other[name]).norm()) for name in names))
    return gap / (math.hypot(*(float(reference[name].norm()) for name in names)) or 1)


def _curve(one: _Trace, many: _Trace) -> Curve:
    steps = sorted((one.weights.keys() & many.weights.keys()) - {0})
    return Curve({step: _distance(one.weights[step], many.weights[step]) for step in steps}, one.error or many.error)


def measure_drift(trial: Trial, steps: int) -> Drift:
    """Each strategy is measured against its own run on one device, since they shuffle and draw differently."""
    progress = Progress("plot", trial.progress.is_shown)
    trial = replace(trial, steps=steps, progress=progress, purpose="")
    one = _trace(replace(trial, devices=1))
    if len(one.weights) < 2:
        raise ConfigurationError(f"The model does not train on one CPU device: {one.error or 'it takes no step'}")
    many = _trace(trial)
    stock = replace(trial, strategy=STOCK)
    moved = {step: _distance(weights, one.weights[0]) for step, weights in one.weights.items() if step}
    return Drift(
        model=type(trial.model).__name__,
        strategy=trial.strategy,
        devices=trial.devices,
        precision="float64" if trial.precision == "64-true" else "float32",
        view=many.view,
        dpx=_curve(one, many),
        stock=_curve(_trace(replace(stock, devices=1)), _trace(stock)),
        training=Curve(moved),
    )
