"""Dropout inside CUDA's fused attention kernels, with masks that do not depend on the device count.

The kernels draw from the device's generator. Flash and memory-efficient attention give each row a stretch of its Philox
stream, so a slice gets the one-device mask if the generator first skips the rows before it. That is no promise of
torch's, and so it is tried out before it is relied on. Where it does not hold, attention takes another way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx.errors import IdleDevicesWarning, Notes
from lightning_dpx.seeding import derive_seed
from lightning_dpx.view import rng
from lightning_dpx.view.split import Split

_OFFSET_ALIGNMENT = 4
_POINTER_ALIGNMENT = 16
# In one call of memory-efficient attention, which works out a row's offset in 32 bits.
_MOST_SCORES = 2**31 - 1
_MOST_ROWS = 2**16 - 1
_FEW_SCORES = 2**20  # In a row. Below this, launching a kernel for each row would take longer than the kernel does.
_SKIPPING_KERNELS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
}


@dataclass(frozen=True)
class FusedDropout:
    """One call of attention with dropout, as every device runs it on its own rows."""

    kernel: SDPBackend
    seed: int
    row_offset: int | None  # How far a row advances the generator. None if rows cannot be skipped.
    arguments: dict[str, Any]

    def attend(self, rows: range, split: Split, *operands: Any) -> Tensor:
        """Attention on a device's ``rows``, whose query, key, value and mask are the ``operands``."""
        *inputs, mask = operands
        inputs = [each.expand(split.outer * len(rows) * split.inner, -1, -1, -1) for each in inputs]
        if mask is not None and mask.requires_grad and not any(each.requires_grad for each in inputs):
            inputs[0] = inputs[0].detach().requires_grad_()  # Otherwise the kernel keeps nothing for a backward.
        inputs.append(None if mask is None else mask.expand(_mask_shape(mask, inputs[1])))
        calls = list(self._calls(rows, split))
        columns = (_pieces(each, list(map(len, calls))) for each in inputs)
        results = [self.call(call.start, *own) for call, *own in zip(calls, *columns)]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _calls(self, rows: range, split: Split) -> Iterator[range]:
        """The rows of each call of the kernel, by their places in the global tensor."""
        most = 1 if self.row_offset is None else min(max(1, _MOST_SCORES // self.row_offset), _MOST_ROWS)
        for outer in range(split.outer):
            start = (outer * split.rows.total + rows.start) * split.inner
            stop = start + len(rows) * split.inner
            for first in range(start, stop, most):
                yield range(first, min(first + most, stop))

    def call(self, first_row: int, query: Tensor, *others: Any) -> Tensor:
        """Call the kernel once, with the masks of the global tensor's rows from ``first_row`` on."""
        generator = torch.cuda.default_generators[query.device.index]
        state = generator.get_state()
        if self.row_offset is None:
            generator.manual_seed(derive_seed(self.seed, first_row))
        else:
            generator.manual_seed(self.seed).set_offset(first_row * self.row_offset)
        try:
            with sdpa_kernel(self.kernel):
                return F.scaled_dot_product_attention(query, *others, **self.arguments)
        finally:
            generator.set_state(state)


def plan_dropout(
    operands: Sequence[Any], rate: float, is_causal: bool, how: dict[str, Any], notes: Notes
) -> FusedDropout | None:
    """Choose among the kernels that the user allows, from the global query, key, value and mask. None for no kernel.

    The choice depends on neither the number of rows nor the strides, which may differ between device counts.
    """
    query, key, value, mask = operands
    if not query.is_cuda or query.ndim != 4 or query.dtype == torch.float64:
        return None
    one_row = [_one_row(each, each.shape) for each in (query, key, value)]
    one_row += [] if mask is None else [_one_row(mask, _mask_shape(mask, key))]
    arguments = {"dropout_p": rate, "is_causal": is_causal, **how}

    def choose() -> SDPBackend:
        return SDPBackend(torch._fused_sdp_choice(*one_row, **arguments))  # type: ignore[arg-type]

    preferred = kernel = choose()
    if preferred == SDPBackend.MATH:
        return None
    if _row_offset(preferred, one_row) is None:
        others = [each for each, is_allowed in _SKIPPING_KERNELS.items() if is_allowed() and _row_offset(each, one_row)]
        with sdpa_kernel([*others, SDPBackend.MATH]):
            kernel = choose()
        has_few_scores = query.shape[1] * query.shape[2] * key.shape[2] < _FEW_SCORES
        if kernel == SDPBackend.MATH and not (has_few_scores and torch.backends.cuda.math_sdp_enabled()):
            kernel = preferred
        _say_detour(preferred, kernel, notes)
    if kernel == SDPBackend.MATH:
        return None
    return FusedDropout(kernel, rng.draw_key(), _row_offset(kernel, one_row), arguments)


def _say_detour(preferred: SDPBackend, kernel: SDPBackend, notes: Notes) -> None:
    detour = "runs a row at a time" if kernel == preferred else f"takes {kernel.name}"
    notes.warn(
        f"attention dropout {detour}",
        f"With these shapes, {preferred.name} cannot give a slice its part of the batch's dropout mask, so attention "
        f"{detour}. The run is the same on any device count, and may be slower. Attention without dropout keeps "
        "torch's choice.",
        IdleDevicesWarning,
    )


def computed_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which attention gets an operand, after autocast."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def _one_row(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A stand-in for an operand of that shape, to ask torch with."""
    dtype = computed_dtype(tensor)
    return torch.empty(1, *shape[1:], dtype=dtype, device=tensor.device, requires_grad=tensor.requires_grad)


def _mask_shape(mask: Tensor, key: Tensor) -> list[int]:
    """The kernels want four dimensions, and do not broadcast the last."""
    return [*[1] * (4 - mask.ndim), *mask.shape[:-1], key.shape[2]]


def _pieces(tensor: Tensor | None, sizes: list[int]) -> list[Any]:
    """An operand for each call, laid out as the kernels need it: with a last stride of 1, at an aligned address."""
    if tensor is None:
        return [None] * len(sizes)
    if tensor.stride(-1) != 1 or tensor.storage_offset() * tensor.itemsize % _POINTER_ALIGNMENT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return [tensor] * len(sizes) if len(sizes) == 1 or len(tensor) == 1 else list(tensor.split(sizes))


def _offset_by_torchs_source(kernel: SDPBackend, query: Tensor, key: Tensor) -> int:
    heads, queries = query.shape[1:3]
    return heads * (32 if kernel == SDPBackend.FLASH_ATTENTION else queries * key.shape[2])


def _row_offset(kernel: SDPBackend, operands: Sequence[Any]) -> int | None:
    """How far the generator has to skip for each row. None if this kernel's rows cannot be skipped."""
    query, key = operands[:2]
    offset = _offset_by_torchs_source(kernel, query, key)
    is_possible = kernel in _SKIPPING_KERNELS and offset % _OFFSET_ALIGNMENT == 0
    return offset if is_possible and can_skip_rows(kernel, query.device) else None


@cache
def can_skip_rows(kernel: SDPBackend, device: torch.device) -> bool:
    """Try out whether later rows alone, after skipping, get the masks that they get in the unsliced batch."""
    values = torch.arange(5 * 3 * 200 * 64, device=device).sin().view(5, 3, 200, 64).half()
    dropout = FusedDropout(kernel, 1, _offset_by_torchs_source(kernel, values, values), {"dropout_p": 0.5})
    try:
        full, later = (dropout.call(first, *[values[first:]] * 3) for first in (0, 2))
    except RuntimeError:  # This GPU lacks the kernel.
        return False
    return torch.allclose(full[2:], later, atol=1e-3)
