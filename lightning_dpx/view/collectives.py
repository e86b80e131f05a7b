"""The view's exchanges, and the conversions between its kinds of gradient. Each is differentiable to any order.

A replicated tensor's gradient is complete if every rank has all of it, and partial if the ranks' gradients add up.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Rank
from lightning_dpx.sync.gather import gather_uneven
from lightning_dpx.view.parts import Parts
from lightning_dpx.view.split import Split


class _Total(torch.autograd.Function):
    """Sums the ranks' terms into a tensor with a complete gradient. ``known`` is that sum, if it has already come."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group, tag: str, known: Tensor | None) -> Tensor:
        ctx.arguments = group, f"{tag}, backward"
        if known is not None:
            return known.clone()
        return group.start_all_reduce(tag, term.clone(memory_format=torch.contiguous_format))()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return as_partial(gradient, *ctx.arguments), None, None, None


class _AsPartial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, complete: Tensor, group: Group, tag: str) -> Tensor:
        ctx.arguments = group, f"{tag}, backward"
        return complete.detach()  # The same memory, and yet no view, which could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Total.apply(gradient, *ctx.arguments, None), None, None


class _Swap(torch.autograd.Function):
    """An all-to-all of rows. Its gradient is the one in the other direction."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Group, tag: str) -> Tensor:
        ctx.arguments = received, sent, group, f"{tag}, backward"
        return group.swap_rows(tag, rows.detach(), sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Swap.apply(gradient, *ctx.arguments), None, None, None, None


def swap_rows(rows: Tensor, sent: list[int], received: list[int], group: Group, tag: str) -> Tensor:
    """Send each rank in turn its count of ``rows``, and join those that arrive."""
    return _Swap.apply(rows, sent, received, group, tag)


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def counted_once(tensor: Tensor, group: Group) -> Tensor:
    """Turn a replicated value into a term of a sum over the ranks. Unlike 1 / ranks, this adds no rounding."""
    return tensor if group.rank == 0 else tensor * 0


def known_total(term: Tensor, total: Tensor, group: Group, tag: str) -> Tensor:
    """Link ``total``, which has come in another exchange, to this rank's ``term`` of it in the graph."""
    return _Total.apply(term, group, tag, total) if _is_tracked(term) else total


def as_partial(complete: Tensor, group: Group, tag: str) -> Tensor:
    """Turn a tensor whose gradient is complete into a plain one. Its backward is an all-reduce."""
    return _AsPartial.apply(complete, group, tag) if group.size > 1 and _is_tracked(complete) else complete


def complete_gradient_edge(tensor: object) -> GradientEdge | None:
    """Find where the complete gradient of a result of ``as_partial`` arrives, also from deferred operations."""
    node = getattr(tensor, "grad_fn", None)
    if node is None or type(node).__name__ != f"{_AsPartial.__name__}Backward":
        return None
    return GradientEdge(*node.next_functions[0])


def as_complete(plain: Tensor, group: Group, tag: str) -> Tensor:
    """Turn a plain tensor into one whose gradient is complete on every rank."""
    if group.size == 1 or not _is_tracked(plain):
        return plain
    return known_total(counted_once(plain, group), plain.detach(), group, tag)


def sum_over_ranks(term: Tensor, group: Group, tag: str) -> Tensor:
    """All-reduce the ranks' terms into a plain tensor."""
    if type(term) is Parts:
        return torch.stack(term.on_first_device()).sum(0, dtype=term.dtype)
    return term if group.size == 1 else as_partial(_Total.apply(term, group, tag, None), group, tag)


def join_rows(local: Tensor, split: Split, rank: Rank, tag: str) -> Tensor:
    """All-gather the ranks' rows into the global tensor, contiguous and in memory of its own."""
    if type(local) is Parts:
        joined = torch.cat([split.rows_first(part) for part in local.on_first_device()])
    elif rank.group.size > 1:
        joined = gather_uneven(rank, tag, split.rows_first(local), split.rows.sizes)
    else:
        joined = split.rows_first(local)
    return split.rows_back(joined).clone(memory_format=torch.contiguous_format)
