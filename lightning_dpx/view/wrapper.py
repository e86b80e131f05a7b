"""What the view's two tensor classes share. Both sit above autograd, and hold no values of their own."""

import contextlib
import math
import weakref
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor


class WrapperTensor(Tensor):
    """A tensor that reports a global shape, and keeps its values in other tensors.

    It answers the questions that every layer asks itself, without the detour through ``__torch_function__``.
    """

    global_shape: torch.Size
    local: Tensor

    shape = property(attrgetter("global_shape"))
    ndim = property(lambda self: len(self.global_shape))
    dtype = property(attrgetter("local.dtype"))
    device = property(attrgetter("local.device"))
    is_nested = False
    is_sparse = False

    def size(self, dim: int | None = None) -> Any:
        return self.global_shape if dim is None else self.global_shape[dim]

    def dim(self) -> int:
        return len(self.global_shape)

    def numel(self) -> int:
        return math.prod(self.global_shape)

    def become(self, plain: Tensor, gradient: Tensor | None, *, is_leaf: bool) -> None:
        """Turn into that tensor, in place. If a graph still holds this one, it goes on standing for it."""
        unwatched = torch._C.DisableTorchFunctionSubclass()
        with contextlib.suppress(RuntimeError), torch.inference_mode(plain.is_inference()), unwatched:
            alias = plain.detach().requires_grad_(plain.requires_grad) if is_leaf else plain.view_as(plain)
            alias.grad = gradient
            torch.utils.swap_tensors(self, alias)


F = TypeVar("F", bound=WrapperTensor)


make_wrapper = Tensor._make_wrapper_subclass
forbid_memory = torch._C._set_throw_on_mutable_data_ptr  # An extension gets an error, and no null pointer.


def new_wrapper(cls: type[F], shape: torch.Size, local: Tensor, live: "LiveTensors[F]") -> F:
    """Make a wrapper around ``local``, and list it in ``live``. Most operations do, so each lookup counts."""
    self: F = make_wrapper(cls, shape, None, None, None, local.dtype, torch.strided, local.device)
    forbid_memory(self)
    self.global_shape = shape
    self.local = local
    live.references[Reference(self, live.drop)] = None
    return self


def without_dispatch(func: Any) -> Callable[..., Any]:
    """Copy a Python function of torch's without its first lines, which would call ``__torch_function__`` again.

    The copy sees its module's globals as they are now.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    body = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


class Reference(weakref.ref[F]):
    """A weak reference that can be a key without asking its tensor for a hash."""

    __slots__ = ()
    __hash__ = object.__hash__


class LiveTensors(Generic[F]):
    """The tensors that are still alive, in the order in which they were made.

    A reference leaves with its tensor. The hundreds of a step would otherwise set off the cycle collector.
    """

    def __init__(self) -> None:
        self.references: dict[Reference[F], None] = {}
        self.drop = self.references.pop

    def alive(self) -> list[F]:
        return [tensor for reference in self.references.copy() if (tensor := reference()) is not None]

    def forget(self) -> None:
        """Drop the weak references, with which a tensor cannot ``become`` another."""
        self.references.clear()
