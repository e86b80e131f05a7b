"""Learning-rate scaling and its warm-up."""

import math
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


class ScaledRates:
    """Multiplies an optimizer's rates by a factor between ``apply`` and ``undo``.

    Only the update runs in between. Steps, hooks, schedulers and checkpoints see the user's own rates, so a rate that
    they derive from the present one is never scaled twice.
    """

    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self._optimizer = optimizer
        self._factor = factor
        self._scaled: list[_Scaled] = []

    def apply(self) -> None:
        self.undo()
        for group in self._optimizer.param_groups if self._factor != 1 else ():
            if (own := group["lr"]) is None:
                raise ConfigurationError(
                    "lr_scaling needs a learning rate, and the optimizer's is None. Leave lr_scaling out."
                )
            group["lr"] = own * self._factor
            self._scaled.append((group, own, group["lr"]))

    def undo(self) -> None:
        while self._scaled:
            group, own, scaled = self._scaled.pop()
            group["lr"] = own if group["lr"] is scaled else group["lr"] / self._factor  # The optimizer has set it.

    def __enter__(self) -> None:
        self.apply()

    def __exit__(self, *_: object) -> None:
        self.undo()
