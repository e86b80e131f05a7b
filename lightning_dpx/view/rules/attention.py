"""Attention, where the sliced dimension is one of the batch's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view import fused_masks
from lightning_dpx.view.rules.table import first_sliced, from_right, need, only_sliced, part, result_from_right, rule
from lightning_dpx.view.sliced import Sliced

_DROPOUT_RATE = 7  # Among the arguments of multi_head_attention_forward, after the value.


@rule(F.multi_head_attention_forward)
def _layer(func: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """Without dropout, its two dozen operations can all run on the local rows, unwatched."""
    padding = kwargs.pop("key_padding_mask")
    mask = kwargs["attn_mask"]
    x = only_sliced(query, (*args, *kwargs.values()))
    split = x.split_
    need(x.ndim == 3 and split.dim == 1 and all(split.rows.sizes))
    need(not (kwargs["training"] and args[_DROPOUT_RATE]))
    need((mask is None or mask.ndim == 2) and kwargs["static_k"] is None and kwargs["static_v"] is None)
    parts = (part(each, split) for each in (query, key, value))
    output, weights = func(*parts, *args, key_padding_mask=part(padding, split.at(0)), **kwargs)
    return x.like(output), None if weights is None else x.like(weights, split.at(0))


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
    operands = query, key, value, attn_mask
    dropout = None
    if dropout_p:
        if split.dim == -4:  # The fused kernels' batch.
            dropout = fused_masks.plan_dropout(operands, dropout_p, is_causal, how, x.view_.notes)
        if dropout is None:
            return first_sliced([_in_steps(*operands, dropout_p, is_causal, **how)])
    parts = [part(each, split) for each in operands]
    if dropout is None and all(split.rows.sizes):
        return result_from_right(x, func(*parts, 0.0, is_causal, **how), split)

    def of_rows(rows: range, *own: Any) -> Tensor:
        if not rows:
            return _of_no_rows(split.dim, *own)
        return func(*own, 0.0, is_causal, **how) if dropout is None else dropout.attend(rows, split, *own)

    return result_from_right(x, split.rows.each(of_rows, *parts), split)


def _of_no_rows(dim: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """An empty result that depends on every operand, so that this rank meets the others in the backward.

    Before torch 2.12 the fused kernels fail on an empty batch, and later versions leave the mask out of the graph.
    """
    shape = [*map(max, query.shape[:-2], key.shape[:-2], value.shape[:-2]), query.shape[-2], value.shape[-1]]
    shape[dim] = 0
    result = query.new_zeros(shape, dtype=fused_masks.computed_dtype(query))
    for operand in (query, key, value, mask):
        if operand is not None and operand.requires_grad:
            result = result + operand.sum()
    return result


def _in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch does it where it has no fused kernel with dropout."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return F.dropout(scores.softmax(-1), rate).to(value.dtype) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch._safe_softmax(scores, -1)
    return F.dropout(weights, rate).to(value.dtype) @ value
