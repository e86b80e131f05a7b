"""Fused attention: which kernel takes which operands, and where in the generator's stream each finds its mask.

As before torch 2.12, a fused kernel fails on a batch of 0.
"""

import math

import numpy as np
import torch
from torch.nn.attention import SDPBackend

from simulated import device

CUDNN, FLASH, EFFICIENT = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
ENABLED = {
    CUDNN: torch.backends.cuda.cudnn_sdp_enabled,
    FLASH: torch.backends.cuda.flash_sdp_enabled,
    EFFICIENT: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
priority = [FLASH, EFFICIENT, SDPBackend.MATH, CUDNN]  # An H100 has cuDNN first.
wrap = 2**32  # Of memory-efficient attention's row offset. Tests set it low.
heeds_offset = True  # False for a kernel that has changed since torch's source was read.
calls = []  # The kernel's name and the rows of each.


def _fits(kernel, query, key, value, mask, enable_gqa):
    if kernel == SDPBackend.MATH:
        return True
    inputs = query, key, value
    types = (torch.float16, torch.bfloat16, *[torch.float32] * (kernel == EFFICIENT))
    return (
        all(each.ndim == 4 and each.dtype in types and len(each) == len(query) for each in inputs)
        and all(each is None or each.stride(-1) == 1 for each in (*inputs, mask))
        and (key.shape[1] == query.shape[1] or (enable_gqa and kernel != EFFICIENT))
        and (mask is None or kernel != FLASH)
        and (kernel != EFFICIENT or all(each.storage_offset() * each.itemsize % 16 == 0 for each in inputs))
    )


def _choice(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    for kernel in priority:
        if ENABLED[kernel]() and _fits(kernel, query, key, value, attn_mask, enable_gqa):
            return int(kernel)
    raise RuntimeError("No available kernel. Aborting execution.")


def _kept(kernel, shape, rate, where):
    generator = torch.cuda.default_generators[where.index]
    seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    rows, heads, queries, keys = shape
    offset = generator.offset * heeds_offset
    head, score = np.arange(rows * heads)[:, None], np.arange(queries * keys)
    if kernel == EFFICIENT:
        places = offset + head * queries * keys % wrap + score
    elif kernel == FLASH:
        places = (offset + head * 32) * 2**20 + score
    else:
        places = (offset * 2**10 + head) * 2**20 + score
    state = places.astype(np.uint64) + np.uint64(seed << 32)
    for _ in range(3):
        state = (state ^ state >> np.uint64(29)) * np.uint64(0xD6E8FEB86659FD93)
    kept = torch.from_numpy(state / 2.0**64 >= rate).view(shape)
    return torch.ops.simulated.relabel(kept, where)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    kernel = SDPBackend(_choice(query, key, value, attn_mask, enable_gqa=enable_gqa))
    calls.append((kernel.name, len(query)))
    if kernel != SDPBackend.MATH and not len(query):
        raise RuntimeError("batch size must be positive")
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast("cuda", enabled=False):
        scores = query.to(wide) @ key.to(wide).mT * (scale or query.shape[-1] ** -0.5)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        weights = torch._safe_softmax(scores, -1)
        if kernel == SDPBackend.MATH:
            weights = torch.dropout(weights, dropout_p, True)
        elif dropout_p:
            weights = weights * _kept(kernel, weights.shape, dropout_p, query.device) / (1 - dropout_p)
        return (weights @ value.to(wide)).to(query.dtype)


def install():
    device.add_kernels("AutogradCUDA", {"scaled_dot_product_attention": _attention})
    device.add_kernels("CUDA", {"scaled_dot_product_attention": _attention, "_fused_sdp_choice": _choice})
