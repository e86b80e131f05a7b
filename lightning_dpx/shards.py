"""What the rest of the package has to know of the tensors that ``dpx_fsdp`` shards. ``fsdp/`` has the tensors."""

import copy
from typing import Any, TypeGuard

import torch
from torch import Tensor


class ShardedTensor(Tensor):
    """A weight, gradient or optimizer state that has its full shape, while each rank holds some of its rows."""

    @property
    def own_rows(self) -> Tensor:
        raise NotImplementedError

    @property
    def writes(self) -> int:
        """How often its values have been written to, also through an alias."""
        raise NotImplementedError

    def gathered(self) -> Tensor:
        """Its values as a plain tensor, which may be shared with other readers."""
        raise NotImplementedError

    def unsharded(self) -> Tensor:
        """Gather it into a plain tensor, through which gradients flow back."""
        raise NotImplementedError

    def with_rows(self, rows: Tensor) -> Tensor:
        """Make a tensor of this shape from other rows. All ranks call this."""
        raise NotImplementedError

    def cut_alike(self, full: Tensor) -> Tensor:
        """Shard a tensor that all ranks have, in this one's type and on its device. All ranks call this."""
        raise NotImplementedError


def is_shard(value: object) -> TypeGuard[ShardedTensor]:
    return isinstance(value, ShardedTensor)


def own_part(tensor: Tensor) -> Tensor:
    """The values that this rank holds."""
    return tensor.own_rows if is_shard(tensor) else tensor


def copy_to_host(tensor: Tensor) -> Tensor:
    """A copy on the CPU, which is sharded if the tensor is."""
    copied = own_part(tensor).detach().to("cpu", copy=True)
    return tensor.with_rows(copied) if is_shard(tensor) else copied


def placed_like(parameter: Tensor, full: Tensor) -> Tensor:
    """A saved gradient or state in its parameter's type, on its device, and sharded if that is."""
    return parameter.cut_alike(full) if is_shard(parameter) else full.to(parameter)


def gathered_to_host(value: Any, known: dict[object, Tensor]) -> Any:
    """Nested dicts and lists with each sharded tensor in full, on the CPU. ``known`` keeps tied weights tied."""
    if is_shard(value):
        key = id(value.own_rows), value.shape, value.stride(), value.storage_offset()
        if key not in known:
            known[key] = value.gathered().to("cpu", copy=True)
        return known[key]
    if not isinstance(value, dict | list):
        return value
    result = value
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (gathered := gathered_to_host(item, known)) is not item:
            result = copy.copy(value) if result is value else result  # An optimizer hands out its live dicts.
            result[place] = gathered
    return result


def become(tensor: Any, other: Tensor) -> None:
    """Give a tensor another's class and values. It stays the object that modules, lists and optimizers hold."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    other.requires_grad_(tensor.requires_grad)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    torch._C._swap_tensor_impl(tensor, other)  # torch.utils.swap_tensors refuses one with a weak reference.
    for name, own in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks):
        if own is not None:
            setattr(tensor, name, own)  # Only the assignment tells autograd.
