"""From all seats' reports, the share that each piece has in the loss of the global batch."""

import math
from dataclasses import dataclass

from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.sync.reports import PieceReport, Report

_REMEDY = (
    'Pass loss_weight=lambda batch: <the denominator>, or loss_weight="sum" for a summed loss, or return a '
    '"loss_weight" key from training_step.'
)


@dataclass(frozen=True)
class Shares:
    """``of[rank][piece]`` weighs a piece's loss. They add up to 1, except for a summed loss or one with no weight."""

    of: list[list[float]]
    reports: list[Report]
    loss: float | None  # Of the global batch. None if no slice returned one.
    nonfinite_ranks: list[int]


class Weigher:
    """Works out shares, and says once why they might not give the one-device gradient."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._numbers_vary = False

    def __call__(self, reports: list[Report], step: int) -> Shares:
        counted = [piece for report in reports for piece in report.pieces if _counts(piece)]
        if not counted:
            return Shares([[0.0] * len(report.pieces) for report in reports], reports, None, [])
        # Denominators of different sources have different units, and only rows compare across them.
        comparable = len({_unit(piece) for piece in counted}) == 1
        weights = [[_weight(piece, comparable) for piece in report.pieces] for report in reports]
        if not all(0 <= weight < math.inf for own in weights for weight in own):
            raise ConfigurationError(f"A loss weight must be finite and not negative, and step {step} has {weights}.")
        total = 1.0 if counted[0].terms[0][0] == "sum" else math.fsum(map(math.fsum, weights))
        shares = [[weight and weight / total for weight in own] for own in weights]
        losses = [
            (rank, share * piece.loss if total else piece.loss / len(counted))
            for rank, (own, report) in enumerate(zip(shares, reports))
            for share, piece in zip(own, report.pieces)
            if piece.loss is not None and (share or (piece.rows and not total))
        ]
        if len(counted) > 1:
            self._check(counted, comparable, step)
        nonfinite = sorted({rank for rank, loss in losses if not math.isfinite(loss)})
        return Shares(shares, reports, sum(loss for _, loss in losses), nonfinite)

    def _check(self, pieces: list[PieceReport], comparable: bool, step: int) -> None:
        sources = {source for piece in pieces for source, _ in piece.terms}
        doubtful = [
            value for piece in pieces for source, value in piece.terms if source == "number" and value != piece.rows
        ]
        # A divisor that has differed between slices is a count.
        self._numbers_vary |= bool(doubtful) and len({tuple(value for _, value in piece.terms) for piece in pieces}) > 1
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
        if not _proportional(pieces, comparable):
            denominators = [[value for _, value in piece.terms] for piece in pieces[:8]]
            self._notes.warn(
                "different denominators",
                f"The loss has terms with different denominators at step {step} (by slice: {denominators}). One "
                "weight a slice cannot be right for all of them, so the run depends on the device count. Average the "
                "terms over the same items, or apply gather_batch to each term's items before you average them.",
            )


def _counts(piece: PieceReport) -> bool:
    return piece.rows > 0 and piece.loss is not None


def _unit(piece: PieceReport) -> str:
    source = piece.terms[0][0]
    return "size" if source == "number" else source


def _weight(piece: PieceReport, comparable: bool) -> float:
    if not _counts(piece):
        return 0.0
    return piece.terms[0][1] if comparable else piece.rows


def _proportional(pieces: list[PieceReport], comparable: bool) -> bool:
    """Whether every term's denominators stand in the same ratios between pieces as the weights do."""
    if not comparable or len({len(piece.terms) for piece in pieces}) > 1:
        return all(value and value % piece.rows == 0 for piece in pieces for _, value in piece.terms)
    first, *others = ([value for _, value in column] for column in zip(*(piece.terms for piece in pieces)))
    total = sum(first)
    return all(
        math.isclose(weight * other_total, value * total, rel_tol=1e-6)
        for other, other_total in zip(others, map(sum, others))
        for weight, value in zip(first, other)
    )
