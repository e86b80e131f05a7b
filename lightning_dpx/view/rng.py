"""Random numbers that depend on their position in the global tensor, and so not on who draws them.

Each is SplitMix64 of a key and a counter, on any device. The key is one draw from
torch's CPU generator, so seeding decides it and activation checkpointing repeats it.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lightning_dpx.view.sliced import Sliced


def _signed(number: int) -> int:
    return number - 2**64


_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None))
_BLOCK = 2**15  # Words that stay in a core's cache through all rounds.
_KERNEL = """template <typename T> T split_mix(T counter, T high, T low) {
  unsigned long long state = (unsigned long long) counter * 0x9E3779B97F4A7C15ULL + ((high << 31) + low);
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL;
  return (T) (state ^ (state >> 31));
}"""


def draw_key() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def states(device: torch.device) -> list[Tensor]:
    """The states of torch's generators on the host and on a device. Reading them does not wait for the device."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def set_states(earlier: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(earlier[0])
    for state in earlier[1:]:
        torch.get_device_module(device).set_rng_state(state, device)


def has_drawn(earlier: list[Tensor], device: torch.device) -> bool:
    return not all(map(torch.equal, earlier, states(device)))


def _mixed(counters: Tensor, key: int) -> Tensor:
    state = counters.mul_(_signed(_INCREMENT)).add_(key)
    for shift, factor in _ROUNDS:
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # torch shifts the sign bit in.
        if factor is not None:
            state *= _signed(factor)
    return state


def _on_host(key: int, first: int, count: int) -> Tensor:
    """Compute ``words`` in NumPy, which has unsigned numbers and takes less time for a call."""
    state = np.arange(first + 1, first + 1 + count, dtype=np.uint64)
    for start in range(0, count, _BLOCK):
        block = state[start : start + _BLOCK]
        block *= np.uint64(_INCREMENT)
        block += np.uint64(key)
        for shift, factor in _ROUNDS:
            block ^= block >> np.uint64(shift)
            if factor is not None:
                block *= np.uint64(factor)
    return torch.from_numpy(state.view(np.int64))


@cache
def _fused(device: torch.device) -> Callable[..., Tensor] | None:
    """All of ``_mixed`` as one CUDA kernel, if that compiles here and gives the same numbers."""
    try:
        kernel = torch.cuda.jiterator._create_jit_fn(_KERNEL, high=0, low=0)

        def mixed(counters: Tensor, key: int) -> Tensor:
            return kernel(counters, high=key >> 31, low=key % 2**31)

        counters = torch.arange(2**40, 2**40 + 1000, device=device)
        return mixed if torch.equal(mixed(counters, 2**62 - 3), _mixed(counters, 2**62 - 3)) else None
    except (RuntimeError, AssertionError, AttributeError):
        return None


def words(key: int, first: int, count: int, device: torch.device) -> Tensor:
    """Return ``count`` 64-bit numbers of a key's sequence, from position ``first`` on."""
    if device.type == "cpu":
        return _on_host(key, first, count)
    mix = _fused(device) if device.type == "cuda" else None
    return (mix or _mixed)(torch.arange(first + 1, first + 1 + count, device=device), key)


def integers(like: Sliced, dtype: torch.dtype, shape: torch.Size | None = None) -> Tensor:
    """The local part of a tensor of evenly drawn int32 or int64, with the shape of ``like`` or a narrower one."""
    split = like.split_
    shape = shape or like.shape
    of_row = (*shape[: split.dim], split.outer, split.inner, *shape[split.dim + 1 :])
    in_word = 8 // dtype.itemsize
    key = draw_key()

    def of_rows(rows: range, local: Tensor) -> Tensor:
        first = rows.start * math.prod(of_row)
        count = len(rows) * math.prod(of_row)
        drawn = words(key, first // in_word, count // in_word + in_word, local.device).view(dtype)
        drawn = drawn[first % in_word : first % in_word + count]
        if split.dim == 0 and split.outer == 1:
            return drawn.view(len(rows) * split.inner, *shape[1:])
        return split.rows_back(drawn.view(len(rows), *of_row))

    return split.rows.each(of_rows, like.local)


def kept(like: Sliced, rate: float, shape: torch.Size | None = None) -> Tensor:
    """Draw a local mask that is true with the probability 1 - ``rate``."""
    return integers(like, torch.int32, shape) >= min(round(rate * 2**32) - 2**31, 2**31 - 1)


def symmetric(like: Sliced, dtype: torch.dtype) -> Tensor:
    """Draw evenly between -1 and 1, and never at either. In float64 if ``dtype`` is, and else in float32."""
    if dtype == torch.float64:
        return (integers(like, torch.int64) >> 11).bitwise_or_(1).double().mul_(2.0**-52)
    return (integers(like, torch.int32) >> 7).bitwise_or_(1).float().mul_(2.0**-24)


def uniform(like: Sliced, dtype: torch.dtype) -> Tensor:
    below_one = 1 - torch.finfo(dtype).eps / 2
    return symmetric(like, dtype).add_(1).mul_(0.5).clamp_(max=below_one).to(dtype)


def normal(like: Sliced, dtype: torch.dtype) -> Tensor:
    return symmetric(like, dtype).erfinv_().mul_(math.sqrt(2)).to(dtype)
