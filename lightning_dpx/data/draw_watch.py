"""Tell whether a function uses the global generators of torch, NumPy or Python.

A draw moves a generator. Code that draws and puts the state back moves nothing, so reading a state counts too. Reads
are caught at the generators themselves, where it does not matter under which name a function was imported.
"""

import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random import mtrand

from lightning_dpx.patching import attributes_set
from lightning_dpx.seeding import seed_host

T = TypeVar("T")


class _Reads:
    count = 0


class _TorchGenerator:
    real = torch.default_generator

    def __getattr__(self, name: str) -> object:
        _Reads.count += 1
        return getattr(self.real, name)


class MT19937(np.random.MT19937):
    """A NumPy bit generator that counts reads of its state. It needs this name, which a state holds."""

    def __getattribute__(self, name: str) -> Any:
        _Reads.count += name == "state"
        return super().__getattribute__(name)


class _PythonRandom(random.Random):
    @property
    def VERSION(self) -> int:  # type: ignore[override]
        """Count a read of the state. ``random.getstate`` is bound to the base class's function, which reads this."""
        _Reads.count += 1
        return random.Random.VERSION


_NUMPY_BITS = MT19937(0)


def watch_draws(seed: int, function: Callable[[], T]) -> tuple[T, bool]:
    """Call a function with the generators seeded, and say whether it drew. Afterwards their states are arbitrary."""
    python: Any = random.getstate.__self__  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.callback(mtrand.set_bit_generator, mtrand.get_bit_generator())
        mtrand.set_bit_generator(_NUMPY_BITS)
        stack.callback(setattr, python, "__class__", type(python))
        python.__class__ = _PythonRandom
        for module in (torch, torch.random):
            stack.enter_context(attributes_set(module, {"default_generator": _TorchGenerator()}))
        seed_host(seed)
        reads = _Reads.count
        result = function()
        has_read = _Reads.count != reads
        following = _next_numbers()
        seed_host(seed)
        return result, has_read or following != _next_numbers()


def _next_numbers() -> tuple[float, float, float]:
    """One draw from each generator, which shows whether it has moved at less cost than its state."""
    return torch.rand((), dtype=torch.float64, device="cpu").item(), np.random.random(), random.random()
