"""Measure how much of a step's arithmetic runs replicated, and say where. It decides nothing."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_dpx.errors import IdleDevicesWarning, users_line
from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import inside
from lightning_dpx.view.view import View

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

    def __enter__(self) -> "Meter":
        self._view.run_kernel = partial(self.run, is_kernel=True)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._view.run_kernel = None
        super().__exit__(*error)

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
        operands = [inside(each) for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        results = [inside(each) for each in leaves([result]) if isinstance(each, Tensor)]
        if not (operands and results):
            return result
        work = _work(operands, results, is_product=is_kernel or bool(_PRODUCTS.fullmatch(name)))
        if is_kernel:
            work = max(0, work - (self._shared + self._replicated.total() - counted))
        has_rows = any(type(each) is Sliced and each.view_ is view and each.replica is None for each in operands)
        if has_rows and view.fallbacks == fallbacks:
            self._shared += work
        elif work:
            kind = "kernel" if is_kernel else "no rule" if has_rows else "replicated"
            self._replicated[_Source(self._layer(sys._getframe()), name, users_line(), kind)] += round(work)
        return result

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


def _work(operands: Sequence[Tensor], results: Sequence[Tensor], *, is_product: bool) -> float:
    sizes = sorted(each.numel() for each in operands)
    largest = max(each.numel() for each in results)
    if is_product and len(sizes) > 1:
        # For matrices, m x k, k x n and m x n give m k n. For the others it is near enough.
        return max(math.sqrt(sizes[-2] * sizes[-1] * largest), sizes[-1])
    is_view = all(type(each) is Tensor and each._is_view() for each in results)
    return 0 if is_view or results[0] is operands[0] else _FOR_EACH_ELEMENT * largest
