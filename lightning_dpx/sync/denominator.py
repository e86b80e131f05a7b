"""Read from a loss's autograd graph what it was averaged over.

A loss S / d on each slice is (sum of S) / (sum of d) on one device, so each slice's gradient weighs d / (sum of d).
Only the ratios of d between slices matter, and constant factors cancel.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_VIEWS = {"Clone", "View", "UnsafeView", "Reshape", "ReshapeAlias", "Alias", "ToCopy", "Squeeze", "Unsqueeze", "Neg"}
_SUMS_OF_TERMS = {"Add", "Sub", "Rsub"}
_ELEMENTWISE_LOSSES = {
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
    "HuberLoss",
    "MseLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
}
_ROW_LOSSES = {"MultiMarginLoss", "MultilabelMarginLoss"}
_LABEL_LOSSES = {"NllLoss", "NllLoss2D"}
# What a penalty on the weights is made of. It is the same on every slice, so any shares leave it as it is.
_PENALTY_OPS = (
    _VIEWS
    | _SUMS_OF_TERMS
    | {"AccumulateGrad", "Abs", "Cat", "Div", "Exp", "LinalgVectorNorm", "Log", "Mean", "Mul", "MulScalar"}
    | {"Norm", "Pow", "Reciprocal", "Select", "Softplus", "Sqrt", "Stack", "Sum", "Unbind"}
)
_MEAN, _SUM = 1, 2  # torch's codes for `reduction`.


class Term(NamedTuple):
    """One averaged term of a loss.

    ``source`` is "count" where the data decides the denominator (labels, a mask), "size" where a shape does, "number"
    for a division by a Python number that may be a count or a constant, and "unknown" where nothing was found.
    """

    source: str
    denominator: Any  # A float, or a tensor that has not been read yet.


def read_terms(loss: Tensor, rows: int) -> list[Term]:
    """The terms of ``loss``, the one that decides its weight first. Unknown ones are taken to be means over rows."""
    terms = _read(loss.grad_fn, rows, []) if loss.grad_fn is not None else []
    order = ("count", "size", "number", "unknown")
    return sorted(terms, key=lambda term: order.index(term.source)) or [Term("size", rows)]


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _size(node: Any) -> int:
    return math.prod(node._input_metadata[0].shape)


def _behind_views(node: Any) -> Any:
    while _name(node) in _VIEWS:
        node = _inputs(node)[0]
    return node


def _plain_operand(node: Any) -> Any:
    """The side of a product or quotient that needs no gradient."""
    (left, _), (right, _) = node.next_functions
    return node._saved_other if right is None else node._saved_self if left is None else None


def _is_penalty(node: Any) -> bool:
    seen, todo = set(), [node]
    while todo:
        if (node := todo.pop()) in seen:
            continue
        seen.add(node)
        name = _name(node)
        if name not in _PENALTY_OPS:
            return False
        if len(node.next_functions) > len(_inputs(node)) and _size(node) > 1:
            operand = _plain_operand(node) if name in ("Mul", "Div") else None
            if operand is None or operand.ndim:  # Data may have come in here.
                return False
        todo += _inputs(node)
    return True


def _read(node: Any, rows: int, divisors: list[Any]) -> list[Term]:
    node = _behind_views(node)
    name = _name(node)
    if name in _LABEL_LOSSES | _ELEMENTWISE_LOSSES | _ROW_LOSSES:
        if node._saved_reduction == _SUM:
            return [_summed(node, rows, divisors)]
        if node._saved_reduction != _MEAN:
            return [Term("unknown", rows)]
        if name in _LABEL_LOSSES:
            return [Term("count", node._saved_total_weight)]
        inputs = node._saved_self
        return [Term("size", inputs.numel() if name in _ELEMENTWISE_LOSSES else len(inputs) if inputs.ndim > 1 else 1)]
    if _is_penalty(node):
        return []
    if name in _SUMS_OF_TERMS:
        return _read_all(_inputs(node), rows, divisors)
    if name in ("Mul", "Div"):
        return _read_factor(node, rows, divisors)
    if name in ("Mean", "Sum", "Nansum") and not node._input_metadata[0].shape:
        return _read_reduction(node, rows, divisors)
    return [Term("unknown", rows)]


def _read_all(nodes: list[Any], rows: int, divisors: list[Any]) -> list[Term]:
    return [term for node in nodes for term in _read(node, rows, divisors)]


def _read_factor(node: Any, rows: int, divisors: list[Any]) -> list[Term]:
    operands = [child for child, _ in node.next_functions]
    varying = [child for child in operands if child is not None and not _is_penalty(child)]
    if len(varying) != 1 or (_name(node) == "Div" and varying[0] is not operands[0]):
        return [Term("unknown", rows)]
    if _name(node) == "Div" and len(_inputs(node)) == 1:
        divisors = [*divisors, node._saved_other]
    return _read(varying[0], rows, divisors)


def _read_reduction(node: Any, rows: int, divisors: list[Any]) -> list[Term]:
    inner = _behind_views(_inputs(node)[0])
    name, size = _name(inner), math.prod(node._saved_self_sym_sizes)
    averages = _name(node) == "Mean"
    # A stack of losses is a sum of terms, unless it holds one loss a row.
    if name in ("Stack", "Cat") and size != rows and all(_size(part) == 1 for part in _inputs(inner)):
        return _read_all(_inputs(inner), rows, divisors)
    if size == 1:  # The mean of a loss that is averaged already, or of a slice's only item.
        terms = _read(inner, rows, divisors)
        if all(term.source != "unknown" for term in terms) or (rows > 1 and not inner._input_metadata[0].shape):
            return terms
    # Rows may have been reduced a step earlier, as in x.mean(0).sum().
    if name in ("Mean", "Sum") and _reduces_rows(inner):
        return (
            [Term("size", math.prod(inner._saved_self_sym_sizes))]
            if name == "Mean"
            else [_summed(inner, rows, divisors)]
        )
    if averages:
        counts = [divisor for divisor in divisors if _is_count(divisor)]  # As in (x * mask).mean() / mask.mean().
        return [Term("count", size * math.prod(counts))] if counts else [Term("size", size)]
    if name == "Div" and not divisors and inner.next_functions[1][0] is None and not inner._saved_other.ndim:
        divisors = [inner._saved_other]  # As in (x / n).sum().
    return [_summed(node, rows, divisors)]


def _reduces_rows(node: Any) -> bool:
    ndim = len(node._saved_self_sym_sizes)
    # Negative dimensions are saved as unsigned 64-bit numbers.
    return ndim > 1 and any(dim in (0, 2**64 - ndim, -ndim) for dim in getattr(node, "_saved_dim", None) or ())


def _is_count(divisor: Tensor) -> bool:
    """Whether a divisor is a tensor that the step computed, and not a Python number."""
    # A Python number is saved as a tensor too, but keeps its low priority in type promotion.
    narrow = torch.empty((), dtype=torch.half if divisor.is_floating_point() else torch.int8, device="cpu")
    return divisor.numel() == 1 and torch.result_type(narrow, divisor) == divisor.dtype


def _summed(node: Any, rows: int, divisors: list[Any]) -> Term:
    """The term of a sum, whose denominator is whatever divides it further up."""
    if not divisors:
        return Term("unknown", rows)
    counts = [divisor.detach().reshape(()).double() for divisor in divisors if _is_count(divisor)]
    if not counts:
        number = abs(math.prod(map(float, divisors)))
        return Term("size" if number % rows == 0 else "number", number)
    # sum / count.clamp(min=1) shows a count of 1 for a slice with nothing in it, so look at the mask too.
    return Term("count", abs(math.prod(counts)) * _has_items(node))


def _has_items(node: Any) -> Any:
    if 0 in getattr(node, "_saved_self_sym_sizes", ()):
        return 0
    inner = _behind_views(_inputs(node)[0])
    mask = _plain_operand(inner) if _name(node) == "Sum" and _name(inner) == "Mul" else None
    return torch.any(mask) if isinstance(mask, Tensor) and mask.ndim else 1
