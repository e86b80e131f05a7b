"""The group of a DP run: one thread a device."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import torch

from lightning_dpx.comm.group import Group, check_tags
from lightning_dpx.errors import DPXError, add_note

T = TypeVar("T")


class _AbortedError(Exception):
    """Another thread has raised. Its error is the one that counts."""


class ThreadGroup(Group):
    """One thread's end of the exchanges. Leaving a value never blocks, so an exchange can overlap a backward."""

    def __init__(self, board: "ReplicaThreads", rank: int) -> None:
        self.runs_ahead = board.devices[rank].type == "cuda"
        self._board = board
        self.rank = rank
        self.size = len(board.devices)
        self.round = 0

    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        board = self._board
        with board.changed:
            entries = board.rounds[self.round]
            entries[self.rank] = (tag, value)
            self.round += 1
            board.changed.notify_all()

        def collect() -> list[T]:
            with board.changed:
                if not board.changed.wait_for(lambda: len(entries) == self.size or board.aborted, board.timeout):
                    missing = sorted(set(range(self.size)) - set(entries))
                    raise DPXError(f"Replica {missing} is stuck: the others waited {board.timeout} s for it in {tag}.")
            if len(entries) < self.size:
                raise _AbortedError
            tags, values = zip(*(entries[rank] for rank in range(self.size)))
            check_tags(tags)
            return list(values)

        return collect


class ReplicaThreads:
    """Runs a function once for each device: the first in the calling thread, the others in threads that last."""

    def __init__(self, devices: Sequence[torch.device], timeout: float) -> None:
        self.devices = devices
        self.timeout = timeout
        self.changed = threading.Condition()
        self.rounds: dict[int, dict[int, tuple[str, Any]]] = defaultdict(dict)  # Each exchange's values, by rank.
        self.aborted = False
        self.groups = [ThreadGroup(self, rank) for rank in range(len(devices))]
        self._threads = [ThreadPoolExecutor(1, f"dpx-replica-{rank}") for rank in range(1, len(devices))]

    def run(self, work: Callable[[int], T]) -> list[T]:
        self.rounds.clear()
        self.aborted = False
        for group in self.groups:
            group.round = 0
        grad = torch.is_grad_enabled()
        inference = torch.is_inference_mode_enabled()  # Both are thread-local.
        futures = [
            thread.submit(self._guarded, work, rank, grad, inference) for rank, thread in enumerate(self._threads, 1)
        ]
        results = []
        with suppress(_AbortedError):
            results.append(self._guarded(work, 0, grad, inference))
        wait(futures)
        for future in futures:
            if (error := future.exception()) and not isinstance(error, _AbortedError):
                raise error
        return results + [future.result() for future in futures]

    def _guarded(self, work: Callable[[int], T], rank: int, grad: bool, inference: bool) -> T:
        device = self.devices[rank]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                return work(rank)
        except BaseException as error:
            add_note(error, f"Raised in replica {rank}, on {device}.")
            with self.changed:
                self.aborted = True
                self.changed.notify_all()
            raise

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown(wait=False)
