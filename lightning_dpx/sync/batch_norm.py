"""Which statistics a BatchNorm layer uses: those of the global batch, of a micro-batch, or none."""

from collections.abc import Callable
from contextlib import nullcontext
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
from lightning_dpx.patching import Patches
from lightning_dpx.sync.batch_statistics import global_batch_norm


def batch_norm_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, _BatchNorm)}


def make_sync_batch_norm_plain(module: nn.Module, patches: Patches) -> None:
    """Let ``nn.SyncBatchNorm`` run as a plain BatchNorm: its own exchange would count stand-ins, and refuses the CPU.

    The method is replaced on the class, where subclasses such as timm's find it through ``super()``.
    """
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        patches.callback(setattr, nn.SyncBatchNorm, "forward", nn.SyncBatchNorm.forward)
        nn.SyncBatchNorm.forward = _BatchNorm.forward  # type: ignore[method-assign]


def install_batch_norm(rank: Rank, patches: Patches, *, across_slices: bool) -> None:
    """Reroute the layers' calls of ``F.batch_norm``. Layers keep their classes and keys, subclasses their forward."""
    for name, layer in batch_norm_layers(rank.module).items():
        choose = partial(_batch_norm_for, rank, layer, f"{BATCH_NORM} '{name}'", across_slices)
        patches.wrap(layer, "forward", partial(rerouted_forward, choose))


@torch.compiler.disable
def rerouted_forward(choose: Callable[[], Any], forward: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Run a layer's forward, with what ``choose`` gives in the place of ``F.batch_norm`` in training."""
    with nullcontext() if (replacement := choose()) is None else _Reroute(replacement):
        return forward(*args, **kwargs)


def _batch_norm_for(owner: Rank, layer: _BatchNorm, tag: str, across_slices: bool) -> Callable[..., Tensor] | None:
    rank = current_rank() or owner  # Activation checkpointing runs the forward again, in autograd's thread.
    uses_batch = rank.forward.in_step and (layer.training or layer.running_mean is None)
    if not uses_batch:
        return None
    if across_slices:
        return lambda x, *args: global_batch_norm(rank, tag, [x], *args)[0]
    if rank.forward.standing_in:  # Its one row has no statistics, and its result counts for nothing.
        return lambda x, *_: x.clone()
    return partial(_micro_batch_norm, tag) if rank.micro_batched else None


class _Reroute(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # F.batch_norm hands on its first three arguments by position, and the rest by name.
        if func is F.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, kwargs["weight"], kwargs["bias"], kwargs["momentum"], kwargs["eps"])
        return func(*args, **kwargs)


def _micro_batch_norm(tag: str, x: Tensor, *args: Any) -> Tensor:
    if x.numel() == x.shape[1]:
        raise ConfigurationError(
            f"{tag} got a micro-batch of one sample, which has no statistics. Choose a micro_batch_size that leaves no "
            "single sample at the end of any batch, the epoch's last included, or leave micro_batch_size out."
        )
    mean, variance, weight, bias, momentum, eps = args
    return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
