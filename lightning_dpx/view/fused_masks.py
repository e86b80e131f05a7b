"""Dropout inside CUDA's fused attention kernels, which draw their masks from the device's generator.

They give each row and head a stretch of its Philox stream. So a slice gets the one-device mask if the generator first
skips the rows before it. That is no promise of torch's, and so it is tried out before it is relied on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx.seeding import derive_seed

_ALIGNMENT = 4  # Of the offsets that a generator takes.


def kernel_for(operands: Sequence[Any], rate: float, is_causal: bool, **how: Any) -> Any:
    """The fused kernel that torch would take, or None. The answer does not depend on the number of rows.

    ``operands`` are the query, the key, the value and the mask.
    """
    query = operands[0]
    if not query.is_cuda or query.ndim != 4 or query.dtype == torch.float64:
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype

    def one_row(tensor: Tensor) -> Tensor:
        shape = [1, *tensor.shape[1:]] if tensor.ndim == 4 else tensor.shape
        own_dtype = dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.new_empty(shape, dtype=own_dtype).requires_grad_(tensor.requires_grad)

    tensors = (None if each is None else one_row(each) for each in operands)
    kernel = SDPBackend(torch._fused_sdp_choice(*tensors, rate, is_causal, **how))  # type: ignore[arg-type, call-arg]
    if kernel == SDPBackend.CUDNN_ATTENTION and not can_skip_rows(kernel, query.device):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            other = kernel_for(operands, rate, is_causal, **how)
        return other or kernel
    return None if kernel == SDPBackend.MATH else kernel


@contextmanager
def drawing_from(
    row: int, kernel: SDPBackend, seed: int, query: Tensor, key: Tensor, *, can_skip: bool
) -> Iterator[None]:
    """In here the kernel draws the masks of the rows from ``row`` on or, if it cannot skip, masks of its own."""
    heads, queries = query.shape[1:3]
    offset = row * heads * (32 if kernel == SDPBackend.FLASH_ATTENTION else queries * key.shape[2])
    generator = torch.cuda.default_generators[query.device.index]
    state = generator.get_state()
    if can_skip:
        generator.manual_seed(seed).set_offset(offset)
    else:
        generator.manual_seed(derive_seed(seed, row) if row else seed)
    try:
        with sdpa_kernel([kernel] if len(query) else [kernel, SDPBackend.MATH]):
            yield
    finally:
        generator.set_state(state)


def is_aligned(kernel: SDPBackend, query: Tensor, key: Tensor) -> bool:
    return kernel == SDPBackend.FLASH_ATTENTION or query.shape[1] * query.shape[2] * key.shape[2] % _ALIGNMENT == 0


@cache
def can_skip_rows(kernel: SDPBackend, device: torch.device) -> bool:
    values = torch.arange(5 * 3 * 200 * 64, device=device).sin().view(5, 3, 200, 64).half()

    def attend(first: int) -> Tensor:
        own = values[first:]
        with drawing_from(first, kernel, 1, own, own, can_skip=True):
            return F.scaled_dot_product_attention(own, own, own, dropout_p=0.5)

    try:
        return torch.allclose(attend(0)[2:], attend(2), atol=1e-3)
    except RuntimeError:
        return False
