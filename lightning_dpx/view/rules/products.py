"""Matrix products."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view.fallback import sliced_again
from lightning_dpx.view.pending import with_plain
from lightning_dpx.view.rules.table import (
    first_sliced,
    from_right,
    need,
    only_sliced,
    part,
    plain,
    result_from_right,
    rule,
)
from lightning_dpx.view.sliced import Sliced


def _summed(x: Sliced, term: Tensor) -> Tensor:
    """Add up the devices' terms of a product over the rows, as a weight's gradient in a custom backward is."""
    total = x.view_.sums.add(term, partial(x.tag, "product"))
    return sliced_again(with_plain(total), x) if total.shape == x.shape else total


@rule("matmul __matmul__ mm bmm")
def _matmul(func: Any, left: Tensor, right: Tensor) -> Tensor:
    x = first_sliced([left, right])
    split = from_right(x)
    if x is left and right.ndim == 1:
        need(split.dim < -1)
        return x.like(func(x.local, plain(right, "matmul")))
    need(left.ndim > 1 and right.ndim > 1)
    if split.dim < -2:
        return result_from_right(x, func(part(left, split), part(right, split)), split)
    if x is left and type(right) is Sliced and (split.dim, from_right(right).dim) == (-1, -2):
        need(x.dtype.is_floating_point and right.shape[-2] == split.length)
        return _summed(x, func(x.local, part(right, split.at(-2))))
    need(x is left and split.dim == -2)  # Own rows against all of the other's, as in a contrastive loss.
    return result_from_right(x, func(x.local, plain(right, "matmul")), split)


@rule("addmm baddbmm")
def _add_product(func: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: object) -> Sliced:
    x = first_sliced([left, right])
    split = from_right(x)
    need(split.dim < (-1 if x is left else -2) and left.ndim == right.ndim)
    own_bias, own_left = part(bias, split), part(left, split)
    own_right = plain(right, "matmul") if split.dim == -2 else part(right, split)
    return x.like(func(own_bias, own_left, own_right, **factors))


@rule(torch.einsum)
def _einsum(func: Any, equation: object, *operands: Any) -> Tensor:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    need(isinstance(equation, str) and "->" in equation)
    inputs, output = str(equation).replace(" ", "").split("->")
    named = list(zip(inputs.split(","), operands, strict=True))
    x = first_sliced(operands)
    letters = next(letters for letters, operand in named if operand is x)
    letter = _spelled_out(letters, x.ndim)[x.split_.dim]
    is_kept = letter in output or (letter.isdigit() and "..." in output)
    need(is_kept or (x.dtype.is_floating_point and all(type(each) is Sliced for each in operands)))

    parts = []
    for letters, operand in named:
        spelled = _spelled_out(letters, operand.ndim)
        need(spelled.count(letter) < 2)
        if letter in spelled:
            parts.append(part(operand, x.split_.at(spelled.index(letter) - operand.ndim)))
        else:
            parts.append(plain(operand, "einsum"))
    local = func(equation, *parts)
    return x.like(local, x.split_.at(_spelled_out(output, local.ndim).index(letter))) if is_kept else _summed(x, local)


def _spelled_out(letters: str, ndim: int) -> str:
    """The dimensions of an ellipsis get digits, from the right as they broadcast."""
    unnamed = ndim - len(letters.replace("...", ""))
    need(0 <= unnamed <= 10 and ("..." in letters or not unnamed))
    return letters.replace("...", "".join(map(str, reversed(range(unnamed)))))


@rule("_grouped_mm")
def _grouped_mm(func: Any, x: Tensor, weights: Tensor, offs: Any = None, bias: None = None, **how: object) -> Sliced:
    """Each run of rows meets its own matrix, as in a mixture of experts. ``offs`` tells where each run ends."""
    x = only_sliced(x, [weights])
    split = x.split_
    need(x.ndim == 2 and weights.ndim == 3 and split.dim == 0 and split.outer == 1)
    need(offs is not None and bias is None)

    def of_rows(rows: range, local: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if not rows:  # It has to depend on both, so that this rank meets the others in the backward.
            return func(F.pad(local, (0, 0, 0, 1)), weights, torch.ones_like(ends), **how)[:0]
        return func(local, weights, (ends - rows.start * split.inner).clamp(0, len(local)), **how)

    return x.like(split.rows.each(of_rows, x.local, weights, plain(offs, "the ends of groups")))
