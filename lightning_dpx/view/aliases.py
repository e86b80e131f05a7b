"""Keep a gathered copy in step with the rows that it stands for.

A view across the batch, such as ``x[0]`` or ``x.numpy()``, is a view of such a copy. What is written to it is written
back before the rows are next used. A write that cannot be passed on raises a ``ViewError``.
"""

from collections.abc import Callable, Hashable, Iterable
from weakref import WeakSet, getweakrefcount

import torch
from torch import Tensor

from lightning_dpx.errors import ViewError
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.split import Split


def share_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == other.layout == torch.strided and one.untyped_storage() is other.untyped_storage()


def _references(tensor: Tensor) -> int:
    """How many tensors and arrays use its memory."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def has_other_users(tensor: Tensor) -> bool:
    """Whether a view, an array, a graph or a weak reference would miss it if this tensor became another."""
    owns_memory = tensor.untyped_storage().resizable() and _references(tensor) == 2  # With the storage's own.
    with torch._C.DisableTorchFunction():  # A mode would count as a user.
        return not owns_memory or tensor._use_count() > 1 or getweakrefcount(tensor) > 0  # type: ignore[attr-defined]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _unchanged(before: Tensor, after: Tensor) -> Tensor:
    return (before == after) | (before.isnan() & after.isnan())


class GatheredCopy:
    """A replicated copy, ``tensor``, of the sliced tensor whose rows are ``local``."""

    def __init__(self, operation: str, local: Tensor, split: Split, copy: Tensor) -> None:
        self.operation = operation
        self.local = local
        self.split = split
        self.tensor = copy
        self.key: Hashable = None  # What a later operation must ask for, to get this copy again.
        self.rows_before: Tensor | None = None  # To find writes that autograd does not count.
        self.is_expanded = any(size > 1 and not step for size, step in zip(local.shape, local.stride()))
        self._own_references = _references(copy)
        self._layout = copy.shape, copy.stride()
        self._version = copy._version
        self._node = copy.grad_fn
        self._version_of_rows = _version(local)

    @property
    def is_in_use(self) -> bool:
        return _references(self.tensor) > self._own_references

    @property
    def is_written(self) -> bool:
        """Whether an operation of torch's has written to the copy."""
        return self.tensor._version != self._version or self.tensor.shape != self._layout[0]

    @property
    def has_new_graph(self) -> bool:
        return self.tensor.grad_fn is not self._node

    @property
    def is_current(self) -> bool:
        return _version(self.local) == self._version_of_rows

    def remember_rows(self) -> None:
        if not self.is_expanded:
            self.rows_before = self.local.detach().clone()

    def write_back(self) -> None:
        """Copy this rank's rows of the copy into ``local``."""
        if (self.tensor.shape, self.tensor.stride()) != self._layout:
            raise ViewError(
                f"{self.operation} changes the shape of a tensor in place. Use the form that returns a new tensor."
            )
        has_graph = self.has_new_graph
        with torch.inference_mode(self.local.is_inference()), torch.set_grad_enabled(has_graph):
            (self.local if has_graph else self.local.detach()).copy_(self.split.cut(self.tensor))
        self._version = self.tensor._version
        self._node = self.tensor.grad_fn
        self._version_of_rows = _version(self.local)
        if self.rows_before is not None:
            self.remember_rows()

    def merge_back(self) -> None:
        """Pass on what ``.data``, NumPy or a kernel has written. A GPU is not asked whether there is anything."""
        if self.rows_before is None:
            return
        with torch.inference_mode():
            rows = self.split.cut(self.tensor)
            for local, before, after in zip(*map(parts_of, (self.local, self.rows_before, rows))):
                unchanged = _unchanged(before, after)
                if not (local.is_cpu and unchanged.all()):
                    local.data.copy_(local.where(unchanged, after))
                    before.copy_(after)


