"""Let a sliced tensor have the class and the attributes of a subclass of Tensor, such as MONAI's MetaTensor.

The user's code gets a carrier: an instance of that subclass, with a sliced tensor inside. The subclass's own
``__torch_function__`` runs as on one device. Where it calls on to torch, the carriers are unwrapped, and where it calls
``as_subclass`` on the result, that is wrapped again. So no rule ever meets a carrier.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_dpx.view.arguments import first_of, leaves, mapped
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.wrapper import WrapperTensor

_INSIDE: Any = WeakIdKeyDictionary()  # By carrier. Not in its `__dict__`, which a subclass may copy or replace.


class Carrier(WrapperTensor):
    """The first base of the class that is made for each subclass, ``carried_class``. ``local`` is the tensor inside."""

    carried_class: type[Tensor]
    global_shape = property(lambda self: self.local.shape)

    @property
    def local(self) -> Any:  # type: ignore[override]
        if self in _INSIDE:
            return _INSIDE[self]
        with torch._C._DisableTorchDispatch():  # `type(x)(...)` has made it from a plain tensor.
            return Tensor.as_subclass(self, Tensor)

    def __len__(self) -> int:
        return len(self.local)

    def as_subclass(self, cls: Any) -> Any:
        return self.local.as_subclass(getattr(cls, "carried_class", cls))

    def register_hook(self, hook: Any) -> Any:
        return self.local.register_hook(hook)

    def retain_grad(self) -> None:
        self.local.retain_grad()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_class_of(self, copy.copy(self.local)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        result = with_class_of(self, self.local.detach().clone().requires_grad_(self.local.requires_grad))
        result.__dict__ = copy.deepcopy(vars(self), memo)
        return result

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Sequence[type], args: Any = (), kwargs: Any = None) -> object:
        return run_as_subclass(func, kinds, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, kinds: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        args, kwargs = mapped((args, kwargs or {}), inside)
        if first_of(Sliced, args) is None:
            return func(*args, **kwargs)
        return Sliced.__torch_dispatch__(func, kinds, args, kwargs)


@cache
def is_subclass(kind: type) -> bool:
    """Whether these are ordinary dense tensors with another class, or their carriers."""
    is_ordinary = issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return issubclass(kind, Carrier) or (is_ordinary and kind is not Tensor and not issubclass(kind, nn.Parameter))


@cache
def _carrier_class(kind: type) -> Any:
    return type(kind.__name__, (Carrier, kind), {"carried_class": kind, "__module__": kind.__module__})


def _as_subclass(x: Sliced, cls: Any) -> Tensor:
    """``Sliced.as_subclass``."""
    if not is_subclass(cls):
        return x
    kind = _carrier_class(getattr(cls, "carried_class", cls))
    carrier: Tensor = Tensor._make_wrapper_subclass(kind, x.shape, dtype=x.dtype, device=x.device)
    torch._C._set_throw_on_mutable_data_ptr(carrier)  # An extension gets an error, and no null pointer.
    _INSIDE[carrier] = x
    return carrier


Sliced.as_subclass = _as_subclass  # type: ignore[assignment, method-assign]


def inside(value: Any) -> Any:
    """The tensor in a carrier. Any other value is returned as it is."""
    return value.local if isinstance(value, Carrier) else value


def without_class(value: Any) -> Any:
    """The sliced or plain tensor that has the values of an instance of a subclass."""
    kind: type = type(value)
    return value.as_subclass(Tensor) if is_subclass(kind) else value


def with_class_of(model: Tensor, tensor: Any) -> Any:
    """Give a sliced or plain tensor the class and the attributes of ``model``, if that is of a subclass."""
    if not is_subclass(type(model)):
        return tensor
    result = tensor.as_subclass(getattr(model, "carried_class", type(model)))
    vars(result).update(vars(model))
    return result


class _Unwrapping(TorchFunctionMode):
    """Catches the call that a subclass hands on to torch. That turns subclasses off, which does not stop a mode."""

    def __torch_function__(self, func: Any, kinds: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        given = leaves((args, kwargs))
        if torch._C._is_torch_function_enabled() or not any(isinstance(each, WrapperTensor) for each in given):
            return func(*args, **kwargs)
        with torch._C._EnableTorchFunction():
            # An alias of a plain operand would not be in the graph.
            args, kwargs = mapped((args, kwargs), inside if func is torch.autograd.grad else without_class)
            result = func(*args, **kwargs)
        operands = zip(given, leaves((args, kwargs)))  # An in-place operation returns one of them.
        return next((outer for outer, inner in operands if inner is result and isinstance(outer, Tensor)), result)


def run_as_subclass(func: Any, kinds: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> object:
    """Offer a call to the ``__torch_function__`` of each subclass among its operands, as torch would."""
    subclasses = tuple(dict.fromkeys(getattr(kind, "carried_class", kind) for kind in kinds if is_subclass(kind)))
    with _Unwrapping():
        for kind in subclasses:
            if (result := kind.__torch_function__(func, subclasses, args, kwargs)) is not NotImplemented:
                return result
    return NotImplemented


def release_carriers() -> None:
    """Turn each carrier whose tensor has become plain into an ordinary instance of its subclass, in place."""
    for carrier, tensor in list(_INSIDE.items()):
        if type(tensor) is not Sliced:
            del _INSIDE[carrier]  # A tensor with weak references cannot be swapped.
            try:
                torch.utils.swap_tensors(carrier, with_class_of(carrier, tensor))
            except RuntimeError:  # Something else holds it, and so it goes on standing for the tensor.
                _INSIDE[carrier] = tensor
