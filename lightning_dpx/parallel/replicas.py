"""The replicas of a DP run, and what becomes of their state."""

import copy
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection

from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.parallel.crossing import Crossing
from lightning_dpx.patching import Override, Patches
from lightning_dpx.sync.lazy_layers import build_hook_id, is_unbuilt
from lightning_dpx.sync.module_state import stored_values

_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}
_SCALARS = (bool, int, float, str, type(None))


class Replica:
    """A copy of a module on another device, kept from step to step.

    Before a step it takes the original's weights, buffers and attributes. After it, metric updates and items appended
    to list attributes are handed to the original, and any other change is dropped.
    """

    def __init__(
        self, original: nn.Module, crossing: Crossing, notes: Notes, patches: Patches, own_fields: Mapping[str, object]
    ) -> None:
        """``own_fields`` are the attributes that the copy keeps for itself, with their first values."""
        self._crossing = crossing
        self._own_fields = own_fields
        self._notes = notes
        self._twins: dict[int, Any] = {}
        self._modules: list[tuple[nn.Module, nn.Module]] = []
        self._metrics: list[Any] = []
        self._updates: list[tuple[Any, tuple[object, ...], dict[str, object]]] = []
        self._given: list[tuple[nn.Module, nn.Module, dict[str, Any], dict[str, int]]] = []
        self._depth = 0
        self._patches = patches
        self.parameters: dict[nn.Parameter, nn.Parameter] = {}
        self.module = self._copy(original)
        self.refresh()

    def _copy(self, original: nn.Module) -> nn.Module:
        if id(original) in self._twins:
            return self._twins[id(original)]
        if is_compiled(original):
            raise ConfigurationError(
                f"dpx_dp cannot copy the compiled module {type(original).__name__} to other devices. Use dpx_ddp."
            )
        twin: nn.Module
        if isinstance(original, Metric | MetricCollection):
            twin = copy.deepcopy(original).to(self._crossing.device)
            self._metrics.append(twin)
            for method in ("forward", "update"):
                self._patches.wrap(twin, method, partial(self._record, original))
            self._twins.update({id(inner): copied for inner, copied in zip(original.modules(), twin.modules())})
            return twin
        # Field by field: deepcopy would fail on locks and open files, and copy whole datasets.
        twin = self._twins[id(original)] = object.__new__(type(original))
        vars(twin).update({name: vars(original)[name] for name in _MODULE_FIELDS if name in vars(original)})
        vars(twin).update(_parameters={}, _buffers={}, _modules={})
        vars(twin).update({name: value for name, value in self._own_fields.items() if name in vars(original)})
        if is_unbuilt(original):
            self._build_with_original(original, twin)
        self._modules.append((original, twin))
        return twin

    def _build_with_original(self, original: nn.Module, twin: nn.Module) -> None:
        """Whichever thread reaches a lazy layer first builds the original, and each copies it from there."""
        key = build_hook_id(original)
        build = original._forward_pre_hooks[key]

        def build_and_copy(_: nn.Module, args: object, kwargs: object) -> None:
            build(original, args, kwargs)
            self._copy_tensors(original, twin)
            vars(twin).update({name: value for name, value in dict(vars(original)).items() if type(value) is int})
            del twin._forward_pre_hooks[key]

        twin._forward_pre_hooks = OrderedDict({**original._forward_pre_hooks, key: build_and_copy})
        twin._forward_pre_hooks_with_kwargs = OrderedDict(original._forward_pre_hooks_with_kwargs)

    def _record(self, original: object, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not self._depth:  # forward() calls update() itself, once or twice.
            self._updates.append((original, args, kwargs))
        self._depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            self._depth -= 1

    def refresh(self) -> None:
        self._crossing.begin_step()
        for original, twin in self._modules:  # The list grows as submodules are met.
            for name, child in original._modules.items():
                twin._modules[name] = None if child is None else self._copy(child)
            self._copy_tensors(original, twin)
        self._given = []
        for original, twin in self._modules:
            names = vars(original).keys() - _MODULE_FIELDS - self._own_fields.keys()
            values = {name: vars(original)[name] for name in names}
            given = {name: self._translate(value) for name, value in values.items() if not isinstance(value, Override)}
            vars(twin).update(given)
            if not type(original).__module__.startswith("torch.nn."):
                lengths = {name: len(value) for name, value in given.items() if type(value) is list}
                self._given.append((original, twin, given, lengths))
        self._updates.clear()
        for metric in self._metrics:
            metric.reset()

    def _copy_tensors(self, original: nn.Module, twin: nn.Module) -> None:
        """Give a twin its parameters and buffers, in new dicts: pruning renames parameters or makes them attributes."""
        twin._parameters = {
            name: None if parameter is None else self._parameter(parameter)
            for name, parameter in original._parameters.items()
        }
        twin._buffers = {
            name: None if buffer is None or is_lazy(buffer) else self._own_copy(buffer)
            for name, buffer in original._buffers.items()
        }
        for name in twin._parameters:
            vars(twin).pop(name, None)

    def _parameter(self, parameter: nn.Parameter) -> nn.Parameter:
        if parameter not in self.parameters:
            with torch.inference_mode(False):
                empty = nn.Parameter(parameter.data.new_empty(0), False)
            self.parameters[parameter] = self._twins[id(parameter)] = empty
        twin = self.parameters[parameter]
        if not is_lazy(parameter):
            with torch.inference_mode(False):
                twin.data = parameter.data.to(self._crossing.device_for(parameter))  # On one device, they share memory.
            twin.requires_grad_(parameter.requires_grad)
        return twin

    def _translate(self, value: Any) -> Any:
        """The replica's version of an attribute's value."""
        if isinstance(value, _SCALARS):
            return value
        if id(value) in self._twins:
            return self._twins[id(value)]
        if isinstance(value, Tensor):
            return self._own_copy(value)
        if isinstance(value, types.MethodType) and id(value.__self__) in self._twins:
            return types.MethodType(value.__func__, self._twins[id(value.__self__)])
        if type(value) in (list, tuple):
            return type(value)(map(self._item, value))
        if type(value) is dict and any(id(item) in self._twins for item in value.values()):
            return {key: self._item(item) for key, item in value.items()}
        return self._crossing.out(value)

    def _item(self, value: object) -> object:
        return self._twins[id(value)] if id(value) in self._twins else self._crossing.out(value)

    def _own_copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._crossing.device_for(tensor), copy=True)

    def hand_back(self, *, compare: bool) -> None:
        """Pass metric updates and list items to the original. Call it in the order of the devices."""
        for metric, args, kwargs in self._updates:
            metric.update(*self._crossing.back(args), **self._crossing.back(kwargs))
        for original, twin, given, lengths in self._given:
            for name, length in lengths.items():
                if len(given[name]) > length and type(vars(original).get(name)) is list:
                    vars(original)[name].extend(self._crossing.back(given[name][length:]))
            if compare:
                self._say_what_is_dropped(original, twin, given)

    def _say_what_is_dropped(self, original: nn.Module, twin: nn.Module, given: dict[str, object]) -> None:
        for name in vars(twin).keys() - _MODULE_FIELDS - self._own_fields.keys():
            value = vars(twin)[name]
            kept = vars(original).get(name)
            if value is not given.get(name) and _differs(value, kept):
                self._notes.warn(
                    f"attribute {name}",
                    f"The step sets {type(original).__name__}.{name} on every replica. Only the first device's value "
                    "is kept, and it has seen only its own slice. Use self.log, a torchmetrics metric or a list.",
                )
        for name, buffer in twin._buffers.items():
            if buffer is not None and _differs(buffer, original._buffers.get(name)):
                self._notes.warn(
                    "buffers",
                    f"The step changes the buffer {type(original).__name__}.{name} differently on each slice. The "
                    "first device's is kept, so the run depends on the device count. Update it from gather_batch(...).",
                )


def is_compiled(module: nn.Module) -> bool:
    is_wrapper = isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod")
    return is_wrapper or bool(module._compiled_call_impl)


def _differs(value: object, kept: object) -> bool:
    """Whether a replica's number or tensor is not the original's. Other objects are mostly caches."""
    if isinstance(value, Tensor):
        return not (isinstance(kept, Tensor) and torch.equal(stored_values(value.to(kept.device)), stored_values(kept)))
    return isinstance(value, _SCALARS) and not (isinstance(kept, _SCALARS) and value == kept)


def all_modules(module: nn.Module) -> list[nn.Module]:
    """``modules()`` in another order, for each step to ask. torch's also builds all names."""
    modules: list[Any] = [module]
    seen = {module, None}
    for each in modules:
        for child in each._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def parameter_copies(module: nn.Module, replicas: Sequence[Replica]) -> list[Sequence[nn.Parameter]]:
    """Each trained parameter, with its copies."""
    own = (value for each in all_modules(module) for value in each._parameters.values() if value is not None)
    trained = {id(parameter): parameter for parameter in own if parameter.requires_grad}.values()
    return list(zip(trained, *(map(replica.parameters.__getitem__, trained) for replica in replicas)))
