"""Cut noise with a row a sample, such as a GAN's latents, so that devices share the work on it."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import update_wrapper
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.patching import attributes_set
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.view import View

# Code under these runs replicated, or runs again in the backward, where it must get the same kind of tensor.
_RUNS_APART = ("torch.autograd", "torch.utils.checkpoint", "torch._", "lightning_dpx.view.")
_step: ContextVar[tuple[View, Mapping[int, Rows]] | None] = ContextVar("step", default=None)


class _Draw:
    """Stands for ``torch.rand`` or ``torch.randn`` during a step.

    An import or one of torch's tables may keep it for longer. So it equals the original, and between steps is that.
    """

    def __init__(self, draw: Callable[..., Tensor]) -> None:
        update_wrapper(self, draw)
        self._draw = draw

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._draw

    def __hash__(self) -> int:
        return hash(self._draw)

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (f"torch:{self._draw.__name__}",)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        noise = self._draw(*args, **kwargs)
        if (step := _step.get()) is None:
            return noise
        view, rows = step
        has_rows = noise.ndim > 1 and len(noise) in rows and type(noise) is Tensor
        if (
            not has_rows
            or view.is_replicated
            or noise.requires_grad
            or "out" in kwargs
            or _runs_apart(sys._getframe(1))
        ):
            return noise
        split = Split(0, rows[len(noise)])
        view.sums.origin = 0
        return Sliced(split.take(noise), split, view)


_DRAWS = {"rand": _Draw(torch.rand), "randn": _Draw(torch.randn)}


@contextmanager
def cutting_noise(view: View, rows: Mapping[int, Rows]) -> Iterator[None]:
    token = _step.set((view, rows))
    try:  # A function that the user has put in torch's place stays there.
        with attributes_set(torch, {name: draw for name, draw in _DRAWS.items() if draw == getattr(torch, name)}):
            yield
    finally:
        _step.reset(token)


def _runs_apart(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_RUNS_APART):
            return True
        frame = frame.f_back
    return False
