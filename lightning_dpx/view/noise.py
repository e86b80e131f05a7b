"""Noise with a row a sample, such as a GAN's latents, is drawn whole and then cut, so that devices share the work."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.patching import attributes_set
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.tensor import Sliced, View

# Code under these runs whole, or runs again in the backward, where it must get the same kind of tensor.
_RUNS_APART = ("torch.autograd", "torch.utils.checkpoint", "torch._", "lightning_dpx.view.")


def cutting_noise(view: View, rows: Mapping[int, Rows]) -> AbstractContextManager[None]:
    return attributes_set(torch, {name: partial(_draw, getattr(torch, name), view, rows) for name in ("rand", "randn")})


def _draw(draw: Callable[..., Tensor], view: View, rows: Mapping[int, Rows], /, *args: Any, **kwargs: Any) -> Tensor:
    noise = draw(*args, **kwargs)
    has_rows = noise.ndim > 1 and len(noise) in rows and type(noise) is Tensor
    if not has_rows or view.is_settled or noise.requires_grad or "out" in kwargs or _runs_apart(sys._getframe(1)):
        return noise
    split = Split(0, rows[len(noise)])
    return Sliced(split.cut(noise), split, view)


def _runs_apart(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_RUNS_APART):
            return True
        frame = frame.f_back
    return False
