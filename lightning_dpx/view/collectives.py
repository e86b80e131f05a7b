"""The view's exchanges. Each is differentiable to any order."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.gather import gather_stacked
from lightning_dpx.view.split import Split


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str) -> Tensor:
        ctx.arguments = group, f"{tag}, backward"
        return group.start_all_reduce(tag, tensor.clone(memory_format=torch.contiguous_format))()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, *ctx.arguments), None, None


class _AgreeOnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str) -> Tensor:
        ctx.arguments = group, f"{tag}, backward"
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return counted_once(sum_over_ranks(gradient, *ctx.arguments), ctx.arguments[0]), None, None


def sum_over_ranks(tensor: Tensor, group: Group, tag: str) -> Tensor:
    return tensor if group.size == 1 else _Sum.apply(tensor, group, tag)


def counted_once(gradient: Tensor, group: Group) -> Tensor:
    """For a gradient that every rank has in full."""
    return gradient if group.rank == 0 else gradient * 0


def with_whole_gradient(tensor: Tensor, group: Group, tag: str) -> Tensor:
    """The same plain tensor. Its whole gradient flows back on the first rank, and none on the others."""
    return _AgreeOnGradient.apply(tensor, group, tag) if group.size > 1 and tensor.requires_grad else tensor


def join_rows(local: Tensor, split: Split, rank: Rank, tag: str) -> Tensor:
    """The whole tensor, contiguous and in memory of its own."""
    rows = split.rows
    joined = split.rows_first(local, rows.own)
    if rank.group.size > 1:
        padding = joined.new_zeros(max(rows.sizes) - rows.own, *joined.shape[1:])
        stacked = gather_stacked(rank, tag, torch.cat([joined, padding]))
        joined = torch.cat([part[:size] for part, size in zip(stacked, rows.sizes)])
    return split.rows_back(joined).clone(memory_format=torch.contiguous_format)
