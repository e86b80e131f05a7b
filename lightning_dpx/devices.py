"""Where accelerators differ."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """A context in which ``.cuda()`` and ``device="cuda"`` mean this device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def as_scalar(number: Tensor | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number as a scalar tensor, without a wait for a GPU. A float goes to the device, and a tensor stays."""
    if isinstance(number, Tensor):
        return number.detach().reshape(()).to(dtype)
    return torch.full((), number, dtype=dtype, device=device)


def to_device(values: object, device: torch.device) -> Any:
    """Detached copies of all tensors in ``values``. Unlike ``Tensor.to``, this does not wait for a GPU."""

    def send(tensor: Tensor) -> Tensor:
        if tensor.is_cpu and device.type == "cuda" and not tensor.is_sparse:
            return tensor.detach().pin_memory().to(device, non_blocking=True)
        return tensor.detach().to(device)

    return apply_to_collection(values, Tensor, send)


class HostCopy:
    """A copy of numbers and tensors to the host. From a GPU it does not block, and ends with one event."""

    def __init__(self, scalars: Sequence[Tensor | float | None], collections: Sequence[object] = ()) -> None:
        self._gpu: torch.device | None = None
        self._scalars: list[Any] = list(scalars)
        places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for place, value in enumerate(scalars):
            if not isinstance(value, Tensor):
                continue
            if value.is_cuda:
                places.setdefault((value.device, value.dtype), []).append(place)
            else:
                self._scalars[place] = value.item()
        self._stacks = [(own, self._fetch(self._stack(own))) for own in places.values()]
        self._collections = [apply_to_collection(each, Tensor, self._fetch) for each in collections]
        self.event: torch.cuda.Event | None = None  # None if all is on the host already.
        if self._gpu is not None:
            self.event = torch.cuda.Event()
            self.event.record(torch.cuda.current_stream(self._gpu))

    def _stack(self, places: list[int]) -> Tensor:
        return torch.stack([self._scalars[place].detach().reshape(()) for place in places])

    def _fetch(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda and self._gpu is None:
            self._gpu = tensor.device
        return tensor.detach().to("cpu", non_blocking=tensor.device == self._gpu)  # The event is of one GPU.

    def values(self) -> tuple[list[Any], list[Any]]:
        """The scalars and the collections. Call it only once the event has happened."""
        for places, stack in self._stacks:
            for place, number in zip(places, stack.tolist()):
                self._scalars[place] = number
        return self._scalars, self._collections

    def has_arrived(self) -> bool:
        if self.event is not None and self.event.query():
            self.event = None
        return self.event is None

    def wait(self) -> list[Any]:
        """Wait for the copy, and return the scalars."""
        if self.event is not None:
            self.event.synchronize()
        return self.values()[0]
