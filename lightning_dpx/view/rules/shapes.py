"""Operations that rearrange a tensor. The sliced dimension is followed through them."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_dpx.view.rules import pieces
from lightning_dpx.view.rules.along import along_others
from lightning_dpx.view.rules.table import NoRuleError, dims_of, first_sliced, need, only_sliced, part, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split

T = TypeVar("T")
Arguments = tuple[object, ...]
_ONLY_INTS = frozenset([int])


def _on_meta(func: Any, shape: Sequence[int], args: Arguments, kwargs: dict[str, object]) -> torch.Size:
    """The result's shape. torch checks the arguments and works it out, on a tensor without values."""
    need(not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())))
    return func(torch.empty(shape, device="meta"), *args, **kwargs).shape


def _remembered(work_out: Callable[..., T]) -> Callable[..., T]:
    """For a function of shapes that ends with a call's arguments. It serves the calls that have no replay."""
    cached = lru_cache(4096)(lambda *values: work_out(*values, {}))

    def recall(*values: Any) -> T:
        args, kwargs = values[-2:]
        numbers = args[0] if len(args) == 1 and type(args[0]) in (tuple, torch.Size) else args
        is_key = not kwargs and _ONLY_INTS.issuperset(map(type, numbers))
        try:
            return cached(*values[:-1]) if is_key else work_out(*values)
        except TypeError:  # Symbolic sizes have no hash.
            return work_out(*values)

    return recall


def _with_length(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]


@_remembered
def _reshaped(
    func: Any, old: torch.Size, old_dim: int, old_outer: int, old_inner: int, args: Arguments, kwargs: Any
) -> tuple[list[int], int, int, int]:
    """The local shape, and the split's dimension, outer and inner. The rows must stay within one dimension."""
    shape = _on_meta(func, old, args, kwargs)
    need(math.prod(old))
    before = math.prod(old[:old_dim]) * old_outer
    after = math.prod(old[old_dim + 1 :]) * old_inner
    for dim in range(len(shape)):
        leading, trailing = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        if before % leading == 0 and after % trailing == 0:
            return _with_length(shape, dim, -1), dim, before // leading, after // trailing
    raise NoRuleError


@rule("view reshape flatten unflatten ravel squeeze unsqueeze")
def _reshape(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    old_dim, rows, old_outer, old_inner = x.split_
    shape, dim, outer, inner = _reshaped(func, x.shape, old_dim, old_outer, old_inner, args, kwargs)
    is_kept = dim == old_dim and outer == old_outer and inner == old_inner
    return x.like(x.local.reshape(*shape), None if is_kept else Split(dim, rows, outer, inner))


@rule("view_as reshape_as expand_as")
def _as_other(func: Any, x: Tensor, other: Tensor) -> Tensor:
    return getattr(x, func.__name__.removesuffix("_as"))(other.shape)


@_remembered
def _permuted(func: Any, ndim: int, dim: int, args: Arguments, kwargs: Any) -> int:
    return _on_meta(func, _with_length([1] * ndim, dim, 2), args, kwargs).index(2)


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def _permute(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    dim = _permuted(func, x.ndim, x.split_.dim, args, kwargs)
    return x.like(func(x.local, *args, **kwargs), x.split_.at(dim))


@rule("view_as_complex view_as_real")
def _as_other_numbers(func: Any, x: Tensor) -> Sliced:
    """As in rotary embeddings. Without rows it makes copies, since an empty tensor's strides may not allow views."""
    x = only_sliced(x)
    need(func is torch.view_as_real or x.split_.dim < x.ndim - 1)

    def of_rows(rows: range, local: Tensor) -> Tensor:
        if rows:
            return func(local)
        return torch.stack([local.real, local.imag], -1) if local.is_complex() else torch.complex(*local.unbind(-1))

    return x.like(x.split_.rows.each(of_rows, x.local))


@rule("expand broadcast_to")
def _expand(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    shape = _on_meta(func, x.shape, args, kwargs)
    split = x.split_.at(x.split_.dim + len(shape) - x.ndim)
    return x.like(x.local.expand(_with_length(shape, split.dim, -1)), split)


@rule("repeat tile")
def _repeat(func: Any, x: Tensor, /, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x)
    shape = _on_meta(func, x.shape, args, kwargs)
    need(math.prod(shape))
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
        x.view_.refuse_recording()
        x.view_.repeated[split.length] = split
        x.view_.policy.note_length(split.length)
    return x.like(x.local.repeat_interleave(repeats, dim), split)


@rule("stack")
def _stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Sliced:
    x = first_sliced(tensors)
    need(all(each.shape == x.shape for each in tensors))
    if (tokens := pieces.joined(tensors, dim)) is not None:
        need(tokens.split_.inner % len(x) == 0)
        return only_sliced(tokens.unflatten(0, (len(tensors), len(x))))
    local = func([part(each, x.split_) for each in tensors], dim)
    return x.like(local, x.split_.at(x.split_.dim + (dim % local.ndim <= x.split_.dim)))


@rule("cat concat concatenate")
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Sliced:
    x = first_sliced(tensors)
    split = x.split_
    if (result := pieces.joined(tensors, dim)) is not None:
        return result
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
    need(chunks > 0)
    if x.split_.outer % chunks:
        return pieces.split_rows(x, [len(each) for each in torch.empty(x.shape, device="meta").chunk(chunks, dim)])
    split = x.split_._replace(outer=x.split_.outer // chunks)  # It undoes a `cat`.
    by_chunk = x.local.unflatten(split.dim, (chunks, -1))
    return tuple(x.like(by_chunk.select(split.dim, number), split) for number in range(chunks))
