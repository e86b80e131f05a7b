"""What some objects hold at one moment, in order to undo a step that has to run again."""

import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_dpx.data.generators import GENERATORS, set_state, state_of
from lightning_dpx.sync.lazy_layers import is_unbuilt

_MOST_BYTES = 2**30  # Of arrays and of tensors that are not trained. They are copied to the host.
_MOST_ITEMS = 1000  # A longer container is restored, but not looked into.
CONTAINERS = (dict, list, set, deque)
STATEFUL = (*CONTAINERS, *GENERATORS, Tensor, np.ndarray, nn.Module)
_BY_VALUE = (int, float, str, bytes, torch.Size, torch.device)
_NOT_STATE = (type, FunctionType, ModuleType, Dataset, DataLoader, torch.optim.Optimizer)
_FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_dpx"}


@dataclass(frozen=True)
class Variable:
    """A place that holds one value: a global, a closure's cell, a slot, or a generator's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    @classmethod
    def of_attribute(cls, owner: object, name: str) -> "Variable":
        return cls(partial(getattr, owner, name, None), partial(setattr, owner, name))

    @classmethod
    def of_item(cls, owner: dict[str, Any], name: str) -> "Variable":
        return cls(partial(owner.get, name), partial(owner.__setitem__, name))


class Snapshot:
    """Saves the containers, tensors, arrays and generators that can be reached from ``roots``.

    It does not look into optimizers, datasets, or Lightning's own objects, unless they are roots themselves.
    """

    def __init__(self, roots: Iterable[object], of_optimizers: Iterable[object] = (), *, with_weights: bool) -> None:
        """``has_changed`` leaves out ``of_optimizers`` and trained weights. ``with_weights``: an optimizer may step."""
        seen: dict[int, object] = {}
        own = list(_reachable(roots, seen))
        values = [*own, *_reachable(of_optimizers, seen)]
        # It holds no copies, and so may be kept for longer than the snapshot.
        marks = [(each, contents_of(each)) for each in own if not _is_trained(each)]
        self.has_changed = lambda: any(contents_differ(contents_of(holder), items) for holder, items in marks)

        self._contents = [(each, contents_of(each)) for each in values if not isinstance(each, Tensor | np.ndarray)]
        arrays = [each for each in values if isinstance(each, Tensor | np.ndarray) and not _is_trained(each)]
        parameters = [each for each in values if isinstance(each, nn.Parameter)]
        self._gradients = [(each, each.requires_grad, each.grad) for each in parameters]
        saved = _within_limit(arrays)
        if with_weights:
            saved += filter(_is_trained, parameters)
            saved += [each.grad for each in parameters if each.grad is not None and not each.grad.is_sparse]
        self._arrays = [(each, each.copy()) for each in saved if isinstance(each, np.ndarray)]
        tensors = (each for each in saved if isinstance(each, Tensor))
        self._tensors = [(each, each.data, each.detach().to("cpu", copy=True)) for each in tensors]

    def restore(self) -> None:
        for holder, items in self._contents:
            if contents_differ(contents_of(holder), items):
                put_contents(holder, items)
        for parameter, requires_grad, gradient in self._gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
        for array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                np.copyto(array, values)
        for tensor, data, copy in self._tensors:
            with torch.inference_mode(tensor.is_inference()):
                if not tensor.is_set_to(data):
                    tensor.data = data
                if not torch.equal(data.cpu(), copy):
                    data.copy_(copy)


def _is_trained(value: object) -> bool:
    return isinstance(value, nn.Parameter) and value.requires_grad


def _within_limit(arrays: list[Any]) -> list[Any]:
    """Small ones come first, and frozen weights last, since a step is least likely to change those."""
    ordered = sorted(arrays, key=lambda each: (isinstance(each, nn.Parameter), each.nbytes))
    return [each for each, total in zip(ordered, np.cumsum([each.nbytes for each in ordered])) if total <= _MOST_BYTES]


def _reachable(roots: Iterable[object], seen: dict[int, object]) -> Iterator[Any]:
    """The containers, variables, tensors and arrays that hold the state of ``roots``."""
    todo: list[Any] = []
    for root in roots:
        todo += [root] if isinstance(root, Variable | Tensor) else [root, getattr(root, "__dict__", None)]
    while todo:
        value = todo.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
            if is_plain and not (value.is_meta or value.is_nested or value.is_quantized):
                yield value
        elif isinstance(value, Variable) or (type(value) is np.ndarray and value.flags.writeable):
            yield value
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            yield state_of_generator(value)
        elif isinstance(value, (*CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                yield value
            if len(value) <= _MOST_ITEMS:
                todo += value.values() if isinstance(value, dict) else value
        elif has_state(value):
            variables = [Variable.of_attribute(value, name) for name in slots_of(type(value))]
            todo += [getattr(value, "__dict__", None), *variables, *(each.get() for each in variables)]


def slots_of(kind: type) -> list[str]:
    members = chain.from_iterable(vars(each).values() for each in kind.__mro__)
    return [each.__name__ for each in members if type(each) is MemberDescriptorType and each.__name__[:2] != "__"]


def has_state(value: Any) -> bool:
    """Whether an object's attributes may be state of the user's."""
    if isinstance(value, nn.Module):
        return not (is_unbuilt(value) or isinstance(value, torch.jit.ScriptModule))  # A lazy layer stays built.
    kind = type(value)
    if str(kind.__module__).startswith("torch._dynamo"):  # It leads to the backend, and all that has been compiled.
        return False
    packages = [(each.__module__ or "").partition(".")[0] for each in kind.__mro__]
    is_pythons = packages[0] in sys.stdlib_module_names and kind.__name__ not in ("SimpleNamespace", "Namespace")
    is_left_out = isinstance(value, _NOT_STATE) or is_pythons or not _FRAMEWORKS.isdisjoint(packages)
    return (kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")) and not is_left_out


def state_of_generator(generator: Any) -> Variable:
    """A generator's state, as bytes that can be compared."""
    return Variable(lambda: pickle.dumps(state_of(generator)), lambda saved: set_state(generator, pickle.loads(saved)))


def contents_of(holder: Any) -> list[Any]:
    """What it holds. For a tensor or an array, that is only a mark which changes with its values."""
    if isinstance(holder, Tensor):
        return [holder.data_ptr(), 0 if holder.is_inference() else holder._version]
    if isinstance(holder, np.ndarray):
        return [zlib.crc32(holder.tobytes()) if holder.nbytes <= _MOST_BYTES else 0]
    if isinstance(holder, Variable):
        return [holder.get()]
    return list(chain.from_iterable(holder.items()) if isinstance(holder, dict) else holder)


def put_contents(holder: Any, items: list[Any]) -> None:
    if isinstance(holder, Variable):
        holder.set(*items)
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, value in zip(items[::2], items[1::2]):
            holder[key] = value
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(items)


def contents_differ(now: list[Any], before: list[Any]) -> bool:
    def is_same(new: object, old: object) -> bool:
        return new is old or (type(new) is type(old) and type(new) in _BY_VALUE and new == old)

    return len(now) != len(before) or not all(map(is_same, now, before))
