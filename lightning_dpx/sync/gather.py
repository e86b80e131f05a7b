"""Differentiable gathers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.comm.frames import fingerprint
from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Rank, current_rank
from lightning_dpx.errors import ConfigurationError, DPXError


class _Collective(torch.autograd.Function):
    """``all_gather`` or ``reduce_scatter``. Each is the other's gradient, so this differentiates to any order."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str, gathers: bool, standing_in: bool) -> Tensor:
        ctx.arguments = group, f"{tag}, backward", not gathers, standing_in
        if standing_in and not gathers:  # Its loss has no weight, and 0 x NaN must not reach the others.
            tensor = tensor.nan_to_num(0, 0, 0)
        return group.all_gather(tag, tensor) if gathers else group.reduce_scatter(tag, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Collective.apply(gradient, *ctx.arguments), None, None, None, None


def gather_stacked(rank: Rank, tag: str, tensor: Tensor) -> Tensor:
    """Stack the ranks' tensors, so that gradients flow back to the rank that each came from."""
    stacked = _Collective.apply(tensor, rank.group, tag, True, rank.forward.standing_in)
    note_exchange(rank, stacked)
    return stacked


def gather_uneven(rank: Rank, tag: str, own: Tensor, sizes: Sequence[int]) -> Tensor:
    """Join the ranks' rows, of which they have ``sizes``."""
    padding = own.new_zeros(max(sizes) - len(own), *own.shape[1:])
    stacked = gather_stacked(rank, tag, torch.cat([own, padding]))
    return torch.cat([part[:size] for part, size in zip(stacked, sizes)])


def note_exchange(rank: Rank, result: Tensor) -> None:
    """The forward has mixed the ranks' rows, and a backward from ``result`` exchanges their gradients."""
    if rank.forward.in_step:
        rank.forward.coupled = True
        if result.requires_grad:
            rank.forward.anchors.append(result)


def _require_one_forward(rank: Rank, function: str) -> None:
    if rank.forward.in_step and rank.micro_batched:
        raise ConfigurationError(
            f"{function} needs the global batch in one forward, and micro_batch_size runs it in pieces. "
            "Leave micro_batch_size out, and use more devices or a smaller batch if memory is short."
        )


@torch.compiler.disable
def gather_batch(tensor: Tensor) -> Tensor:
    """Join the slices of ``tensor`` along its first dimension, in the order of the global batch.

    Slices may be uneven, and gradients flow back to each. Use it where samples are compared with each other::

        a, b = gather_batch(self.encode(x)), gather_batch(self.encode(y))
        loss = F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))

    Every rank must call it. On one device it returns ``tensor``.
    """
    if tensor.ndim == 0:
        raise ConfigurationError("gather_batch joins rows, and got a scalar. Pass tensor[None] to gather one a device.")
    rank = current_rank()
    if rank is None:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise DPXError("gather_batch works only while a Trainer with a dpx strategy is running. Use dpx_ddp.")
        return tensor
    _require_one_forward(rank, "gather_batch")
    if rank.group.size == 1 or rank.has_global_view:
        return tensor
    rows = 0 if rank.forward.standing_in else len(tensor)
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    headers = rank.group.exchange("gather_batch", (rows, (tuple(tensor.shape[1:]), tensor.dtype), needs_grad))
    sizes = [size for size, _, _ in headers]
    kinds = {kind for size, kind, _ in headers if size} or {headers[0][1]}
    if len(kinds) > 1:
        raise ConfigurationError(
            f"gather_batch got rows of different shapes or types: {sorted(map(str, kinds))}. Pad them to one shape."
        )
    shape, dtype = kinds.pop()
    fits = tensor.shape[1:] == shape and tensor.dtype == dtype
    own = tensor[:rows] if fits else tensor.new_zeros(0, *shape, dtype=dtype)
    if not own.requires_grad and any(grad for _, _, grad in headers):
        own = own.clone().requires_grad_()  # This rank has to take part in the backward too.
    return gather_uneven(rank, "gather_batch", own, sizes)


def is_replicated(rank: Rank, tensor: Tensor) -> bool:
    """Whether all ranks have this tensor. Under the global view, only code that has read its rank can differ."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return True
    values = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return rank.group.are_alike("all_gather", (tuple(tensor.shape), fingerprint(values)))


def reduce_among(group: Group, tensor: Tensor, operation: object) -> Tensor:
    """``Strategy.reduce`` over a group that torch does not know. ``operation`` is a name or a ``ReduceOp``."""
    name = str(operation or "sum").rpartition(".")[2].lower()
    method = {"avg": "mean", "max": "amax", "min": "amin", "product": "prod"}.get(name, name)
    stacked = group.all_gather("a reduction", tensor.detach())
    return tensor.copy_(getattr(stacked.double() if method == "mean" else stacked, method)(0))


def all_gather_even(rank: Rank, tensor: Tensor, *, sync_grads: bool) -> Tensor:
    """``LightningModule.all_gather``, with an error where uneven slices would crash it or repeat a row."""
    _require_one_forward(rank, "all_gather")
    if rank.has_global_view and is_replicated(rank, tensor):
        return tensor[None] if sync_grads else tensor.detach()[None]
    shape = (0, *tensor.shape[1:]) if rank.forward.standing_in and tensor.ndim else tuple(tensor.shape)
    shapes = rank.group.exchange("all_gather", shape)
    if len(set(shapes)) > 1:
        raise ConfigurationError(
            f"all_gather needs one shape on every rank, and got {shapes}: slices can be uneven. "
            "Use lightning_dpx.gather_batch(tensor), which joins them along the first dimension."
        )
    if sync_grads:
        return gather_stacked(rank, "all_gather", tensor)
    return rank.group.all_gather("all_gather", tensor.detach())
