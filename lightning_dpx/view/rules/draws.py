"""Random draws. Those in the shape of a sliced tensor come from rng.py.

Any other is replicated, and comes from generators that are seeded alike.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view import rng
from lightning_dpx.view.rules.table import maybe_leaf, need, only_sliced, rule, writing
from lightning_dpx.view.sliced import Sliced

_SELU_FLOOR = -1.7580993408473766


@rule("dropout dropout_ feature_dropout feature_dropout_")
def _dropout(func: Any, x: Tensor, p: float, train: bool) -> Sliced:
    x = only_sliced(x)
    if not (train and p):
        return x
    need(0 < p < 1 and x.dtype.is_floating_point)
    shape = x.shape
    if func.__name__.startswith("feature"):  # One draw for each channel.
        need(x.ndim > 1 and x.split_.dim < 2)
        shape = torch.Size([*shape[:2], *[1] * (x.ndim - 2)])
    if func.__name__.endswith("_"):
        writing(x).mul_(rng.kept(x, p, shape)).div_(1 - p)
        return x
    return x.like(rng.dropped(x, p, shape))


@rule("alpha_dropout")
def _alpha_dropout(func: Any, x: Tensor, p: float, train: bool) -> Sliced:
    x = only_sliced(x)
    if not (train and p):
        return x
    need(0 < p < 1 and x.dtype.is_floating_point)
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5  # It keeps a mean of 0 and a variance of 1.
    return x.like((x.local.where(rng.kept(x, p), _SELU_FLOOR) - p * _SELU_FLOOR) * scale)


@rule("rand_like randn_like")
def _draw_like(func: Any, x: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Sliced:
    x = only_sliced(x)
    dtype = dtype or x.dtype
    need(dtype.is_floating_point)
    draw = rng.uniform if func is torch.rand_like else rng.normal
    return maybe_leaf(x.like(draw(x, dtype).to(device or x.device).contiguous().requires_grad_(requires_grad)))


@rule(Tensor.uniform_)
def _fill_evenly(func: Any, x: Sliced, low: float = 0, high: float = 1, /) -> Sliced:
    need(x.dtype.is_floating_point and low <= high)
    writing(x).copy_(rng.uniform(x, x.dtype) * (high - low) + low)
    return x


@rule(Tensor.normal_)
def _fill_normally(func: Any, x: Sliced, mean: float = 0, std: float = 1, *, generator: object = None) -> Sliced:
    need(x.dtype.is_floating_point and std >= 0 and generator is None)
    writing(x).copy_(rng.normal(x, x.dtype) * std + mean)
    return x


@rule(Tensor.bernoulli_)
def _fill_with_bits(func: Any, x: Tensor, p: float = 0.5) -> Sliced:
    x = only_sliced(x)
    need(isinstance(p, float) and 0 < p < 1)
    writing(x).copy_(rng.kept(x, 1 - p))
    return x


@rule(torch.bernoulli, Tensor.bernoulli)
def _bernoulli(func: Any, x: Sliced) -> Sliced:
    need(x.dtype.is_floating_point)
    return x.like((rng.uniform(x, torch.promote_types(x.dtype, torch.float32)) < x.local).to(x.dtype))


@rule("multinomial")
def _multinomial(func: Any, x: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None) -> Sliced:
    """torch's own method, with its numbers: the largest weights win, each divided by an exponential draw.

    Every rank draws for all rows, which takes no exchange and much less time than the weights did.
    """
    x = only_sliced(x)
    need(x.ndim == 2 and x.split_.dim == 0 and x.dtype.is_floating_point)
    need(0 < num_samples <= (1 if replacement else x.shape[1]))
    weights = x.local.detach()
    are_valid = (weights.isfinite() & (weights >= 0)).all() & weights.any(1).all()
    torch._assert_async(are_valid, "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0")
    draws = torch.empty(x.shape, dtype=x.dtype, device=x.device).exponential_(generator=generator)
    scores = weights / x.split_.cut(draws)
    return x.like(scores.argmax(1, keepdim=True) if num_samples == 1 else scores.topk(num_samples)[1])
