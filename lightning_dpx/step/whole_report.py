"""The report of a step under the global view, where every rank has the loss and the logs of the global batch."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.rank import Rank
from lightning_dpx.comm.tally import Tally
from lightning_dpx.errors import ViewError
from lightning_dpx.exact.denominator import Term
from lightning_dpx.exact.gpu_shares import Number
from lightning_dpx.exact.logs import Reduced
from lightning_dpx.exact.reports import Log, LogKey
from lightning_dpx.exact.shares import Shares
from lightning_dpx.exact.step_report import Correction, News, Outcome, StepReport
from lightning_dpx.view.pending import Pending, Sums

_MOST_RIDING = 256  # Numbers. Every later frame is as long.
_ROUNDING = {"cpu": 1e-4, "cuda": 1e-2}  # GPU kernels need not repeat their bits, and bfloat16 has 8.


class WholeReport(StepReport):
    """On the CPU the step's pending sums ride in it. What waits for them is reported as its stand-in.

    Stand-ins differ between ranks wherever the values would, so the ranks' losses can be compared in the same exchange.
    """

    def __init__(
        self, rank: Rank, size: int, weigh: Callable[[Tally], Shares], sums: Sums, *, skips_nonfinite: bool
    ) -> None:
        super().__init__(rank, size, weigh, skips_nonfinite=skips_nonfinite)
        self.has_one_loss = True  # Known with the outcome.
        self._sums = sums
        self._riding: list[float] = []
        self._loss: Tensor | None = None
        self._logs: Sequence[Log] = ()

    @override
    def add(self, rows: int, loss: Tensor | None = None, terms: Sequence[Term] = (), logs: Sequence[Log] = ()) -> None:
        if self._sums.are_on_host and not self._rank.group.runs_ahead:
            self._riding = self._sums.numbers()
        if not 0 < len(self._riding) <= _MOST_RIDING:
            self._riding = []
            self._sums.resolve()
        self._loss = loss
        self._logs = logs
        reported = [log._replace(value=_as_far_as_known(log.value)) for log in logs]
        super().add(rows, _as_far_as_known(loss), [] if loss is None else [Term("sum", 1)], reported)

    @override
    def _tally(self, news: News, manual_losses: Sequence[StepReport]) -> Tally:
        tally = super()._tally(news, ())
        tally.add(("pending sums", len(self._riding)), self._riding)
        return tally

    @override
    def _take_in(self, tally: Tally, manual_losses: Sequence[StepReport]) -> Outcome:
        outcome = super()._take_in(tally, ())
        ranks = self._rank.group.size
        sums = tally.entries["pending sums", len(self._riding)]
        if sums.count != ranks and not self._rank.group.broken:
            raise ViewError("The ranks take different sums over the batch, as code does that has kept its rank.")
        self.has_one_loss = _is_one_loss(outcome.shares, ranks, _ROUNDING.get(self._rank.device.type, 0))
        waiting = [_waits(log.value) for log in self._logs]
        loss_waits = _waits(self._loss)
        if self._riding:
            self._sums.finish(sums.sums)
        if any(waiting):
            own = [(log.key, log.value.known() if waited else None) for log, waited in zip(self._logs, waiting)]
            outcome = replace(outcome, logs=partial(_with_values, outcome.logs, own))
        if loss_waits:
            self._on_host[0] = self._on_host[0]._replace(loss=float(_as_far_as_known(self._loss).detach().sum()))
        self._loss = None
        self._logs = ()
        if (loss := self._on_host[0].loss) is None:
            return replace(outcome, shares=Shares())
        is_bad = not math.isfinite(loss)
        return replace(outcome, shares=Shares(loss=loss, nonfinite=is_bad, first_nonfinite_rank=0 if is_bad else None))

    @override
    def weigh_on_gpu(self) -> None:
        """There is nothing to weigh."""

    @override
    def scale_of_last(self, *, is_last: bool) -> Number:
        return 0.0 if self._micro_batches[0].loss is None else 1.0

    @override
    def early_correction(self) -> Correction:
        loss = self._micro_batches[0].loss
        if self._outcome is not None or loss is None:
            return self.correction()
        if not self._skips_nonfinite:
            return Correction(1.0, True)
        counted = loss.isfinite().all()
        return Correction(counted.double(), counted)

    @override
    def correction(self) -> Correction:
        counted = self.loss is not None
        return Correction(float(counted), counted)


def _waits(value: object) -> bool:
    return type(value) is Pending and value.value is None


def _as_far_as_known(value: Any) -> Any:
    if type(value) is not Pending:
        return value
    return value.local if value.value is None else value.known()


def _with_values(reduced: Callable[[], list[Reduced]], logs: Sequence[tuple[LogKey, object]]) -> list[Reduced]:
    """``logs`` has the value of each call that was reported as a stand-in, and None for the others."""
    own: defaultdict[LogKey, deque[object]] = defaultdict(deque)
    for key, known in logs:
        own[key].append(known)
    values = []
    for each in reduced():
        value: Any = own[each.key].popleft() if own[each.key] else None
        values.append(each if value is None else each._replace(value=value))
    return values


def _is_one_loss(shares: Shares, ranks: int, rounding: float) -> bool:
    is_close = math.isclose(shares.highest, shares.lowest, rel_tol=rounding, abs_tol=rounding**2)
    return shares.micro_batches in (0, ranks) and (is_close or not shares.highest > shares.lowest)
