"""Share the work again after code that has asked for its rank, as in ``if self.global_rank == 0: print(...)``."""

import sys
import zlib
from collections.abc import Iterator
from types import FrameType

import torch

from lightning_dpx.comm.group import VIEW, Group
from lightning_dpx.seeding import random_state, set_random_state

_TAG = f"{VIEW} meeting after a read of the rank"


def meet_elsewhere(group: Group) -> None:
    """Tell the other ranks that this one has come to no layer, but to an exchange or to the end of its forward."""
    group.before_next_exchange = None
    group.exchange(_TAG, (None, 0))


def meet_at_layer(group: Group, device: torch.device) -> bool:
    """Whether all ranks have come to the same call of a layer. If so, they go on with rank 0's random generators."""
    group.before_next_exchange = None
    states = random_state(device)
    place = zlib.crc32(repr(list(_lines_of_step(sys._getframe()))).encode())
    places, checksums = zip(*group.exchange(_TAG, (place, zlib.crc32(states))))
    if len(set(places)) > 1:
        return False
    if len(set(checksums)) > 1:  # On one device, what rank 0 has drawn in its own code moves them too.
        set_random_state(group.broadcast(_TAG, states), device)
    return True


def _lines_of_step(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    """The call stack, up to the step. Above that, a parent process differs from its children."""
    while frame is not None and frame.f_globals.get("__name__") != "lightning_dpx.step.base":
        yield frame.f_code.co_name, frame.f_lineno
        frame = frame.f_back
