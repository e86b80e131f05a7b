"""The table of rules, and what they have in common."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view.routes import recut
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split

Rule = TypeVar("Rule", bound=Callable[..., object])
RULES: dict[object, Callable[..., object]] = {}  # Each takes the function, and then its arguments.
HOLDS_ROWS = "dpx_holds_rows"


class NoRuleError(Exception):
    """The rule does not cover this call, which then runs on gathered operands."""


def need(condition: object) -> None:
    """Give up the rule unless the condition holds."""
    if not condition:
        raise NoRuleError


def rule(*functions: object) -> Callable[[Rule], Rule]:
    """Register a rule for these functions.

    A text stands for the functions and Tensor methods of its names. Some exist only in some versions of torch.
    """

    def register(implementation: Rule) -> Rule:
        for each in functions:
            for function in named(each) if isinstance(each, str) else [each]:
                known = RULES.setdefault(function, implementation)
                assert known is implementation, function
        return implementation

    return register


def named(names: str) -> list[object]:
    found: list[object] = []
    for name in names.split():
        for owner in (torch, Tensor, torch.special, F):
            function: Any = getattr(owner, name, None)
            if callable(function) and not is_written_in_python(function) and not isinstance(function, type):
                found.append(function)
            elif owner is Tensor and hasattr(function, "__set__"):  # An attribute.
                found.append(function.__get__)
    return found


def is_written_in_python(function: object) -> bool:
    """Whether this is a function of torch.nn.functional, whose arguments differ from those of its namesake."""
    return getattr(function, "__globals__", None) is vars(F)


def first_sliced(values: Iterable[object]) -> Sliced:
    for value in values:
        if type(value) is Sliced:
            return value
    raise NoRuleError


def only_sliced(x: object, others: Iterable[object] = ()) -> Sliced:
    """Return ``x``, and give up the rule unless it is sliced and the ``others`` are not."""
    if type(x) is not Sliced or (others and Sliced in map(type, others)):
        raise NoRuleError
    return x


def has_own_rows(x: Sliced) -> bool:
    """Whether a tensor is cut by nodes, tokens or the like, and not by the samples of an ordinary batch.

    What is picked across such a batch is replicated. That is rarely much, and decides which numbers a seed gives.
    """
    return x.split_.rows.total not in x.view_.policy.batch_sizes or (x.ndim == 2 and x.split_.inner > 1)


def plain(value: Any, doing: str) -> Any:
    """Gather an operand if it is sliced."""
    return value.gathered(doing) if type(value) is Sliced else value


def part(value: Any, split: Split) -> Any:
    """This rank's part of an operand. A negative ``split.dim`` counts from the right, as broadcasting does."""
    if not isinstance(value, Tensor):
        return value
    dim = split.dim + value.ndim if split.dim < 0 else split.dim
    if type(value) is Sliced and value.split_ == (dim, split.rows, split.outer, split.inner):
        return value.local
    broadcasts = split.dim < 0 and (dim < 0 or value.shape[dim] == 1)
    need(broadcasts or (dim < value.ndim and value.shape[dim] == split.length))
    need(not value.is_sparse)
    if type(value) is Sliced and not broadcasts and value.view_.group.size == len(split.rows.sizes) > 1:
        return recut(value, split.at(dim))
    full = plain(value, "operands that are sliced in different ways")
    if broadcasts:
        return full
    own = split.at(dim).cut(full)
    may_be_saved = torch.is_grad_enabled() and full.is_contiguous()  # A view of it would keep all rows in memory.
    return own.clone() if may_be_saved else own


def from_right(x: Sliced) -> Split:
    return x.split_.at(x.split_.dim - x.ndim)


def result_from_right(x: Sliced, local: Tensor, split: Split) -> Sliced:
    return x.like(local, split.at(split.dim + local.ndim))


def map_results(results: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Change a tensor, or each in a tuple, list or named result."""
    return change(results) if isinstance(results, Tensor) else type(results)(list(map(change, results)))


def dims_of(x: Tensor, dims: Any) -> list[int]:
    if dims is None or (isinstance(dims, tuple | list) and not dims):
        return list(range(x.ndim))
    dims = dims if isinstance(dims, tuple | list) else [dims]
    need(all(type(dim) is int and -x.ndim <= dim < x.ndim for dim in dims))
    return [dim % x.ndim for dim in dims]


def maybe_leaf(x: Sliced) -> Sliced:
    """Mark rows that may have become a leaf of the graph. Other leaves have their gradients summed."""
    if x.local.requires_grad and not x.view_.is_solo:
        vars(x.local)[HOLDS_ROWS] = True
    return x


def writing(x: Sliced) -> Tensor:
    """The rows that an in-place operation is about to change."""
    x.view_.aliases.before_writing(x.local)
    x.origin = x.view_.sums.origin + 1
    if x.view_.recorder is not None:
        x.view_.recorder.written.append(x)
    return x.local
