"""What some objects hold at one moment, in order to take back a step that has to run again."""

import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_dpx.exact.lazy_layers import is_unbuilt

_MOST_BYTES = 2**30  # Of tensors, which are copied to the host.
_MOST_ITEMS = 1000  # A longer container is put back, but not looked into.
_CONTAINERS = (dict, list, set, deque)
_NOT_STATE = (type, FunctionType, ModuleType, Dataset, DataLoader, torch.optim.Optimizer)
_FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_dpx"}


class State:
    """It follows attributes and containers from ``roots``, but not into optimizers or a framework's own objects."""

    def __init__(self, roots: Iterable[object], *, with_weights: bool) -> None:
        """``with_weights``: an optimizer may step."""
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        tensors = self._walk(list(roots))
        parameters = [each for each in tensors if isinstance(each, nn.Parameter)]
        self._gradients = [(each, each.requires_grad, each.grad) for each in parameters]
        if with_weights:
            tensors += [each.grad for each in parameters if each.grad is not None and not each.grad.is_sparse]

        def urgency(tensor: Tensor) -> tuple[bool, int]:
            return isinstance(tensor, nn.Parameter) and not tensor.requires_grad, tensor.numel()

        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        room = _MOST_BYTES
        for tensor in sorted(tensors, key=urgency):
            is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            if is_trained and not with_weights:
                continue
            room -= 0 if is_trained else tensor.nbytes
            if is_trained or room >= 0:
                self._tensors.append((tensor, tensor.data, tensor.detach().to("cpu", copy=True)))

    def _walk(self, roots: list[object]) -> list[Tensor]:
        tensors: list[Tensor] = []
        seen: set[int] = set()
        todo = [getattr(root, "__dict__", root) for root in roots] + roots
        while todo:
            value = todo.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
                if is_plain and not (value.is_meta or value.is_nested or value.is_quantized):
                    tensors.append(value)
            elif isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))
            elif isinstance(value, (*_CONTAINERS, tuple)):
                if not isinstance(value, tuple):
                    self._containers.append((value, list(value.items() if isinstance(value, dict) else value)))
                if len(value) <= _MOST_ITEMS:
                    todo += value.values() if isinstance(value, dict) else value
            elif _has_state(value):
                todo.append(vars(value))
        return tensors

    def restore(self) -> None:
        for container, items in self._containers:
            now = list(container.items() if isinstance(container, dict) else container)
            if not _are_identical(now, items, in_pairs=isinstance(container, dict)):
                container.clear()
                if isinstance(container, dict):
                    for key, value in items:
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)
        for generator, state in self._generators:
            generator.set_state(state)
        for parameter, requires_grad, gradient in self._gradients:
            parameter.requires_grad_(requires_grad).grad = gradient
        for tensor, data, values in self._tensors:
            with torch.inference_mode(tensor.is_inference()):
                if not tensor.is_set_to(data):
                    tensor.data = data
                if not torch.equal(data.cpu(), values):
                    data.copy_(values)


def _has_state(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return not (is_unbuilt(value) or isinstance(value, torch.jit.ScriptModule))  # A lazy layer stays built.
    kind = type(value)
    packages = [(each.__module__ or "").partition(".")[0] for each in kind.__mro__]
    is_librarys = packages[0] in sys.stdlib_module_names and kind.__name__ not in ("SimpleNamespace", "Namespace")
    is_left_out = isinstance(value, _NOT_STATE) or is_librarys or not _FRAMEWORKS.isdisjoint(packages)
    return kind.__dictoffset__ != 0 and not is_left_out


def _are_identical(now: list[Any], before: list[Any], *, in_pairs: bool) -> bool:
    if len(now) != len(before):
        return False
    if in_pairs:
        return all(new[0] is old[0] and new[1] is old[1] for new, old in zip(now, before))
    return all(new is old for new, old in zip(now, before))
