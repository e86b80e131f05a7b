"""One rank's account of one loss: what it tells the others, and what its gradients turn out to be worth."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.denominator import Term
from lightning_dpx.exact.logs import Log
from lightning_dpx.exact.metrics import on_device
from lightning_dpx.exact.reports import MicroBatchReport, RankReport, read_later
from lightning_dpx.exact.shares import Shares


class Correction(NamedTuple):
    """What a rank's fresh gradients are worth, known only once the ranks have exchanged their loss weights."""

    factor: float
    counted: bool  # If not, they are dropped, and a parameter that only this rank used has no gradient.


class _MicroBatch(NamedTuple):
    rows: int
    loss: Tensor | None
    terms: list[Term]
    logs: list[Log]

    def scalars(self) -> list[Tensor | float | None]:
        return [self.loss, *(term.denominator for term in self.terms), *(log.value for log in self.logs)]

    def report(self, numbers: Iterator[float | None]) -> MicroBatchReport:
        """``numbers`` are the ``scalars``, once they have reached the host."""
        loss = next(numbers)
        terms = [(term.source, float(next(numbers) or 0)) for term in self.terms]
        logs = [
            (log.key, next(numbers), log.batch_size, log.double, log.state and on_device(log.state, "cpu"))
            for log in self.logs
        ]
        return MicroBatchReport(self.rows, loss, terms, logs)


class StepReport:
    """The backward need not wait for the exchange: it runs on a guess of a micro-batch's share.

    The guess is rows / global batch. Gradients are linear in the loss, so it is corrected by a factor afterwards. Only
    when slices have been mixed in the forward must the true share come first.
    """

    def __init__(
        self, rank: Rank, size: int, weigh: Callable[[list[RankReport]], Shares], *, skips_nonfinite: bool
    ) -> None:
        self._rank = rank
        self._size = size
        self._weigh = weigh
        self._skips_nonfinite = skips_nonfinite
        self._micro_batches: list[_MicroBatch] = []
        self._scale_per_weight: float | None = None
        self._scales = 0.0
        self._exact = False
        self._wait: Callable[[], list[RankReport]] | None = None
        self._shares: Shares | None = None

    def add(self, rows: int, loss: Tensor | None = None, terms: Sequence[Term] = (), logs: Sequence[Log] = ()) -> None:
        self._micro_batches.append(_MicroBatch(rows, None if loss is None else loss.detach(), list(terms), list(logs)))

    def send(self, tag: str, flags: int = 0, checksum: int = 0, changed_buffers: tuple[int, ...] = ()) -> None:
        values = [value for micro_batch in self._micro_batches for value in micro_batch.scalars()]
        read, is_on_host = read_later(values, self._rank.group)

        def start() -> Callable[[], list[RankReport]]:
            numbers = iter(read())
            micro_batches = [micro_batch.report(numbers) for micro_batch in self._micro_batches]
            return self._rank.group.start(tag, RankReport(micro_batches, flags, checksum, changed_buffers))

        self._wait = start() if is_on_host else lambda: start()()

    def shares(self) -> Shares:
        if self._shares is None:
            assert self._wait is not None
            self._shares = self._weigh(self._wait())
        return self._shares

    def scale_of_last(self, *, is_last: bool) -> float:
        """The factor for the latest micro-batch's loss. Unless ranks are coupled, 0 means that it needs no backward."""
        rows, loss, terms, _ = self._micro_batches[-1]
        if self._rank.forward.coupled and not self._rank.micro_batched:
            self._exact = True
            return self.shares().of[self._rank.group.rank][0]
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
        share = sum(self.shares().of[self._rank.group.rank])
        return Correction(share / self._scales if self._scales else 0.0, not self.skipped)


def exchange_logs(rank: Rank, tag: str, rows: int, logs: Sequence[Log], flags: int = 0) -> list[RankReport]:
    """The reports of all ranks, where there is no loss to weigh."""
    report = StepReport(rank, rows, lambda reports: Shares([], reports, None, []), skips_nonfinite=False)
    report.add(rows, logs=logs)
    report.send(tag, flags)
    return report.shares().reports
