"""Describe the values that a segment starts from, such that one trace serves all sizes of the same kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dpx.view.layout import Layout
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.view import View

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format)


class Opaque:
    """A value that a trace cannot use. The nodes that take it run between segments."""


class Number(NamedTuple):
    """A size that may change. The signature holds its place among the numbers, and not its value."""

    place: int


class TensorKind(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...] | None  # None if it is contiguous.
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class SlicedKind(NamedTuple):
    parts: tuple[TensorKind, ...]
    dim: int
    total: Any
    sizes: tuple[Any, ...]  # One is None, and follows from the others.
    outer: Any
    inner: Any
    are_thin: bool
    layout: Any


def exact_kind(value: Any, example: object) -> object:
    """All that a rule may look at in a value, and that Dynamo's guards leave open. Each call asks, so it is quick."""
    kind = type(value)
    if kind is Sliced:
        split = value.split_
        return value.global_shape, split, type(split.rows), value.layout_, parts_of(value.local)[0].stride()
    if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
        return value.shape, value.stride()
    return value if kind in _CONSTANTS and not isinstance(example, torch.SymFloat) else kind


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _holder(rows: Rows, index: int) -> object:
    return index if rows.devices or index == rows.rank else "elsewhere"


class Signature:
    """The kinds of some values, and apart from them the numbers that may change. Equal numbers share a place."""

    def __init__(self, values: Sequence[Any], examples: Sequence[Any], view: View, *, is_static: bool) -> None:
        self._places: dict[tuple[str, int], Number] = {}
        self._is_static = is_static
        self.values = tuple(map(self._kind_of, values, examples))
        self.batch_sizes = tuple(self._places.get(("size", each), each) for each in view.policy.batch_sizes)
        self.numbers = [number for _, number in self._places]
        self.strides = [number.place for (category, _), number in self._places.items() if category == "stride"]

    def _number(self, value: int, may_change: bool, category: str = "size") -> Any:
        if value < 2 or self._is_static or not may_change:
            return value
        return self._places.setdefault((category, value), Number(len(self._places)))

    def _kind_of(self, value: Any, example: Any) -> object:
        kind = type(value)
        if kind in _CONSTANTS:
            is_symbolic = isinstance(example, torch.SymInt)
            return (
                Opaque if isinstance(example, torch.SymFloat) else self._number(value, True) if is_symbolic else value
            )
        is_sliced = kind is Sliced and type(value.split_.rows) is Rows
        if not (is_sliced or (kind in (Tensor, nn.Parameter) and value.layout == torch.strided)):
            return Opaque
        sizes = example.shape if isinstance(example, Tensor) and example.ndim == value.ndim else value.shape
        changing = [isinstance(size, torch.SymInt) and size.node.maybe_as_int() is None for size in sizes]
        return self._of_sliced(value, changing) if is_sliced else self._of_tensor(value, changing)

    def _of_tensor(self, x: Tensor, changing: Sequence[bool], cut: int | None = None) -> TensorKind:
        """The size along ``cut`` follows from the split."""
        shape = tuple(None if dim == cut else self._number(x.shape[dim], each) for dim, each in enumerate(changing))
        is_contiguous = x.stride() == _contiguous_strides(x.shape)
        strides = None if is_contiguous else tuple(self._number(each, any(changing), "stride") for each in x.stride())
        return TensorKind(shape, strides, x.dtype, x.device, x.requires_grad)

    def _of_sliced(self, x: Sliced, changing: Sequence[bool]) -> SlicedKind:
        dim, rows, outer, inner = x.split_
        layout = None
        if x.layout_ is not None:
            layout = tuple(
                self._number(each, any(changing), "stride") for each in (*x.layout_.strides, x.layout_.offset)
            )
        # This process's counts share no place with others, or even and uneven slices would get different code.
        derived = max(range(len(rows.sizes)), key=lambda index: index != rows.rank)
        sizes = [
            None if index == derived else self._number(size, changing[dim], f"rows {_holder(rows, index)}")
            for index, size in enumerate(rows.sizes)
        ]
        return SlicedKind(
            tuple(self._of_tensor(part, changing, dim) for part in parts_of(x.local)),
            dim,
            self._number(rows.total, changing[dim]),
            tuple(sizes),
            self._number(outer, changing[dim]),
            self._number(inner, changing[dim]),
            rows.are_thin,
            layout,
        )


@dataclass(frozen=True, eq=False)
class _Span:
    """A ``range`` whose ends may be symbolic."""

    start: int
    stop: int

    def __len__(self) -> int:
        return int(self.stop - self.start)

    def __bool__(self) -> bool:
        return bool(self.stop > self.start)

    def __iter__(self) -> Any:
        return iter(range(self.start, self.stop))

    def __contains__(self, row: Any) -> bool:
        return bool(self.start <= row < self.stop)


class SymbolicRows(Rows):
    """Rows whose counts may be symbolic."""

    def _range_of(self, index: int) -> Any:
        start = sum(self.sizes[:index])
        return _Span(start, start + self.sizes[index])


class Fakes:
    """Makes fake values of a signature's kinds."""

    def __init__(self, symbols: Sequence[Any], view: View, new_tensor: Callable[..., Tensor]) -> None:
        self._symbols = symbols
        self._view = view
        self._new_tensor = new_tensor

    def number(self, kind: Any) -> Any:
        return self._symbols[kind.place] if type(kind) is Number else kind

    def value(self, kind: Any) -> Any:
        if type(kind) is TensorKind:
            return self._tensor(kind, None)
        if type(kind) is not SlicedKind:
            return self.number(kind)
        view = self._view
        rest = self.number(kind.total) - sum(self.number(size) for size in kind.sizes if size is not None)
        sizes = [rest if size is None else self.number(size) for size in kind.sizes]
        rows = SymbolicRows(sizes, view.group.rank, view.devices)
        rows.are_thin = kind.are_thin
        split = Split(kind.dim, rows, self.number(kind.outer), self.number(kind.inner))
        counts = rows.sizes if view.devices else [rows.own]
        parts = [self._tensor(part, split.outer * count * split.inner) for part, count in zip(kind.parts, counts)]
        sliced = Sliced(Parts(parts, view.devices) if view.devices else parts[0], split, view)
        if kind.layout is not None:
            *strides, offset = map(self.number, kind.layout)
            sliced.layout_ = Layout(tuple(strides), offset)
        return sliced

    def _tensor(self, kind: TensorKind, length: Any) -> Tensor:
        shape = [length if size is None else self.number(size) for size in kind.shape]
        strides = None if kind.strides is None else list(map(self.number, kind.strides))
        return self._new_tensor(kind, shape, strides)
