"""With ``micro_batch_size="auto"``, a step that ran out of memory is taken back and runs again in smaller parts."""

import gc

import torch

from lightning_dpx.errors import DPXError, warn
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.sync.metrics import Metrics
from lightning_dpx.sync.module_state import BufferSnapshot


class Undo:
    """Takes back the buffer changes, metric updates and list items of the attempts that follow it."""

    def __init__(self, parallelism: Parallelism, metrics: Metrics) -> None:
        module = parallelism.module
        self._buffers = BufferSnapshot(module)
        self._metrics = metrics.snapshot()
        self._lists = [(value, len(value)) for value in vars(module).values() if type(value) is list]

    def __call__(self) -> None:
        self._metrics.restore()
        for items, length in self._lists:
            del items[length:]
        self._buffers.restore()


def halve_micro_batches(parallelism: Parallelism, rows: int, step: int) -> None:
    """``rows`` are the most with which a rank ran out of memory."""
    if rows <= 1:
        raise DPXError(
            f"Out of memory at step {step} with micro-batches of 1 sample. Use a smaller model or input, activation "
            "checkpointing, or shard_optimizer=True."
        )
    half = (rows + 1) // 2
    parallelism.layout.micro_batch_size = half
    if parallelism.group.rank == 0:
        warn(f"Out of memory with {rows} samples at once. All ranks go on in micro-batches of {half}.")
    gc.collect()
    torch.cuda.empty_cache()
