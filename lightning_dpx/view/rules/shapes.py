"""Operations that rearrange a tensor. The sliced dimension is followed through them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view.rules.along import along_others
from lightning_dpx.view.rules.table import NoRuleError, dims_of, first_sliced, need, only_sliced, part, rule
from lightning_dpx.view.split import Split
from lightning_dpx.view.tensor import Sliced


def _ghost(value: Any) -> Any:
    """A tensor without values, on which torch checks the arguments and works out the shape."""
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def _with_length(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]


def _reshaped(x: Sliced, shape: Sequence[int]) -> Sliced:
    """The rows must stay within one dimension."""
    need(x.numel())
    old = x.split_
    before = math.prod(x.shape[: old.dim]) * old.outer
    after = math.prod(x.shape[old.dim + 1 :]) * old.inner
    for dim in range(len(shape)):
        outer, outer_rest = divmod(before, math.prod(shape[:dim]))
        inner, inner_rest = divmod(after, math.prod(shape[dim + 1 :]))
        if not (outer_rest or inner_rest):
            split = Split(dim, old.rows, outer, inner)
            return x.like(x.local.reshape(_with_length(shape, dim, split.own_length)), split)
    raise NoRuleError


@rule("view reshape flatten unflatten ravel squeeze unsqueeze")
def _reshape(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    ghost = func(_ghost(x), *args, **kwargs)
    need(ghost.dtype == x.dtype)
    return _reshaped(x, ghost.shape)


@rule("view_as reshape_as expand_as")
def _as_other(func: Any, x: Tensor, other: Tensor) -> Tensor:
    return getattr(x, func.__name__.removesuffix("_as"))(other.shape)


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def _permute(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    marked = torch.empty(_with_length([1] * x.ndim, x.split_.dim, 2), device="meta")
    dim = func(marked, *args, **kwargs).shape.index(2)
    return x.like(func(x.local, *args, **kwargs), x.split_.at(dim))


@rule("expand broadcast_to")
def _expand(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    shape = func(_ghost(x), *args, **kwargs).shape
    split = x.split_.at(x.split_.dim + len(shape) - x.ndim)
    return x.like(x.local.expand(_with_length(shape, split.dim, split.own_length)), split)


@rule("repeat tile")
def _repeat(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    shape = func(_ghost(x), *args, **kwargs).shape
    need(shape.numel())
    old = x.split_
    dim = old.dim + len(shape) - x.ndim
    return x.like(func(x.local, *args, **kwargs), Split(dim, old.rows, old.outer * shape[dim] // old.length, old.inner))


@rule("repeat_interleave")
def _repeat_interleave(func: Any, x: Tensor, repeats: object, dim: int | None = None) -> Sliced:
    x = only_sliced(x)
    if dim is None or type(repeats) is not int or repeats < 1:
        raise NoRuleError
    split = x.split_
    if dims_of(x, dim) == [split.dim]:
        split = split._replace(inner=split.inner * repeats)
    return x.like(x.local.repeat_interleave(repeats, dim), split)


@rule("stack")
def _stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Sliced:
    x = first_sliced(tensors)
    need(all(each.shape == x.shape for each in tensors))
    local = func([part(each, x.split_) for each in tensors], dim)
    return x.like(local, x.split_.at(x.split_.dim + (dim % local.ndim <= x.split_.dim)))


@rule("cat concat concatenate")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Sliced:
    x = first_sliced(tensors)
    split = x.split_
    need(all(each.ndim == x.ndim or each.shape == (0,) for each in tensors))  # torch passes over the latter.
    filled = [each for each in tensors if each.shape != (0,)]
    need(all(each.shape[split.dim] == split.length for each in filled))
    local = func([each if each.shape == (0,) else part(each, split) for each in tensors], dim)
    return x.like(local, split._replace(outer=split.outer * len(filled)) if dims_of(x, dim) == [split.dim] else split)


@rule("chunk")
def _chunk(func: Any, x: Tensor, chunks: int, dim: int = 0) -> Any:
    x = only_sliced(x)
    if dims_of(x, dim) != [x.split_.dim]:
        return along_others(func, x, dim, (chunks, dim), {})
    need(chunks > 0 and x.split_.outer % chunks == 0)  # Then it undoes a `cat`.
    split = x.split_._replace(outer=x.split_.outer // chunks)
    length = split.own_length
    return tuple(x.like(x.local.narrow(dim, number * length, length), split) for number in range(chunks))
