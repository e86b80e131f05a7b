"""Read from a loss's autograd graph what it was averaged over.

A loss S / d on each slice is (sum of S) / (sum of d) on one device, so each slice's gradient weighs d / (sum of d).
Only the ratios of d between slices matter, and constant factors cancel.
"""

import math
import operator
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_dpx.devices import widest_float

# A node of the autograd graph. torch generates their classes, with the `_saved_*` fields, and gives them no types.
Node: TypeAlias = Any

_VIEWS = {"Clone", "View", "UnsafeView", "Reshape", "ReshapeAlias", "Alias", "ToCopy", "Squeeze", "Unsqueeze", "Neg"}
_FACTORS = {"Mul", "Div"}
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
_SELECTIONS = _LABEL_LOSSES | {"Index", "MaskedFill", "MaskedSelect", "Where"}
# What a penalty on the weights is made of. It is the same on every slice, so any shares leave it as it is.
_PENALTY_OPS = (
    _VIEWS
    | _SUMS_OF_TERMS
    | {"AccumulateGrad", "Abs", "Cat", "Div", "Exp", "LinalgVectorNorm", "Log", "Mean", "Mul", "MulScalar"}
    | {"Norm", "Pow", "Reciprocal", "Select", "Softplus", "Sqrt", "Stack", "Sum", "Unbind"}
)
_MEAN = 1
_SUM = 2  # torch's codes for `reduction`.


class Term(NamedTuple):
    """One averaged term of a loss.

    ``source`` is "count" where the data decides the denominator (labels, a mask), "size" where a shape does, "rows"
    for one loss a sample, "number" for a divisor that may be a count or a constant, and "unknown" for the rest.
    """

    source: str
    denominator: Tensor | float  # A float, or a tensor that has not been read yet.


def read_terms(loss: Tensor, rows: int) -> list[Term]:
    """The terms of ``loss``, the one that decides its weight first. Unknown ones are taken to be means over rows."""
    node = _behind_views(loss.grad_fn)
    # A sum that nothing divides. A factor right under it may hold weights that were normalised over the slice.
    if _name(node) == "Nansum" and _name(_behind_views(_inputs_of(node)[0])) not in _FACTORS:
        return [Term("sum", 1)]
    terms = [] if node is None else _read(node, rows, [])
    order = ("count", "size", "number", "rows", "unknown")
    return sorted(terms, key=lambda term: order.index(term.source)) or [Term("rows", rows)]


def is_plain_cross_entropy(loss: Tensor) -> bool:
    """Whether the loss is torch's mean over labels alone, whose gradient is 0 and not NaN where there is no label."""
    node = _behind_views(loss.grad_fn)
    return _name(node) in _LABEL_LOSSES and node._saved_weight is None


