"""Which part of a tensor a rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Rows:
    """How many of a batch's rows each rank has, in order."""

    def __init__(self, sizes: Sequence[int], rank: int) -> None:
        self.sizes = tuple(sizes)
        self.start = sum(sizes[:rank])
        self.own = sizes[rank]
        self.total = sum(sizes)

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

    @property
    def own_length(self) -> int:
        return self.outer * self.rows.own * self.inner

    def at(self, dim: int) -> "Split":
        return Split(dim, self.rows, self.outer, self.inner)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part."""
        rows = self.rows
        if self.outer == 1:
            return whole.narrow(self.dim, rows.start * self.inner, rows.own * self.inner)
        return self.rows_back(self.rows_first(whole, rows.total).narrow(0, rows.start, rows.own))

    def rows_first(self, tensor: Tensor, count: int) -> Tensor:
        """(..., dim, ...) as (rows, ..., outer, inner, ...)."""
        return tensor.unflatten(self.dim, (self.outer, count, self.inner)).movedim(self.dim + 1, 0)

    def rows_back(self, tensor: Tensor) -> Tensor:
        """Undo ``rows_first``."""
        return tensor.movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)
