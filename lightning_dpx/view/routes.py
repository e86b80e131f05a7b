"""Move only those rows between ranks that another rank needs, in place of gathering all.

An index pairs each of its *items* with a row of a *table*, as edges with nodes, and both are cut. A rank's *halo* is
the other ranks' rows that its items name. Every rank has all of the index, and so knows what to send without asking.
The host does not read an index on a GPU, since it would have to wait. Then all rows travel.
"""

import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_dpx.view.collectives import sum_over_ranks, swap_rows
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split


class _Route(NamedTuple):
    """One rank's part in the exchange for an index."""

    places: Tensor  # Of its items' rows, among its own followed by its halo.
    lent: Tensor  # Its rows in the other ranks' halos.
    lent_sizes: list[int]  # By rank.
    halo_sizes: list[int]
    name: str
    is_local: bool  # On all ranks, so that none exchanges.


def owners(split: Split) -> Tensor:
    """The device that has each position along the cut dimension."""
    return torch.repeat_interleave(torch.tensor(split.rows.sizes, device="cpu") * split.inner).repeat(split.outer)


@lru_cache(16)  # Each layer of a graph net asks for the same few.
def _work_out(index: bytes, table: Split, items: Split, rank: int, device: torch.device) -> _Route:
    positions = np.frombuffer(index, np.int64)
    length = table.length
    if positions.min() < 0 or positions.max() >= length:
        raise IndexError(f"The indices from {positions.min()} to {positions.max()} are out of range for {length} rows.")
    owner_of_row = owners(table).numpy()
    owner, reader = owner_of_row[positions], owners(items).numpy()
    is_foreign = owner != reader

    # As rank x length + position, rows sort by rank first.
    halo, in_halo = np.unique((owner * length + positions)[is_foreign & (reader == rank)], return_inverse=True)
    lent = np.unique((reader * length + positions)[is_foreign & (owner == rank)])
    in_own_rows = np.cumsum(owner_of_row == rank) - 1
    own = in_own_rows[positions[reader == rank]]
    own[is_foreign[reader == rank]] = in_own_rows[-1] + 1 + in_halo

    with torch.inference_mode(False):  # A later step may save them for its backward.
        tensors = [torch.from_numpy(each).to(device, non_blocking=True) for each in (own, in_own_rows[lent % length])]
    sizes = [np.bincount(each // length, minlength=len(table.rows.sizes)).tolist() for each in (lent, halo)]
    name = f"rows for the index {zlib.crc32(index):x}"
    return _Route(tensors[0], tensors[1], sizes[0], sizes[1], name, not is_foreign.any())


def _route(x: Sliced, index: Tensor, table: Split, items: Split) -> _Route | None:
    """The route for an index, or None if all rows travel or this process has them all."""
    group = x.view_.group
    if group.size == 1 or not index.is_cpu or not len(index):
        return None
    return _work_out(index.long().numpy().tobytes(), table.at(0), items.at(0), group.rank, x.device)


def _all_rows(x: Sliced) -> Tensor:
    return x.local if len(x.split_.rows.sizes) == 1 else x.gathered("rows for an index")


def take(table: Sliced, index: Tensor, items: Split) -> Tensor:
    """This process's part of ``index_select`` along the cut, for a result that is cut as ``items`` says."""
    dim = table.split_.dim
    route = _route(table, index, table.split_, items)
    if route is None:
        rows = _all_rows(table)
        own = items.at(0).cut(index.to(table.device, non_blocking=True))
        return rows.index_select(dim, own)
    if route.is_local:
        return table.local.index_select(dim, route.places)
    if table.ndim == 1:  # cat would leave an empty vector out of the second derivative, and its exchange with it.
        return take(table.like(table.local[:, None]), index, items)[:, 0]
    lent = table.local.index_select(dim, route.lent).movedim(dim, 0)
    halo = swap_rows(lent, route.lent_sizes, route.halo_sizes, table.view_.group, table.tag(route.name))
    return torch.cat([table.local, halo.movedim(0, dim)], dim).index_select(dim, route.places)


def add_up(items: Sliced, index: Tensor, table: Split, add: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """This process's part of the sums of items by row: the transpose of ``take``.

    ``add`` adds the local items to the zeros that it gets, at the index that it gets.
    """
    dim, local, group = table.dim, items.local, items.view_.group

    def sums(length: int, own_index: Tensor) -> Tensor:
        return add(local.new_zeros(*local.shape[:dim], length, *local.shape[dim + 1 :]), own_index)

    route = _route(items, index, table, items.split_)
    if route is None:
        terms = sums(table.length, items.split_.at(0).cut(index))
        return table.cut(sum_over_ranks(terms, group, items.tag("sums by an index")))
    sizes = [table.outer * table.rows.own * table.inner, sum(route.halo_sizes)]
    if route.is_local:
        return sums(sizes[0], route.places)
    own, halo = sums(sum(sizes), route.places)[..., None].split(sizes, dim)  # No empty vector, as in `take`.
    lent = swap_rows(halo.movedim(dim, 0), route.halo_sizes, route.lent_sizes, group, items.tag(route.name))
    return own.index_add(dim, route.lent, lent.movedim(0, dim)).squeeze(-1)


def recut(x: Sliced, new: Split) -> Tensor:
    """This process's part of a tensor under another split, as when tokens are exchanged for heads."""
    old = x.split_
    if x.view_.group.size == 1:
        return new.cut(_all_rows(x))
    if new.dim == old.dim:
        return take(x, torch.arange(new.length, device="cpu"), new)

    # The two tensors on the way are (new rows x old rows, ...), and lack the rows that are elsewhere.
    others = old.rows_first(x.local)
    within = new.at(new.dim + (1 if new.dim < old.dim else 2))
    sent = [size * old.rows.own for size in new.rows.sizes]
    received = [new.rows.own * size for size in old.rows.sizes]
    arrived = swap_rows(within.rows_first(others).flatten(0, 1), sent, received, x.view_.group, x.tag("another cut"))
    blocks = [block.unflatten(0, (new.rows.own, size)) for block, size in zip(arrived.split(received), old.rows.sizes)]
    return old.rows_back(within.rows_back(torch.cat(blocks, 1)))
