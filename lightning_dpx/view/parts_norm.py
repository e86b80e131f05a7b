"""BatchNorm in training, over the rows of a process that drives several devices."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view.parts import Parts


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, by torch's own kernel, keeping nothing for the backward but ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, by_mean: Tensor, by_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        shape = [1, -1] + [1] * (x.ndim - 2)
        count = x.numel() // len(mean)
        slope = 2 * by_variance / count
        return torch.addcmul((by_mean / count - slope * mean).view(shape), x, slope.view(shape))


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
    total = sum(part.numel() for part in x.parts) // x.shape[1]
    filled = [part for part in wide.parts if part.numel()]
    shares = [part.numel() / x.shape[1] / total for part in filled]
    moments = [[each.to(x.device) for each in _Moments.apply(part)] for part in filled]
    mean: Any = sum(share * own_mean for share, (own_mean, _) in zip(shares, moments))
    variance: Any = sum(share * (own + (own_mean - mean).square()) for share, (own_mean, own) in zip(shares, moments))
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_(variance.detach().to(running_var.dtype) * (total / (total - 1)), momentum)

    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    # The evaluation kernel computes (x - centre) / sqrt(0.5 + 0.5) * scale + shift in one pass. It has no gradient for
    # the centre, so that reaches the mean through the shift.
    centre = mean.detach()
    shift = (centre - mean) * scale
    if bias is not None:
        shift = shift + bias
    return F.batch_norm(wide, centre, torch.full_like(centre, 0.5), scale, shift, False, 0.0, 0.5).to(x.dtype)
