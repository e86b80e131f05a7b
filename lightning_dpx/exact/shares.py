"""From all ranks' reports, the share that each micro-batch has in the loss of the global batch."""

import math
from dataclasses import dataclass

from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.exact.reports import MicroBatchReport, RankReport

_REMEDY = (
    'Pass loss_weight=lambda batch: <the denominator>, or loss_weight="sum" for a summed loss, or return a '
    '"loss_weight" key from training_step.'
)


@dataclass(frozen=True)
class Shares:
    """``of[rank][number]`` weighs a micro-batch's loss. They add up to 1, unless it is summed or has no weight."""

    of: list[list[float]]
    reports: list[RankReport]
    loss: float | None  # Of the global batch. None if no slice returned one.
    nonfinite_ranks: list[int]


class Weigher:
    """Works out shares, and says once why they might not give the one-device gradient."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._numbers_vary = False

    def __call__(self, reports: list[RankReport], step: int) -> Shares:
        counted = [micro_batch for report in reports for micro_batch in report.micro_batches if _counts(micro_batch)]
        if not counted:
            return Shares([[0.0] * len(report.micro_batches) for report in reports], reports, None, [])
        # Denominators of different sources have different units, and only rows compare across them.
        comparable = len({_unit(micro_batch) for micro_batch in counted}) == 1
        weights = [[_weight(micro_batch, comparable) for micro_batch in report.micro_batches] for report in reports]
        if not all(0 <= weight < math.inf for own in weights for weight in own):
            raise ConfigurationError(f"A loss weight must be finite and not negative, and step {step} has {weights}.")
        total = 1.0 if counted[0].terms[0][0] == "sum" else math.fsum(map(math.fsum, weights))
        shares = [[weight and weight / total for weight in own] for own in weights]
        losses = [
            (rank, share * micro_batch.loss if total else micro_batch.loss / len(counted))
            for rank, (own, report) in enumerate(zip(shares, reports))
            for share, micro_batch in zip(own, report.micro_batches)
            if micro_batch.loss is not None and (share or (micro_batch.rows and not total))
        ]
        if len(counted) > 1:
            self._check(counted, comparable, step)
        nonfinite = sorted({rank for rank, loss in losses if not math.isfinite(loss)})
        return Shares(shares, reports, sum(loss for _, loss in losses), nonfinite)

    def _check(self, micro_batches: list[MicroBatchReport], comparable: bool, step: int) -> None:
        sources = {source for micro_batch in micro_batches for source, _ in micro_batch.terms}
        doubtful = [
            value
            for micro_batch in micro_batches
            for source, value in micro_batch.terms
            if source == "number" and value != micro_batch.rows
        ]
        # A divisor that has differed between slices is a count.
        self._numbers_vary |= (
            bool(doubtful)
            and len({tuple(value for _, value in micro_batch.terms) for micro_batch in micro_batches}) > 1
        )
        if "unknown" in sources:
            self._notes.warn(
                "unknown denominator",
                f"The loss's denominator is unknown at step {step}, so slices are weighted by their samples. That is "
                f"exact for a mean over samples, and otherwise depends on the device count. {_REMEDY}",
            )
        elif doubtful and not self._numbers_vary:
            self._notes.warn(
                "unknown denominator",
                f"The loss is a sum divided by {doubtful[0]:g} on every slice at step {step}, which is taken for a "
                f"count. If it is a constant, the denominator is unknown and the gradient too small. {_REMEDY}",
            )
        if not _proportional(micro_batches, comparable):
            denominators = [[value for _, value in micro_batch.terms] for micro_batch in micro_batches[:8]]
            self._notes.warn(
                "different denominators",
                f"The loss has terms with different denominators at step {step} (by slice: {denominators}). One "
                "weight a slice cannot be right for all of them, so the run depends on the device count. Average the "
                "terms over the same items, or apply gather_batch to each term's items before you average them.",
            )


def _counts(micro_batch: MicroBatchReport) -> bool:
    return micro_batch.rows > 0 and micro_batch.loss is not None


def _unit(micro_batch: MicroBatchReport) -> str:
    source = micro_batch.terms[0][0]
    return "size" if source == "number" else source


def _weight(micro_batch: MicroBatchReport, comparable: bool) -> float:
    if not _counts(micro_batch):
        return 0.0
    return micro_batch.terms[0][1] if comparable else micro_batch.rows


def _proportional(micro_batches: list[MicroBatchReport], comparable: bool) -> bool:
    """Whether every term's denominators stand in the same ratios between micro-batches as the weights do."""
    if not comparable or len({len(micro_batch.terms) for micro_batch in micro_batches}) > 1:
        return all(
            value and value % micro_batch.rows == 0 for micro_batch in micro_batches for _, value in micro_batch.terms
        )
    first, *others = (
        [value for _, value in column] for column in zip(*(micro_batch.terms for micro_batch in micro_batches))
    )
    total = sum(first)
    return all(
        math.isclose(weight * other_total, value * total, rel_tol=1e-6)
        for other, other_total in zip(others, map(sum, others))
        for weight, value in zip(first, other)
    )
