"""Check that the plain tensors which enter the shared work are indeed alike on all ranks.

A rank uses only its own rows of such a tensor, so a difference would show nowhere else. One can come from code that
only some ranks run, from a draw without a seed, or from a loop over a set of strings.
"""

import math
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_dpx.comm.group import VIEW, Group
from lightning_dpx.errors import NeedsSlicesError, users_line

ROUNDING = {"cpu": 1e-4, "cuda": 1e-2}  # GPU kernels need not repeat their bits, and bfloat16 has 8.
_MOST_ELEMENTS = 1021  # A prime, so that the sample meets every column.
_MOST_TENSORS = 4096  # Of one step. Generation would add some for every token.


def _checksum(tensor: Tensor) -> Tensor:
    """A positive number that changes with the values of a sample of the elements, and with their order."""
    count = min(tensor.numel(), _MOST_ELEMENTS)
    places = torch.arange(count, device=tensor.device)
    sample = tensor.detach().take(places * tensor.numel() // count).float().nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
    return ((sample.abs() + sample.relu()) * (places + 1).square()).mean()


class ReplicatedOperands:
    """Collects a checksum of each plain operand of one step, and compares them between the ranks."""

    def __init__(self, weights: Iterable[int]) -> None:
        """``weights`` are the ids of the parameters and buffers, which the strategy keeps alike."""
        self._weights = weights
        self._counts: Counter[int] = Counter()
        self._found: dict[tuple[int, int], tuple[Tensor, str]] = {}

    def note(self, operands: Iterable[object], origin: int) -> None:
        for each in operands:
            is_dense = type(each) is Tensor and each.layout == torch.strided and not each.is_complex()
            if is_dense and isinstance(each, Tensor) and each.numel() and id(each) not in self._weights:
                self._add(each, origin)

    def _add(self, tensor: Tensor, origin: int) -> None:
        if len(self._found) < _MOST_TENSORS:
            with torch._C.DisableTorchFunction():
                self._found[origin, self._counts[origin]] = _checksum(tensor), users_line()
            self._counts[origin] += 1

    def compare(self, group: Group, device: torch.device) -> None:
        own = {key: float(checksum) for key, (checksum, _) in self._found.items()}
        by_rank = group.exchange(f"{VIEW} check of replicated tensors", own)
        for key, (_, line) in self._found.items():
            values = [theirs[key] for theirs in by_rank if key in theirs]
            if not math.isclose(min(values), max(values), rel_tol=ROUNDING.get(device.type, 0)):
                raise NeedsSlicesError(
                    "the batch meets a tensor that differs between the ranks",
                    "Seed what it is drawn from, register it as a buffer, or compute it alike on all ranks.",
                    line,
                )
