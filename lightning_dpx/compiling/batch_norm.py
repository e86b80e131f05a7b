"""Global BatchNorm for a compiler: plain operations around an all-reduce, which stays inside the compiled graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.view.following import of_step

ALL_REDUCE_NODE = "lightning_dpx_all_reduce"  # Within its name in autograd's graph.


@torch.library.custom_op("lightning_dpx::all_reduce", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _all_reduce(term: Tensor, token: Tensor, is_backward: bool) -> tuple[Tensor, Tensor]:
    """Sum the ranks' terms. Each call takes the token of the one before it, so that no compiler reorders them."""
    view = of_step()
    assert view is not None
    origin = "in the backward" if is_backward else f"by {view.sums.origin % 2**32:x}"
    tag = f"{VIEW} compiled BatchNorm of {term.shape[-1]} channels, {origin}"
    return view.group.start_all_reduce(tag, term.clone(memory_format=torch.contiguous_format))(), token.clone()


@_all_reduce.register_fake
def _(term: Tensor, token: Tensor, is_backward: bool) -> tuple[Tensor, Tensor]:
    return term.new_empty(term.shape), torch.empty_like(token)


def _backward(ctx: Any, gradient: Tensor | None, token: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
    if gradient is None:
        return None, token, None
    total, token = _all_reduce(gradient, gradient.new_zeros(1) if token is None else token, True)
    return total, token, None


_all_reduce.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.set_materialize_grads(False))


def _moments(x: Tensor) -> Tensor:
    """Each channel's sums of the values and of their squares. In float64, their difference still holds the variance."""
    all_but_channels = [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    if count == 0:
        return x.sum(all_but_channels).double().expand(2, -1)
    variance, mean = torch.var_mean(x, all_but_channels, correction=0)
    return torch.stack([mean.double(), variance.double() + mean.double().square()]) * count


def batch_norm(
    parts: Sequence[Tensor],
    token: Tensor | None,
    count: int,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    """Normalize this process's ``parts`` of a batch that has ``count`` values a channel.

    With a ``token``, other processes have the rest, and the next token follows the results.
    """
    first = parts[0]
    inputs = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in parts]
    moments = _moments(inputs[0])
    for x in inputs[1:]:
        moments = moments + _moments(x).to(first.device)
    if token is not None:
        moments, token = torch.ops.lightning_dpx.all_reduce(moments, token, False)
    mean, squares = moments / count
    variance = (squares - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    affine = torch.stack([mean, scale, torch.zeros_like(mean) if bias is None else bias.double()]).to(inputs[0].dtype)
    results = []
    for x in inputs:
        centre, factor, shift = affine.to(x.device).view(3, -1, *[1] * (x.ndim - 2))
        results.append(((x - centre) * factor + shift).to(first.dtype))
    return results if token is None else [*results, token]
