"""``F.batch_norm`` in training, with the statistics of the global batch and with uneven slices.

It takes one exchange in each direction and, unlike torch's SyncBatchNorm, never waits for a GPU. A rank's rows come in
parts: one under DDP, and one for each device under the global view of DP.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.sync import batch_norm_kernels
from lightning_dpx.sync.batch_norm_kernels import by_channel, pooled
from lightning_dpx.sync.gather import gather_stacked, note_exchange

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


class _Layer(NamedTuple):
    """The arguments of a call that have no gradient."""

    rank: Rank
    tag: str
    running: tuple[Tensor | None, Tensor | None]
    momentum: float
    eps: float

    def count(self, x: Tensor) -> int:
        """How many values of each channel a part adds to the statistics."""
        return 0 if self.rank.forward.standing_in else x.numel() // x.shape[1]


def global_batch_norm(
    rank: Rank,
    tag: str,
    parts: Sequence[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    """Normalize each of this rank's ``parts``, with the statistics of all ranks' parts."""
    layer = _Layer(rank, tag, (running_mean, running_var), momentum, eps)
    anchor, *results = _GlobalBatchNorm.apply(layer, weight, bias, *parts)
    note_exchange(rank, anchor)
    return results


class _GlobalBatchNorm(torch.autograd.Function):
    """Global BatchNorm in autograd. Its first result is a number from which a rank without a loss can backward."""

    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, weight: Tensor | None, bias: Tensor | None, *parts: Tensor
    ) -> tuple[Tensor, ...]:
        kernels = _kernels_for(parts[0])
        inputs = [_laid_out(x, like=x) for x in parts]
        mean, invstd, counts = _global_statistics(layer, inputs)
        results = [
            kernels.batch_norm_elemt(x, *_beside(x, weight, bias, mean, invstd), layer.eps) if x.numel() else x.clone()
            for x in inputs
        ]
        ctx.save_for_backward(mean, invstd, counts.to(torch.int32), weight, bias, *parts)
        ctx.layer = layer
        ctx.is_standing_in = layer.rank.forward.standing_in
        ctx.set_materialize_grads(False)
        anchor = mean.new_zeros(1)
        if not any(ctx.needs_input_grad[3:]):  # The backward exchanges nothing.
            ctx.mark_non_differentiable(anchor)
        return anchor, *(result.to(parts[0].dtype) for result in results)

    @staticmethod
    def backward(ctx: Any, _: object, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        mean, invstd, counts, weight, bias, *parts = ctx.saved_tensors
        layer = ctx.layer
        for_weight, for_bias, *for_parts = wanted = ctx.needs_input_grad[1:]
        gradients = [torch.zeros_like(x) if gradient is None else gradient for gradient, x in zip(given, parts)]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(layer, [weight, bias, *parts], wanted, gradients)

        kernels = _kernels_for(parts[0])
        pairs = {
            place: (_laid_out(gradient, like=x), _laid_out(x, like=x))
            for place, (gradient, x) in enumerate(zip(gradients, parts))
            if x.numel() and not ctx.is_standing_in
        }
        sums = [
            kernels.batch_norm_backward_reduce(
                gradient, x, *_beside(x, mean, invstd, weight), True, for_weight, for_bias
            )
            for gradient, x in pairs.values()
        ]

        def total(column: int) -> Tensor:
            terms = [own[column].to(mean.device) for own in sums] or [torch.zeros_like(mean)]
            return sum(terms[1:], terms[0])

        has_loss = any(gradient is not None for gradient in given)
        by_weight = total(2) if for_weight and has_loss else None
        by_bias = total(3) if for_bias and has_loss else None
        if not any(for_parts):
            return None, by_weight, by_bias, *[None] * len(parts)

        receive = layer.rank.group.start_all_reduce(f"{layer.tag}, backward", torch.cat([total(0), total(1)]))
        shared = mean, invstd, None if weight is None else weight.to(mean.dtype), *receive().chunk(2), counts
        by_part = [
            kernels.batch_norm_backward_elemt(*pairs[place], *_beside(x, *shared))
            if place in pairs
            else torch.zeros_like(x)
            for place, x in enumerate(parts)
        ]
        return None, by_weight, by_bias, *by_part


def _kernels_for(x: Tensor) -> Any:
    return torch if x.is_cuda else batch_norm_kernels


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry."""
    return torch.promote_types(dtype, torch.float32)


