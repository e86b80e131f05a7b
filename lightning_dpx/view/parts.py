"""The rows of a process that drives several devices. To a rule they are one tensor, and each operation runs on all.

The user's step runs once, and sees only the first device. A plain tensor is copied from there to where it is needed,
and autograd brings its gradient back.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.view.arguments import first_of, mapped


class Parts(Tensor):
    """The local rows of a process that drives several devices. A question about it gets the first part's answer."""

    parts: Sequence[Tensor]
    devices: Sequence[torch.device]

    @staticmethod
    def __new__(cls, parts: Sequence[Tensor], devices: Sequence[torch.device]) -> "Parts":
        first = parts[0]
        self: Parts = Tensor._make_wrapper_subclass(cls, first.shape, dtype=first.dtype, device=first.device)
        self.parts = [_moved(part, devices[0], device) for part, device in zip(parts, devices)]
        self.devices = devices
        return self

    def __init__(self, parts: Sequence[Tensor], devices: Sequence[torch.device]) -> None:
        """All is done in ``__new__``."""

    def on_first_device(self) -> list[Tensor]:
        return [part.to(self.parts[0].device) for part in self.parts]

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        first = first_of(Parts, (args, kwargs))
        results = on_each_device(first.devices, lambda _, *own, **named: func(*own, **named), *args, **kwargs)
        is_unchanged = type(results) is Parts and all(new is old for new, old in zip(results.parts, first.parts))
        return first if is_unchanged else results

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: object = (), kwargs: object = None) -> object:  # type: ignore[override]
        raise NotImplementedError(f"{func} got the parts of a tensor past Python.")


def on_each_device(devices: Sequence[torch.device], func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``func`` with each device's index, and with the arguments as that device needs them."""
    results = []
    for index in range(len(devices)):
        own, named = mapped((args, kwargs), partial(_own, devices, index))
        results.append(func(index, *own, **named))
    return _as_one(results, devices)


def _moved(tensor: Tensor, first: torch.device, device: torch.device) -> Tensor:
    """Move a tensor from the first device to a part's own. One that is elsewhere, as on the host, stays there."""
    return tensor.to(device) if device != first and tensor.device == first else tensor


def _own(devices: Sequence[torch.device], index: int, value: Any) -> Any:
    if type(value) is Parts:
        return value.parts[index]
    if isinstance(value, Tensor):
        return _moved(value, devices[0], devices[index])
    return devices[index] if isinstance(value, torch.device) and value == devices[0] else value


def _as_one(results: Sequence[Any], devices: Sequence[torch.device]) -> Any:
    first = results[0]
    if isinstance(first, Tensor):
        return Parts(results, devices)
    if isinstance(first, list | tuple) and any(isinstance(each, Tensor) for each in first):
        return type(first)([_as_one(column, devices) for column in zip(*results)])
    return first


def parts_of(local: Tensor) -> Sequence[Tensor]:
    return local.parts if type(local) is Parts else [local]
