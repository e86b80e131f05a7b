"""BatchNorm in training, over the rows of a process that drives several devices."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.exact.batch_norm_plain import Moments, Running, normalised
from lightning_dpx.exact.batch_statistics import dense
from lightning_dpx.view.parts import Parts


def batch_norm_of_parts(x: Parts, running: Running, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    filled = [part for part in x.parts if part.numel()]
    if x.is_cuda:
        results = _OnCuda.apply(running, eps, weight, bias, *filled)
    else:
        results = _from_plain_operations(running, eps, weight, bias, filled)
    remaining = iter(results)
    # An empty part needs a gradient wherever the others do.
    joined = [next(remaining) if part.numel() else part + results[0][:0].sum().to(part.device) for part in x.parts]
    return Parts(joined, x.devices)


def _beside(part: Tensor, *tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.to(part.device) for each in tensors]


def _from_plain_operations(
    running: Running, eps: float, weight: Tensor | None, bias: Tensor | None, parts: Sequence[Tensor]
) -> list[Tensor]:
    # The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry.
    wide = [part.to(torch.promote_types(part.dtype, torch.float32)) for part in parts]
    counts = [part.numel() // part.shape[1] for part in parts]
    total = sum(counts)
    means, squares = zip(*(_beside(parts[0], *Moments.apply(part)) for part in wide))
    mean: Any = sum(own * (count / total) for own, count in zip(means, counts))
    # Each part's squares are about its own mean: moving them to the global one adds count x (distance)^2.
    all_squares: Any = sum(squares) + sum(count * (own - mean).square() for own, count in zip(means, counts))
    if running.mean is not None and running.variance is not None:
        running.mean.lerp_(mean.detach().to(running.mean), running.momentum)
        running.variance.lerp_((all_squares.detach() / (total - 1)).to(running.variance), running.momentum)
    variance = all_squares / total + eps
    return [normalised(part, *_beside(part, mean, variance, weight, bias)).to(parts[0].dtype) for part in wide]


class _OnCuda(torch.autograd.Function):
    """The kernels of torch's SyncBatchNorm, which take 16-bit input as it is."""

    @staticmethod
    def forward(
        ctx: Any, running: Running, eps: float, weight: Tensor | None, bias: Tensor | None, *parts: Tensor
    ) -> tuple[Tensor, ...]:
        home = parts[0] if running.mean is None else running.mean
        inputs = list(map(dense, parts))
        means, invstds = map(torch.stack, zip(*(_beside(home, *torch.batch_norm_stats(x, eps)) for x in inputs)))
        counts = torch.cat([means.new_full((1,), x.numel() // x.shape[1]) for x in inputs])
        like = means if running.mean is None else running.mean  # It decides the kernel's types.
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            like, means, invstds, *running, eps, counts.to(like.dtype)
        )
        ctx.save_for_backward(mean, invstd, counts.to(torch.int32), weight, bias, *parts)
        ctx.eps = eps
        calls: list[list[Any]] = [[x, *_beside(x, weight, bias, mean, invstd), eps] for x in inputs]
        return tuple(torch.batch_norm_elemt(*arguments) for arguments in calls)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        mean, invstd, counts, weight, bias, *parts = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():  # For a gradient penalty. The kernels have no gradients of their own.
            aliases: list[Any] = [None if each is None else each.view_as(each) for each in (weight, bias, *parts)]
            again = _from_plain_operations(Running(), ctx.eps, aliases[0], aliases[1], aliases[2:])
            found = iter(torch.autograd.grad(again, list(compress(aliases, wanted)), gradients, create_graph=True))
            return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)

        pairs = [(dense(gradient), dense(x)) for gradient, x in zip(gradients, parts)]
        flags = True, *wanted[:2]
        by_part = [
            _beside(mean, *torch.batch_norm_backward_reduce(gradient, x, *_beside(x, mean, invstd, weight), *flags))
            for gradient, x in pairs
        ]
        summed, centred, by_weight, by_bias = (
            torch.stack(column).sum(0) if is_wanted else None
            for column, is_wanted in zip(zip(*by_part), (True, *flags))
        )
        scale = None if weight is None else weight.to(mean.dtype)
        shared = mean, invstd, scale, summed, centred, counts
        by_x = [torch.batch_norm_backward_elemt(gradient, x, *_beside(x, *shared)) for gradient, x in pairs]
        return None, None, by_weight, by_bias, *by_x
