"""One rank's account of one loss: what it tells the others, and what its gradients turn out to be worth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.comm.tally import EXACT, Tally
from lightning_dpx.devices import HostCopy
from lightning_dpx.exact.denominator import Term
from lightning_dpx.exact.gpu_shares import (
    CountedLoss,
    GPUShare,
    Number,
    as_number,
    is_on_gpu,
    ratio,
    start_share,
    unless_zero,
)
from lightning_dpx.exact.logs import Reduced, as_logged, reduce_logs, tally_logs
from lightning_dpx.exact.reports import FLAGS, OUT_OF_MEMORY, Log, MicroBatchReport
from lightning_dpx.exact.shares import Shares, tally_losses


class Correction(NamedTuple):
    """What a rank's fresh gradients are worth, known only once the ranks have exchanged their loss weights."""

    factor: Number
    counted: Tensor | bool  # If not, they are dropped, and a parameter that only this rank used has no gradient.


@dataclass(frozen=True, kw_only=True)
class News:
    """What a rank reports beside its losses and logs."""

    flags: int = 0
    checksum: int = 0  # Of the global batch.
    changed_buffers: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What all ranks know after the exchange."""

    shares: Shares = field(default_factory=Shares)
    unread_loss: Tensor | None = None  # Of a whole batch, which needs no shares.
    logs: Callable[[], list[Reduced]]  # Later, since gradients may be waiting to leave.
    flags: int  # That any rank has raised.
    has_one_batch: bool = True
    changed_buffers: Sequence[int] = ()
    rows_out_of_memory: int = 0


class _MicroBatch(NamedTuple):
    rows: int
    loss: Tensor | None
    terms: list[Term]
    logs: list[Log]

    def scalars(self) -> list[Tensor | float | None]:
        return [self.loss, *(term.denominator for term in self.terms), *(log.value for log in self.logs)]

    def states(self) -> list[object]:
        return [log.state for log in self.logs if log.state is not None]

    def report(self, numbers: Iterator[Any], states: Iterator[Any]) -> MicroBatchReport:
        """From the ``scalars`` and ``states``, once they have reached the host."""
        loss = next(numbers)
        terms = [(term.source, float(next(numbers))) for term in self.terms]
        logs = [
            Log(key, next(numbers), size, double, None if state is None else next(states), adds_up)
            for key, _, size, double, state, adds_up in self.logs
        ]
        return MicroBatchReport(self.rows, loss, terms, logs)


class _Guess:
    """Scales for a rank's micro-batches: rows / global batch for the first, and in proportion for the others."""

    def __init__(self, size: int) -> None:
        self.total: Number = 0.0
        self._size = size
        self._per_weight: Number = 0.0

    def scale(self, rows: int, term: Term, *, is_only: bool) -> Number:
        scale: Number
        if term.source == "sum":
            scale = 1.0
        elif is_only:  # Nothing to stay in proportion with, so the weight need not be read.
            scale = rows / self._size
        else:
            weight = as_number(term.denominator)
            self._per_weight = unless_zero(self._per_weight, ratio(rows / self._size, weight))
            scale = weight * self._per_weight
        self.total = self.total + scale
        return scale


