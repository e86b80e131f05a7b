"""The batches that are dealt together, and which device gets which."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from lightning_dpx.data.cutting import tensors_in
from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.step.base import Batch
from lightning_dpx.step.framework import BackwardRequest


class Turn(NamedTuple):
    """A batch, with all that its step needs in order to run before the loop has come to it."""

    batch: Batch
    loaded: GlobalBatch
    args: tuple[object, ...]  # Of the step, after the batch.
    request: BackwardRequest | None  # None in evaluation.
    in_its_place: Callable[[], AbstractContextManager[object]]  # In here, the loop's counters are those of this batch.


def is_worth_dealing(sizes: Sequence[int], devices: int) -> bool:
    """Whether batches of these sizes take no longer side by side than one after another, each cut by its rows."""
    rounds = -(-len(sizes) // devices)
    return len(sizes) > 1 and rounds * max(sizes) <= len(sizes)


def deal(turns: Sequence[Turn], devices: int) -> list[int]:
    """The device of each batch. They go by their number of elements, the largest first, to the least loaded device."""
    sizes = [sum(each.numel() for each in tensors_in(turn.loaded.micro_batches[0][0].batch)) or 1 for turn in turns]
    loads = [0] * devices
    owners = [0] * len(turns)
    for index in sorted(range(len(turns)), key=lambda index: -sizes[index]):
        owners[index] = owner = loads.index(min(loads))
        loads[owner] += sizes[index]
    return owners
