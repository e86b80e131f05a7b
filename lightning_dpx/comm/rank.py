"""One device's place in a run. A DDP process is one rank, and a DP process has one for each thread."""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_dpx.comm.group import Group
from lightning_dpx.patching import attributes_set

_local = threading.local()


@dataclass(eq=False)
class Forward:
    """What a rank is working on. Code deep inside the user's step, such as BatchNorm, finds it through the rank."""

    rows: range | None = None  # Of the global batch. None between batches.
    size: int | None = None  # Of the global batch, in a step.
    in_step: bool = False
    coupled: bool = False  # The forward has mixed these rows with those of other ranks.
    anchors: list[torch.Tensor] = field(default_factory=list)  # Results of those exchanges, for a backward.
    logs: list[Any] | None = None  # Collects self.log calls while the user's code runs.

    @property
    def standing_in(self) -> bool:
        return self.rows is not None and not self.rows


@dataclass(eq=False)
class Rank:
    """One device, its copy of the model, and the group in which it takes part."""

    group: Group
    device: torch.device
    module: nn.Module
    micro_batched: bool = False
    apart: bool = False  # `group` has only some of the run's devices.
    has_global_view: bool = False  # Its plain tensors are those of one device.
    is_checking: bool = False  # It runs a step once more, on its own.
    forward: Forward = field(default_factory=Forward)


def current_rank() -> Rank | None:
    rank: Rank | None = getattr(_local, "rank", None)
    return rank


def acting_as(rank: Rank) -> AbstractContextManager[None]:
    """Make ``rank`` this thread's current one for the length of a block."""
    return attributes_set(_local, {"rank": rank})
