"""Measure how much of a step's work runs replicated. It goes by global shapes, which all device counts share."""

import math
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.view import View
from lightning_dpx.view.wrapper import WrapperTensor

_PRODUCTS = re.compile(
    r"linear|_*matmul_*|b?mm|b?addb?mm|einsum|conv(_transpose)?\dd|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|.*attention.*"
)
_NEGLIGIBLE = 2**20  # Multiply-adds that take less time than one exchange, so that slices would gain nothing.


class Meter(TorchFunctionMode):
    """Work on weights alone does not count, since slices repeat it on every rank too."""

    def __init__(self, view: View) -> None:
        super().__init__()
        self._from_batch = WeakIdKeyDictionary()  # Plain tensors.
        self._gathers = 0
        self._shared = 0.0
        self._replicated = 0.0
        view.on_gather = self._note_gather

    @property
    def is_mostly_replicated(self) -> bool:
        return self._replicated > max(self._shared, _NEGLIGIBLE)

    def _note_gather(self, full: Tensor) -> None:
        self._gathers += 1
        self.follow([full])

    def follow(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, WrapperTensor):
                self._from_batch[tensor] = True

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        gathers = self._gathers
        result = func(*args, **kwargs or {})
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not results:
            return result
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(type(each) is Sliced or each in self._from_batch for each in operands):
            return result
        self.follow(results)
        if _PRODUCTS.fullmatch(getattr(func, "__name__", "")):
            # For matrices, m x k, k x n and m x n give m k n. For the others it is near enough.
            sizes = [*sorted(each.numel() for each in operands)[-2:], results[0].numel()]
            if type(results[0]) is Sliced and (self._gathers == gathers or func.__name__.endswith(("mm", "matmul"))):
                self._shared += math.sqrt(math.prod(sizes))
            else:
                self._replicated += math.sqrt(math.prod(sizes))
        return result
