"""One seat's account of one loss: what it tells the others, and what its gradients turn out to be worth."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_dpx.sync.denominator import Term
from lightning_dpx.sync.gradients import Correction
from lightning_dpx.sync.logs import Log
from lightning_dpx.sync.metrics import on_device
from lightning_dpx.sync.reports import PieceReport, Report, read_later
from lightning_dpx.sync.seat import Seat
from lightning_dpx.sync.shares import Shares


class _Piece(NamedTuple):
    rows: int
    loss: Tensor | None
    terms: list[Term]
    logs: list[Log]


class Tally:
    """The backward need not wait for the exchange: it runs on a guess of each piece's share, rows / global batch.

    Gradients are linear in the loss, so the guess is corrected by a factor afterwards. Only when slices have been
    mixed in the forward must the true share come first.
    """

    def __init__(
        self, seat: Seat, size: int, weigh: Callable[[list[Report]], Shares], *, skips_nonfinite: bool
    ) -> None:
        self._seat, self._size, self._weigh, self._skips_nonfinite = seat, size, weigh, skips_nonfinite
        self._pieces: list[_Piece] = []
        self._scale_per_weight: float | None = None
        self._scales = 0.0
        self._exact = False
        self._wait: Callable[[], list[Report]] | None = None
        self._shares: Shares | None = None

    def add(self, rows: int, loss: Tensor | None = None, terms: Any = (), logs: Any = ()) -> None:
        self._pieces.append(_Piece(rows, None if loss is None else loss.detach(), list(terms), list(logs)))

    def send(self, tag: str, flags: int = 0, checksum: int = 0, changed_buffers: tuple[int, ...] = ()) -> None:
        values: list[Any] = []
        for piece in self._pieces:
            values += [piece.loss, *(term.denominator for term in piece.terms), *(log.value for log in piece.logs)]
        read, ready = read_later(values, self._seat.group)

        def start() -> Callable[[], list[Report]]:
            host = iter(read())
            pieces = [
                PieceReport(
                    piece.rows,
                    next(host),
                    [(term.source, float(next(host))) for term in piece.terms],
                    [(log.key, next(host), *log[2:4], log.state and on_device(log.state, "cpu")) for log in piece.logs],
                )
                for piece in self._pieces
            ]
            return self._seat.group.start(tag, Report(pieces, flags, checksum, changed_buffers))

        self._wait = start() if ready else lambda: start()()

    def shares(self) -> Shares:
        if self._shares is None:
            assert self._wait is not None
            self._shares = self._weigh(self._wait())
        return self._shares

    def scale_of_last(self, *, is_last: bool) -> float:
        """The factor for the latest piece's loss. Unless seats are coupled, 0 means that it needs no backward."""
        rows, loss, terms, _ = self._pieces[-1]
        if self._seat.coupled and not self._seat.micro_batched:
            self._exact = True
            return self.shares().of[self._seat.group.rank][0]
        if loss is None or not rows:
            return 0.0
        if terms[0].source == "sum":
            scale = 1.0
        elif is_last and not self._scales:  # Nothing to stay in proportion with, so the weight need not be read.
            scale = rows / self._size
        elif weight := float(terms[0].denominator):
            self._scale_per_weight = self._scale_per_weight or rows / self._size / weight
            scale = weight * self._scale_per_weight
        else:
            scale = 0.0
        self._scales += scale
        return scale

    @property
    def skipped(self) -> bool:
        shares = self.shares()
        return shares.loss is None or (self._skips_nonfinite and bool(shares.nonfinite_ranks))

    def correction(self) -> Correction:
        if self._exact:
            return Correction(1.0, not self.skipped)
        share = sum(self.shares().of[self._seat.group.rank])
        return Correction(share / self._scales if self._scales else 0.0, not self.skipped)
