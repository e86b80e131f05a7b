"""Exchanges among only those devices that have rows, while the idle ones wait.

In evaluation and prediction an idle device runs no stand-in, because such steps often keep results or write files.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor

from lightning_dpx.comm.group import Group, check_tags
from lightning_dpx.comm.rank import Rank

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


@contextmanager
def among_the_busy(rank: Rank, idle: Sequence[int]) -> Iterator[None]:
    """Let a rank with rows exchange with only those that have rows too."""
    everyone = rank.group
    busy = _BusyGroup(everyone, sorted(set(range(everyone.size)) - set(idle)))
    rank.group = busy
    rank.apart = True
    try:
        yield
        busy.barrier(_DONE)
    finally:
        rank.group = everyone
        rank.apart = False


def wait_for_the_busy(group: Group) -> None:
    """Sit through the exchanges of the ranks that have rows, until they are done."""
    nothing: tuple[str, object] | None = None
    while not any(said and said[0] == _DONE for said in group.exchange(_TAG, nothing)):
        pass
