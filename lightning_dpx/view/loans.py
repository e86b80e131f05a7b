"""A view across the batch, such as ``x[0]``, is a view of a gathered copy. A write to either would miss the other."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_dpx.errors import ViewError


@dataclass
class _Loan:
    operation: str
    local: Tensor
    copy: Tensor
    version: int
    views: list["weakref.ref[Tensor]"]


def share_memory(one: Tensor, other: Tensor) -> bool:
    return one.layout == other.layout == torch.strided and one.untyped_storage() is other.untyped_storage()


class Loans:
    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def add(self, operation: str, local: Tensor, copy: Tensor, results: list[Tensor]) -> None:
        if views := [weakref.ref(result) for result in results if share_memory(result, copy)]:
            self._loans.append(_Loan(operation, local, copy, copy._version, views))

    def before_writing(self, local: Tensor, value: object = None) -> None:
        """``value`` is what is written. In ``x[:2] += 1`` it is such a view, whose change is now brought back."""
        for loan in list(self._loans):
            if not share_memory(loan.local, local):
                continue
            if isinstance(value, Tensor) and any(view() is value for view in loan.views):
                self._loans.remove(loan)
            elif any(view() is not None for view in loan.views):
                raise _error(loan, "is still in use while the tensor itself is changed in place")

    def check(self) -> None:
        for loan in self._loans:
            if loan.copy._version != loan.version:
                raise _error(loan, "was changed in place")


def _error(loan: _Loan, what: str) -> ViewError:
    return ViewError(
        f"A view across the batch, made by {loan.operation}, {what}, and the two do not share memory. Assign with "
        "x[...] = ..., or clone() the view."
    )
