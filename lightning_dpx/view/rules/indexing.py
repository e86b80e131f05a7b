"""Indexing, where the index passes over the sliced dimension, picks along it, or is itself sliced."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view import routes
from lightning_dpx.view.layout import Layout
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.rules.pieces import first_row, pick, picks_from_a_row
from lightning_dpx.view.rules.scatters import assign_rows
from lightning_dpx.view.rules.table import (
    dims_of,
    first_sliced,
    has_own_rows,
    need,
    only_sliced,
    part,
    plain,
    rule,
    writing,
)
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split

_EVERYTHING = (slice(None), slice(0, None))


def _is_positions(item: object, ndim: int | None = None) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.int32, torch.int64) and ndim in (None, item.ndim)


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.ndim > 0


def _drops_dimension(item: object) -> bool:
    return type(item) is int or _is_positions(item, 0)


def _is_list(item: object) -> bool:
    if type(item) is list:
        return all(type(each) is int for each in item)
    return type(item) is not Sliced and _is_positions(item, 1)


def _beside_the_rows(x: Sliced, index: object) -> tuple[tuple[Any, ...], Split, Any]:
    """The index for the local rows, the result's split, and what is left to pick along it, if anything.

    One list of positions keeps its dimension's place.
    """
    items: list[Any] = list(index) if type(index) is tuple else [index]
    lists = sum(map(_is_list, items))
    simple = sum(item is None or item is ... or type(item) is slice or _drops_dimension(item) for item in items)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    unnamed = x.ndim - sum(item is not None and item is not ... for item in items)
    need(len(items) - simple <= 1 and len(ellipses) <= 1 and unnamed >= 0)

    gap = ellipses[0] if ellipses else len(items)
    is_simple = lists + simple == len(items)
    items[gap : gap + 1] = [slice(None)] * unnamed
    place = [place for place, item in enumerate(items) if item is not None][x.split_.dim]
    across, items[place] = items[place], slice(None)
    need(is_simple or (_is_positions(across) and across.ndim))
    length = x.split_.length
    is_all = type(across) is slice and (across in _EVERYTHING or across.indices(length) == (0, length, 1))
    return (
        tuple(items),
        x.split_.at(sum(not _drops_dimension(item) for item in items[:place])),
        None if is_all else across,
    )


def _selected(x: Sliced, index: Tensor) -> Sliced:
    """Pick rows along the cut, as a graph net picks a node for each edge. The result is cut evenly."""
    dim = x.split_.dim
    keeps_shape = index.shape == (x.shape[dim],) and x.ndim > 1
    need(x.is_floating_point() and index.numel() and len(index) > 1 and (keeps_shape or has_own_rows(x)))
    items = x.split_ if keeps_shape else Split(dim, x.view_.rows_of(len(index)), inner=index.numel() // len(index))
    if x.split_.inner > 1 and index.ndim == 1 and len(index) % x.shape[dim] == 0:  # As each token for its k experts.
        items = x.split_._replace(inner=x.split_.inner * len(index) // x.shape[dim])
    result = x.like(routes.take(x, plain(index, "an index").flatten(), items), items)
    return result if index.ndim == 1 else only_sliced(result.unflatten(dim, index.shape))


def _narrowed(x: Sliced, window: slice) -> Sliced:
    """A view of a stretch of rows, as for shifted labels. Each device keeps those that it has."""
    split = x.split_
    start, stop, step = window.indices(split.length)
    need(has_own_rows(x) and step == split.outer == split.inner == 1 and stop - start > split.length / 2)

    def kept(own: range) -> range:
        return range(len(own))[max(0, start - own.start) : max(0, stop - own.start)]

    rows = split.rows.resized([len(kept(own)) for own in split.rows.ranges])
    rows.are_thin = True  # The local strides do not tell the global ones.
    local = split.rows.each(lambda own, local: local.narrow(split.dim, kept(own).start, len(kept(own))), x.local)
    result = x.like(local, Split(split.dim, rows))
    strides, offset = x.global_layout()
    result.layout_ = Layout(strides, offset + start * strides[split.dim])
    return result


def _picked_in_each_row(x: Sliced, rows: Tensor, *others: Tensor) -> Tensor:
    """``x[arange(len(x))[:, None], columns]``."""
    only_sliced(x, [rows])
    need(x.split_.dim == 0 and all(each.ndim <= rows.ndim for each in others))
    need(rows.shape[0] == rows.numel() == x.shape[0] and x.view_.is_arange(rows))
    parts = [part(each, x.split_.at(-rows.ndim)) for each in others]

    def of_rows(_: range, local: Tensor, *own: Tensor) -> Tensor:
        count = local.shape[0]
        return local[(torch.arange(count, device=local.device).view(count, *rows.shape[1:]), *own)]

    result = x.like(x.split_.rows.each(of_rows, x.local, *parts))
    # Pooled features are replicated, which decides the numbers that a seed gives their dropout.
    is_pooled = x.is_floating_point() and rows.ndim == 1 and x.ndim > 1 + len(others)
    return result.gathered("pooling") if is_pooled else result


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    """Each rank keeps what the mask leaves of its rows, and all learn how much that is."""
    first = first_sliced([mask, x])
    split = first.split_
    need(split.dim == 0 and split.outer == 1 and mask.shape == x.shape[: mask.ndim])
    local = part(x, split)[part(mask, split)]
    by_rank = first.view_.group.exchange(first.tag("mask"), [len(each) for each in parts_of(local)])
    rows = split.rows.resized([size for own in by_rank for size in own])
    result = first.like(local, Split(0, rows))
    return result if rows.total > 1 else result.gathered("a mask")  # A dimension of 1 could broadcast.


@rule(Tensor.__getitem__)
def _get(func: Any, x: Tensor, index: Any) -> Tensor:
    if picks_from_a_row(x, index):
        return pick(x, index)
    if _is_mask(index):
        return _masked(x, index)
    if type(index) is Sliced and type(x) is not Sliced and _is_positions(index):  # A table.
        return index.like(x[index.local])
    x = only_sliced(x)
    if type(index) is int and index == 0 == x.split_.dim:
        return first_row(x)
    if type(index) is tuple and len(index) > 1 and all(map(_is_positions, index)) and index[0].ndim and index[1].ndim:
        return _picked_in_each_row(x, *index)
    local_index, split, across = _beside_the_rows(x, index)
    result = x.like(x.local[local_index], split)
    if across is None:
        return result
    if type(across) is slice:
        return _narrowed(result, across)
    need(_is_positions(across) and across.ndim and (result.shape == x.shape or has_own_rows(x)))
    return _selected(result, across.where(across >= 0, across + split.length))


@rule(Tensor.__setitem__)
def _set(func: Any, x: Tensor, index: Any, value: Any) -> None:
    if picks_from_a_row(x, index) and type(value) is not Sliced and not getattr(value, "requires_grad", False):
        x.split_.rows.each(lambda own, local, *args: func(local, *args) if own else None, writing(x), index, value)
        return
    if _is_positions(index, 1) and isinstance(value, Tensor) and (type(x) is not Sliced or x.split_.dim == 0):
        assign_rows(x, index, value)
        return
    x = only_sliced(x)
    if _is_mask(index):
        need(index.ndim > x.split_.dim and index.shape == x.shape[: index.ndim])
        need(isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0))
        mask = part(index, x.split_)
        writing(x)[mask] = value
        return
    need(isinstance(value, int | float | Tensor))
    local_index, split, across = _beside_the_rows(x, index)
    need(across is None)
    ndim = sum(not _drops_dimension(item) for item in local_index)
    own_value = part(value, split.at(split.dim - ndim))
    writing(x)[local_index] = own_value


@rule("index_select")
def _index_select(func: Any, x: Tensor, dim: int, index: Tensor) -> Sliced:
    need(index.ndim == 1 and x.ndim)
    (dim,) = dims_of(x, dim)
    if type(x) is not Sliced:
        index = only_sliced(index)
        return index.like(x.index_select(dim, index.local), index.split_.at(dim))
    if dim == x.split_.dim:
        need(_is_positions(index))
        return _selected(x, index)
    return only_sliced(x, [index]).like(x.local.index_select(dim, index))
