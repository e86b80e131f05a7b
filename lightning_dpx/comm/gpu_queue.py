"""The collectives that a rank has queued on its GPU. The host runs ahead of them, so it has to keep book."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_DRAIN_SECONDS = 2.0
_REPORT_SECONDS = 1.0  # NCCL's watchdog reports a success at its next round, ten times a second.
_SUCCESS = 0  # Of c10d's WorkResult.


def _has_succeeded(work: Any) -> bool | None:
    """What NCCL has reported of a collective. None if it has yet to, or if the backend gives no reports."""
    with contextlib.suppress(RuntimeError):
        if (result := work.get_future_result()).done():
            return int(result.value()) == _SUCCESS
    return None


def _has_ended(work: dist.Work) -> bool:
    """Whether the GPU is past a collective. ``is_completed`` is also true after an error, which leaves it stuck."""
    return work.is_completed() and _has_succeeded(work) is not False


class GPUQueue:
    """The collectives of one communicator, which end in order. Once one has failed, all later ones do."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._queued: deque[tuple[dist.Work, torch.cuda.Event]] = deque()
        self._before_update: dist.Work | None = None

    def add(self, start: Callable[[], dist.Work]) -> dist.Work:
        while self._queued and _has_ended(self._queued[0][0]):
            self._queued.popleft()
        reached = torch.cuda.Event()  # The GPU has done all that comes before.
        reached.record(torch.cuda.current_stream(self._device))
        work = start()
        self._queued.append((work, reached))
        return work

    def note_update(self) -> None:
        """Call before an optimizer step is queued. It is sound if the last collective before it succeeds."""
        self._before_update = self._queued[-1][0] if self._queued else None

    def waits_for_others(self) -> bool | None:
        """Whether the GPU stands in a collective, or has yet to reach it. None if none is left. For any thread."""
        reached = next((reached for work, reached in list(self._queued) if not _has_ended(work)), None)
        return None if reached is None else bool(reached.query())

    def has_unsound_update(self) -> bool:
        """Whether an optimizer step was queued behind a collective that is not known to have succeeded."""
        if self._before_update is None:
            return False
        deadline = time.monotonic() + _REPORT_SECONDS
        while _has_succeeded(self._before_update) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return not _has_succeeded(self._before_update)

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
