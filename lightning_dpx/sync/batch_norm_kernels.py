"""The five kernels behind torch's SyncBatchNorm, which exist only for CUDA, for other devices.

They have the names and the arguments of torch's. Their input is dense, and at least 32 bits wide.
"""

import torch
from torch import Tensor


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def pooled(means: Tensor, variances: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance over all slices, from a row of them for each slice."""
    shares = (counts / counts.sum().clamp(min=1))[:, None]
    mean = (means * shares).sum(0)
    # Each slice's variance is about its own mean: moving it to the global one adds the distance squared.
    return mean, ((variances + (means - mean).square()) * shares).sum(0)


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance. ``torch.var_mean`` adds one value at a time, and is slower."""
    all_but_channels = [0, *range(2, x.ndim)]
    mean = x.mean(all_but_channels)
    return mean, (x - by_channel(mean, x)).square_().mean(all_but_channels)


def batch_norm_gather_stats_with_counts(
    like: Tensor,
    means: Tensor,
    variances: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The global mean and inverse standard deviation. It also updates the running statistics."""
    mean, variance = pooled(means, variances, counts)
    if running_mean is not None and running_var is not None:
        total = counts.sum()
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * (total / (total - 1)), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    """(x - mean) invstd weight + bias in one pass, by the evaluation kernel, which also divides by sqrt(0.5 + 0.5)."""
    scale = invstd if weight is None else invstd * weight
    shift = None if bias is None else bias.to(x.dtype)
    return torch.native_batch_norm(x, scale, shift, mean, torch.full_like(mean, 0.5), False, 0.0, 0.5)[0]


def batch_norm_backward_reduce(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each channel's sums of the gradient and of gradient (x - mean), and the gradients of weight and bias."""
    _, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward.default(
        gradient, x, invstd, None, None, mean, invstd, True, 0.0, [False, True, True]
    )
    return by_bias, by_weight / invstd, by_weight, by_bias


def batch_norm_backward_elemt(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    summed: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    """The gradient of x. With y = (x - mean) invstd, it is invstd weight (gradient - y E[gradient y] - E[gradient])."""
    scale = invstd if weight is None else invstd * weight
    factor = scale / -counts.sum()
    through_statistics = batch_norm_elemt(x, centred * invstd * factor, summed * factor, mean, invstd, 0.0)
    return through_statistics.addcmul_(gradient, by_channel(scale, x))
