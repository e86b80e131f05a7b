"""What a recorded run leaves behind, in a form that is small and can be compared."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Literal[
    "samples",
    "loss",
    "gradients",
    "learning rate",
    "weights",
    "buffers",
    "logged values",
    "validation values",
    "attributes",  # Plain numbers on the module. They may explain a difference, and are none themselves.
]
LOGS: tuple[Kind, ...] = ("logged values", "validation values")

_BINS = 1021  # A prime, so that the rows of a matrix do not fall on each other.


class Sketch(NamedTuple):
    """A tensor, folded into a few sums. Every entry counts, and the sketch of a sum is the sum of the sketches."""

    bins: Tensor
    norm: float
    is_exact: bool  # Of whole numbers, which are not rounded.

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        dense = tensor.detach().to_dense()
        if dense.is_complex():
            dense = torch.view_as_real(dense.resolve_conj())
        flat = dense.flatten().double()
        width = max(1, min(len(flat), _BINS))
        bins = F.pad(flat, (0, -len(flat) % width)).view(-1, width).sum(0)
        return cls(bins, float(flat.norm()), not dense.is_floating_point())


Value = float | Sketch


class Moment(NamedTuple):
    batch: int  # Training batches begun so far.
    kind: Kind
    repeat: int  # Earlier observations of this kind since that batch began.


class Observation(NamedTuple):
    step: int  # The optimizer step that it belongs to.
    values: dict[str, Value]


class SeenBatch(NamedTuple):
    """As it came from the loader. The checksums are taken on one device only."""

    checksum: int
    rows: tuple[int, ...]  # A checksum for each.


@dataclass
class Pass:
    """The first pass over one loader."""

    length: int | None  # In batches, where the loader tells it or its end was reached.
    batches: dict[int, SeenBatch] = field(default_factory=dict)  # By their number in the whole pass.
    end: float = math.inf  # How many of its batches the Trainer would take.

    @property
    def reached(self) -> int:
        return max(self.batches, default=-1) + 1

    @property
    def misses_last(self) -> bool:
        return self.reached < self.end


@dataclass
class Recording:
    observations: dict[Moment, Observation] = field(default_factory=dict)
    steps: int = 0
    passes: dict[str, Pass] = field(default_factory=dict)
    view: str | None = None
    view_reason: str = ""
    evaluation_view: str | None = None
    notes: dict[str, str] = field(default_factory=dict)
    single_precision: bool = False
    error: str | None = None
    is_ending: bool = False  # The steps that were asked for are done, or an epoch is.

    # For finding a cause.
    energy: dict[int, float] = field(default_factory=dict)  # By batch: the inputs' sum of squares, after collation.
    dataset_state: list[str] = field(default_factory=list)  # Paths of what loading changes, and samples depend on.
    has_own_collation: bool = False
    parts: dict[Moment, list[dict[str, Sketch]]] = field(default_factory=dict)  # Each slice's own gradient.

    def of_kind(self, kind: Kind) -> dict[Moment, Observation]:
        return {moment: seen for moment, seen in self.observations.items() if moment.kind == kind}
