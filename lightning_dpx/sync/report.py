"""A rank's report of one step: its loss, logs and flags, which all ranks merge in a single exchange."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_dpx.comm.packed_sums import EXACT, PackedSums
from lightning_dpx.comm.rank import Rank
from lightning_dpx.devices import HostCopy
from lightning_dpx.sync.logs import Log, Reduced, as_logged, pack_logs, reduce_logs

# Flags that any rank can raise, and that all ranks then act on.
STOP = 1
TERMINATE = 2
REQUEUE = 4
LATE_GRADIENTS = 8
KEEPS_ROWS = 16  # A sliced tensor may outlive the step.
NEEDS_SLICES = 32
SIGNALS = STOP | TERMINATE | REQUEUE
_FLAGS = (STOP, TERMINATE, REQUEUE, LATE_GRADIENTS, KEEPS_ROWS, NEEDS_SLICES)


class StepFlags(NamedTuple):
    """What a rank reports beside its losses and logs, or the same of all ranks together."""

    raised: int = 0
    checksum: int = 0  # Of the global batch. Merged, it is -1 if the ranks' differ.
    changed_buffers: Sequence[int] = ()
    rows_out_of_memory: int = 0  # The size of a micro-batch that did not fit.

    def write(self, packed: PackedSums) -> None:
        checksum = self.checksum % EXACT
        bits = [self.raised & flag for flag in _FLAGS]
        packed.add("flags", maxima=(checksum, -checksum, self.rows_out_of_memory, *bits))
        for number in self.changed_buffers:
            packed.add(("changed buffer", number))

    @classmethod
    def read(cls, packed: PackedSums) -> "StepFlags":
        highest, negated_lowest, rows, *bits = packed.entries["flags"].maxima
        buffers = [key[1] for key in packed.entries if type(key) is tuple and key[0] == "changed buffer"]
        return cls(int(sum(bits)), int(highest) if highest == -negated_lowest else -1, buffers, int(rows))


@dataclass(kw_only=True)
class Outcome:
    """What all ranks know after the exchange."""

    flags: StepFlags
    logs: Callable[[], list[Reduced]]  # Reduced on demand, since gradients may be waiting to leave.
    loss: Tensor | float | None = None  # Of the global batch. It stays a tensor if nobody had to read it.
    nonfinite: int = 0  # How many slices or micro-batches made it NaN or infinite.
    first_nonfinite_rank: int = 0


class Correction(NamedTuple):
    """What a rank's fresh gradients are worth, which it learns from the exchange."""

    factor: Tensor | float
    counted: Tensor | bool  # If not, they are dropped, and a parameter that only this rank used has no gradient.


class MicroBatchReport(NamedTuple):
    """The results of one forward. Its numbers are tensors, until ``on_host`` replaces them."""

    rows: int
    loss: Any = None
    terms: Sequence[tuple[str, Any]] = ()  # On slices, the source and the denominator of each term of the loss.
    logs: Sequence[Log] = ()

    @property
    def counts(self) -> bool:
        return self.rows > 0 and self.loss is not None

    @property
    def weight(self) -> float:
        return self.terms[0][1]

    def scalars(self) -> list[Tensor | float | None]:
        return [self.loss, *(denominator for _, denominator in self.terms), *(log.value for log in self.logs)]

    def on_host(self, scalars: Iterator[Any], states: Iterator[Any]) -> "MicroBatchReport":
        loss = next(scalars)
        terms = [(source, float(next(scalars))) for source, _ in self.terms]
        logs = [log._replace(value=next(scalars), state=log.state and next(states)) for log in self.logs]
        return MicroBatchReport(self.rows, loss, terms, logs)


class Report:
    """Exchanges logs and flags. Subclasses add the loss, in ``_write`` and ``_read``.

    On the CPU the exchange starts at once, and runs during the backward. On a GPU the host must not wait before the
    backward is queued, so the exchange starts only when its outcome is asked for.
    """

    def __init__(self, rank: Rank, *, skips_nonfinite: bool = False, stays_local: bool = False) -> None:
        """``stays_local``: one forward has the global batch and nothing hangs on its loss, so nothing is read."""
        self.rank = rank
        self._skips_nonfinite = skips_nonfinite
        self._stays_local = stays_local
        self._micro_batches: list[MicroBatchReport] = []
        self._on_host: list[MicroBatchReport] = []
        self._receive: Callable[[], Outcome] | None = None
        self._outcome: Outcome | None = None

    @classmethod
    def known(cls, rank: Rank, outcome: Outcome) -> "Report":
        """A report whose outcome all ranks have already."""
        report = cls(rank)
        report._outcome = outcome
        return report

    def add(self, micro_batch: MicroBatchReport) -> None:
        rows, loss, terms, logs = micro_batch
        self._micro_batches.append(MicroBatchReport(rows, None if loss is None else loss.detach(), terms, logs))

    def send(self, tag: str, flags: Callable[[], StepFlags] = StepFlags) -> None:
        """Begin the exchange. ``flags`` is called at the last moment."""
        if self._stays_local:
            ((rows, loss, _, logs),) = self._micro_batches
            self._receive = lambda: Outcome(flags=flags(), logs=partial(as_logged, logs, rows), loss=loss)
            return
        scalars = [value for micro_batch in self._micro_batches for value in micro_batch.scalars()]
        states = [log.state for each in self._micro_batches for log in each.logs if log.state]
        copy = HostCopy(scalars, states)
        group = self.rank.group

        def start() -> Callable[[], Outcome]:
            if copy.event is not None:
                group.wait_for_gpu(tag, copy.event)
            numbers, states = map(iter, copy.values())
            self._on_host = [micro_batch.on_host(numbers, states) for micro_batch in self._micro_batches]
            packed = PackedSums()
            flags().write(packed)
            self._write(packed)
            receive = group.start_reduction(tag, packed)
            return lambda: self._read(receive())

        self._receive = (lambda: start()()) if group.runs_ahead or copy.event is not None else start()

    def _write(self, packed: PackedSums) -> None:
        ((rows, loss, _, logs),) = self._on_host
        pack_logs(packed, logs, rows, (self.rank.group.rank, 0), has_loss=loss is not None)

    def _read(self, packed: PackedSums) -> Outcome:
        logs = partial(reduce_logs, packed, {}, replicated=self.rank.has_global_view)
        return Outcome(flags=StepFlags.read(packed), logs=logs)

    def outcome(self) -> Outcome:
        """Wait for the exchange."""
        if self._outcome is None:
            assert self._receive is not None
            self._outcome = self._receive()
            self._receive = None  # It refers back to this report.
        return self._outcome

    @property
    def loss(self) -> Tensor | float | None:
        """The loss of the global batch, or None if it counts for nothing."""
        outcome = self.outcome()
        return None if self._skips_nonfinite and outcome.nonfinite else outcome.loss

    def correction(self) -> Correction:
        counted = self.loss is not None
        return Correction(float(counted), counted)


def exchange_logs(rank: Rank, tag: str, rows: int, logs: Sequence[Log], flags: int = 0) -> Outcome:
    """Reduce logs and share flags, where there is no loss."""
    report = Report(rank)
    report.add(MicroBatchReport(rows, logs=logs))
    report.send(tag, partial(StepFlags, flags))
    return report.outcome()
