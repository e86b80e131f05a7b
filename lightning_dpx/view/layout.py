"""Lay gathered tensors out in memory as one device has them. Strides decide whether ``reshape`` gives a view."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Where the elements of the global tensor would lie in its storage."""

    strides: tuple[int, ...]
    offset: int

    def end(self, shape: Sequence[int]) -> int:
        """The storage's least length."""
        return self.offset + 1 + sum(max(0, size - 1) * step for size, step in zip(shape, self.strides))


def with_strides(whole: Tensor, strides: Sequence[int]) -> Tensor:
    """A contiguous tensor with its dimensions in the order of ``strides``. A gap in those shrinks to one element."""
    own = list(whole.stride())
    span = given_span = 1
    for dim in sorted((dim for dim, size in enumerate(whole.shape) if size > 1), key=strides.__getitem__):
        own[dim] = span + (strides[dim] != given_span)
        span = own[dim] * whole.shape[dim]
        given_span = strides[dim] * whole.shape[dim]
    return whole if tuple(own) == whole.stride() else whole.new_empty_strided(whole.shape, own).copy_(whole)


def as_aliases(wholes: Sequence[Tensor], layouts: Sequence[Layout], graphs: Sequence[int]) -> list[Tensor]:
    """The same values, as views of one storage. To autograd, those with one number in ``graphs`` have one base.

    Where they overlap, the gradient goes to the first.
    """
    start = min(layout.offset for layout in layouts)
    memory = wholes[0].new_zeros(max(layout.end(whole.shape) for whole, layout in zip(wholes, layouts)) - start)
    bases: dict[int, Tensor] = defaultdict(lambda: memory.data)
    members = list(zip(wholes, layouts, graphs))
    for whole, (strides, offset), graph in reversed(members):
        once = whole[tuple(slice(None if step else 1) for step in strides)]  # Without what `expand` repeats.
        bases[graph].as_strided(once.shape, strides, offset - start).copy_(once)
    return [
        torch.as_strided(bases[graph], whole.shape, strides, offset - start)
        for whole, (strides, offset), graph in members
    ]