class StepReport:
    """The backward need not wait for the exchange: it runs on a guess of a micro-batch's share.

    Gradients are linear in the loss, so the guess is corrected by a factor afterwards. Only when slices have been mixed
    in the forward must the true share come first.

    On the CPU the exchange runs during the backward. On a GPU it follows once the backward is queued, and what the
    backward needs to know is worked out on the device.
    """

    def __init__(
        self,
        rank: Rank,
        size: int,
        weigh: Callable[[Tally], Shares],
        *,
        skips_nonfinite: bool = False,
        may_stay_unread: bool = False,
    ) -> None:
        """``may_stay_unread``: this rank has the whole batch in one forward, and nothing hangs on the loss's value."""
        self._rank = rank
        self._size = size
        self._weigh = weigh
        self._skips_nonfinite = skips_nonfinite
        self._stays_unread = may_stay_unread
        self._micro_batches: list[_MicroBatch] = []
        self._on_host: list[MicroBatchReport] = []
        self._guess = _Guess(size)
        self._is_exact = False
        self._gpu_share: Callable[[], GPUShare] | None = None
        self._gpu_correction: Correction | None = None
        self._receive: Callable[[], Outcome] | None = None
        self._outcome: Outcome | None = None

    def add(self, rows: int, loss: Tensor | None = None, terms: Sequence[Term] = (), logs: Sequence[Log] = ()) -> None:
        self._micro_batches.append(_MicroBatch(rows, None if loss is None else loss.detach(), list(terms), list(logs)))
        self._stays_unread &= all(term.source != "given" for term in terms)  # It may be 0, or not valid.

    # The exchange

    def send(self, tag: str, news: Callable[[], News] = News, manual_losses: Sequence["StepReport"] = ()) -> None:
        """``news`` is asked for at the last moment. ``manual_losses`` are those that the step may have logged."""
        if self._stays_unread:
            ((rows, loss, _, logs),) = self._micro_batches
            self._receive = lambda: Outcome(unread_loss=loss, logs=partial(as_logged, logs, rows), flags=news().flags)
            return
        scalars = [value for micro_batch in self._micro_batches for value in micro_batch.scalars()]
        copy = HostCopy(scalars, [state for micro_batch in self._micro_batches for state in micro_batch.states()])
        group = self._rank.group

        def start() -> Callable[[], Outcome]:
            if copy.event is not None:
                group.wait_for_gpu(tag, copy.event)
            numbers, states = map(iter, copy.values())
            self._on_host = [micro_batch.report(numbers, states) for micro_batch in self._micro_batches]
            read = [report for report in manual_losses if not report._stays_unread]
            receive = group.start_tally(tag, self._tally(news(), read))
            return lambda: self._take_in(receive(), read)

        self._receive = (lambda: start()()) if group.runs_ahead or copy.event is not None else start()

    def _tally(self, news: News, manual_losses: Sequence["StepReport"]) -> Tally:
        rank = self._rank.group.rank
        tally = Tally()
        checksum = news.checksum % EXACT
        rows_out_of_memory = self._on_host[0].rows if news.flags & OUT_OF_MEMORY else 0
        tally.add("news", maxima=(checksum, -checksum, rows_out_of_memory, *(news.flags & flag for flag in FLAGS)))
        for number in news.changed_buffers:
            tally.add(("changed buffer", number))
        tally_losses(tally, self._on_host, rank)
        tally_logs(tally, self._on_host, rank, [report._on_host for report in (*manual_losses, self)])
        return tally

    def _take_in(self, tally: Tally, manual_losses: Sequence["StepReport"]) -> Outcome:
        checksum, negated_checksum, rows_out_of_memory, *flags = tally.entries["news"].maxima
        shares = self._weigh(tally)
        losses = [*(report.outcome().shares for report in manual_losses), shares]
        return Outcome(
            shares=shares,
            logs=partial(reduce_logs, tally, losses, of_whole_batch=self._rank.has_global_view),
            flags=int(sum(flags)),
            has_one_batch=checksum == -negated_checksum,
            changed_buffers=[key[1] for key in tally.entries if type(key) is tuple and key[0] == "changed buffer"],
            rows_out_of_memory=int(rows_out_of_memory),
        )

    def outcome(self) -> Outcome:
        if self._outcome is None:
            assert self._receive is not None
            self._outcome = self._receive()
            self._receive = None  # It refers back to this report.
        return self._outcome

    @property
    def loss(self) -> Number | None:
        """Of the global batch. None if it counts for nothing."""
        outcome = self.outcome()
        if self._stays_unread:
            return outcome.unread_loss
        shares = outcome.shares
        if shares.loss is None or (self._skips_nonfinite and shares.nonfinite):
            return None
        return shares.loss

    # The backward

    def weigh_on_gpu(self) -> None:
        """All ranks call this after their last forward, or none does."""
        counted = [
            CountedLoss(rows, loss, terms[0])
            for rows, loss, terms, _ in self._micro_batches
            if terms and loss is not None
        ]
        self._gpu_share = start_share(self._rank, counted, skips_nonfinite=self._skips_nonfinite)

    def scale_of_last(self, *, is_last: bool) -> Number:
        """The factor for the latest micro-batch's loss. Unless ranks are coupled, 0 means that it needs no backward."""
        rows, loss, terms, _ = self._micro_batches[-1]
        if self._rank.forward.coupled and not self._rank.micro_batched:
            self._is_exact = True
            return self._share() if self._gpu_share is None else self._gpu_share().share
        if loss is None or not rows:
            return 0.0
        return self._guess.scale(rows, terms[0], is_only=is_last and len(self._micro_batches) == 1)

    @property
    def last_may_lack_weight(self) -> bool:
        """Whether the latest micro-batch's denominator is 0, or has not been read."""
        return any(is_on_gpu(term.denominator) or not term.denominator for term in self._micro_batches[-1].terms[:1])

    def _share(self) -> float:
        shares = self.outcome().shares
        return sum(map(shares.of, self._on_host))

    def early_correction(self) -> Correction:
        """For gradients that leave during the backward."""
        if self._gpu_share is None:
            return self.correction()
        if self._gpu_correction is None:
            share, counted = self._gpu_share()
            factor = self._factor(share, self._guess.total)
            self._gpu_correction = Correction(factor * counted.double() if self._skips_nonfinite else factor, counted)
        return self._gpu_correction

    def correction(self) -> Correction:
        counted = self.loss is not None
        if self._stays_unread:
            return Correction(1.0, counted)
        guess = self._guess
        if is_on_gpu(guess.total):  # The same again, from the numbers that are on the host by now.
            guess = _Guess(self._size)
            for micro_batch in self._on_host:
                if micro_batch.counts:
                    guess.scale(micro_batch.rows, Term(*micro_batch.terms[0]), is_only=False)
        return Correction(self._factor(self._share(), guess.total), counted)

    def _factor(self, share: Number, guessed: Number) -> Number:
        if self._is_exact:  # A stand-in has no part in the others' losses either.
            return float(self._micro_batches[0].rows > 0)
        return ratio(share, guessed)


def exchange_logs(rank: Rank, tag: str, rows: int, logs: Sequence[Log], flags: int = 0) -> Outcome:
    """Reduce logs and share flags, where there is no loss to weigh."""
    report = StepReport(rank, rows, lambda _: Shares())
    report.add(rows, logs=logs)
    report.send(tag, lambda: News(flags=flags))
    return report.outcome()
