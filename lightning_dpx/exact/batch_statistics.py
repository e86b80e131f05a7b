"""``F.batch_norm`` in training, with the statistics of the global batch and with uneven slices."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.batch_norm_cpu import OnCpu
from lightning_dpx.exact.batch_norm_plain import (
    Running,
    differentiable_gradients,
    from_plain_operations,
    single_value_error,
    values_per_channel,
)
from lightning_dpx.exact.gather import note_exchange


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
    if not (x.is_cpu or x.is_cuda):
        return from_plain_operations(rank, tag, x, weight, bias, running, eps)
    if x.is_cuda and rank.forward.size == 1 and x.numel() == x.shape[1]:
        raise single_value_error(tag)
    kernels = OnCpu if x.is_cpu else _OnCuda
    result, anchor = kernels.apply(x, weight, bias, rank, tag, running, eps)
    note_exchange(rank, anchor)
    return result


def dense(x: Tensor) -> Tensor:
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
        packed = dense(x)
        if count := values_per_channel(rank, x):
            mean, invstd = torch.batch_norm_stats(packed, eps)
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
        result = torch.batch_norm_elemt(packed, weight, bias, mean, invstd, eps) if x.numel() else torch.empty_like(x)
        return result, mean.new_zeros(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
        *inputs, mean, invstd, counts = ctx.saved_tensors
        x, weight, _ = inputs
        rank, tag, eps, count = ctx.arguments
        wanted = ctx.needs_input_grad[:3]
        gradient = torch.zeros_like(x) if gradient is None else dense(gradient)
        if torch.is_grad_enabled():
            return *differentiable_gradients(rank, tag, inputs, wanted, gradient, eps), None, None, None, None

        if not count:  # This rank has no part in the statistics, and only meets the others.
            if wanted[0]:
                rank.group.start_all_reduce(f"{tag}, backward", mean.new_zeros(2 * len(mean)))()
            zeros = (torch.zeros_like(each) if is_wanted else None for each, is_wanted in zip(inputs, wanted))
            return *zeros, None, None, None, None

        x = dense(x)
        by_x = None
        *sums, by_weight, by_bias = torch.batch_norm_backward_reduce(gradient, x, mean, invstd, weight, *wanted)
        if wanted[0]:
            summed, centred = rank.group.start_all_reduce(f"{tag}, backward", torch.cat(sums))().chunk(2)
            scale = None if weight is None else weight.to(mean.dtype)
            by_x = torch.batch_norm_backward_elemt(gradient, x, mean, invstd, scale, summed, centred, counts)
        return by_x, by_weight if wanted[1] else None, by_bias if wanted[2] else None, None, None, None, None
