"""FSDP's two collectives on the CPU, in buffers that are used again.

gloo's own forms copy each unit twice more, and its reduce-scatter is an all-reduce. And the C library keeps the memory
of large blocks that come and go, so that a rank would need as much as without sharding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.fsdp.peers import TAG


class Scratch:
    """One block of memory, for a unit on its way. On the CPU each collective ends before the next begins."""

    def __init__(self, size: int) -> None:
        self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu")

    def take(self, elements: int, dtype: torch.dtype) -> Tensor:
        return self._bytes[: elements * dtype.itemsize].view(dtype)


def _has_aliases(tensor: Tensor) -> bool:
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)  # The tensor, and Python's object.


class _Collective:
    def __init__(self, group: ProcessGroup, scratch: Scratch) -> None:
        self._group = group
        self._scratch = scratch

    def _swap(self, group: Any, distance: int, sent: Tensor, received: Tensor) -> None:
        """Send to the rank that is so far ahead, and receive from the one that is as far behind."""
        rank, size = self._group.rank, self._group.size
        with self._group.waiting(TAG):
            works = group.recv([received], (rank - distance) % size, 0), group.send([sent], (rank + distance) % size, 0)
            for work in works:
                work.wait()


class AllGather(_Collective):
    """For ``set_custom_all_gather``. FSDP has put this rank's part into the output already."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._scratch.take(size[0], dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.view(self._group.size, -1)
        for distance in range(1, self._group.size):
            self._swap(group, distance, input_tensor, parts[self._group.rank - distance])


class ReduceScatter(_Collective):
    """For ``set_custom_reduce_scatter``. FSDP allocates the input, and then the output, which becomes the gradients."""

    _has_input = False
    _output: Tensor | None = None  # The latest.

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._has_input = not self._has_input
        if self._has_input:
            return self._scratch.take(size[0], dtype)
        if self._output is None or self._output.shape != size or _has_aliases(self._output):
            self._output = torch.empty(size, dtype=dtype, device=device)
        return self._output.data

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **how: object) -> None:
        rank, size = self._group.rank, self._group.size
        parts = input_tensor.view(size, -1)
        self._swap(group, 1, parts[(rank + 1) % size], output_tensor)
        output_tensor += parts[rank]
        for distance in range(2, size):  # This rank's own part has been added, so its place is free.
            self._swap(group, distance, parts[(rank + distance) % size], parts[rank])
            output_tensor += parts[rank]
