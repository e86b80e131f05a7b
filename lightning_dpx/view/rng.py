"""Random numbers that depend on their position in the global tensor, and so not on who draws them.

Each is SplitMix64 of a key and a counter, on any device. The key is one draw from
torch's CPU generator, so seeding decides it and activation checkpointing repeats it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dpx.view.sliced import Sliced

Draw = Callable[[int, Sequence[int], torch.dtype, torch.device], Tensor]  # `draw`, with its key given.


def _signed(number: int) -> int:
    return number - 2**64


_HOST = torch.device("cpu")
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None))
_ROUNDS_IN_NUMPY = [(np.array(shift, np.uint64), factor and np.array(factor, np.uint64)) for shift, factor in _ROUNDS]
_IN_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}
_BLOCK = 2**15  # Words that stay in a core's cache through all rounds.
_KERNEL = """template <typename T> T split_mix(T counter, T high, T low) {
  unsigned long long state = (unsigned long long) counter * 0x9E3779B97F4A7C15ULL + ((high << 31) + low);
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL;
  return (T) (state ^ (state >> 31));
}"""


def draw_key() -> int:
    return torch.randint(2**62, (), device=_HOST).item()  # type: ignore[return-value]


def draw_keys(count: int) -> Tensor:
    """What ``count`` calls of ``draw_key`` give."""
    return torch.randint(2**62, (count,), device="cpu")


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


def _mixed(counters: Tensor, key: int | Tensor) -> Tensor:
    state = counters.mul_(_signed(_INCREMENT)).add_(key)
    for shift, factor in _ROUNDS:
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # torch shifts the sign bit in.
        if factor is not None:
            state *= _signed(factor)
    return state


@lru_cache(64)
def _steps(count: int) -> Any:
    return np.arange(1, 1 + count, dtype=np.uint64) * np.uint64(_INCREMENT)


def _on_host(key: int, first: int, count: int) -> Any:
    """Compute ``words`` in NumPy, which has unsigned numbers and takes less time for a call."""
    if count > _BLOCK:
        state = np.empty(count, np.uint64)
        for start in range(0, count, _BLOCK):
            state[start : start + _BLOCK] = _on_host(key, first + start, min(_BLOCK, count - start))
        return state
    state = _steps(count) + np.array((key + first * _INCREMENT) % 2**64, np.uint64)
    for shift, factor in _ROUNDS_IN_NUMPY:
        state ^= state >> shift
        if factor is not None:
            state *= factor
    return state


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
        return torch.from_numpy(_on_host(key, first, count).view(np.int64))
    mix = _fused(device) if device.type == "cuda" else None
    return (mix or _mixed)(torch.arange(first + 1, first + 1 + count, device=device), key)


def draw(key: int, first: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return int32 or int64 of a key's sequence, from position ``first`` on. A word gives two int32, the low first."""
    in_word = 8 // dtype.itemsize
    count = math.prod(shape)
    drawn = words(key, first // in_word, count // in_word + in_word, device).view(dtype)
    return drawn[first % in_word : first % in_word + count].view(shape)


def draw_anew(first: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """``draw`` from a new key."""
    return draw(draw_key(), first, shape, dtype, device)


def noise_on_host(first: int, shape: Sequence[int], dtype: torch.dtype, rate: float) -> Tensor:
    """Dropout's factors from a new key: 0, or 1 / (1 - ``rate``). NumPy takes less time for a call than torch."""
    threshold, factor = _in_numpy(rate, dtype)
    in_words = _on_host(draw_key(), first // 2, math.prod(shape) // 2 + 2)
    drawn = np.ndarray(shape, np.int32, in_words, first % 2 * 4)
    factors = (drawn >= threshold).astype(factor.dtype)
    factors *= factor
    return torch.from_numpy(factors)


@lru_cache(256)
def _in_numpy(rate: float, dtype: torch.dtype) -> tuple[Any, Any]:
    return np.array(_threshold(rate), np.int32), np.array(1 / (1 - rate), _IN_NUMPY[dtype])


def draw_in_graph(key: Tensor, first: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """``draw`` for a compiler. It works out each element alone, and so fuses with what uses it."""
    places = torch.arange(math.prod(shape), device=key.device).view(shape) + first
    if dtype == torch.int64:
        return _mixed(places + 1, key)
    return (_mixed((places >> 1) + 1, key) >> ((places & 1) * 32)).to(dtype)


def _of_own_rows(like: Sliced, shape: torch.Size | None, drawn: Callable[..., Tensor]) -> Tensor:
    """Lay out what ``drawn`` gives for each device, from the position of its first element, a shape and the device."""
    split = like.split_
    shape = shape or like.shape
    of_row = (*shape[: split.dim], split.outer, split.inner, *shape[split.dim + 1 :])

    def of_rows(rows: range, local: Tensor) -> Tensor:
        first = rows.start * math.prod(of_row)
        count = rows.stop - rows.start
        if split.dim == 0 and split.outer == 1:
            return drawn(first, (count * split.inner, *shape[1:]), local.device)
        return split.rows_back(drawn(first, (count, *of_row), local.device))

    return split.rows.each(of_rows, like.local)


def integers(like: Sliced, dtype: torch.dtype, shape: torch.Size | None = None) -> Tensor:
    """The local part of a tensor of evenly drawn int32 or int64, with the shape of ``like`` or a narrower one."""
    drawn = like.view_.start_draw()
    return _of_own_rows(like, shape, lambda first, own, device: drawn(first, own, dtype, device))


def _threshold(rate: float) -> int:
    return min(round(rate * 2**32) - 2**31, 2**31 - 1)


def kept(like: Sliced, rate: float, shape: torch.Size | None = None) -> Tensor:
    """Draw a local mask that is true with the probability 1 - ``rate``."""
    return integers(like, torch.int32, shape) >= _threshold(rate)


def dropped(x: Sliced, rate: float, shape: torch.Size) -> Tensor:
    """The local rows after dropout. On the host the backward keeps factors, and elsewhere a mask, as torch's does."""
    view, dtype = x.view_, x.dtype
    if x.device.type != "cpu" or dtype not in _IN_NUMPY or view.devices or view.is_traced:
        return (x.local * kept(x, rate, shape)).div_(1 - rate)
    return x.local * _of_own_rows(x, shape, lambda first, own, _: view.record(noise_on_host, first, own, dtype, rate))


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
