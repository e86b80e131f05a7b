"""Notice when the host's Python, and not the GPU, bounds a run. The host never waits for that."""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from lightning_dpx.errors import IdleDevicesWarning, Notes

WARM_UP = 30  # Backwards. The first ones compile, and choose kernels.
SAMPLES = 20
_LEAST_BACKLOG = 0.1  # Of the host's time for a backward.
_UNWATCHED = nullcontext()


class _Sample(NamedTuple):
    """A backward that the host has queued."""

    seconds: float  # That took.
    queued: Any  # An event on an idle stream, and so of that very moment.
    finished: Any  # An event behind the backward's last kernel.


class HostWatch:
    """Measures how much of a backward the GPU has left once the host has queued all of it.

    A GPU that bounds the run has most of it left. One that waits for each kernel has next to nothing.
    """

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._backwards = 0
        self._samples: list[_Sample] = []
        self._device: torch.device | None = None
        self._idle_stream: Any = None

    def around(self, device: torch.device, *, is_first: bool) -> AbstractContextManager[None]:
        """Run a backward in here. ``is_first`` tells a process's first rank from its other threads."""
        self._device = self._device or (device if is_first else None)
        if device.type != "cuda" or not is_first or device != self._device:
            return _UNWATCHED
        self._backwards += 1
        if WARM_UP < self._backwards <= WARM_UP + SAMPLES:
            return self._sampling(device)
        if self._samples and all(each.queued.query() and each.finished.query() for each in self._samples):
            self._judge()
        return _UNWATCHED

    @contextmanager
    def _sampling(self, device: torch.device) -> Iterator[None]:
        began = time.perf_counter()
        yield
        sample = _Sample(time.perf_counter() - began, *(torch.cuda.Event(enable_timing=True) for _ in range(2)))
        self._idle_stream = self._idle_stream or torch.cuda.Stream(device)
        sample.queued.record(self._idle_stream)
        sample.finished.record(torch.cuda.current_stream(device))
        self._samples.append(sample)

    def _judge(self) -> None:
        samples, self._samples = self._samples, []
        on_host = 1e3 * statistics.median(each.seconds for each in samples)
        backlog = max(0, statistics.median(each.queued.elapsed_time(each.finished) for each in samples))
        if backlog < _LEAST_BACKLOG * on_host:
            self._notes.warn(
                "host",
                f"The host bounds this run, and the GPU waits for it: queueing a backward takes {on_host:.1f} ms, and "
                f"the GPU is done {backlog:.1f} ms later. Compile the model with torch.compile, or give each GPU more "
                "rows a step, by a larger batch or by fewer devices.",
                IdleDevicesWarning,
            )
