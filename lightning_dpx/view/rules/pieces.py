"""Split a large tensor of sequences along the cut, and join the pieces again, with no exchange.

That is how losses save memory on logits: ``torch.stack([row.logsumexp(-1) for row in logits])``. A piece stays on the
devices that have its rows, and the others have an empty one. Small tensors and inputs are better gathered.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeGuard

import torch
from torch import Tensor

from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.layout import Layout
from lightning_dpx.view.rules.along import along_others
from lightning_dpx.view.rules.table import dims_of, need, only_sliced, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split

LEAST_ELEMENTS = 2**15  # Of a piece, which may well take an exchange of its own later.


class _Stretch(Rows):
    """Some positions along the cut dimension of a tensor with the split ``source``."""

    def __init__(self, source: Split, positions: range, *, is_row: bool = False) -> None:
        rows = source.rows
        own = [range(each.start * source.inner, each.stop * source.inner) for each in rows.ranges]
        sizes = [len(range(max(each.start, positions.start), min(each.stop, positions.stop))) for each in own]
        super().__init__(sizes, rows.rank, rows.devices)
        self.source = source
        self.positions = positions
        self.is_row = is_row  # Then one device has all of it, on any device count.
        self.are_thin = True  # The local strides do not tell the global ones.


def _need_large(x: Sliced, pieces: int) -> None:
    are_tokens = x.ndim == 3 or (x.ndim == 2 and x.split_.inner > 1)
    need(are_tokens and x.dtype.is_floating_point and x.split_.dim == 0 and x.numel() >= pieces * LEAST_ELEMENTS)


def _view_of(x: Sliced, local: Tensor, split: Split, start: int) -> Sliced:
    piece = x.like(local, split)
    strides, offset = x.global_layout()
    piece.layout_ = Layout(strides[-piece.ndim :], offset + start * strides[0])
    return piece


def split_rows(x: Sliced, sizes: Sequence[int]) -> tuple[Sliced, ...]:
    _need_large(x, len(sizes))
    need(min(sizes) > 1)  # A dimension of 1 could broadcast.
    split = x.split_
    if split.outer > 1:  # Then it undoes a `cat`.
        block = split.length // split.outer
        need(not any(size % block for size in sizes))
        blocks = x.local.unflatten(0, (split.outer, -1)).split([size // block for size in sizes])
        return tuple(x.like(own.flatten(0, 1), split._replace(outer=len(own))) for own in blocks)
    starts = [0, *accumulate(sizes)]

    def own_pieces(rows: range, local: Tensor) -> Sequence[Tensor]:
        return local.tensor_split([max(0, start - rows.start * split.inner) for start in starts[1:-1]])

    return tuple(
        _view_of(x, own, Split(0, _Stretch(split, range(start, stop))), start)
        for own, start, stop in zip(split.rows.each(own_pieces, x.local), starts, starts[1:])
    )


@rule("split split_with_sizes")
def _split(func: Any, x: Tensor, sizes: Any, dim: int = 0) -> Any:
    x = only_sliced(x)
    if dims_of(x, dim) != [x.split_.dim]:
        return along_others(func, x, dim, (sizes, dim), {})
    return split_rows(x, [len(each) for each in func(torch.empty(x.shape, device="meta"), sizes, dim)])


def _as_row(x: Sliced, row: int, local: Tensor, tokens: Split) -> Sliced:
    """A row is cut along its tokens, of which one device has all."""
    need(x.shape[1] > 1)
    positions = range(row * x.shape[1], (row + 1) * x.shape[1])
    return _view_of(x, local, Split(0, _Stretch(tokens, positions, is_row=True)), row)


@rule("unbind")
def _unbind(func: Any, x: Tensor, dim: int = 0) -> Any:
    x = only_sliced(x)
    split = x.split_
    if dims_of(x, dim) != [split.dim]:
        return along_others(func, x, dim, (dim,), {})
    _need_large(x, len(x))
    need(x.ndim == 3 and split.outer == 1)

    def own_rows(rows: range, local: Tensor) -> Sequence[Tensor]:
        nothing = local[:0].flatten(0, 1)  # It is in the graph, so that this rank meets the others in the backward.
        return [nothing] * rows.start * split.inner + [*local] + [nothing] * (len(x) - rows.stop * split.inner)

    tokens = split._replace(inner=split.inner * x.shape[1])
    return tuple(_as_row(x, row, own, tokens) for row, own in enumerate(split.rows.each(own_rows, x.local)))


def first_row(x: Sliced) -> Sliced:
    """``x[0]`` of flattened tokens, of which a mixture of experts asks only the size."""
    split = x.split_
    _need_large(x, split.rows.total)
    need(x.ndim == 3 and split.outer == 1 and split.inner > 1)
    local = split.rows.each(lambda rows, local: local[: int(0 in rows)].flatten(0, 1), x.local)
    return _as_row(x, 0, local, split._replace(inner=split.inner * x.shape[1]))


def picks_from_a_row(x: Tensor, index: object) -> TypeGuard[Sliced]:
    """Whether plain masks or positions index a row, as a detector's loss does for each image.

    That must take no exchange, or the devices would work on their rows in turn.
    """
    if type(x) is not Sliced or type(x.split_.rows) is not _Stretch or not x.split_.rows.is_row:
        return False
    tensors = [each for each in leaves([index]) if isinstance(each, Tensor)]
    return any(each.ndim for each in tensors) and Sliced not in map(type, tensors)


def pick(x: Sliced, index: Any) -> Tensor:
    """``x[index]`` for a row. The result stays on the row's device."""
    shape = torch.empty((), dtype=torch.bool, device=x.device).expand(x.shape)[index].shape
    rows = x.split_.rows
    source = Split(0, rows.resized([shape[0] if size else 0 for size in rows.sizes]))
    local = rows.each(lambda own, local, at: local[at] if own else local.reshape(0, *shape[1:]), x.local, index)
    result = x.like(local, Split(0, _Stretch(source, range(shape[0]), is_row=True)))
    return result if shape[0] > 1 else result.gathered("indexing")  # A dimension of 1 could broadcast.


def joined(tensors: Sequence[Tensor], dim: int) -> Sliced | None:
    """``torch.cat`` of what has been computed from each piece of one tensor. None unless these are several pieces."""
    pieces = [each for each in tensors if type(each) is Sliced]
    stretches = [each.split_.rows for each in pieces if type(each.split_.rows) is _Stretch]
    if len(set(map(id, stretches))) < 2:
        return None
    source = stretches[0].source  # In any other order, the usual rule would bring them all to one device.
    need(dim == 0 and len(stretches) == len(tensors) and all(each.source is source for each in stretches))
    need(all(each.split_ == Split(0, each.split_.rows) for each in pieces))
    starts, stops = zip(*((each.positions.start, each.positions.stop) for each in stretches))
    need((0, *stops) == (*starts, source.length))
    return pieces[0].like(torch.cat([each.local for each in pieces]), source)
