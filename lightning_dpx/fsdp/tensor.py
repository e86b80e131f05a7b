"""The sharded tensor, which behaves as the full one does on one device.

The user's parameters become these for the length of a Trainer call, and so do their gradients and optimizer state. Only
within a unit's forward does a module hold plain weights. No memory is ever freed under a tensor that can still be read.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp.peers import PEERS
from lightning_dpx.fsdp.rows import Shard
from lightning_dpx.shards import ShardedTensor, become
from lightning_dpx.view.arguments import leaves, mapped
from lightning_dpx.view.rules.table import HOLDS_ROWS
from lightning_dpx.view.wrapper import forbid_memory, make_wrapper, without_dispatch

plainly = torch._C.DisableTorchFunctionSubclass
_OWN_ATTRIBUTES = ("dpx_shard", "_is_param", HOLDS_ROWS)
_ABOUT_THE_OBJECT = frozenset(
    [
        "__get__",
        "__set__",
        "__delete__",
        "__len__",
        "__hash__",
        "__dir__",
        "size",
        "dim",
        "numel",
        "nelement",
        "ndimension",
        "stride",
        "storage_offset",
        "element_size",
        "get_device",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "is_inference",
        "is_pinned",
        "is_shared",
        "is_signed",
        "requires_grad_",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "retain_grad",
        "detach",
        "detach_",
        "_has_compatible_shallow_copy_type",
    ]
)
_READS_MEMORY = frozenset(["tolist", "numpy", "__array__", "__repr__", "__format__"])
_EXPOSES_MEMORY = frozenset(
    ["__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "is_set_to"]
)


class Sharded(ShardedTensor):
    """A tensor or a view of one, whose values are a ``Shard`` on each rank. operations.py gives it its operators."""

    dpx_shard: Shard

    @staticmethod
    def __new__(cls, shard: Shard, view: Tensor | None = None) -> "Sharded":
        """``view`` has the shape, strides and offset, if they are not the full tensor's."""
        layout = (shard.shape,) if view is None else (view.shape, view.stride(), view.storage_offset())
        with torch.inference_mode(False):  # A view of a normal tensor has to be one.
            self: Sharded = make_wrapper(cls, *layout, dtype=shard.dtype, device=shard.device)  # type: ignore[misc]
        forbid_memory(self)
        self.dpx_shard = shard
        return self

    def __init__(self, shard: Shard, view: Tensor | None = None) -> None:
        """All is done in ``__new__``."""

    @property
    @override
    def own_rows(self) -> Tensor:
        return self.dpx_shard.rows

    @property
    @override
    def writes(self) -> int:
        return self.dpx_shard.writes

    @property
    def is_full(self) -> bool:
        """Whether it is all of its shard's tensor, in the same order."""
        return self.shape == self.dpx_shard.shape and self.is_contiguous()

    def within(self, full: Tensor) -> Tensor:
        """The same view of a plain tensor."""
        return full if self.is_full else full.as_strided(self.shape, self.stride(), self.storage_offset())

    @override
    def gathered(self) -> Tensor:
        return self.within(self.dpx_shard.gathered().data)  # With a version counter of its own.

    @override
    def unsharded(self) -> Tensor:
        shard = self.dpx_shard
        if not (self.requires_grad and torch.is_grad_enabled()):
            return self.gathered()
        root = self if self.is_leaf else self._base
        if shard.weight is not None and root is shard.weight.parameter:
            return self.within(shard.weight.tracked())
        return _Gather.apply(self)

    @override
    def with_rows(self, rows: Tensor) -> Tensor:
        return Sharded(Shard(rows, self.dpx_shard.shape), self)

    @override
    def cut_alike(self, full: Tensor) -> Tensor:
        return Sharded(Shard.cut_from(full, self.device, self.dtype))

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        is_converted = value.shape == self.shape and (value.dtype, value.device) != (self.dtype, self.device)
        if is_converted and self.is_full and self.dpx_shard.weight is None:  # As by `module.double()`, before a run.
            self.dpx_shard = Shard.cut_from(value, value.device, value.dtype)
            become(self, Sharded(self.dpx_shard))
            return
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device) or not self.is_full:
            raise ConfigurationError(
                f"A sharded tensor of {list(self.shape)}, {self.dtype} on {self.device}, is to become one of "
                f"{list(value.shape)}, {value.dtype} on {value.device}. dpx_fsdp cannot change that during a run. "
                "Change the model before the Trainer's call, or in configure_model."
            )
        self._leave_old_values_to_aliases()
        with torch.no_grad():
            self.data.copy_(value)
        if self.dpx_shard.weight is not None:
            self.dpx_shard.weight.replace_aliases(value)

    def _leave_old_values_to_aliases(self) -> None:
        """As in ``kept = p.data; p.data = average``. The memory that FSDP gathers from stays with this tensor."""
        old = self.dpx_shard
        rows = old.to_write()
        new = self.dpx_shard = Shard(rows, old.shape)
        new.writes, new.weight = old.writes, old.weight
        old.weight, old._rows = None, rows.clone()
        PEERS.pass_on(old, new)

    def _plain_copy(self) -> Tensor:
        values = self.gathered().clone()
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        vars(plain).update(users_attributes(self))
        return plain

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        plain = memo[id(self)] = self._plain_copy()
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Put plain tensors in the place of sharded ones, for autograd, the global view, and readers of memory."""
        name = func.__name__
        kwargs = kwargs or {}
        is_alone = all(kind in (Sharded, Tensor, nn.Parameter) for kind in types)
        if func in (torch.autograd.grad, torch.autograd.backward):
            # Switching dispatch off would also switch off the view within the backward.
            return without_dispatch(func)(*args, **kwargs) if is_alone else NotImplemented
        with plainly():
            if name in _ABOUT_THE_OBJECT:
                return func(*args, **kwargs)
            if name in _READS_MEMORY or name in _EXPOSES_MEMORY:
                return _with_memory(func, args, kwargs)
            needs_values = not needs_only_a_shape(name)
            if is_alone and not (needs_values and torch.is_grad_enabled() and _any_tracked(args, kwargs)):
                return func(*args, **kwargs)
        return _on_plain_tensors(func, args, kwargs, is_alone=is_alone)


class _Gather(torch.autograd.Function):
    """For a sharded tensor that takes gradients and is no parameter of the model. They stay plain."""

    @staticmethod
    def forward(ctx: Any, tensor: Sharded) -> Tensor:
        return tensor.gathered().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def users_attributes(tensor: Tensor) -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def make_sharded(parameter: Tensor, shard: Shard) -> None:
    """Turn a parameter into a sharded one, in place."""
    become(parameter, Sharded(shard))
    vars(parameter).update(dict.fromkeys(_OWN_ATTRIBUTES, True), dpx_shard=shard)


def make_plain(parameter: Tensor, values: Tensor) -> None:
    become(parameter, nn.Parameter(values))
    for name in _OWN_ATTRIBUTES:
        del vars(parameter)[name]


def _any_tracked(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(type(each) is Sharded and each.requires_grad for each in leaves((args, kwargs)))


def needs_only_a_shape(name: str) -> bool:
    """Whether an operation ignores its first operand's values, as ``zeros_like`` and ``new_ones`` do."""
    return name.endswith("_like") or name.startswith("new_")


