"""Exchanges among only those devices that have rows, while the idle ones wait.

In evaluation and prediction an idle device runs no stand-in, because such steps often keep results or write files.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from lightning_dpx.comm.group import Group, check_tags
from lightning_dpx.comm.rank import Rank
from lightning_dpx.patching import attributes_set

T = TypeVar("T")
_TAG = "a batch that leaves some devices idle"
_DONE = "the end of the batch"


class _BusyGroup(Group):
    def __init__(self, everyone: Group, busy: Sequence[int]) -> None:
        self._everyone = everyone
        self._busy = busy
        self.rank = busy.index(everyone.rank)
        self.size = len(busy)

    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        wait = self._everyone.start(_TAG, (tag, value))

        def collect() -> list[T]:
            said = wait()
            tags, values = zip(*(said[rank] for rank in self._busy))
            check_tags(tags)
            return list(values)

        return collect

    def all_gather(self, tag: str, tensor: Tensor) -> Tensor:
        return super().all_gather(tag, tensor.cpu()).to(tensor.device)  # A pickle would name the sender's GPU.


def without_idle(rank: Rank, idle: Sequence[int], call: Callable[[], T]) -> T | None:
    """Make a call on the ranks that have rows. What it exchanges stays among them, while the others wait."""
    everyone = rank.group
    if everyone.rank in idle:  # It sits through the exchanges of the others, until they are done.
        while all(tag != _DONE for tag, _ in everyone.exchange(_TAG, ("", None))):
            pass
        return None
    busy = _BusyGroup(everyone, sorted(set(range(everyone.size)) - set(idle)))
    with attributes_set(rank, {"group": busy, "apart": True}):
        result = call()
        busy.barrier(_DONE)
    return result
