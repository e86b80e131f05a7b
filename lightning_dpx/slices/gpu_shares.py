"""A rank's share of the loss, worked out on its GPU, so that the host can queue the backward without waiting.

The rule is that of ``shares.py``, which has the last word once the backward is queued.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.slices.shares import UNITS, unit_of
from lightning_dpx.sync.report import MicroBatchReport

Number = Tensor | float

# The vector that is summed has the rows of each unit, and then these.
_WEIGHT, _NONFINITE, _NONFINITE_WITH_WEIGHT = range(len(UNITS), len(UNITS) + 3)


class GPUShare(NamedTuple):
    """A rank's share in the loss, as tensors on its device."""

    share: Number  # Of all the rank's micro-batches together.
    counted: Tensor  # Whether the global batch has a loss that is not skipped.


def is_on_gpu(number: Number) -> bool:
    return isinstance(number, Tensor) and number.is_cuda


def as_number(denominator: Number) -> Number:
    """A float where that takes no wait, and else a scalar in float64."""
    if isinstance(denominator, Tensor) and denominator.is_cuda:
        return denominator.detach().reshape(()).double()
    return float(denominator)


def ratio(numerator: Number, denominator: Number) -> Number:
    """The quotient, or 0 where the denominator is 0."""
    if isinstance(denominator, Tensor):
        return torch.where(denominator == 0, 0.0, numerator / denominator)
    return numerator / denominator if denominator else 0.0


def unless_zero(number: Number, otherwise: Number) -> Number:
    return torch.where(number == 0, otherwise, number) if isinstance(number, Tensor) else number or otherwise


def start_share(rank: Rank, losses: Sequence[MicroBatchReport], *, skips_nonfinite: bool) -> Callable[[], GPUShare]:
    """Begin the all-reduce of the weights. ``losses`` are the micro-batches that have rows and a loss."""
    weights = [as_number(each.weight) for each in losses]
    units = [unit_of(each.terms[0][0]) for each in losses]
    own = torch.zeros(_NONFINITE_WITH_WEIGHT + 1, dtype=torch.float64, device=rank.device)
    for each, weight, unit in zip(losses, weights, units):
        own[UNITS.index(unit)].add_(each.rows)
        own[_WEIGHT].add_(weight)
        if skips_nonfinite:
            is_bad = ~each.loss.reshape(()).isfinite()
            own[_NONFINITE].add_(is_bad)
            own[_NONFINITE_WITH_WEIGHT].add_(is_bad * (weight > 0))
    receive = rank.group.start_all_reduce("weighing the loss", own)

    def finish() -> GPUShare:
        totals = receive()
        rows_by_unit = totals[:_WEIGHT]
        rows = rows_by_unit.sum()
        has_one_unit = rows_by_unit.max() == rows
        counted = rows > 0
        if skips_nonfinite:
            goes_by_weight = has_one_unit & (totals[_WEIGHT] > 0)
            counted &= torch.where(goes_by_weight, totals[_NONFINITE_WITH_WEIGHT], totals[_NONFINITE]) == 0
        if not losses:
            return GPUShare(0.0, counted)
        by_weight = float(len(losses)) if units[0] == "sum" else ratio(sum(weights[1:], weights[0]), totals[_WEIGHT])
        by_rows = sum(each.rows for each in losses) / rows
        return GPUShare(torch.where(has_one_unit, by_weight, by_rows), counted)

    return cache(finish)