def _with_memory(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    def plain(value: Any) -> Any:
        if type(value) is not Sharded:
            return value
        shard = value.dpx_shard
        full = shard.expose() if func.__name__ in _EXPOSES_MEMORY else shard.gathered()
        return value.within(full.detach()).requires_grad_(value.requires_grad)

    result = func(*mapped(args, plain), **kwargs)
    if func.__name__ == "numpy":
        result.flags.writeable = False  # A write would not reach the shards.
    return result


def _on_plain_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any], *, is_alone: bool) -> object:
    """Make a call on gathered tensors, and carry its writes back."""
    gathered: dict[int, tuple[Sharded, Tensor, int]] = {}

    def plain(value: Any) -> Any:
        if type(value) is not Sharded:
            return value
        if id(value) not in gathered:
            full = value.unsharded()
            gathered[id(value)] = value, full, full._version
        return gathered[id(value)][1]

    plain_args, plain_kwargs = mapped((args, kwargs), plain)
    result = func(*plain_args, **plain_kwargs)
    for tensor, full, version in gathered.values():
        if full._version != version or type(full) not in (Tensor, nn.Parameter):
            values = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            values.data = full  # The global view gathers a tensor that the write has made a sliced one.
            with torch.no_grad():
                tensor.copy_(values)
            result = tensor if result is full else result
        elif is_alone and any(_is_alias(each, full) for each in leaves([result])):
            with plainly():  # A view has to be one of the sharded tensor, so that a write through it arrives.
                return func(*args, **kwargs)
    return result


def _is_alias(value: Any, full: Tensor) -> bool:
    return type(value) in (Tensor, nn.Parameter) and bool(torch._C._is_alias_of(value, full))  # type: ignore[attr-defined]
