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


def with_strides(full: Tensor, strides: Sequence[int]) -> Tensor:
    """Lay a contiguous tensor out with its dimensions in the order of ``strides``. A gap shrinks to one element."""
    own = list(full.stride())
    span = given_span = 1
    for dim in sorted((dim for dim, size in enumerate(full.shape) if size > 1), key=strides.__getitem__):
        own[dim] = span + (strides[dim] != given_span)
        span = own[dim] * full.shape[dim]
        given_span = strides[dim] * full.shape[dim]
    return full if tuple(own) == full.stride() else full.new_empty_strided(full.shape, own).copy_(full)


def as_aliases(tensors: Sequence[Tensor], layouts: Sequence[Layout], graphs: Sequence[int]) -> list[Tensor]:
    """Copy the tensors into views of one storage. To autograd, those with one number in ``graphs`` have one base.

    Where they overlap, the gradient goes to the first.
    """
    if len({full.dtype for full in tensors}) > 1:
        return _as_complex_aliases(tensors, layouts, graphs)
    start = min(layout.offset for layout in layouts) // 2 * 2  # A complex number begins at an even place.
    memory = tensors[0].new_zeros(max(layout.end(full.shape) for full, layout in zip(tensors, layouts)) - start)
    bases: dict[int, Tensor] = defaultdict(lambda: memory.data)
    members = list(zip(tensors, layouts, graphs))
    for full, (strides, offset), graph in reversed(members):
        once = full[tuple(slice(None if step else 1) for step in strides)]  # Without what `expand` repeats.
        bases[graph].as_strided(once.shape, strides, offset - start).copy_(once)
    return [
        torch.as_strided(bases[graph], full.shape, strides, offset - start)
        for full, (strides, offset), graph in members
    ]


def _as_complex_aliases(tensors: Sequence[Tensor], layouts: Sequence[Layout], graphs: Sequence[int]) -> list[Tensor]:
    """``as_aliases`` where some tensors read the memory as complex numbers, and others as their parts."""

    def as_real(full: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        if not full.is_complex():
            return full, layout
        return torch.view_as_real(full), Layout((*(2 * step for step in layout.strides), 1), 2 * layout.offset)

    reals, real_layouts = zip(*map(as_real, tensors, layouts))
    aliases = as_aliases(reals, real_layouts, graphs)
    return [torch.view_as_complex(alias) if full.is_complex() else alias for full, alias in zip(tensors, aliases)]
