"""Follow the global strides of a tensor of which a device has one row, or none.

Such a slice is contiguous in ways that the global tensor is not, so ``contiguous`` and ``reshape`` would give a view
where one device makes a copy. Unless the rows are first in memory and have no gaps, torch's meta kernels are asked.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view.aliases import share_memory
from lightning_dpx.view.arguments import leaves, mapped
from lightning_dpx.view.layout import Layout
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.sliced import Sliced

_MOST_KNOWN = 4096
_known: dict[object, list[tuple[Layout, bool]]] = {}


class _Operand:
    """What a meta kernel needs to know of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._layout = tensor.global_layout() if type(tensor) is Sliced else Layout(tensor.stride(), 0)

    def __repr__(self) -> str:
        return f"{self._shape}{self._dtype}{self._layout.strides}{self._layout.offset}"

    def on_meta(self) -> Tensor:
        memory = torch.empty(self._layout.end(self._shape), dtype=self._dtype, device="meta")
        return memory.as_strided(self._shape, *self._layout)


def follow_layout(results: object, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Give a rule's results their global layout, and memory of their own if they have that on one device."""
    if type(results) is Sliced and _is_dense(results) and all(map(_is_usual, args)):  # The usual calls, at least cost.
        return
    operands = [each for each in leaves((args, kwargs)) if type(each) is Sliced]
    sliced = [each for each in leaves([results]) if type(each) is Sliced]
    if not sliced or any(sliced[0] is each for each in operands):
        return
    call = mapped((args, kwargs), lambda each: _Operand(each) if isinstance(each, Tensor) else each)
    layouts = _on_meta(func, call) if sliced[0].view_.is_traced else _remembered(func, call)
    for result, (layout, is_view) in zip(sliced, layouts):
        result.form = None
        parts = [part for each in operands for part in parts_of(each.local)]
        if not is_view and any(share_memory(own, part) for own in parts_of(result.local) for part in parts):
            result.local = result.local.clone()
        if not (_is_dense(result) and layout == result.global_layout()):
            result.layout_ = layout


def _remembered(func: Any, call: Any) -> list[tuple[Layout, bool]]:
    """Meta kernels are slow, and pieces of a tensor have no replays."""
    key = func, repr(call)
    if key not in _known:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = _on_meta(func, call)
    return _known[key]


def _is_usual(value: object) -> bool:
    return type(value) is not Sliced or (value.layout_ is None and value.split_.dim == 0 and value.split_.outer == 1)


def _is_dense(x: Sliced) -> bool:
    """Whether its rows are first in memory, with no gaps between them."""
    split = x.split_
    return split.dim == 0 and split.outer == 1 and x.local.stride(0) * x.global_shape[0] == x.numel()


def _on_meta(func: Any, call: Any) -> list[tuple[Layout, bool]]:
    """Each result's layout, and whether it is a view."""
    args, kwargs = mapped(call, lambda each: each.on_meta() if type(each) is _Operand else each)
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
    try:
        results = leaves([func(*args, **kwargs)])
    except (RuntimeError, TypeError):  # It needs values, as a mask does, or another device. Its result is a new one.
        return []
    return [
        (Layout(each.stride(), each.storage_offset()), any(share_memory(each, operand) for operand in operands))
        for each in results
    ]
