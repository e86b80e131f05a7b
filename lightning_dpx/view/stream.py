"""Random numbers that depend on their position in the global tensor, and so not on who draws them.

Each is SplitMix64 of a key and a counter, in torch's own operations, which run on any device. The key is one draw from
torch's CPU generator, so seeding decides it and activation checkpointing repeats it.
"""

import math

import torch
from torch import Tensor

from lightning_dpx.view.tensor import Sliced


def _signed(number: int) -> int:
    return number - 2**64


_INCREMENT = _signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)), (31, None))


def draw_key() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def words(key: int, first: int, count: int, device: torch.device) -> Tensor:
    state = torch.arange(first + 1, first + 1 + count, device=device).mul_(_INCREMENT).add_(key)
    for shift, factor in _ROUNDS:
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # torch shifts the sign bit in.
        if factor is not None:
            state *= factor
    return state


def integers(like: Sliced, dtype: torch.dtype, shape: torch.Size | None = None) -> Tensor:
    """This rank's part of a tensor of evenly drawn int32 or int64, with the shape of ``like`` or a narrower one."""
    split = like.split_
    shape = shape or like.shape
    of_row = (*shape[: split.dim], split.outer, split.inner, *shape[split.dim + 1 :])
    first = split.rows.start * math.prod(of_row)
    count = split.rows.own * math.prod(of_row)
    in_word = 8 // dtype.itemsize
    drawn = words(draw_key(), first // in_word, count // in_word + in_word, like.device).view(dtype)
    return split.rows_back(drawn.narrow(0, first % in_word, count).view(split.rows.own, *of_row))


def kept(like: Sliced, rate: float, shape: torch.Size | None = None) -> Tensor:
    """True with the probability 1 - ``rate``."""
    return integers(like, torch.int32, shape) >= min(round(rate * 2**32) - 2**31, 2**31 - 1)


def symmetric(like: Sliced, dtype: torch.dtype) -> Tensor:
    """Even between -1 and 1, and never at either. In float64 if ``dtype`` is, and else in float32."""
    if dtype == torch.float64:
        return (integers(like, torch.int64) >> 11).bitwise_or_(1).double().mul_(2.0**-52)
    return (integers(like, torch.int32) >> 7).bitwise_or_(1).float().mul_(2.0**-24)


def uniform(like: Sliced, dtype: torch.dtype) -> Tensor:
    below_one = 1 - torch.finfo(dtype).eps / 2
    return symmetric(like, dtype).add_(1).mul_(0.5).clamp_(max=below_one).to(dtype)


def normal(like: Sliced, dtype: torch.dtype) -> Tensor:
    return symmetric(like, dtype).erfinv_().mul_(math.sqrt(2)).to(dtype)
