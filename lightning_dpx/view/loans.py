"""Keep a gathered copy in step with the rows that it stands for.

A view across the batch, such as ``x[0]`` or ``x.numpy()``, is a view of such a copy. What is written to it is written
back before the rows are next used. A write that cannot be passed on raises a ``ViewError``.
"""

from collections.abc import Callable, Hashable, Iterable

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


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _unchanged(before: Tensor, after: Tensor) -> Tensor:
    return (before == after) | (before.isnan() & after.isnan())


class Loan:
    """A gathered ``copy`` of the tensor whose rows are ``local``."""

    def __init__(self, operation: str, local: Tensor, split: Split, copy: Tensor) -> None:
        self.operation = operation
        self.local = local
        self.split = split
        self.copy = copy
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
        return _references(self.copy) > self._own_references

    @property
    def is_written(self) -> bool:
        """By an operation of torch's."""
        return self.copy._version != self._version or self.copy.shape != self._layout[0]

    @property
    def has_new_graph(self) -> bool:
        return self.copy.grad_fn is not self._node

    @property
    def is_current(self) -> bool:
        return _version(self.local) == self._version_of_rows

    def remember_rows(self) -> None:
        if not self.is_expanded:
            self.rows_before = self.local.detach().clone()

    def write_back(self) -> None:
        if (self.copy.shape, self.copy.stride()) != self._layout:
            raise ViewError(
                f"{self.operation} changes the shape of a tensor in place. Use the form that returns a new tensor."
            )
        has_graph = self.has_new_graph
        with torch.inference_mode(self.local.is_inference()), torch.set_grad_enabled(has_graph):
            (self.local if has_graph else self.local.detach()).copy_(self.split.cut(self.copy))
        self._version = self.copy._version
        self._node = self.copy.grad_fn
        self._version_of_rows = _version(self.local)
        if self.rows_before is not None:
            self.remember_rows()

    def merge_back(self) -> None:
        """Pass on what ``.data``, NumPy or a kernel has written. A GPU is not asked whether there is anything."""
        if self.rows_before is None:
            return
        with torch.inference_mode():
            rows = self.split.cut(self.copy)
            for local, before, after in zip(*map(parts_of, (self.local, self.rows_before, rows))):
                unchanged = _unchanged(before, after)
                if not (local.is_cpu and unchanged.all()):
                    local.data.copy_(local.where(unchanged, after))
                    before.copy_(after)


class Loans:
    """The copies of one step that have views, and the tensors that must not change."""

    def __init__(self) -> None:
        self.in_use: list[Loan] = []
        self.has_bypassed_rows = False  # Gradients may flow through a written copy, past the rows' own graph.
        self._loans: list[Loan] = []
        self._frozen: list[tuple[Tensor, Tensor, object, str]] = []

    def borrow(self, operation: str, local: Tensor, split: Split, number: int, gather: Callable[[], Tensor]) -> Loan:
        """A copy that has views is used again, so that those see what the operation writes."""
        key = number, torch.is_grad_enabled() and local.requires_grad
        for loan in self._loans:
            if loan.key == key and loan.is_current and share_memory(loan.local, local):
                return loan
        loan = Loan(operation, local, split, gather())
        loan.key = key
        return loan

    def keep(self, loan: Loan) -> None:
        """The user's code has got a view of this copy."""
        if loan not in self._loans:
            others = [other for other in self._of(loan.local) if other.is_in_use]
            self._loans = [other for other in self._loans if other in others or other not in self._of(loan.local)]
            self._loans.append(loan)
            for other in others:
                other.key = None
            if others or loan.is_expanded:  # A write to one copy would miss the others.
                for each in (*others, loan):
                    self.freeze(each.copy, f"A view across the batch, made by {each.operation},")
        if loan not in self.in_use:
            loan.remember_rows()
            self.in_use.append(loan)

    def _of(self, local: Tensor) -> list[Loan]:
        return [loan for loan in self._loans if share_memory(loan.local, local)]

    def catch_up(self, rows: Iterable[Tensor] | None = None, *, is_assignment: bool = False) -> None:
        """Write back to these rows, or to all. ``x[:2] += 1`` writes to a view, and then assigns it."""
        loans = self.in_use if rows is None else dict.fromkeys(loan for local in rows for loan in self._of(local))
        for loan in [loan for loan in loans if loan in self.in_use]:
            if loan.is_written:
                self.has_bypassed_rows |= loan.has_new_graph and not is_assignment
                self.before_writing(loan.local, loan)
                loan.write_back()
            else:
                loan.merge_back()
            if not loan.is_in_use:
                self.in_use.remove(loan)

    def before_writing(self, local: Tensor, source: Loan | None = None) -> None:
        """The copies of these rows are about to go out of date, but for the ``source`` of the write."""
        for loan in self._of(local) if self._loans else ():
            if loan is source:
                continue
            if loan.is_in_use:
                raise ViewError(
                    f"A view across the batch, made by {loan.operation}, is still in use while the tensor itself is "
                    "changed in place, and the two do not share memory. clone() the view."
                )
            self._loans.remove(loan)
            if loan in self.in_use:
                self.in_use.remove(loan)

    def freeze(self, tensor: Tensor, name: str) -> None:
        """Have ``check`` refuse a write to this tensor."""
        if not any(tensor is frozen for frozen, *_ in self._frozen):
            self._frozen.append((tensor, tensor.detach().clone(), tensor.grad_fn, name))

    def check(self) -> None:
        """Call at the end of a forward."""
        self.catch_up()
        frozen, self._frozen = self._frozen, []
        for tensor, before, node, name in frozen:
            if tensor.grad_fn is not node or not _unchanged(before, tensor).all():
                raise ViewError(
                    f"{name} was changed in place, which its aliases or its gradient would miss. Change a clone()."
                )
