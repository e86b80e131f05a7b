"""Let runs train freely, and measure after each step how far their weights are from the one-device run's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import BatchSampler, IterableDataset

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.diagnostics.observations import real_entries
from lightning_dpx.diagnostics.progress import Progress
from lightning_dpx.diagnostics.short_fit import STOCK_DDP, ShortFit
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.patching import Patches

_ENTRIES = 4096  # Of each parameter, evenly spread.
_VIEWS = {"global": ", global view", "slice": ", on slices", None: ""}
DIVIDED = "stock DDP, batch divided by hand"
TRAINING = "for scale, moved by training"  # The one-device run against its own start.


class Curve(NamedTuple):
    """Distances by step, relative to the size of the one-device weights."""

    distances: dict[int, float]
    error: str | None = None  # That ended the run early.


@dataclass
class _Trace:
    """The hooks that note the weights after each step."""

    steps: int
    weights: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # By step.
    batch_sizes: list[int | None] = field(default_factory=list)  # Of the training loaders. None: not a plain size.
    sizes_to_set: list[int] = field(default_factory=list)
    view: str | None = None
    error: str | None = None

    def setup(self, trainer: Trainer, module: nn.Module, stage: str) -> None:
        def resize(process: Callable[[object], object], loader: Any) -> object:
            if not trainer.validating:
                sampler = getattr(loader, "batch_sampler", None)
                if self.sizes_to_set:
                    loader.batch_sampler.batch_size = self.sizes_to_set[len(self.batch_sizes) % len(self.sizes_to_set)]
                is_plain = type(sampler) is BatchSampler and not isinstance(loader.dataset, IterableDataset)
                self.batch_sizes.append(loader.batch_sampler.batch_size if is_plain else None)
            return process(loader)

        Patches().wrap(trainer.strategy, "process_dataloader", resize)

    def on_train_start(self, trainer: Trainer, module: nn.Module) -> None:
        self.on_train_batch_end(trainer, module)
        if not any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
            trainer.limit_val_batches = 0  # No scheduler waits for its values.

    def on_train_batch_end(self, trainer: Trainer, module: nn.Module, *_: object) -> None:
        if (step := trainer.global_step) not in self.weights:
            self.weights[step] = {name: _sample(each) for name, each in module.named_parameters() if not is_lazy(each)}
        trainer.should_stop |= step >= self.steps

    def on_train_end(self, trainer: Trainer, module: nn.Module) -> None:
        self.view = getattr(getattr(trainer.strategy, "plan", None), "view", None)


def _sample(parameter: Tensor) -> Tensor:
    """Some of a tensor's entries, scaled so that their norm estimates the tensor's."""
    flat = real_entries(parameter)
    picked = flat[:: (len(flat) // _ENTRIES) | 1]
    return picked.double() * math.sqrt(len(flat) / max(1, len(picked)))


def _trace(fit: ShortFit, *sizes_to_set: int) -> _Trace:
    trace = _Trace(fit.steps, sizes_to_set=list(sizes_to_set))
    return fit.run(watcher=trace, outcome=trace)[0]


def _distance(reference: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    names = reference.keys() & other.keys()
    gap = math.hypot(*(float((reference[name] - other[name]).norm()) for name in names))
    return gap / (math.hypot(*(float(reference[name].norm()) for name in names)) or 1)


def _curve(one: _Trace, many: _Trace) -> Curve:
    steps = sorted((one.weights.keys() & many.weights.keys()) - {0})
    return Curve({step: _distance(one.weights[step], many.weights[step]) for step in steps}, one.error or many.error)


def measure_drift(fit: ShortFit, steps: int) -> dict[str, Curve]:
    """Train under dpx and under stock DDP, each on one device and on several, and return the curves by name.

    Stock DDP on one device has a DistributedSampler too. So with the batch divided by hand, its ranks together get the
    very samples of that run, and only what the step does with them differs.
    """
    fit = replace(fit, steps=steps, progress=Progress("plot", fit.progress.is_shown))
    one = _trace(replace(fit, devices=1))
    if len(one.weights) < 2:
        raise ConfigurationError(f"The model does not train on one CPU device: {one.error or 'it takes no step'}")
    many = _trace(fit)
    stock = replace(fit, strategy=STOCK_DDP)
    stock_one = _trace(replace(stock, devices=1))
    curves = {STOCK_DDP: _curve(stock_one, _trace(stock))}
    divided = [size // fit.devices for size in stock_one.batch_sizes if size and size % fit.devices == 0]
    if divided and len(divided) == len(stock_one.batch_sizes):
        curves[DIVIDED] = _curve(stock_one, _trace(replace(stock, purpose="with the batch divided"), *divided))
    curves[fit.strategy + _VIEWS[many.view]] = _curve(one, many)
    curves[TRAINING] = Curve({step: _distance(each, one.weights[0]) for step, each in one.weights.items() if step})
    return curves
