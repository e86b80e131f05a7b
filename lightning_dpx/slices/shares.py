"""From the packed sums of all ranks, the loss of the global batch and the share that each micro-batch has in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_dpx.comm.packed_sums import EXACT, Entry, PackedSums
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.sync.report import MicroBatchReport

# Denominators of different sources have different units, and only rows compare across them.
UNITS = ("count", "size", "rows", "unknown", "given", "sum")

_REMEDY = (
    "If it is a plain mean or sum over items, pass loss_weight=lambda batch: <the denominator>, or "
    'loss_weight="sum". Any other loss needs the global view, or gather_batch on its items.'
)
_NOBODY = -math.inf


def unit_of(source: str) -> str:
    return "size" if source == "number" else source


@dataclass(frozen=True, kw_only=True)
class Shares:
    """The micro-batches' shares in the loss. They add up to 1, unless the loss is summed or has no weight."""

    loss: float | None = None  # Of the global batch. None if no slice returned one.
    unit: str | None = None  # None where units differ, and micro-batches go by their rows.
    total: float = 0.0  # Of the weights.
    micro_batches: int = 0  # That have a loss.
    nonfinite: int = 0  # Of those that matter.
    first_nonfinite_rank: int = 0

    def of(self, micro_batch: MicroBatchReport) -> float:
        if not (micro_batch.counts and self.total):
            return 0.0
        if self.unit == "sum":
            return 1.0
        return (micro_batch.rows if self.unit is None else micro_batch.weight) / self.total


def pack_losses(packed: PackedSums, micro_batches: Sequence[MicroBatchReport], rank: int) -> None:
    for micro_batch in micro_batches:
        if not micro_batch.counts:
            continue
        rows, loss, terms, _ = micro_batch
        weight = micro_batch.weight
        if not 0 <= weight < math.inf:
            packed.extras.append(("bad weight", f"{weight} on rank {rank}"))
            continue
        packed.add(("unit", unit_of(terms[0][0])))
        packed.add("loss", (rows, rows * loss, weight, weight * loss if weight else 0, loss))
        # Also where the loss is finite, so that a NaN changes no layout.
        is_bad = not math.isfinite(loss)
        packed.add("nonfinite", sums=(is_bad,), maxima=(-rank if is_bad else _NOBODY,))
        is_bad &= weight > 0
        packed.add("nonfinite with a weight", sums=(is_bad,), maxima=(-rank if is_bad else _NOBODY,))
        _pack_terms(packed, micro_batch)


def _pack_terms(packed: PackedSums, micro_batch: MicroBatchReport) -> None:
    """What shows whether one weight a micro-batch is enough."""
    rows = micro_batch.rows
    sources, values = zip(*micro_batch.terms)
    doubtful = [value for source, value in micro_batch.terms if source == "number" and value != rows]
    goes_by_rows = all(value and value % rows == 0 for value in values)
    identity = hash(values) % EXACT
    packed.add(
        "terms",
        sums=("unknown" in sources, not goes_by_rows),
        maxima=(max(doubtful, default=_NOBODY), identity, -identity, len(values), -len(values)),
    )
    first, *others = values
    for number, value in enumerate(others, 2):
        if first or value:
            ratio = value / first if first else math.inf
            packed.add(("ratio to the first term", number), maxima=(ratio, -ratio))


class Weigher:
    """Works out shares, and says once why they might not give the one-device gradient."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._numbers_vary = False

    def __call__(self, packed: PackedSums, step: int) -> Shares:
        for key, value in packed.extras:
            if key == "bad weight":
                raise ConfigurationError(f"A loss weight must be finite and not negative, and step {step} has {value}.")
        entries = packed.entries
        if "loss" not in entries:
            return Shares()

        count = entries["loss"].count
        rows, by_rows, weight, by_weight, summed = entries["loss"].sums
        units = [unit for unit in UNITS if ("unit", unit) in entries]
        unit = units[0] if len(units) == 1 else None
        nonfinite = entries["nonfinite with a weight" if unit and weight else "nonfinite"]
        if unit is None:
            loss = by_rows / rows
        elif unit == "sum":
            loss = summed
        else:
            loss = by_weight / weight if weight else summed / count
        if count > 1:
            self._check(packed, unit is not None, step)
        return Shares(
            loss=loss,
            unit=unit,
            total=rows if unit is None else weight,
            micro_batches=count,
            nonfinite=int(nonfinite.sums[0]),
            first_nonfinite_rank=int(-nonfinite.maxima[0]) if nonfinite.sums[0] else 0,
        )

    def _check(self, packed: PackedSums, comparable: bool, step: int) -> None:
        terms = packed.entries["terms"]
        unknown, _ = terms.sums
        doubtful, identity, negated_identity, *_ = terms.maxima
        # A divisor that has differed between slices is a count.
        self._numbers_vary |= doubtful != _NOBODY and identity != -negated_identity
        if unknown:
            self._notes.warn(
                "unknown denominator",
                f"The loss's denominator is unknown at step {step}, so slices are weighted by their samples. That is "
                f"exact for a mean over samples, and otherwise depends on the device count. {_REMEDY}",
            )
        elif doubtful != _NOBODY and not self._numbers_vary:
            self._notes.warn(
                "unknown denominator",
                f"The loss is a sum divided by {doubtful:g} on every slice at step {step}, which is taken for a "
                f"count. If it is a constant, the denominator is unknown and the gradient too small. {_REMEDY}",
            )
        if how := _disproportion(packed, terms, comparable):
            self._notes.warn(
                "different denominators",
                f"The loss has terms with different denominators at step {step}: {how}. One weight a slice cannot be "
                "right for all of them, so the run depends on the device count. Average the terms over the same "
                "items, or apply gather_batch to each term's items before you average them.",
            )


def _disproportion(packed: PackedSums, terms: Entry, comparable: bool) -> str | None:
    """Why one weight cannot serve all terms, or None if their denominators keep the weights' ratios."""
    _, not_by_rows = terms.sums
    *_, most_terms, negated_fewest = terms.maxima
    if not comparable or most_terms != -negated_fewest:
        return "the slices' terms are not alike" if not_by_rows else None
    for number in range(2, int(most_terms) + 1):
        if ratios := packed.entries.get(("ratio to the first term", number)):
            highest, negated_lowest = ratios.maxima
            if not math.isclose(highest, -negated_lowest, rel_tol=1e-6):
                return f"by slice, one is from {-negated_lowest:g} to {highest:g} times another"
    return None
