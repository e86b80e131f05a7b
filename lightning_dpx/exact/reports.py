"""What each rank tells the others about its step, in one exchange."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.group import Group

# Flags that any rank can raise and that all ranks then act on.
STOP = 1
TERMINATE = 2
REQUEUE = 4
OUT_OF_MEMORY = 8


class MicroBatchReport(NamedTuple):
    rows: int
    loss: float | None
    terms: list[tuple[str, float]]  # The source and denominator of each term of the loss.
    logs: list[tuple[Any, ...]]


class RankReport(NamedTuple):
    micro_batches: list[MicroBatchReport]
    flags: int = 0
    checksum: int = 0
    changed_buffers: tuple[int, ...] = ()


def read_later(values: Sequence[object], group: Group) -> tuple[Callable[[], list[Any]], bool]:
    """Start to bring scalars to the host. Also tells whether they are there already.

    GPU values come in one copy that does not block. Waiting for it later, with the backward queued, keeps the GPU busy.
    """
    on_gpu = [value.detach().reshape(()) for value in values if isinstance(value, Tensor) and value.is_cuda]
    if not on_gpu:
        plain = [value.item() if isinstance(value, Tensor) else value for value in values]
        return lambda: plain, True
    device = on_gpu[0].device
    host = torch.stack([value.to(device, torch.float64) for value in on_gpu]).to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(device))

    def read() -> list[Any]:
        group.settle()  # Ranks out of step would leave the GPU waiting in a collective, and this thread with it.
        copied.synchronize()
        arrived = iter(host.tolist())
        return [
            value if not isinstance(value, Tensor) else next(arrived) if value.is_cuda else value.item()
            for value in values
        ]

    return read, False
