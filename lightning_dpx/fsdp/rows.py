"""One rank's rows of a sharded tensor, cut along the first dimension as ``fully_shard`` cuts them."""

from collections.abc import Callable, Sequence
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_dpx.fsdp.peers import PEERS, TAG, Turn


class Weight(Protocol):
    """The place of a parameter in its unit, through which it is gathered."""

    @property
    def parameter(self) -> Tensor: ...

    def values(self) -> Tensor:
        """All its rows, without a graph."""

    def tracked(self) -> Tensor:
        """All its rows, with a graph that leads to the parameter."""

    def before_write(self) -> None: ...

    def replace_aliases(self, alias: Tensor) -> None:
        """From now on, only this tensor shares its memory, as far as the user can tell."""


def own_range(length: int) -> slice:
    """This rank's rows. The last ranks may have fewer, or none."""
    most = _most_rows(length)
    return slice(min(length, PEERS.group.rank * most), min(length, (PEERS.group.rank + 1) * most))


def own_rows_of(full: Tensor) -> Tensor:
    return full[own_range(len(full))]


def _most_rows(length: int) -> int:
    return -(-length // PEERS.group.size)


class Shard:
    """The values behind a sharded tensor and all its aliases."""

    weight: Weight | None = None  # If it is a parameter's, during a Trainer call.
    arrive: Callable[[], None] | None = None  # Waits for a gradient that is still on its way.
    _exposed: Tensor | None = None  # A gathered copy whose address somebody has asked for.

    def __init__(self, rows: Tensor, shape: torch.Size) -> None:
        self._rows = rows
        self.shape = shape
        self.dtype = rows.dtype
        self.device = rows.device
        self.writes = 0
        self.number = PEERS.add(self)

    @classmethod
    def cut_from(cls, full: Tensor, device: torch.device, dtype: torch.dtype) -> "Shard":
        own = own_rows_of(full.detach())
        return cls(own.to(device, dtype, copy=True, memory_format=torch.contiguous_format), full.shape)

    @property
    def state(self) -> object:
        return self.writes, *self.shape

    @property
    def rows(self) -> Tensor:
        if self.arrive is not None:
            self.arrive()
            self.arrive = None
        self.take_back_exposed()
        return self._rows

    def take_back_exposed(self) -> None:
        """A kernel may have written to the address that it was given."""
        if self._exposed is not None:
            self._rows.copy_(own_rows_of(self._exposed))

    def expose(self) -> Tensor:
        """All rows, in memory that lasts until the next step or write, and from which this rank's are taken back."""
        if self._exposed is None:
            self._exposed = self.gathered()
            _exposed.add(self)
        return self._exposed

    def end_exposure(self) -> None:
        if self._exposed is not None:
            self.take_back_exposed()
            self._exposed = None
            _exposed.discard(self)

    def to_write(self) -> Tensor:
        """The rows, for an operation that changes them."""
        if self.weight is not None:
            self.weight.before_write()
        self.writes += 1
        self.end_exposure()
        return self.rows

    def write(self, full: Tensor) -> None:
        self.to_write().copy_(own_rows_of(full.detach()))

    def gathered(self) -> Tensor:
        """All rows. Those of a parameter are shared with its other readers."""
        if self._exposed is not None:
            return self._exposed
        return PEERS.ask(_gather, [self]) if self.weight is None else self.weight.values()


_exposed: WeakSet[Shard] = WeakSet()


def end_exposures() -> None:
    for shard in list(_exposed):
        shard.end_exposure()


def _gather(shards: Sequence[Shard], turn: Turn) -> Tensor:
    (shard,) = shards
    length, *rest = shard.shape
    padded = shard.rows.new_zeros(_most_rows(length), *rest)
    padded[: len(shard.rows)] = shard.rows
    return PEERS.group.all_gather(TAG, padded).flatten(0, 1)[:length]


def norms_of(shards: Sequence[Shard], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    """Each tensor's norm of a positive order, without gathering it."""
    return PEERS.ask(_norms, shards, order, dtype, can_wait=True)  # Clipping will write what one rank may be reading.


def _norms(shards: Sequence[Shard], turn: Turn, order: float, dtype: torch.dtype | None) -> list[Tensor]:
    rows = [each.rows if len(each.rows) else each.rows.new_zeros(1) for each in shards]
    own = torch._foreach_norm(rows, order, dtype=dtype)
    totals = torch.linalg.vector_norm(PEERS.group.all_gather(TAG, torch.stack(own)), order, dim=0)
    return [total.to(each.dtype) for total, each in zip(totals, own)]


def largest(value: Tensor) -> Tensor:
    """The largest of the ranks' values. All ranks call this."""
    return PEERS.group.all_gather(TAG, value).amax(0)
