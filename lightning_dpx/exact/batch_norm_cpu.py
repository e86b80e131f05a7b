"""Global BatchNorm from the kernels of torch's own CPU layer, with one exchange in each direction."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.batch_norm_plain import (
    Running,
    differentiable_gradients,
    single_value_error,
    values_per_channel,
)


class OnCpu(torch.autograd.Function):
    """The second result is one number, from which a rank without a loss can start this backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        rank: Rank,
        tag: str,
        running: Running,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        wide = _for_kernels(x, like=x)
        count = values_per_channel(rank, x)
        mean, variance, total = _global_moments(rank, tag, wide, count)
        if total == 1:
            raise single_value_error(tag)
        if total and running.mean is not None and running.variance is not None:
            unbiased = variance * (total / (total - 1))
            running.mean.lerp_(mean.to(running.mean.dtype), running.momentum)
            running.variance.lerp_(unbiased.to(running.variance.dtype), running.momentum)

        invstd = torch.rsqrt(variance + eps)
        scale = invstd if weight is None else invstd * weight.to(invstd.dtype)
        shift = None if bias is None else bias.to(invstd.dtype)
        result = _affine(wide, mean, scale, shift).to(x.dtype)

        ctx.save_for_backward(x, weight, bias, mean, invstd, scale)
        ctx.arguments = rank, tag, eps, count, total
        ctx.set_materialize_grads(False)
        anchor = mean.new_zeros(1)
        if not ctx.needs_input_grad[0]:  # The backward exchanges nothing.
            ctx.mark_non_differentiable(anchor)
        return result, anchor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
        *inputs, mean, invstd, scale = ctx.saved_tensors
        x = inputs[0]
        rank, tag, eps, count, total = ctx.arguments
        wanted = for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        has_loss = gradient is not None
        gradient = torch.zeros_like(x) if gradient is None else gradient
        if torch.is_grad_enabled():
            return *differentiable_gradients(rank, tag, inputs, wanted, gradient, eps), None, None, None, None

        if not count:  # This rank has no part in the statistics, and only meets the others.
            by_x = torch.zeros_like(x)
            by_weight = torch.zeros_like(mean)
            by_bias = torch.zeros_like(mean)
        else:
            gradient = _for_kernels(gradient, like=x)
            x = _for_kernels(x, like=x)
            _, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward.default(
                gradient, x, scale, None, None, mean, invstd, True, eps, [False, True, True]
            )

        if for_x:
            sums = rank.group.start_all_reduce(f"{tag}, backward", torch.stack([by_weight, by_bias]))()
        if for_x and count:
            # With y = (x - mean) invstd, it is scale (gradient - y E[gradient y] - E[gradient]).
            along_y, shift = sums * (scale / -total)
            by_x = _affine(x, mean, along_y * invstd, shift).addcmul_(gradient, _by_channel(scale, x))
        return (
            by_x if for_x else None,
            by_weight if for_weight and has_loss else None,
            by_bias if for_bias and has_loss else None,
            *(None, None, None, None),
        )


def _for_kernels(tensor: Tensor, *, like: Tensor) -> Tensor:
    """The kernels are fast only on dense tensors of one layout.

    The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry.
    """
    layout = torch.contiguous_format
    if not like.is_contiguous():
        channels_last = (torch.channels_last, torch.channels_last_3d)
        layout = next((each for each in channels_last if like.is_contiguous(memory_format=each)), layout)
    return tensor.contiguous(memory_format=layout).to(torch.promote_types(like.dtype, torch.float32))


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """torch's own kernel for these adds one value at a time, and takes three times as long."""
    all_but_channels = [0, *range(2, x.ndim)]
    mean = x.mean(all_but_channels)
    distances = x - _by_channel(mean, x)
    return mean, distances.mul_(distances).mean(all_but_channels)


def _global_moments(rank: Rank, tag: str, x: Tensor, count: int) -> tuple[Tensor, Tensor, float]:
    """Each channel's mean and biased variance over all ranks, and its number of values."""
    channels = x.shape[1]
    moments = _moments(x) if count else x.new_zeros(2, channels).unbind()
    own = torch.cat([*moments, x.new_full((1,), count)])
    means, variances, counts = rank.group.all_gather(tag, own).split([channels, channels, 1], dim=1)
    total = counts.sum().item()
    shares = counts / max(total, 1)
    mean = (means * shares).sum(0)
    # Each slice's variance is about its own mean: moving it to the global one adds the distance squared.
    distances = means - mean
    variance = (variances.addcmul(distances, distances) * shares).sum(0)
    return mean, variance, total


def _affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """(x - centre) scale + shift in one pass, by the evaluation kernel, which also divides by sqrt(0.5 + 0.5)."""
    if not x.numel():
        return torch.empty_like(x)
    return torch.native_batch_norm(x, scale, shift, centre, torch.full_like(centre, 0.5), False, 0.0, 0.5)[0]