def _name(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs_of(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _result_shape(node: Node) -> list[int]:
    return list(node._input_metadata[0].shape)


def _behind_views(node: Node) -> Node:
    while _name(node) in _VIEWS:
        node = _inputs_of(node)[0]
    return node


def _input_shape(node: Node) -> tuple[int, ...]:
    """The shape of a reduction's input."""
    return tuple(node._saved_self.shape if _name(node) == "Nansum" else node._saved_self_sym_sizes)


def _plain_operand(node: Node) -> Tensor | None:
    """The side of a product or quotient that needs no gradient."""
    (left, _), (right, _) = node.next_functions
    return node._saved_other if right is None else node._saved_self if left is None else None


def _may_bring_data(node: Node) -> bool:
    """Whether a node's operand without a gradient may be data. Only products and quotients keep that operand."""
    operand = _plain_operand(node) if _name(node) in _FACTORS else None
    if operand is None:
        return math.prod(_result_shape(node)) > 1
    return getattr(operand, "ndim", 0) > 0


def _is_penalty(node: Node) -> bool:
    seen = set()
    todo = [node]
    while todo:
        if (node := todo.pop()) in seen:
            continue
        seen.add(node)
        if _name(node) not in _PENALTY_OPS:
            return False
        if len(node.next_functions) > len(_inputs_of(node)) and _may_bring_data(node):
            return False
        todo += _inputs_of(node)
    return True


def _read(node: Node, rows: int, divisors: list[Tensor]) -> list[Term]:
    """``divisors`` are what the node is divided by on its way to the loss."""
    node = _behind_views(node)
    name = _name(node)
    if name in _LABEL_LOSSES | _ELEMENTWISE_LOSSES | _ROW_LOSSES:
        return [_read_torch_loss(node, rows, divisors)]
    if name in _SUMS_OF_TERMS:
        parts = _addends(node)
        if len(parts) == rows and _are_single_samples(parts, rows) and rows in _numbers(divisors):
            return [Term("rows", rows)]
        return _read_all(parts, rows, divisors)
    if _is_penalty(node):
        return []
    if name in _FACTORS:
        return _read_factor(node, rows, divisors)
    if name in ("Mean", "Sum", "Nansum") and not _result_shape(node):
        return _read_reduction(node, rows, divisors)
    return [Term("unknown", rows)]


def _read_all(nodes: list[Node], rows: int, divisors: list[Tensor]) -> list[Term]:
    return [term for node in nodes for term in _read(node, rows, divisors)]


def _addends(node: Node) -> list[Node]:
    """The terms of a sum. It does not recurse: a loss that is added up in a loop can be thousands of nodes deep."""
    found = []
    todo = [node]
    while todo:
        if _name(node := todo.pop()) in _SUMS_OF_TERMS:
            todo += reversed(_inputs_of(node))
        else:
            found.append(node)
    return found


def _are_single_samples(terms: list[Node], rows: int) -> bool:
    """Whether as many terms as rows are one loss a row, and not that many losses over all rows."""
    node = terms[0]
    has_rows = False
    for _ in range(12):
        has_rows |= rows > 1 and _result_shape(node)[:1] == [rows]
        if _name(node) in ("Select", "Unbind") and node._saved_dim == 0:
            return True
        if _name(node) in ("Addmm", "Mm") or not _inputs_of(node):
            break
        node = _inputs_of(node)[0]
    return not has_rows


def _read_torch_loss(node: Node, rows: int, divisors: list[Tensor]) -> Term:
    name = _name(node)
    if node._saved_reduction == _SUM:
        return _summed(node, tuple(node._saved_self.shape), rows, divisors)
    if node._saved_reduction != _MEAN:
        return Term("unknown", rows)
    if name in _LABEL_LOSSES:
        return Term("count", node._saved_total_weight)
    inputs = node._saved_self
    return Term("size", inputs.numel() if name in _ELEMENTWISE_LOSSES else math.prod(inputs.shape[:-1]))


def _read_factor(node: Node, rows: int, divisors: list[Tensor]) -> list[Term]:
    operands = [child for child, _ in node.next_functions]
    varying = [child for child in operands if child is not None and not _is_penalty(child)]
    if len(varying) != 1 or (_name(node) == "Div" and varying[0] is not operands[0]):
        return [Term("unknown", rows)]
    if _name(node) == "Div" and len(_inputs_of(node)) == 1:
        divisors = [*divisors, node._saved_other]
    return _read(varying[0], rows, divisors)


def _read_reduction(node: Node, rows: int, divisors: list[Tensor]) -> list[Term]:
    inner = _behind_views(_inputs_of(node)[0])
    name = _name(inner)
    size = math.prod(_input_shape(node))
    averages = _name(node) == "Mean"
    if name in ("Stack", "Cat") and all(math.prod(_result_shape(part)) == 1 for part in _inputs_of(inner)):
        if size != rows or not _are_single_samples(_inputs_of(inner), rows):
            return _read_all(_inputs_of(inner), rows, divisors)
        if averages:
            return [Term("rows", rows)]
    elif size == 1:  # The mean of a loss that is averaged already, or of a slice's only item.
        terms = _read(inner, rows, divisors)
        if all(term.source != "unknown" for term in terms) or (rows > 1 and not _result_shape(inner)):
            return terms
    if name in ("Mean", "Sum", "Nansum") and _reduces_rows(inner):  # As in x.mean(0).sum().
        node = inner
        averages = name == "Mean"
        size = math.prod(_input_shape(inner))
    if averages:
        counts = [divisor for divisor in divisors if not _is_number(divisor)]  # As in (x * mask).mean() / mask.mean().
        return [Term("count", size * _product(counts))] if counts else [Term("size", size)]
    has_plain_divisor = name == "Div" and inner.next_functions[1][0] is None
    if has_plain_divisor and not divisors and getattr(inner._saved_other, "ndim", 0) == 0:
        divisors = [inner._saved_other]  # As in (x / n).sum().
    return [_summed(node, _input_shape(node), rows, divisors)]


def _reduces_rows(node: Node) -> bool:
    ndim = len(_input_shape(node))
    # Negative dimensions are saved as unsigned 64-bit numbers.
    return ndim > 1 and any(dim in (0, 2**64 - ndim, -ndim) for dim in getattr(node, "_saved_dim", None) or ())


def _is_number(divisor: Tensor | float) -> bool:
    """Whether a divisor is a Python number. Saved as a tensor, one keeps its low priority in type promotion."""
    if not isinstance(divisor, Tensor):
        return True
    narrow = torch.empty((), dtype=torch.half if divisor.is_floating_point() else torch.int8, device="cpu")
    return torch.result_type(narrow, divisor) != divisor.dtype


def _numbers(divisors: list[Tensor]) -> list[float]:
    return [float(divisor) for divisor in divisors if _is_number(divisor)]


def _product(divisors: list[Tensor]) -> Tensor:
    scalars = [divisor.detach().reshape(()).to(widest_float(divisor.device)) for divisor in divisors]
    return reduce(operator.mul, scalars).abs()


def _summed(node: Node, shape: tuple[int, ...], rows: int, divisors: list[Tensor]) -> Term:
    """The term of a sum over ``shape``, whose denominator is whatever divides it further up."""
    if not divisors:
        return Term("unknown", rows)
    counts = [divisor for divisor in divisors if not _is_number(divisor)]
    if not counts:
        numbers = _numbers(divisors)
        sizes = {rows, *accumulate(shape, operator.mul)}
        return Term("size" if sizes & {*numbers, math.prod(numbers)} else "number", abs(math.prod(numbers)))
    inner = _behind_views(_inputs_of(node)[0])
    mask = _plain_operand(inner) if _name(inner) == "Mul" else None
    if isinstance(mask, Tensor) and mask.ndim:  # count.clamp(min=1) shows 1 for an empty slice, so ask the mask.
        return Term("count", _product(counts) * mask.any())
    selects = _name(node) in _LABEL_LOSSES | {"Nansum"} or _name(inner) in _SELECTIONS
    return Term("count" if selects else "number", _product(counts) * (0 not in shape))
