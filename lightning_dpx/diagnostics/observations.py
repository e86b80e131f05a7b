"""What a recorded run leaves behind, in a form that is small and can be compared."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# "attributes" are plain numbers on the module. They may explain a difference, and are none themselves.
Kind = Literal[
    "samples",
    "loss",
    "gradients",
    "learning rate",
    "weights",
    "buffers",
    "logged values",
    "validation values",
    "attributes",
]
LOGS: tuple[Kind, ...] = ("logged values", "validation values")

_BINS = 1021  # A prime, so that the rows of a matrix do not fall on each other.


def real_entries(tensor: Tensor) -> Tensor:
    """The entries of any tensor, also a sparse or complex one, as a dense real vector."""
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()


class Sketch(NamedTuple):
    """A tensor, folded into a few sums. Every entry counts, and the sketch of a sum is the sum of the sketches."""

    bins: Tensor  # 0 where the sum is not finite.
    is_finite: Tensor  # For each bin.
    norm: float  # Of the finite entries.
    is_exact: bool  # Of integers, which are not rounded.

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        entries = real_entries(tensor)
        flat = entries.double()
        width = max(1, min(len(flat), _BINS))
        bins = F.pad(flat, (0, -len(flat) % width)).view(-1, width).sum(0)
        norm = float(flat.nan_to_num(0, 0, 0).norm())
        return cls(bins.nan_to_num(0, 0, 0), bins.isfinite(), norm, not entries.is_floating_point())

    def distance(self, other: "Sketch | None") -> float:
        """An estimate of the distance between the two tensors. One that is missing counts as zero."""
        other = other or Sketch.of(torch.zeros_like(self.bins))
        if not torch.equal(self.is_finite, other.is_finite):  # Also for other shapes.
            return math.inf
        return max(float((self.bins - other.bins).norm()), abs(self.norm - other.norm))


class Moment(NamedTuple):
    """When in a run something was observed. Runs on different device counts have the same moments."""

    batch: int  # Training batches begun so far.
    kind: Kind
    repeat: int  # Earlier observations of this kind since that batch began.


class BatchChecksums(NamedTuple):
    """Checksums of a batch as it came from the loader. They are taken on one device only."""

    content: int = 0
    rows: tuple[int, ...] = ()


@dataclass
class Pass:
    """The first pass over one loader."""

    length: int | None  # In batches, where the loader tells it or its end was reached.
    batches: dict[int, BatchChecksums] = field(default_factory=dict)  # By their number in a full pass.
    end: float = math.inf  # How many of its batches the Trainer would take.

    @property
    def reached(self) -> int:
        return max(self.batches, default=-1) + 1


@dataclass
class Recording:
    """All that was observed in one short fit."""

    observations: dict[Moment, dict[str, Any]] = field(default_factory=dict)  # Sketches of tensors or numbers, by name.
    step_at: dict[Moment, int] = field(default_factory=dict)  # The optimizer step that an observation belongs to.
    steps: int = 0
    passes: dict[str, Pass] = field(default_factory=dict)  # By loader: "train", "val", "val 1" and so on.
    view: str | None = None
    view_reason: str = ""
    evaluation_view: str | None = None
    dealt: tuple[str, ...] = ()  # The stages whose small batches were dealt.
    notes: dict[str, str] = field(default_factory=dict)
    single_precision: bool = False
    error: str | None = None
    is_ending: bool = False  # The steps that were asked for are done, or an epoch is.

    # For finding a cause.
    input_squares: dict[int, float] = field(default_factory=dict)  # By batch: their sum, after collation.
    dataset_state: list[str] = field(default_factory=list)  # Paths of what loading changes, and samples depend on.
    has_own_collation: bool = False
    slice_gradients: dict[Moment, list[dict[str, Tensor]]] = field(default_factory=dict)  # Their sketches' bins.

    def of_kind(self, kind: Kind) -> dict[Moment, dict[str, Any]]:
        return {moment: seen for moment, seen in self.observations.items() if moment.kind == kind}
