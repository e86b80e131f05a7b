"""Global BatchNorm from plain operations, which run on any device and differentiate to any order."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.gather import gather_stacked


class Running(NamedTuple):
    """A layer's running statistics, if it has any."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float = 0.0


def single_value_error(tag: str) -> ValueError:
    return ValueError(f"Expected more than 1 value per channel when training, and {tag} got a global batch of 1.")


def values_per_channel(rank: Rank, x: Tensor) -> int:
    return 0 if rank.forward.standing_in else x.numel() // x.shape[1]


class Moments(torch.autograd.Function):
    """Each channel's mean, and its sum of squares about that mean, keeping nothing for the backward but ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        ctx.save_for_backward(x, mean)
        return mean, variance * (x.numel() // len(mean))

    @staticmethod
    def backward(ctx: Any, by_mean: Tensor, by_squares: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        shape = [1, -1] + [1] * (x.ndim - 2)
        # by_mean / count + 2 by_squares (x - mean)
        offset = by_mean / (x.numel() // len(mean)) - 2 * by_squares * mean
        return (x * (2 * by_squares).view(shape)).add_(offset.view(shape))


def from_plain_operations(
    rank: Rank, tag: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float
) -> Tensor:
    running_mean, running_var, momentum = running
    channels = x.shape[1]
    dtype = x.dtype
    # The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry.
    x = x.to(torch.promote_types(dtype, torch.float32))
    count = values_per_channel(rank, x)
    if count:
        mean, squares = Moments.apply(x)
    else:  # Zeros that are part of the graph, so that this rank joins the backward's exchange.
        mean = squares = x[:0].sum([0, *range(2, x.ndim)])
    stacked = gather_stacked(rank, tag, torch.cat([mean, squares, mean.new_full((1,), count)]))
    if rank.forward.standing_in:  # Not even autograd.grad may send the others a gradient for its row.
        stacked = stacked.detach() + 0 * stacked
    means, all_squares, counts = stacked.split([channels, channels, 1], dim=1)
    counts = counts.detach()
    total = counts.sum()
    if count <= 1 and not x.is_cuda and total == 1:
        raise single_value_error(tag)
    # Each slice's squares are about its own mean: moving them to the global one adds count x (distance)^2.
    global_mean = (means * counts).sum(0) / total.clamp(min=1)
    global_squares = (all_squares + counts * (means - global_mean).square()).sum(0)
    with torch.no_grad():
        if running_mean is not None and running_var is not None:
            rate = momentum * (total > 1).to(running_mean.dtype)
            running_mean.lerp_(global_mean.to(running_mean.dtype), rate)
            running_var.lerp_((global_squares / (total - 1).clamp(min=1)).to(running_var.dtype), rate)
    return normalised(x, global_mean, global_squares / total.clamp(min=1) + eps, weight, bias).to(dtype)


def normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Not by torch's evaluation kernel, whose backward on the CPU misplaces one channels-last row's gradients."""
    scale = variance.rsqrt() if weight is None else variance.rsqrt() * weight
    by_channel = [-1] + [1] * (x.ndim - 2)
    result = (x - mean.view(by_channel)) * scale.view(by_channel)
    return result if bias is None else result + bias.view(by_channel)


def differentiable_gradients(
    rank: Rank, tag: str, inputs: Sequence[Tensor | None], wanted: Sequence[bool], gradient: Tensor, eps: float
) -> list[Tensor | None]:
    """The gradients of the input, weight and bias, for a gradient penalty. The kernels' have none of their own."""
    # Through aliases, since the input of a layer that is used twice depends on its weight too.
    aliases: list[Any] = [None if each is None else each.view_as(each) for each in inputs]
    x, weight, bias = aliases
    again = from_plain_operations(rank, tag, x, weight, bias, Running(), eps)
    found = iter(torch.autograd.grad(again, list(compress(aliases, wanted)), gradient, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
