"""Measure how much of a step's arithmetic runs replicated, and say where. It decides nothing."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from lightning_dpx.errors import IdleDevicesWarning, users_line
from lightning_dpx.patching import attributes_set
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import inside
from lightning_dpx.view.view import View
from lightning_dpx.view.wrapper import WrapperTensor

_PRODUCTS = re.compile(
    r"linear|_*r?matmul_*|.*b?mm|einsum|tensordot|cdist|conv(_transpose)?\dd|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?"
    r"|.*attention.*|linalg_.*"
)
_FOR_EACH_ELEMENT = 8  # Multiply-adds that take as long as any other operation does for one element.
_NEGLIGIBLE = 2**24  # Multiply-adds that take about as long as a few exchanges.
_TOLERATED_SHARE = 0.15
_REMEDIES = {
    "kernel": "Declare how the kernel maps rows, with lightning_dpx.local_map.",
    "no rule": "Along a dimension other than the batch's, most operations run on each device's rows.",
    "replicated": "The work is shared from the next layer with weights on, so put it into one, such as nn.Linear.",
}


class _Source(NamedTuple):
    """Where replicated work was done."""

    layer: str
    operation: str
    line: str
    kind: str  # A key of _REMEDIES.


class Meter(TorchFunctionMode):
    """Estimates the multiply-adds of each operation from global shapes, also where it cannot look into a kernel."""

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view = view
        self._names = {id(layer): name for name, layer in view.rank.module.named_modules()}
        self._shared = 0.0
        self._replicated: Counter[_Source] = Counter()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        view = self._view
        with self, attributes_set(view, {"meter": self, "eager_only": (*view.eager_only, self.paused)}):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the stack of modes, wherever in it the meter is."""
        modes = torch.overrides._get_current_function_mode_stack()
        place = next((place for place, mode in enumerate(modes) if mode is self), None)
        _set_modes([mode for mode in modes if mode is not self])
        try:
            yield
        finally:
            if place is not None:
                modes = torch.overrides._get_current_function_mode_stack()
                _set_modes([*modes[:place], self, *modes[place:]])

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(func, "__name__", "")
        is_kernel = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and "aten" not in str(func)
        return self.run(name, func, args, kwargs or {}, is_kernel=is_kernel)

    def run(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, *, is_kernel: bool) -> Any:
        """Call ``func``, and count its work. A kernel counts as a product of its operands, unless it shows more."""
        view = self._view
        if view.is_local or torch.jit.is_tracing():  # In a trace, sizes are tensors.
            return func(*args, **kwargs)
        fallbacks = view.fallbacks
        counted = self._shared + self._replicated.total() if is_kernel else 0
        result = func(*args, **kwargs)
        operands = [inside(each) for each in leaves((args, kwargs)) if isinstance(each, Tensor) and not is_lazy(each)]
        work = work_of(name, operands, result, is_kernel=is_kernel)
        if is_kernel:
            work = max(0, work - (self._shared + self._replicated.total() - counted))
        has_rows = any(type(each) is Sliced and each.view_ is view and each.replica is None for each in operands)
        if has_rows and view.fallbacks == fallbacks:
            self.add(name, work, None)
        else:
            self.add(name, work, "kernel" if is_kernel else "no rule" if has_rows else "replicated")
        return result

    def add(self, name: str, work: float, kind: str | None) -> None:
        """Count an operation's work. ``kind`` is why it is replicated, if it is."""
        if kind is None:
            self._shared += work
        elif work:
            self._replicated[_Source(self._layer(sys._getframe()), name, users_line(), kind)] += round(work)

    def _layer(self, frame: FrameType | None) -> str:
        """The name of the innermost module that is running, without the numbers of repeated blocks."""
        while frame is not None:
            if frame.f_code is nn.Module._call_impl.__code__ and id(frame.f_locals["self"]) in self._names:
                return re.sub(r"\.\d+(?=\.)", ".*", self._names[id(frame.f_locals["self"])])
            frame = frame.f_back
        return ""

    def report(self, step: str) -> None:
        """Warn if the replicated work bounds the speed-up."""
        replicated = self._replicated.total()
        share = replicated / max(1, replicated + self._shared)
        if replicated < _NEGLIGIBLE or share < _TOLERATED_SHARE:
            return
        ((source, _),) = self._replicated.most_common(1)
        layer = f" in the layer {source.layer}" if source.layer else ""
        self._view.notes.warn(
            f"replicated work in {step}",
            f"About {share:.0%} of the arithmetic of {step} runs on all rows on every device, which bounds the "
            f"speed-up and changes no result. Most of it is {source.operation}{layer} ({source.line}). "
            f"{_REMEDIES[source.kind]}",
            IdleDevicesWarning,
        )


def _set_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in torch.overrides._get_current_function_mode_stack():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def work_of(
    name: str, operands: Sequence[Tensor], result: object, *, is_kernel: bool = False, as_int: Any = int
) -> float:
    """Estimate the multiply-adds of an operation. ``as_int`` reads a size that may be symbolic."""
    results = [inside(each) for each in leaves([result]) if isinstance(each, Tensor) and not is_lazy(each)]
    if not (operands and results):
        return 0
    sizes = sorted(as_int(each.numel()) for each in operands)
    largest = max(as_int(each.numel()) for each in results)
    if (is_kernel or _PRODUCTS.fullmatch(name)) and len(sizes) > 1:
        # For matrices, m x k, k x n and m x n give m k n. For the others it is near enough.
        return max(math.sqrt(sizes[-2] * sizes[-1] * largest), sizes[-1])
    is_view = all(not isinstance(each, WrapperTensor) and each._is_view() for each in results)
    return 0 if is_view or results[0] is operands[0] else _FOR_EACH_ELEMENT * largest
