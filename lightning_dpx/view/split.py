"""Which part of a tensor a process holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.view.parts import Parts, on_each_device


class Rows:
    """How many of a batch's rows each device has, in order."""

    def __init__(self, sizes: Sequence[int], rank: int, devices: Sequence[torch.device] = ()) -> None:
        """``devices`` are given where this process drives them all."""
        self.sizes = tuple(sizes)
        self.rank = rank
        self.devices = devices
        self.own = sizes[rank]
        self.total = sum(sizes)
        self._range = self._range_of(rank)

    def _range_of(self, index: int) -> range:
        start = sum(self.sizes[:index])
        return range(start, start + self.sizes[index])

    def each(self, func: Callable[..., Any], /, *args: Any) -> Any:
        """For work that depends on which rows it is for. ``func`` gets their range, and then the arguments."""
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


class Split(NamedTuple):
    """Dimension ``dim`` is (outer, rows, inner), flattened. (time x batch) has an outer, (batch x heads) an inner."""

    dim: int
    rows: Rows
    outer: int = 1
    inner: int = 1

    @property
    def length(self) -> int:
        return self.outer * self.rows.total * self.inner

    def at(self, dim: int) -> "Split":
        return Split(dim, self.rows, self.outer, self.inner)

    def cut(self, whole: Tensor) -> Tensor:
        """This process's part."""
        if self.outer == 1:
            return self.rows.make(lambda own: whole.narrow(self.dim, own.start * self.inner, len(own) * self.inner))
        return self.rows.make(lambda own: self.rows_back(self.rows_first(whole).narrow(0, own.start, len(own))))

    def rows_first(self, tensor: Tensor) -> Tensor:
        """(..., dim, ...) as (rows, ..., outer, inner, ...)."""
        count = tensor.shape[self.dim] // (self.outer * self.inner)
        return tensor.unflatten(self.dim, (self.outer, count, self.inner)).movedim(self.dim + 1, 0)

    def rows_back(self, tensor: Tensor) -> Tensor:
        """Undo ``rows_first``."""
        return tensor.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)
