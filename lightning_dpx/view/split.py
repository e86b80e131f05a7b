"""Which part of a tensor a process holds."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_dpx.data.cutting import even_sizes
from lightning_dpx.view.layout import Layout
from lightning_dpx.view.parts import Parts, on_each_device

_WITH_ALL_ROWS: WeakSet[torch.UntypedStorage] = WeakSet()  # Storages in which a rank's rows lie among the others.


class Rows:
    """How many of a tensor's rows each device has, in order."""

    def __init__(self, sizes: Sequence[int], rank: int, devices: Sequence[torch.device] = ()) -> None:
        """``devices`` are given where this process drives them all."""
        self.sizes = tuple(sizes)
        self.rank = rank
        self.devices = devices
        self.own = sizes[rank]
        self.total = sum(sizes)
        self.are_thin = min(sizes) < 2 if devices else self.own < 2  # A device of this process has one row, or none.
        self._range = self._range_of(rank)

    def _range_of(self, index: int) -> range:
        start = sum(self.sizes[:index])
        return range(start, start + self.sizes[index])

    def resized(self, sizes: Sequence[int]) -> "Rows":
        """Other rows on the same devices."""
        return Rows(sizes, self.rank, self.devices)

    @property
    def ranges(self) -> list[range]:
        """Each device's rows."""
        return [self._range_of(index) for index in range(len(self.sizes))]

    def each(self, func: Callable[..., Any], /, *args: Any) -> Any:
        """Call ``func`` for each of this process's devices, with the range of its rows and then the arguments."""
        if not self.devices:
            return func(self._range, *args)
        return on_each_device(self.devices, lambda index, *own: func(self._range_of(index), *own), *args)

    def make(self, of_rows: Callable[[range], Tensor]) -> Tensor:
        """The local tensor, from a function that gives some rows of it."""
        if not self.devices:
            return of_rows(self._range)
        return Parts([of_rows(self._range_of(index)) for index in range(len(self.devices))], self.devices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows) and self.sizes == other.sizes

    def __hash__(self) -> int:
        return self.total


@lru_cache(4096)
def even_rows(total: int, count: int, rank: int, devices: tuple[torch.device, ...]) -> Rows:
    """Share ``total`` rows between ``count`` devices, as the loaders share a batch."""
    return Rows(even_sizes(total, count), rank, devices)


class Split(NamedTuple):
    """The dimension along which a tensor is cut, and how its rows lie in it.

    Dimension ``dim`` is (outer, rows, inner), flattened. (time x batch) has an outer, and (batch x heads) an inner.
    """

    dim: int
    rows: Rows
    outer: int = 1
    inner: int = 1

    @property
    def length(self) -> int:
        return self.outer * self.rows.total * self.inner

    def at(self, dim: int) -> "Split":
        return self if dim == self.dim else Split(dim, self.rows, self.outer, self.inner)

    def cut(self, full: Tensor) -> Tensor:
        """Return this process's part of a replicated tensor, as a view if it can be."""
        dim, rows, outer, inner = self
        if outer == 1:
            return rows.make(lambda own: full.narrow(dim, own.start * inner, (own.stop - own.start) * inner))
        return rows.make(lambda own: self.rows_back(self.rows_first(full).narrow(0, own.start, own.stop - own.start)))

    def take(self, full: Tensor) -> Tensor:
        """Return this process's part, to be a sliced tensor's rows. It has the views that ``full`` has."""
        if len(self.rows.sizes) == 1:
            return self.cut(full)
        if self.dim or full.stride(0) < max(full.stride()):
            return self.cut(full).clone()
        _WITH_ALL_ROWS.add(full.untyped_storage())
        return self.cut(full)

    def global_layout(self, local: Tensor) -> Layout:
        """Work out the global layout from a part with several rows.

        Its storage is blocks of ``rows.own`` rows, and each block grows to all rows.
        """
        row = local.stride(self.dim) * self.inner
        if not row or local.untyped_storage() in _WITH_ALL_ROWS:
            return Layout(local.stride(), int(local.storage_offset()))

        def grown(distance: int) -> int:
            blocks, rest = divmod(distance, row * self.rows.own)
            return blocks * row * self.rows.total + rest

        return Layout(tuple(map(grown, local.stride())), grown(int(local.storage_offset())))

    def rows_first(self, tensor: Tensor) -> Tensor:
        """Rearrange (..., dim, ...) as (rows, ..., outer, inner, ...)."""
        count = tensor.shape[self.dim] // (self.outer * self.inner)
        return tensor.unflatten(self.dim, (self.outer, count, self.inner)).movedim(self.dim + 1, 0)

    def rows_back(self, tensor: Tensor) -> Tensor:
        """Undo ``rows_first``."""
        return tensor.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)
