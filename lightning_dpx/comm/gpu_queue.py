"""The collectives that a rank has queued on its GPU. The host runs ahead of them, so it has to keep book."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

_DRAIN_SECONDS = 2.0


class _Queued(NamedTuple):
    reached: torch.cuda.Event  # The GPU has done all that comes before.
    work: dist.Work
    updates: int  # Optimizer steps that were queued before it.


class GPUQueue:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queued: deque[_Queued] = deque()
        self._updates = 0

    def add(self, start: Callable[[], dist.Work]) -> dist.Work:
        while self._queued and self._queued[0].work.is_completed():
            self._queued.popleft()
        reached = torch.cuda.Event()
        reached.record(torch.cuda.current_stream(self._device))
        work = start()
        self._queued.append(_Queued(reached, work, self._updates))
        return work

    def note_update(self) -> None:
        self._updates += 1

    def _first_unfinished(self) -> _Queued | None:
        return next((queued for queued in list(self._queued) if not queued.work.is_completed()), None)

    def waits_for_others(self) -> bool | None:
        """Whether the GPU stands in a collective, or has yet to reach it. None if none is left. For any thread."""
        queued = self._first_unfinished()
        return None if queued is None else bool(queued.reached.query())

    def holds_up_an_update(self) -> bool:
        """Whether an optimizer step is queued behind a collective that has not ended."""
        queued = self._first_unfinished()
        return queued is not None and queued.updates < self._updates

    def drains(self) -> bool:
        """Whether the GPU soon gets through all that it was given, by anyone."""
        drained = threading.Event()

        def wait() -> None:
            with contextlib.suppress(RuntimeError):  # After a CUDA error, every call raises.
                torch.cuda.synchronize(self._device)
                drained.set()

        threading.Thread(target=wait, name="dpx-drain", daemon=True).start()
        return drained.wait(_DRAIN_SECONDS)

    def abort(self) -> None:
        """End all collectives of this process, with whatever their tensors hold, and all its process groups."""
        dist.distributed_c10d._abort_process_group()
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize(self._device)
