"""Scatters along the sliced dimension, as when a graph net adds up the messages of its edges at their nodes."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view import origins, routes
from lightning_dpx.view.aliases import has_other_users
from lightning_dpx.view.rules.along import along_others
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


def _table_of(x: Tensor, items: Sliced, index: Tensor) -> Split:
    """How the target of a scatter is cut, or will be."""
    dim = items.split_.dim
    need(has_own_rows(items) and x.is_floating_point() and x.dtype == items.dtype and x.ndim == items.ndim)
    need(x.shape[dim] > 1 and items.shape == (*x.shape[:dim], len(index), *x.shape[dim + 1 :]))
    if type(x) is not Sliced:
        return Split(dim, items.view_.rows_of(x.shape[dim]))
    need(x.split_.dim == dim)
    return x.split_


def sliced_in_place(x: Tensor, items: Sliced, table: Split) -> Sliced:
    """Turn a plain target, such as new zeros, into a sliced tensor. No other tensor may use its memory."""
    if type(x) is Sliced:
        return x
    need(type(x) is Tensor and not x.requires_grad and x.is_contiguous() and not has_other_users(x))
    need(id(x) not in origins.of_weights(items.view_.rank))
    return items.like(table.cut(x).clone(), table).in_place_of(x)


def _at_owners(items: Sliced, index: Tensor, table: Split) -> tuple[Tensor, Tensor]:
    """Bring each item to the device that has its row. Returns the local index and the local items."""
    need(index.is_cpu and table.outer == 1 and ((index >= 0) & (index < table.length)).all())
    owners = routes.owners(table)[index]
    order = owners.argsort(stable=True)
    sizes = owners.bincount(minlength=len(table.rows.sizes)).tolist()
    arrived = Split(table.dim, table.rows.resized(sizes))
    own = table.rows.each(lambda rows, own: own - rows.start * table.inner, arrived.at(0).cut(index[order]))
    return own, routes.take(items, order, arrived)


@rule("index_add index_add_ scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def _scatter(func: Any, x: Tensor, dim: int, index: Tensor, *args: Any, **how: Any) -> Any:
    items = args[0] if args else how.get("src", how.get("source"))
    is_by_rows = "index" in func.__name__
    if type(items) is not Sliced or dims_of(items, dim) != [items.split_.dim]:
        need(not is_by_rows)
        return along_others(func, x, dim, (dim, index, *args), how)
    dim = items.split_.dim
    how = {name: value for name, value in how.items() if value is not items}
    line = [-1 if each == dim else 1 for each in range(items.ndim)]
    if not is_by_rows and items.ndim > 1:  # Its index has to be a vector that is expanded to the items' shape.
        need(type(index) is Tensor and index.shape == items.shape and index.numel())
        need(all(each == dim or size == 1 or not index.stride(each) for each, size in enumerate(index.shape)))
        index = index.as_strided([index.shape[dim]], [index.stride(dim)])
    need(index.ndim == 1 and index.dtype in (torch.int32, torch.int64))
    table = _table_of(x, items, index)
    index = plain(index, "an index")

    def run(target: Tensor, own_index: Tensor, own: Tensor) -> Tensor:
        own_index = own_index if is_by_rows else own_index.view(line).expand_as(own)
        return func(target, dim, own_index, own, *args[1:], **how)

    is_in_place = func.__name__.endswith("_")
    if "add" in func.__name__ or ("sum" in (*args[1:], how.get("reduce")) and how.get("include_self", True)):
        x = sliced_in_place(x, items, table) if is_in_place else x
        sums = routes.add_up(items, index, table, lambda zeros, own_index: run(zeros, own_index, items.local))
        return x.add_(items.like(sums, table)) if is_in_place else x + items.like(sums, table)
    own = _at_owners(items, index, table)  # A maximum shares its gradient between ties, and so needs them together.
    if not is_in_place:
        return items.like(run(part(x, table), *own), table)
    run(writing(sliced_in_place(x, items, table)), *own)
    return x


def assign_rows(x: Tensor, index: Tensor, items: Tensor) -> None:
    """``x[index] = items``, as when a detector puts its regions from several levels in order."""
    first = first_sliced([items, x])
    need(type(index) is not Sliced and first.split_.dim == 0 and has_own_rows(first) and items.ndim)
    if type(items) is not Sliced:
        split = Split(0, first.view_.rows_of(len(items)))
        items = first.like(split.cut(items), split)
    table = _table_of(x, items, index)
    own_index, own = _at_owners(items, index, table)
    writing(sliced_in_place(x, items, table))[own_index] = own


@rule("index_copy_")
def _index_copy(func: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Sliced:
    x = only_sliced(x, [index])
    need(source.ndim == x.ndim and index.ndim == 1)
    if dims_of(x, dim) == [0] == [x.split_.dim]:
        assign_rows(x, index, source)
        return x
    need(dims_of(x, dim) != [x.split_.dim])
    own = part(source, x.split_)
    func(writing(x), dim, index, own)
    return x
