"""BatchNorm in training, over the rows of a process that drives several devices."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.exact.batch_norm_plain import Moments, normalised
from lightning_dpx.view.parts import Parts


def batch_norm_of_parts(
    x: Parts,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    # The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry.
    wide: Any = x.to(torch.promote_types(x.dtype, torch.float32))
    filled = [part for part in wide.parts if part.numel()]
    counts = [part.numel() // x.shape[1] for part in filled]
    total = sum(counts)
    means, squares = zip(*([each.to(x.device) for each in Moments.apply(part)] for part in filled))
    mean: Any = sum(own * (count / total) for own, count in zip(means, counts))
    # Each part's squares are about its own mean: moving them to the global one adds count x (distance)^2.
    all_squares: Any = sum(squares) + sum(count * (own - mean).square() for own, count in zip(means, counts))
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_((all_squares.detach() / (total - 1)).to(running_var.dtype), momentum)
    return normalised(wide, mean, all_squares / total + eps, weight, bias).to(x.dtype)
