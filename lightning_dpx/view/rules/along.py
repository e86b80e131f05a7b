"""Operations along some dimensions: local if those are not the sliced one, and pending for a sum over it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view.rules.pointwise import on_parts
from lightning_dpx.view.rules.table import dims_of, first_sliced, map_results, need, only_sliced, part, rule, writing
from lightning_dpx.view.sliced import Sliced


def along_others(func: Any, x: Tensor, dims: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tensors among the other arguments, such as ``gather``'s indices, must line up with ``x``."""
    x = only_sliced(x)
    split = x.split_
    named = dims_of(x, dims)
    need(split.dim not in named)
    need(all(each.ndim == x.ndim for each in (*args, *kwargs.values()) if isinstance(each, Tensor)))
    parts = [part(each, split) for each in args]
    named_parts = {name: part(each, split) for name, each in kwargs.items()}
    if func.__name__.endswith("_"):
        func(writing(x), *parts, **named_parts)
        return x
    without_them = split.at(split.dim - sum(dim < split.dim for dim in named))
    results = func(x.local, *parts, **named_parts)
    return map_results(results, lambda result: x.like(result, split if result.ndim >= x.ndim else without_them))


def _dims_given(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, default: int | None) -> object:
    if len(args) > position:
        return args[position]
    return next((kwargs[name] for name in ("dim", "dims", "axis", "dimension") if name in kwargs), default)


def _along(position: int, default: int | None = None) -> Callable[..., Any]:
    """For operations whose dimensions are the argument at ``position``, after the tensor."""

    def apply(func: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        x = kwargs.pop("input", x)
        return along_others(func, x, _dims_given(args, kwargs, position, default), args, kwargs)

    return apply


rule(
    "softmax _safe_softmax log_softmax cumsum cumprod logsumexp logcumsumexp argmax argmin var std var_mean std_mean "
    "prod nansum nanmean median gather narrow select count_nonzero"
)(_along(0))
rule("sort argsort")(_along(0, default=-1))
rule(Tensor.unfold)(_along(0))
rule("topk diff")(_along(1, default=-1))
rule("tensor_split")(_along(1, default=0))
rule("norm roll", torch.linalg.norm, torch.linalg.vector_norm)(_along(1))


@rule("flip")
def _flip(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return along_others(func, x, args if len(args) > 1 else _dims_given(args, kwargs, 0, None), args, kwargs)


@rule("take_along_dim")
def _take_along(func: Any, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return func(input.flatten(), indices.flatten(), 0)
    x = first_sliced([input, indices])
    need(input.ndim == indices.ndim and x.split_.dim not in dims_of(x, dim))
    return on_parts(func, (input, indices, dim), {})


@rule("glu")
def _glu(func: Any, x: Tensor, dim: int = -1) -> Any:
    return along_others(func, x, dim, (dim,), {})


@rule("max min amax amin any all")
def _extreme(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        return on_parts(func, (x, *args), kwargs)
    if args or kwargs:
        return along_others(func, x, _dims_given(args, kwargs, 0, None), args, kwargs)

    # Of everything: one value a row is gathered. With ties, two stages would share out a gradient in another way.
    x = only_sliced(x)
    need(x.ndim > 1 and x.numel() and not (x.requires_grad and torch.is_grad_enabled()))
    by_row = getattr(torch, {"max": "amax", "min": "amin"}.get(func.__name__, func.__name__))
    return func(by_row(x, [dim for dim in range(x.ndim) if dim != x.split_.dim]))


def _own_sum(x: Sliced, dims: list[int], keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    """16-bit values are added up in float32, as torch does."""
    dtype = dtype or x.dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None
    return x.local.sum(dims, keepdim, dtype=wide)


@rule("sum mean")
def _sum_or_mean(func: Any, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = only_sliced(x)
    dims = dims_of(x, dim)
    if x.split_.dim not in dims:
        return along_others(func, x, dims, (dims, keepdim), {"dtype": dtype})
    is_mean = func.__name__ == "mean"
    need(x.dtype.is_floating_point or not (is_mean or x.dtype.is_complex))
    need(
        dtype is None or (dtype.is_floating_point and x.dtype.is_floating_point and dtype.itemsize >= x.dtype.itemsize)
    )
    term = _own_sum(x, dims, keepdim, dtype)
    if is_mean:
        total = x.view_.sums.mean(term, math.prod(x.shape[each] for each in dims), term.dtype, partial(x.tag, "mean"))
    else:
        total = x.view_.sums.add(term, partial(x.tag, "sum"))
    if (dtype or x.dtype) in (torch.float16, torch.bfloat16):
        total = total.to(func(x.new_zeros(1), dtype=dtype).dtype)  # Autocast has a say.
    return total
