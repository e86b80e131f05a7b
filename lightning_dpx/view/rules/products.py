"""Matrix products and attention, where the sliced dimension is not summed over."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.seeding import derive_seed, seed_device
from lightning_dpx.view import stream
from lightning_dpx.view.rules.table import first_sliced, from_right, need, part, plain, result_from_right, rule
from lightning_dpx.view.tensor import Sliced


@rule("matmul __matmul__ mm bmm")
def _matmul(func: Any, left: Tensor, right: Tensor) -> Sliced:
    x = first_sliced([left, right])
    split = from_right(x)
    if x is left and right.ndim == 1:
        need(split.dim < -1)
        return x.like(func(x.local, plain(right, "matmul")))
    need(left.ndim > 1 and right.ndim > 1)
    if split.dim < -2:
        return result_from_right(x, func(part(left, split), part(right, split)), split)
    need(x is left and split.dim == -2)  # Own rows against all of the other's, as in a contrastive loss.
    return result_from_right(x, func(x.local, plain(right, "matmul")), split)


@rule("addmm baddbmm")
def _add_product(func: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: object) -> Sliced:
    x = first_sliced([left])
    split = from_right(x)
    need(split.dim < -1 and left.ndim == right.ndim)
    own_bias = part(bias, split)
    return x.like(func(own_bias, x.local, plain(right, "matmul") if split.dim == -2 else part(right, split), **factors))


@rule(torch.einsum)
def _einsum(func: Any, equation: object, *operands: Any) -> Sliced:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    need(isinstance(equation, str) and "->" in equation)
    inputs, output = str(equation).replace(" ", "").split("->")
    named = list(zip(inputs.split(","), operands, strict=True))
    x = first_sliced(operands)
    letters = next(letters for letters, operand in named if operand is x)
    letter = _spelled_out(letters, x.ndim)[x.split_.dim]
    need(letter in output or (letter.isdigit() and "..." in output))

    parts = []
    for letters, operand in named:
        spelled = _spelled_out(letters, operand.ndim)
        need(spelled.count(letter) < 2)
        if letter in spelled:
            parts.append(part(operand, x.split_.at(spelled.index(letter) - operand.ndim)))
        else:
            parts.append(plain(operand, "einsum"))
    local = func(equation, *parts)
    return x.like(local, x.split_.at(_spelled_out(output, local.ndim).index(letter)))


def _spelled_out(letters: str, ndim: int) -> str:
    """The dimensions of an ellipsis get digits, from the right as they broadcast."""
    unnamed = ndim - len(letters.replace("...", ""))
    need(0 <= unnamed <= 10 and ("..." in letters or not unnamed))
    return letters.replace("...", "".join(map(str, reversed(range(unnamed)))))


@rule(F.scaled_dot_product_attention)
def _attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **how: Any,
) -> Sliced:
    x = first_sliced([query, key, value, attn_mask])
    split = from_right(x)
    need(split.dim < (-3 if how.get("enable_gqa") else -2))
    need(query.ndim == key.ndim == value.ndim)  # If they broadcast, an empty slice gets another graph.
    if dropout_p and not x.is_cuda:
        return first_sliced([_attention_in_steps(query, key, value, attn_mask, dropout_p, is_causal, **how)])
    parts = [part(each, split) for each in (query, key, value, attn_mask)]
    if not dropout_p:
        return result_from_right(x, func(*parts, 0.0, is_causal, **how), split)

    # The fused kernel draws its own mask, and the steps would hold all scores in memory.
    if x.view_.group.size > 1:
        x.view_.notes.warn(
            "attention dropout",
            "On a GPU, dropout inside fused attention has a mask of its own on each rank, so the run depends on the "
            "device count. Set that dropout to 0, or use an attention that calls dropout itself.",
        )
    seed = derive_seed(stream.draw_key(), split.rows.start)
    with torch.random.fork_rng([x.device]):
        seed_device(seed, x.device)
        return result_from_right(x, func(*parts, dropout_p, is_causal, **how), split)


def _attention_in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch does it on the CPU, which has no fused kernel with dropout."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return F.dropout(scores.softmax(-1), rate).to(value.dtype) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return F.dropout(weights, rate).to(value.dtype) @ value
