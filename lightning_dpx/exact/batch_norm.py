"""BatchNorm with the statistics of the global batch, on any device and with uneven slices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from lightning_dpx.comm.group import BATCH_NORM
from lightning_dpx.comm.rank import Rank, current_rank
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.exact.gather import gather_stacked
from lightning_dpx.patching import Patches


def batch_norm_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}


def install_batch_norm(rank: Rank, patches: Patches, *, across_slices: bool) -> None:
    """Reroute the layers' calls of ``F.batch_norm``. Layers keep their classes and keys, subclasses their forward."""
    for name, layer in batch_norm_layers(rank.module).items():
        if type(layer) is nn.SyncBatchNorm:  # Its own exchange would count stand-ins, and refuses the CPU.
            patches.replace(layer, "forward", partial(_BatchNorm.forward, layer))
        patches.wrap(layer, "forward", partial(_forward, rank, f"{BATCH_NORM} '{name}'", across_slices, layer))


@torch.compiler.disable
def _forward(
    owner: Rank,
    tag: str,
    across_slices: bool,
    layer: _BatchNorm,
    forward: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> Any:
    rank = current_rank() or owner  # Activation checkpointing runs the forward again, in autograd's thread.
    uses_batch = layer.training or layer.running_mean is None
    if rank.forward.in_step and rank.micro_batched and uses_batch and not rank.forward.standing_in:
        with _Reroute(partial(_micro_batch_norm, tag)):
            return forward(*args, **kwargs)
    if not (rank.forward.in_step and uses_batch and (across_slices or rank.forward.standing_in)):
        return forward(*args, **kwargs)
    with _Reroute(partial(_global_batch_norm, rank, tag) if across_slices else _stand_in_batch_norm):
        return forward(*args, **kwargs)


class _Reroute(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        # F.batch_norm hands on its first three arguments by position, and the rest by name.
        if func is F.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"])
        return func(*args, **kwargs)


def _stand_in_batch_norm(x: Tensor, *_: object) -> Tensor:
    """A stand-in's one row has no statistics, and its result counts for nothing."""
    return x.clone()


def _micro_batch_norm(
    tag: str,
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    if x.numel() == x.shape[1]:
        raise ConfigurationError(
            f"{tag} got a micro-batch of one sample, which has no statistics. Choose a micro_batch_size that leaves no "
            "single sample at the end of any batch, the epoch's last included, or leave micro_batch_size out."
        )
    return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)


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


def _global_batch_norm(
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
    channels = x.shape[1]
    dtype = x.dtype
    # The gradients through the statistics and through the output largely cancel, which 16 bits cannot carry.
    x = x.to(torch.promote_types(dtype, torch.float32))
    count = 0 if rank.forward.standing_in else x.numel() // channels
    if count:
        mean, squares = _Moments.apply(x)
    else:  # Zeros that are part of the graph, so that this rank joins the backward's exchange.
        mean = squares = x[:0].sum([0, *range(2, x.ndim)])
    stacked = gather_stacked(rank, tag, torch.cat([mean, squares, mean.new_full((1,), count)]))
    means, all_squares, counts = stacked.split([channels, channels, 1], dim=1)
    counts = counts.detach()
    total = counts.sum()
    if count <= 1 and not x.is_cuda and total == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, and {tag} got a global batch of 1.")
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
