"""The view's exchanges, and the ways between its kinds of gradient. Each is differentiable to any order.

"Whole" is said of a tensor whose whole gradient every rank has, and "plain" of one whose ranks' gradients add up.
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
    """From each rank's term to their whole sum. ``known`` is that sum, if it has come in another way."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group, tag: str, known: Tensor | None) -> Tensor:
        ctx.arguments = group, f"{tag}, backward"
        if known is not None:
            return known.clone()
        return group.start_all_reduce(tag, term.clone(memory_format=torch.contiguous_format))()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return whole_as_plain(gradient, *ctx.arguments), None, None, None


class _WholeAsPlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group, tag: str) -> Tensor:
        ctx.arguments = group, f"{tag}, backward"
        return whole.detach()  # The same memory, and yet no view, which could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Total.apply(gradient, *ctx.arguments, None), None, None


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def counted_once(tensor: Tensor, group: Group) -> Tensor:
    """Of a value that every rank has, as a term of a sum over the ranks. Unlike 1 / ranks, this adds no rounding."""
    return tensor if group.rank == 0 else tensor * 0


def known_total(term: Tensor, total: Tensor, group: Group, tag: str) -> Tensor:
    return _Total.apply(term, group, tag, total) if _is_tracked(term) else total


def whole_as_plain(whole: Tensor, group: Group, tag: str) -> Tensor:
    return _WholeAsPlain.apply(whole, group, tag) if group.size > 1 and _is_tracked(whole) else whole


def whole_behind(tensor: object) -> GradientEdge | None:
    """Of a result of ``whole_as_plain``: where its whole gradient arrives, also from operations that had waited."""
    node = getattr(tensor, "grad_fn", None)
    if node is None or type(node).__name__ != f"{_WholeAsPlain.__name__}Backward":
        return None
    return GradientEdge(*node.next_functions[0])


def plain_as_whole(plain: Tensor, group: Group, tag: str) -> Tensor:
    if group.size == 1 or not _is_tracked(plain):
        return plain
    return known_total(counted_once(plain, group), plain.detach(), group, tag)


def with_whole_gradient(plain: Tensor, group: Group, tag: str) -> Tensor:
    """The same plain tensor. Its whole gradient flows back on the first rank, and none on the others."""
    return whole_as_plain(plain_as_whole(plain, group, tag), group, tag)


def sum_over_ranks(term: Tensor, group: Group, tag: str) -> Tensor:
    """A plain tensor."""
    if type(term) is Parts:
        return torch.stack(term.on_first_device()).sum(0, dtype=term.dtype)
    return term if group.size == 1 else whole_as_plain(_Total.apply(term, group, tag, None), group, tag)


def join_rows(local: Tensor, split: Split, rank: Rank, tag: str) -> Tensor:
    """The whole tensor, contiguous and in memory of its own."""
    if type(local) is Parts:
        joined = torch.cat([split.rows_first(part) for part in local.on_first_device()])
    elif rank.group.size > 1:
        joined = gather_uneven(rank, tag, split.rows_first(local), split.rows.sizes)
    else:
        joined = split.rows_first(local)
    return split.rows_back(joined).clone(memory_format=torch.contiguous_format)
