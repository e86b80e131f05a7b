"""``F.batch_norm`` in training, with the statistics of the global batch and with uneven slices."""

from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.gather import gather_stacked, note_exchange


class Running(NamedTuple):
    """A layer's running statistics, if it has any."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float = 0.0


def global_batch_norm(
    rank: Rank,
    tag: str,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    running = Running(running_mean, running_var, momentum)
    if not x.is_cuda:
        return _from_plain_operations(rank, tag, x, weight, bias, running, eps)
    if rank.forward.size == 1 and x.numel() == x.shape[1]:
        raise _single_value_error(tag)
    result, anchor = _OnCuda.apply(x, weight, bias, rank, tag, running, eps)
    note_exchange(rank, anchor)
    return result


def _single_value_error(tag: str) -> ValueError:
    return ValueError(f"Expected more than 1 value per channel when training, and {tag} got a global batch of 1.")


def _values_per_channel(rank: Rank, x: Tensor) -> int:
    return 0 if rank.forward.standing_in else x.numel() // x.shape[1]


def _dense(x: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=each) for each in formats) else x.contiguous()


class _OnCuda(torch.autograd.Function):
    """The kernels of torch's SyncBatchNorm, which take 16-bit input as it is. Unlike that layer, it never waits.

    The second result is a few numbers, from which a rank without a loss can start this backward.
    """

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
        channels = x.shape[1]
        dense = _dense(x)
        if count := _values_per_channel(rank, x):
            mean, invstd = torch.batch_norm_stats(dense, eps)
        else:
            mean = invstd = x.new_ones(channels, dtype=torch.promote_types(x.dtype, torch.float32))
        stacked = rank.group.all_gather(tag, torch.cat([mean, invstd, mean.new_full((1,), count)]))
        stacked = stacked[
            stacked[:, -1].argsort(descending=True, stable=True)
        ]  # The kernel divides by the first count.
        means, invstds, counts = stacked.split([channels, channels, 1], dim=1)
        counts = counts.flatten()

        like = means if running.mean is None else running.mean  # It decides the kernel's types.
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            like, means, invstds, *running, eps, counts.to(like.dtype)
        )
        ctx.save_for_backward(x, weight, bias, mean, invstd, counts.to(torch.int32))
        ctx.arguments = rank, tag, eps, count
        ctx.set_materialize_grads(False)
        result = torch.batch_norm_elemt(dense, weight, bias, mean, invstd, eps) if x.numel() else torch.empty_like(x)
        return result, mean.new_zeros(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
        *inputs, mean, invstd, counts = ctx.saved_tensors
        x, weight, bias = inputs
        rank, tag, eps, count = ctx.arguments
        wanted = ctx.needs_input_grad[:3]
        gradient = torch.zeros_like(x) if gradient is None else _dense(gradient)
        if torch.is_grad_enabled():  # For a gradient penalty. The kernels have no gradients of their own.
            again = _from_plain_operations(rank, tag, x, weight, bias, Running(), eps)
            found = iter(torch.autograd.grad(again, list(compress(inputs, wanted)), gradient, create_graph=True))
            return *(next(found) if is_wanted else None for is_wanted in wanted), None, None, None, None

        if not count:  # This rank has no part in the statistics, and only meets the others.
            if wanted[0]:
                rank.group.start_all_reduce(f"{tag}, backward", mean.new_zeros(2 * len(mean)))()
            zeros = (torch.zeros_like(each) if is_wanted else None for each, is_wanted in zip(inputs, wanted))
            return *zeros, None, None, None, None

        x = _dense(x)
        by_x = None
        *sums, by_weight, by_bias = torch.batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *wanted)
        if wanted[0]:
            summed, centred = rank.group.start_all_reduce(f"{tag}, backward", torch.cat(sums))().chunk(2)
            scale = None if weight is None else weight.to(mean.dtype)
            by_x = torch.batch_norm_backward_elemt(gradient, x, mean, invstd, scale, summed, centred, counts)
        return by_x, by_weight if wanted[1] else None, by_bias if wanted[2] else None, None, None, None, None


class _Moments(torch.autograd.Function):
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


def _from_plain_operations(
    rank: Rank, tag: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float
) -> Tensor:
    running_mean, running_var, momentum = running
    channels = x.shape[1]
    dtype = x.dtype
    # The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry.
    x = x.to(torch.promote_types(dtype, torch.float32))
    count = _values_per_channel(rank, x)
    if count:
        mean, squares = _Moments.apply(x)
    else:  # Zeros that are part of the graph, so that this rank joins the backward's exchange.
        mean = squares = x[:0].sum([0, *range(2, x.ndim)])
    stacked = gather_stacked(rank, tag, torch.cat([mean, squares, mean.new_full((1,), count)]))
    if rank.forward.standing_in:  # Not even autograd.grad may send the others a gradient for its row.
        stacked = stacked.detach() + 0 * stacked
    means, all_squares, counts = stacked.split([channels, channels, 1], dim=1)
    counts = counts.detach()
    total = counts.sum()
    if count <= 1 and not x.is_cuda and total == 1:
        raise _single_value_error(tag)
    # Each slice's squares are about its own mean: moving them to the global one adds count x (distance)^2.
    global_mean = (means * counts).sum(0) / total.clamp(min=1)
    global_squares = (all_squares + counts * (means - global_mean).square()).sum(0)
    with torch.no_grad():
        if running_mean is not None and running_var is not None:
            rate = momentum * (total > 1).to(running_mean.dtype)
            running_mean.lerp_(global_mean.to(running_mean.dtype), rate)
            running_var.lerp_((global_squares / (total - 1).clamp(min=1)).to(running_var.dtype), rate)
    scale = torch.rsqrt(global_squares / total.clamp(min=1) + eps)
    scale = scale if weight is None else scale * weight
    # torch's evaluation kernel computes (x - centre) / sqrt(0.5 + 0.5) * scale + shift in one pass. It has no gradient
    # for the centre, so that reaches the mean through the shift.
    centre = global_mean.detach()
    shift = (centre - global_mean) * scale
    shift = shift if bias is None else shift + bias
    return F.batch_norm(x, centre, torch.full_like(centre, 0.5), scale, shift, False, 0.0, 0.5).to(dtype)
