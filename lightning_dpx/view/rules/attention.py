"""Attention, where the sliced dimension is one of the batch's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view import fused_masks, stream
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.rules.table import first_sliced, from_right, need, only_sliced, part, result_from_right, rule
from lightning_dpx.view.tensor import Sliced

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
    parts = [part(each, split) for each in (query, key, value, attn_mask)]
    if not dropout_p:
        return result_from_right(x, func(*parts, 0.0, is_causal, **how), split)

    firsts = [None if each is None else parts_of(each)[0] for each in parts]
    kernel = fused_masks.kernel_for(firsts, dropout_p, is_causal, **how)
    if kernel is None:
        return first_sliced([_in_steps(query, key, value, attn_mask, dropout_p, is_causal, **how)])
    # The fused kernel draws its own mask, and the steps would hold all scores in memory.
    seed = stream.draw_key()
    can_skip = x.split_.dim == 0 and split.outer == 1 and fused_masks.is_aligned(kernel, query, key)
    can_skip = can_skip and fused_masks.can_skip_rows(kernel, x.device)
    if len(split.rows.sizes) > 1 and not can_skip:
        x.view_.notes.warn(
            "attention dropout",
            "On this GPU and with these shapes, dropout inside fused attention has a mask of its own on each device, "
            "so the run depends on the device count. Set that dropout to 0, or use an attention that calls dropout.",
        )

    def of_rows(rows: range, *own: Any) -> Tensor:
        with fused_masks.drawing_from(rows.start * split.inner, kernel, seed, *own[:2], can_skip=can_skip):
            return func(*own, dropout_p, is_causal, **how)

    return result_from_right(x, split.rows.each(of_rows, *parts), split)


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
