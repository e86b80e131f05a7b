"""Learning-rate scaling and its warm-up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.options import Options

_Scaled = tuple[dict[str, Any], float | Tensor, float | Tensor]  # A group, its own rate, and its scaled one.


def full_factor(options: Options, global_batch: int | None, accumulate: int) -> float:
    if options.lr_scaling == "none":
        return 1.0
    if global_batch is None:
        raise ConfigurationError(
            f'lr_scaling="{options.lr_scaling}" needs the size of the global batch, and the training loader has no '
            "batch_size. Give its batch sampler a batch_size attribute, or leave lr_scaling out and set the rate."
        )
    assert options.base_batch_size
    ratio = global_batch * accumulate / options.base_batch_size
    return ratio if options.lr_scaling == "linear" else math.sqrt(ratio)


def factor_at(step: int, factor: float, warmup_steps: int) -> float:
    return 1 + (factor - 1) * step / warmup_steps if step < warmup_steps else factor


class ScaledRates:
    """Scales an optimizer's rates only while it steps.

    Schedulers and checkpoints see the user's own rates, so any scheduler works and a resume never scales twice.
    """

    def __init__(self) -> None:
        self._active: list[_Scaled] = []
        self._factor = 1.0

    @contextmanager
    def applied(self, optimizers: list[Optimizer], factors: list[float]) -> Iterator[None]:
        outer = self._active
        groups = [(group, factor) for each, factor in zip(optimizers, factors) for group in each.param_groups]
        self._active = [_scale(group, factor) for group, factor in groups]
        self._factor = factors[0]
        try:
            yield
        finally:
            for group, own, scaled in self._active:
                if group["lr"] is scaled:
                    group["lr"] = own
            self._active = outer

    def reapply(self) -> None:
        """Scale rates that the user's code has set since ``applied`` began."""
        self._active = [
            entry if entry[0]["lr"] is entry[2] else _scale(entry[0], self._factor) for entry in self._active
        ]


def _scale(group: dict[str, Any], factor: float) -> _Scaled:
    own = group["lr"]
    if own is None:
        raise ConfigurationError("lr_scaling needs a learning rate, and the optimizer's is None. Leave lr_scaling out.")
    group["lr"] = own * factor
    return group, own, group["lr"]