class AliasTracker:
    """Tracks one step's gathered copies that have views, and the tensors that must not change."""

    def __init__(self) -> None:
        self.in_use: list[GatheredCopy] = []
        self.has_bypassed_rows = False  # Gradients may flow through a written copy, past the rows' own graph.
        self._copies: list[GatheredCopy] = []
        self._frozen: list[tuple[Tensor, Tensor, object, str]] = []
        self._read_only: WeakSet[torch.UntypedStorage] | None = None

    def copy_for(
        self, operation: str, local: Tensor, split: Split, identity: object, gather: Callable[[], Tensor]
    ) -> GatheredCopy:
        """Return a copy for an operation. One that has views is used again, so that those see what is written."""
        key = identity, torch.is_grad_enabled() and local.requires_grad
        for copy in self._copies:
            if copy.key == key and copy.is_current and share_memory(copy.local, local):
                return copy
        copy = GatheredCopy(operation, local, split, gather())
        copy.key = key
        return copy

    def keep(self, copy: GatheredCopy) -> None:
        """Keep a copy in step with its rows, because the user's code has got a view of it."""
        if copy not in self._copies:
            others = [other for other in self._of(copy.local) if other.is_in_use]
            self._copies = [other for other in self._copies if other in others or other not in self._of(copy.local)]
            self._copies.append(copy)
            for other in others:
                other.key = None
            if others or copy.is_expanded:  # A write to one copy would miss the others.
                for each in (*others, copy):
                    self.freeze(each.tensor, f"A view across the batch, made by {each.operation},")
        if copy not in self.in_use:
            copy.remember_rows()
            self.in_use.append(copy)

    def _of(self, local: Tensor) -> list[GatheredCopy]:
        return [copy for copy in self._copies if share_memory(copy.local, local)]

    def catch_up(self, rows: Iterable[Tensor] | None = None, *, is_assignment: bool = False) -> None:
        """Write back to these rows, or to all. ``x[:2] += 1`` writes to a view, and then assigns it."""
        if not self.in_use:
            return
        copies = self.in_use if rows is None else dict.fromkeys(copy for local in rows for copy in self._of(local))
        for copy in [copy for copy in copies if copy in self.in_use]:
            if copy.is_written:
                self.has_bypassed_rows |= copy.has_new_graph and not is_assignment
                self.before_writing(copy.local, copy)
                copy.write_back()
            else:
                copy.merge_back()
            if not copy.is_in_use:
                self.in_use.remove(copy)

    def before_writing(self, local: Tensor, source: GatheredCopy | None = None) -> None:
        """Drop the copies of these rows, but for the ``source`` of the write, and refuse if one is in use."""
        if self.is_read_only(local):
            raise ViewError("A layer changes its input in place, of which each rank has all rows. Change a clone().")
        for copy in self._of(local) if self._copies else ():
            if copy is source:
                continue
            if copy.is_in_use:
                raise ViewError(
                    f"A view across the batch, made by {copy.operation}, is still in use while the tensor itself is "
                    "changed in place, and the two do not share memory. clone() the view."
                )
            self._copies.remove(copy)
            if copy in self.in_use:
                self.in_use.remove(copy)

    def forbid_writes(self, local: Tensor) -> None:
        """Refuse writes to rows that were cut from a replicated tensor, which would get only this rank's."""
        if self._read_only is None:
            self._read_only = WeakSet()
        self._read_only.add(parts_of(local)[0].untyped_storage())

    def is_read_only(self, local: Tensor) -> bool:
        return self._read_only is not None and parts_of(local)[0].untyped_storage() in self._read_only

    def freeze(self, tensor: Tensor, name: str) -> None:
        """Have ``check`` refuse a write to this tensor."""
        if not any(tensor is frozen for frozen, *_ in self._frozen):
            self._frozen.append((tensor, tensor.detach().clone(), tensor.grad_fn, name))

    def check(self) -> None:
        """Write all copies back, and refuse any write to a frozen tensor. Call it at the end of a forward."""
        self.catch_up()
        frozen, self._frozen = self._frozen, []
        for tensor, before, node, name in frozen:
            if tensor.grad_fn is not node or not _unchanged(before, tensor).all():
                raise ViewError(
                    f"{name} was changed in place, which its aliases or its gradient would miss. Change a clone()."
                )