def _laid_out(tensor: Tensor, *, like: Tensor) -> Tensor:
    """Dense and in the input's memory format, as the kernels want it. Only CUDA's widen 16 bits by themselves."""
    formats = (each for each in (torch.contiguous_format, *_CHANNELS_LAST) if like.is_contiguous(memory_format=each))
    dense = tensor.contiguous(memory_format=next(formats, torch.contiguous_format))
    return dense if like.is_cuda else dense.to(_wide(like.dtype))


def _beside(x: Tensor, *tensors: Tensor | None) -> list[Any]:
    """The tensors on the device of ``x``."""
    return [None if each is None else each.to(x.device) for each in tensors]


def _packed(moments: Sequence[Tensor], count: int, device: torch.device) -> Tensor:
    return torch.cat([*moments, moments[0].new_full((1,), count)]).to(device)


def _unpacked(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The means, spreads and counts of all parts. A spread is a variance or, from CUDA's kernel, 1 / deviation."""
    means, spreads = rows[:, :-1].chunk(2, dim=1)
    return means, spreads, rows[:, -1].detach().contiguous()


def _global_statistics(layer: _Layer, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and inverse standard deviation, and each part's count. It updates the running statistics."""
    first = parts[0]
    kernels = _kernels_for(first)
    own = []
    for x in parts:
        if count := layer.count(x):
            moments = kernels.batch_norm_stats(x, layer.eps)
        else:
            moments = x.new_ones(2, x.shape[1], dtype=_wide(x.dtype)).unbind()
        own.append(_packed(moments, count, first.device))
    rows = layer.rank.group.all_gather(layer.tag, own[0][None] if len(own) == 1 else torch.stack(own)).flatten(0, 1)
    if first.is_cuda:  # Its kernel divides by the first count.
        rows = rows[rows[:, -1].argsort(descending=True, stable=True)]
    means, spreads, counts = _unpacked(rows)

    may_lack_values = sum(map(layer.count, parts)) <= 1
    is_single = layer.rank.forward.size == 1 and first.numel() == first.shape[1]
    if may_lack_values and (is_single if first.is_cuda else counts.sum() == 1):  # A GPU's counts are not read.
        raise ValueError(
            f"Expected more than 1 value per channel when training, and {layer.tag} got a global batch of 1."
        )
    # The kernel takes the counts in the type of the running statistics, and 16 bits cannot hold them.
    running = [None if each is None else each.to(means.dtype, copy=may_lack_values) for each in layer.running]
    mean, invstd = kernels.batch_norm_gather_stats_with_counts(
        means, means, spreads, *running, layer.momentum, layer.eps, counts
    )
    for kept, updated in zip(layer.running, running):
        if kept is not None and updated is not None and updated is not kept:
            kept.copy_(updated.where(counts.sum() > 1, kept))
    return mean, invstd, counts


def _differentiable_gradients(
    layer: _Layer, inputs: Sequence[Tensor | None], wanted: Sequence[bool], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of the weight, bias and parts, for a gradient penalty. The kernels' have none of their own."""
    # Through aliases, since the input of a layer that is used twice depends on its weight too.
    aliases: list[Any] = [None if each is None else each.view_as(each) for each in inputs]
    again = _from_plain_operations(layer, *aliases)
    found = iter(torch.autograd.grad(again, list(compress(aliases, wanted)), gradients, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _from_plain_operations(layer: _Layer, weight: Tensor | None, bias: Tensor | None, *parts: Tensor) -> list[Tensor]:
    """The forward once more, from operations that autograd differentiates to any order."""
    first = parts[0]
    all_but_channels = [0, *range(2, first.ndim)]
    inputs = [x.to(_wide(x.dtype)) for x in parts]
    own = []
    for x in inputs:
        if count := layer.count(x):
            variance, mean = torch.var_mean(x, all_but_channels, correction=0)
        else:  # Zeros that are part of the graph, so that this rank joins the backward's exchange.
            variance = mean = x[:0].sum(all_but_channels)
        own.append(_packed((mean, variance), count, first.device))
    rows = gather_stacked(layer.rank, layer.tag, torch.stack(own)).flatten(0, 1)
    if layer.rank.forward.standing_in:  # Not even autograd.grad may send the others a gradient for its row.
        rows = rows.detach() + 0 * rows
    mean, variance = pooled(*_unpacked(rows))
    invstd = (variance + layer.eps).rsqrt()
    affine = torch.stack([mean, invstd if weight is None else invstd * weight, 0 * mean if bias is None else bias])

    def normalized(x: Tensor) -> Tensor:
        centre, scale, shift = (by_channel(each, x) for each in affine.to(x.device))
        return ((x - centre) * scale + shift).to(first.dtype)

    return list(map(normalized, inputs))
