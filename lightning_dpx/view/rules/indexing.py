"""Indexing, where the index passes over the sliced dimension, is a mask over it, or is itself sliced."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.rules.table import dims_of, first_sliced, need, only_sliced, part, rule, writing
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split


def _is_positions(item: object, ndim: int) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.int32, torch.int64) and item.ndim == ndim


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.ndim > 0


def _drops_dimension(item: object) -> bool:
    return type(item) is int or _is_positions(item, 0)


def _is_list(item: object) -> bool:
    if type(item) is list:
        return all(type(each) is int for each in item)
    return type(item) is not Sliced and _is_positions(item, 1)


def _beside_the_rows(x: Sliced, index: object) -> tuple[tuple[Any, ...], Split]:
    """The index for the local rows, and the result's split. One list of positions keeps its dimension's place."""
    items: list[Any] = list(index) if type(index) is tuple else [index]
    lists = sum(map(_is_list, items))
    simple = sum(item is None or item is ... or type(item) is slice or _drops_dimension(item) for item in items)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    unnamed = x.ndim - sum(item is not None and item is not ... for item in items)
    need(lists <= 1 and lists + simple == len(items) and len(ellipses) <= 1 and unnamed >= 0)

    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * unnamed
    place = [place for place, item in enumerate(items) if item is not None][x.split_.dim]
    length = x.split_.length
    need(type(items[place]) is slice and items[place].indices(length) == (0, length, 1))
    items[place] = slice(None)
    return tuple(items), x.split_.at(sum(not _drops_dimension(item) for item in items[:place]))


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    """Each rank keeps what the mask leaves of its rows, and all learn how much that is."""
    first = first_sliced([mask, x])
    split = first.split_
    need(split.dim == 0 and split.outer == 1 and mask.shape == x.shape[: mask.ndim])
    local = part(x, split)[part(mask, split)]
    by_rank = first.view_.group.exchange(first.tag("mask"), [len(each) for each in parts_of(local)])
    rows = Rows([size for own in by_rank for size in own], split.rows.rank, split.rows.devices)
    result = first.like(local, Split(0, rows))
    return result if rows.total > 1 else result.gathered("a mask")  # A dimension of 1 could broadcast.


@rule(Tensor.__getitem__)
def _get(func: Any, x: Tensor, index: Any) -> Tensor:
    if _is_mask(index):
        return _masked(x, index)
    if type(index) is Sliced and type(x) is not Sliced and _is_positions(index, index.ndim):  # A table.
        return index.like(x[index.local])
    x = only_sliced(x)
    local_index, split = _beside_the_rows(x, index)
    return x.like(x.local[local_index], split)


@rule(Tensor.__setitem__)
def _set(func: Any, x: Tensor, index: Any, value: Any) -> None:
    x = only_sliced(x)
    if _is_mask(index):
        need(index.ndim > x.split_.dim and index.shape == x.shape[: index.ndim])
        need(isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0))
        mask = part(index, x.split_)
        writing(x)[mask] = value
        return
    need(isinstance(value, int | float | Tensor))
    local_index, split = _beside_the_rows(x, index)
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
    need(dim != only_sliced(x, [index]).split_.dim)
    return x.like(x.local.index_select(dim, index))
