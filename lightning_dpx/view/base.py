"""What the view's two tensor classes share. Both sit above autograd, and hold no values of their own."""

import contextlib
import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor


class Facade(Tensor):
    """The questions that every layer asks are answered here, without the detour through ``__torch_function__``."""

    global_shape: torch.Size
    local: Tensor
    number: int  # Alike on all ranks, since they make the same calls.

    shape = property(lambda self: self.global_shape)
    ndim = property(lambda self: len(self.global_shape))
    dtype = property(lambda self: self.local.dtype)
    device = property(lambda self: self.local.device)
    is_nested = False
    is_sparse = False

    def size(self, dim: int | None = None) -> Any:
        return self.global_shape if dim is None else self.global_shape[dim]

    def dim(self) -> int:
        return len(self.global_shape)

    def numel(self) -> int:
        return self.global_shape.numel()

    def become(self, plain: Tensor) -> None:
        """Turn into that tensor, in place. If a graph still holds this one, it goes on standing for it."""
        unwatched = torch._C.DisableTorchFunctionSubclass()
        with contextlib.suppress(RuntimeError), torch.inference_mode(plain.is_inference()), unwatched:
            torch.utils.swap_tensors(self, plain.view_as(plain))


F = TypeVar("F", bound=Facade)


def new_facade(cls: type[F], shape: torch.Size, local: Tensor) -> F:
    self: F = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
    torch._C._set_throw_on_mutable_data_ptr(self)  # An extension gets an error, and no null pointer.
    self.global_shape = shape
    self.local = local
    return self


class Census(Generic[F]):
    """Numbers tensors as they are made, and knows which are still alive."""

    def __init__(self) -> None:
        self._made: list[weakref.ref[F]] = []

    def add(self, tensor: F) -> int:
        self._made.append(weakref.ref(tensor))
        return len(self._made)

    def alive(self) -> list[F]:
        return [tensor for reference in self._made if (tensor := reference()) is not None]

    def forget(self) -> None:
        """A tensor with weak references cannot ``become`` another."""
        self._made = []
