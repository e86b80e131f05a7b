"""One device's place in a run. A DDP process has one seat, and a DP process one for each thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_dpx.sync.group import Group

_local = threading.local()


@dataclass(eq=False)
class Seat:
    group: Group
    device: torch.device
    module: Any = None
    micro_batched: bool = False

    # The rest describes the step under way.
    in_step: bool = False
    standing_in: bool = False
    apart: bool = False  # `group` has only some of the run's devices.
    coupled: bool = False  # The forward has mixed this slice with the others.
    anchors: list[torch.Tensor] = field(default_factory=list)  # Results of those exchanges, for a backward.
    logs: list[Any] | None = None  # Collects self.log calls while the user's step runs.


def current_seat() -> Seat | None:
    return getattr(_local, "seat", None)


@contextmanager
def seated(seat: Seat) -> Iterator[None]:
    previous, _local.seat = current_seat(), seat
    try:
        yield
    finally:
        _local.seat = previous
