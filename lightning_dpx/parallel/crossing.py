"""Tensors in a module's attributes, on their way between the first device and a replica's.

To a replica, its own device stands for the first. A tensor that is elsewhere, such as on the CPU, stays there.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, MutableMapping
from functools import partialmethod
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

_DICT: Any = dict  # As a second base, which mypy cannot put behind MutableMapping.
_DICTS = (dict, defaultdict, OrderedDict)
_LIST_CHANGES = ("append", "extend", "insert", "pop", "clear", "__setitem__", "__delitem__", "__iadd__")


class Crossing:
    """Moves values between the first device and one replica's."""

    def __init__(self, first: torch.device, device: torch.device) -> None:
        self._first = first
        self.device = device
        # So that a growing list's items cross once. Each step keeps those that it has used.
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._earlier_copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def begin_step(self) -> None:
        self._earlier_copies = self._copies
        self._copies = {}

    def device_for(self, tensor: Tensor) -> torch.device:
        return self.device if tensor.device == self._first else tensor.device

    def back(self, values: object) -> Any:
        """What a replica has made, as the first device would have."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.detach().to(self._first if tensor.device == self.device else tensor.device)

        return apply_to_collection(values, Tensor, move)

    def out(self, value: Any) -> Any:
        """An item of one of the module's containers, as the replica is to see it."""
        if self._first == self.device:
            return value
        if isinstance(value, Tensor):
            return self._copy(value)
        if type(value) in _DICTS:
            return _SharedDict(value, self)
        if type(value) is list:
            return _SharedList(value, self)
        return tuple(map(self.out, value)) if type(value) is tuple else value

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.device != self._first:
            return tensor
        key = id(tensor), 0 if tensor.is_inference() else tensor._version
        known = self._copies.get(key) or self._earlier_copies.get(key)
        if known is None or (known[1].is_inference() and not torch.is_inference_mode_enabled()):
            known = tensor, tensor.detach().to(self.device)  # Holding the original keeps its id from being reused.
        self._copies[key] = known
        return known[1]


class _SharedDict(MutableMapping[object, object], _DICT):  # type: ignore[misc]
    """One dict for all replicas, such as a cache. It holds its tensors on the first device."""

    def __init__(self, shared: dict[object, object], crossing: Crossing) -> None:
        _DICT.__init__(self, shared)  # For code in C that looks past our methods.
        self.shared = shared
        self._crossing = crossing

    def __getitem__(self, key: object) -> object:
        return self._crossing.out(self.shared[key])

    def __setitem__(self, key: object, value: object) -> None:
        if isinstance(value, _SharedList | _SharedDict):  # `outputs[key] += items` stores again what it has read.
            self.shared[key] = value.shared
        else:
            self.shared[key] = self._crossing.back(value)

    def __delitem__(self, key: object) -> None:
        del self.shared[key]

    def __contains__(self, key: object) -> bool:
        return key in self.shared

    def __iter__(self) -> Iterator[object]:
        return iter(list(self.shared))

    def __len__(self) -> int:
        return len(self.shared)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (list(self.items()),)

    def get(self, key: object, default: object = None) -> object:
        return self._crossing.out(self.shared[key]) if key in self.shared else default

    def setdefault(self, key: object, default: object = None) -> object:
        return self._crossing.out(self.shared.setdefault(key, self._crossing.back(default)))


class _SharedList(list[object]):
    """A list inside another container. A change to it is made to the module's own too."""

    def __init__(self, shared: list[object], crossing: Crossing) -> None:
        super().__init__(map(crossing.out, shared))
        self.shared = shared
        self.crossing = crossing

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)

    def change(self, name: str, *args: Any) -> object:
        if name in ("extend", "__iadd__"):
            args = (list(args[0]),)
        getattr(self.shared, name)(*self.crossing.back(args))
        return getattr(list, name)(self, *args)


for method in _LIST_CHANGES:
    setattr(_SharedList, method, partialmethod(_SharedList.change, method))
