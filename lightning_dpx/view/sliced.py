"""The sliced tensor: it has the global shape, and holds this process's rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import ViewError
from lightning_dpx.view.collectives import join_rows
from lightning_dpx.view.layout import Layout
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.split import Split
from lightning_dpx.view.wrapper import Reference, WrapperTensor, forbid_memory, make_wrapper, new_wrapper

if TYPE_CHECKING:
    from lightning_dpx.view.view import View

_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_COPIES = ("_to_copy", "clone", "detach", "alias")  # What torch.tensor and torch.as_tensor call, past Python.


def is_in_checkpoint() -> bool:
    """Whether autograd saves its tensors through hooks that may run the forward again."""
    hooks = _saving_hooks(False)
    return hooks is not None and not hasattr(hooks[0], "is_no_checkpoint")


@lru_cache(4096)
def _global_shape(local: torch.Size, dim: int, for_each_row: int, own: int, total: int) -> torch.Size:
    assert local[dim] == for_each_row * own, (local, dim, for_each_row, own)
    return torch.Size([*local[:dim], for_each_row * total, *local[dim + 1 :]])


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """All that a rule can know of a sliced tensor but its values. Tensors that agree in it share one object."""

    shape: torch.Size
    split: Split
    layout: Layout | None
    dtype: torch.dtype
    device: torch.device
    is_thin: bool


class Sliced(WrapperTensor):
    """A tensor of the global batch, of which kernels and the backward see only ``local``, this process's rows.

    dispatch.py gives it its operations.
    """

    split_: Split  # `split`, `view` and `layout` are Tensor's.
    view_: "View"
    origin = 0  # See origins.py.
    layout_: Layout | None = None  # Where too few rows are here to tell it. See thin.py.
    form: Form | None = None  # Once it has been asked for. See replays.py.
    # Once the view is replicated:
    replica: Tensor | None = None  # All rows.
    node: object = None  # While this is the `grad_fn` of `replica`, all of its gradient reaches `local`.
    has_aliases = False
    is_replica_in_checkpoint = False
    gradient: Tensor | None = None  # Gathered from the rows.

    @staticmethod
    def __new__(cls, local: Tensor, split: Split, view: "View") -> "Sliced":
        dim, rows, outer, inner = split
        try:
            shape = _global_shape(local.shape, dim, outer * inner, rows.own, rows.total)
        except TypeError:  # Symbolic sizes have no hash.
            shape = _global_shape.__wrapped__(local.shape, dim, outer * inner, rows.own, rows.total)
        self = new_wrapper(cls, shape, local, view.live)
        self.split_ = split
        self.view_ = view
        sums = view.sums
        self.origin = sums.origin = sums.origin + 1
        return self

    def __init__(self, local: Tensor, split: Split, view: "View") -> None:
        """All is done in ``__new__``."""

    def __len__(self) -> int:
        return self.global_shape[0]

    def like(self, local: Tensor, split: Split | None = None) -> "Sliced":
        """Wrap the local result of an operation on this tensor."""
        return _new_sliced(Sliced, local, split or self.split_, self.view_)

    def in_place_of(self, plain: Any) -> "Sliced":
        """Turn a plain tensor into this new one, and return it. The reverse of ``become``."""
        self.view_.refuse_recording()
        live = self.view_.live
        live.references.popitem()  # A tensor with a weak reference cannot be swapped.
        with torch._C.DisableTorchFunction():  # A mode would count as a user.
            torch.utils.swap_tensors(plain, self)
        live.references[Reference(plain, live.drop)] = None
        return plain

    def tag(self, doing: str) -> str:
        """Name an exchange of this tensor, so that ranks notice if they mean different ones."""
        if self.view_.group.size > 1:
            self.view_.refuse_recording()
        return f"{VIEW} {doing} of a tensor of origin {self.origin % 2**32:x}, {self.dtype} {list(self.global_shape)}"

    def gathered(self, doing: str, rows: Tensor | None = None) -> Tensor:
        """Gather all rows of this tensor, or of other ``rows`` in its shape, such as its gradient."""
        view = self.view_
        view.check_open()
        return join_rows(self.local if rows is None else rows, self.split_, view.rank, self.tag(doing))

    def stands_for_replica(self) -> bool:
        """Whether operations get ``replica`` in its place.

        A checkpointed forward runs again in the backward, and must then get what it got at first.
        """
        if self.replica is None:
            return False
        if self.view_.backwards:
            return self.is_replica_in_checkpoint
        if self.view_.is_in_function or is_in_checkpoint():
            self.is_replica_in_checkpoint = True
        return True

    def global_layout(self) -> Layout:
        """Work out the strides and the offset that this tensor has on one device."""
        split = self.split_
        local = parts_of(self.local)[0]
        if self.layout_ is not None:
            return self.layout_
        if split.rows.own > 1:
            return split.global_layout(local)
        if split.dim == 0 and split.outer == 1:
            return Layout((math.prod(local.shape[1:]), *local.stride()[1:]), int(local.storage_offset()))
        return Layout(torch.empty(self.global_shape, device="meta").stride(), 0)

    @cached_property
    def identity(self) -> object:
        """Tells it from all other tensors, and does not keep it alive."""
        return object()

    @property
    def is_tracked(self) -> bool:
        """``requires_grad``, without the detour through ``__torch_function__``."""
        return parts_of(self.local)[0].requires_grad

    @property
    def keeps_gradient(self) -> bool:
        """Whether autograd leaves a ``.grad`` on the rows."""
        return self.local.retains_grad or (self.local.is_leaf and self.local.requires_grad)

    def replica_gradient(self) -> Tensor | None:
        """``.grad``, once the view is replicated."""
        assert self.replica is not None
        if not self.keeps_gradient and (self.replica.is_leaf or self.replica.retains_grad):
            return self.replica.grad
        return self.gradient

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:  # type: ignore[override]
        if func.overloadpacket.__name__ not in _COPIES:
            raise ViewError(f"{func} got a sliced tensor past Python, as from TorchScript or a C++ extension.")
        (x,) = args
        x.view_.aliases.catch_up([x.local])
        x.view_.sums.origin = x.origin
        with torch.overrides.enable_reentrant_dispatch():
            return x.like(func(x.local, **kwargs or {})) if x.replica is None else func(x.replica, **kwargs or {})


_new_sliced = Sliced.__new__


@lru_cache(4096)
def maker_of(form: Form) -> Callable[[Tensor, "View", int], Sliced]:
    """Return a function that makes a sliced tensor of a known form. Most operations end there, so it does little."""
    shape, split, layout, dtype = form.shape, form.split, form.layout, form.dtype
    make = partial(make_wrapper, Sliced, tuple(shape), None, None, None, dtype, torch.strided, form.device)

    def with_form(local: Tensor, view: "View", origin: int) -> Sliced:
        if local.dtype is not dtype:  # The default dtype has a say.
            self = new_wrapper(Sliced, shape, local, view.live)
            self.split_, self.view_, self.origin, self.layout_ = split, view, origin, layout
            return self
        self = make()
        forbid_memory(self)
        live = view.live
        live.references[Reference(self, live.drop)] = None
        self.__dict__ = {"global_shape": shape, "local": local, "split_": split, "view_": view, "form": form}
        if origin or layout:
            self.origin, self.layout_ = origin, layout
        return self

    return with_form


def cut_from(full: Tensor, local: Tensor, split: Split, view: "View") -> Sliced:
    """Make the sliced tensor whose rows ``local`` have been taken from ``full``."""
    sliced = Sliced(local, split, view)
    if split.rows.are_thin and not full.is_contiguous():
        sliced.layout_ = Layout(full.stride(), int(local.storage_offset()))
    return sliced
