"""Attention, on tensors that are cut by samples, by heads or, as in one packed row, by tokens."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_dpx.view import fused_masks, rng, routes
from lightning_dpx.view.rules.table import (
    first_sliced,
    from_right,
    has_own_rows,
    need,
    only_sliced,
    part,
    plain,
    result_from_right,
    rule,
)
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Split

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
    if x is query and split.dim == -2 and has_own_rows(x):
        if len(split.rows.sizes) == 1 and not dropout_p:  # One device has all tokens.
            local = (each.local if type(each) is Sliced else each for each in (query, key, value, attn_mask))
            return result_from_right(x, func(*local, 0.0, is_causal, **how), split)
        return _of_tokens(x, key, value, attn_mask, dropout_p, is_causal, **how)
    need(split.dim < (-3 if how.get("enable_gqa") else -2))
    need(query.ndim == key.ndim == value.ndim)  # If they broadcast, an empty slice gets another graph.
    operands = query, key, value, attn_mask
    dropout = None
    if dropout_p:
        if split.dim == -4 and x.device.type == "cuda":  # The fused kernels' batch.
            x.view_.refuse_recording()
            dropout = fused_masks.plan_dropout(operands, dropout_p, is_causal, how, x.view_.notes)
        if dropout is None:
            is_simple = attn_mask is None and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
            if is_simple and not x.view_.is_traced:  # Compiled code is quicker with the steps.
                return first_sliced([_in_batches(query, key, value, dropout_p, is_causal, how.get("scale"))])
            return first_sliced([_in_steps(*operands, partial(F.dropout, p=dropout_p), is_causal, **how)])
    parts = [part(each, split) for each in operands]
    if dropout is None and all(split.rows.sizes):
        return result_from_right(x, func(*parts, 0.0, is_causal, **how), split)

    def of_rows(rows: range, *own: Any) -> Tensor:
        if not rows:
            return _of_no_rows(split.dim, *own)
        return func(*own, 0.0, is_causal, **how) if dropout is None else dropout.attend(rows, split, *own)

    return result_from_right(x, split.rows.each(of_rows, *parts), split)


def _of_tokens(query: Sliced, key: Tensor, value: Tensor, mask: Tensor | None, *args: Any, **how: Any) -> Sliced:
    """Attention on a row that is cut by tokens. A mask on the host tells which keys each device needs.

    Otherwise the devices exchange tokens for heads, which keeps the fused kernels and shares a causal row evenly.
    """
    need(query.ndim == key.ndim == value.ndim == 4 and len(query) == len(key) == len(value))
    need(query.split_.outer == query.split_.inner == 1 and key.shape[:3] == value.shape[:3] and key.numel())
    mask = None if mask is None else plain(mask, "a mask")[(None,) * (4 - mask.ndim)]
    heads = query.shape[1]
    if heads == 1 or (mask is not None and mask.is_cpu):
        return _on_nearby_keys(query, key, value, mask, *args, **how)

    need(key.shape[1] == heads or (how.pop("enable_gqa", False) and heads % key.shape[1] == 0))
    by_heads = Split(0, query.view_.rows_of(heads))  # In the batch's place, where the kernels' dropout can be cut.

    def exchanged(x: Tensor) -> Sliced:
        x = x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)
        return query.like(part(x.transpose(0, 1), by_heads), by_heads)

    mask = None if mask is None else mask.transpose(0, 1)
    how["enable_gqa"] = False
    result = F.scaled_dot_product_attention(exchanged(query), exchanged(key), exchanged(value), mask, *args, **how)
    return query.like(part(result.transpose(0, 1), query.split_))


def _keys_seen(mask: Tensor | None, queries: range, keys: int) -> range:
    """The stretch of keys that a mask shows to some queries. One to which it shows none may weigh all alike."""
    if mask is None or not queries:
        return range(keys if queries else 0)
    own = mask.detach()[:, :, queries.start : queries.stop]
    own = own.view(torch.uint8) if own.dtype == torch.bool else own
    hidden = torch.finfo(own.dtype).min / 2 if own.is_floating_point() else 0
    if own.amax(3).amin() <= hidden:
        return range(keys)
    seen = (own.amax((0, 1, 2)) <= hidden).logical_not().nonzero()
    return range(int(seen[0]), int(seen[-1]) + 1)


def _on_nearby_keys(
    query: Sliced, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, is_causal: bool, **how: Any
) -> Sliced:
    """Each device keeps its queries. Under a block-causal mask it fetches only the start of its first document."""
    rows, keys = query.split_.rows, key.shape[2]
    need(not (is_causal and mask is not None) and 0 <= rate < 1)
    if is_causal:
        mask = torch.ones(1, 1, query.shape[2], keys, dtype=torch.bool, device=query.device).tril()
    mask = None if mask is None else mask.expand(-1, -1, query.shape[2], keys)
    seen = {own: _keys_seen(mask if query.is_cpu else None, own, keys) for own in rows.ranges}
    index = torch.cat([torch.arange(seen[own].start, seen[own].stop, device="cpu") for own in rows.ranges])
    nearby = Split(2, rows.resized([len(seen[own]) for own in rows.ranges]))

    def fetched(x: Tensor) -> Tensor:
        if type(x) is Sliced and x.split_.dim == 2:
            return routes.take(x, index, nearby)
        full = plain(x, "keys")
        return rows.make(lambda own: full.narrow(2, seen[own].start, len(seen[own])))

    def of_rows(own: range, kept: Tensor | None, mask: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window = ..., slice(seen[own].start, seen[own].stop)
        inputs = query, key, value, None if mask is None else mask[:, :, own.start : own.stop][window]
        if not own:
            return _of_no_rows(2, *inputs)
        if kept is None:
            return F.scaled_dot_product_attention(*inputs, **how)
        return _in_steps(*inputs, lambda weights: (weights * kept[window]).div_(1 - rate), False, **how)

    kept = rng.kept(query, rate, torch.Size([*query.shape[:3], keys])) if rate else None
    return query.like(rows.each(of_rows, kept, mask, query.local, fetched(key), fetched(value)))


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
    drop: Callable[[Tensor], Tensor],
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
        return drop(scores.softmax(-1)).to(value.dtype) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch._safe_softmax(scores, -1)
    return drop(weights).to(value.dtype) @ value


def _in_batches(query: Tensor, key: Tensor, value: Tensor, rate: float, is_causal: bool, scale: float | None) -> Tensor:
    """``_in_steps`` in half the operations, where nothing broadcasts and each query sees a key."""
    alike: dict[str, Any] = {"dtype": query.dtype, "device": query.device}
    lengths = query.shape[-2], key.shape[-2]
    bias = torch.full(lengths, -math.inf, **alike).triu_(1) if is_causal else torch.zeros((), **alike)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.baddbmm(bias, query.flatten(0, -3), key.flatten(0, -3).mT, alpha=scale)
    return F.dropout(scores.softmax(-1), rate).bmm(value.flatten(0, -3)).unflatten(0, query.shape[:-2])
