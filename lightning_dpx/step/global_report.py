"""The report of a step under the global view, where every rank has the loss and the logs of the global batch."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_dpx.comm.packed_sums import PackedSums
from lightning_dpx.comm.rank import Rank
from lightning_dpx.errors import NeedsSlicesError, ViewError
from lightning_dpx.sync.logs import LogKey, Reduced
from lightning_dpx.sync.report import Correction, MicroBatchReport, Outcome, Report
from lightning_dpx.view.agreement import ROUNDING
from lightning_dpx.view.pending import Pending, Sums

_MOST_SENT_ALONG = 256  # Numbers of pending sums. Every later frame is as long.


class GlobalReport(Report):
    """Checks that all ranks have one loss, and on the CPU carries the step's pending sums along.

    A value that waits for those sums is reported as its placeholder. Placeholders differ between ranks wherever the
    values would, so the losses can be compared in the same exchange.
    """

    def __init__(self, rank: Rank, sums: Sums, **settings: bool) -> None:
        super().__init__(rank, **settings)
        self._sums = sums
        self._terms: list[float] = []  # Of the pending sums that are sent along.
        self._waiting: MicroBatchReport | None = None  # As it was added, with its pending values.

    @override
    def add(self, micro_batch: MicroBatchReport) -> None:
        if self._stays_local:
            super().add(micro_batch)
            return
        if self._sums.are_on_host and not self.rank.group.runs_ahead:
            self._terms = self._sums.numbers()
        if not 0 < len(self._terms) <= _MOST_SENT_ALONG:
            self._terms = []
            self._sums.resolve()
        self._waiting = micro_batch
        logs = [log._replace(value=_as_far_as_known(log.value)) for log in micro_batch.logs]
        super().add(MicroBatchReport(micro_batch.rows, _as_far_as_known(micro_batch.loss), logs=logs))

    @override
    def _write(self, packed: PackedSums) -> None:
        super()._write(packed)
        packed.add(("pending sums", len(self._terms)), self._terms)
        if (loss := self._on_host[0].loss) is not None:
            packed.add("global loss", maxima=(-math.inf, -math.inf) if math.isnan(loss) else (loss, -loss))

    @override
    def _read(self, packed: PackedSums) -> Outcome:
        outcome = super()._read(packed)
        sums = packed.entries["pending sums", len(self._terms)]
        if not self.rank.group.broken:
            self._require_one_step(packed, sums.count)
        assert self._waiting is not None
        _, loss, _, logs = self._waiting
        self._waiting = None
        waited = [_waits(log.value) for log in logs]
        loss_waited = _waits(loss)
        if self._terms:
            self._sums.finish(sums.sums)
        if any(waited):
            own = [(log.key, log.value.known() if has_waited else None) for log, has_waited in zip(logs, waited)]
            outcome.logs = partial(_with_values, outcome.logs, own)
        number = float(loss.known().detach().sum()) if loss_waited else self._on_host[0].loss
        outcome.loss = number
        outcome.nonfinite = number is not None and not math.isfinite(number)
        return outcome

    def _require_one_step(self, packed: PackedSums, ranks_with_these_sums: int) -> None:
        ranks = self.rank.group.size
        if ranks_with_these_sums != ranks:
            raise ViewError("The ranks take different sums over the batch, as code does that has kept its rank.")
        if (losses := packed.entries.get("global loss")) is None:
            return
        highest, lowest = losses.maxima[0], -losses.maxima[1]
        rounding = ROUNDING.get(self.rank.device.type, 0)
        differ = highest > lowest and not math.isclose(highest, lowest, rel_tol=rounding, abs_tol=rounding**2)
        if differ or losses.count != ranks:
            raise NeedsSlicesError(
                "the ranks' losses differ, as in a step that is written for ranks",
                "Keep the rank and the world size out of the loss, also where they were read before the step.",
            )

    def early_correction(self) -> Correction:
        """The correction for gradients that leave during the backward, for which a GPU's host does not wait."""
        loss = self._micro_batches[0].loss
        if self._outcome is not None or loss is None:
            return self.correction()
        if not self._skips_nonfinite:
            return Correction(1.0, True)
        counted = loss.isfinite().all()
        return Correction(counted.double(), counted)


def _waits(value: object) -> bool:
    return type(value) is Pending and value.value is None


def _as_far_as_known(value: Any) -> Any:
    if type(value) is not Pending:
        return value
    return value.local if value.value is None else value.known()


def _with_values(reduced: Callable[[], list[Reduced]], logs: Sequence[tuple[LogKey, object]]) -> list[Reduced]:
    """``logs`` has the value of each call that was reported as a placeholder, and None for the others."""
    own: defaultdict[LogKey, deque[object]] = defaultdict(deque)
    for key, known in logs:
        own[key].append(known)
    values = []
    for each in reduced():
        value: Any = own[each.key].popleft() if own[each.key] else None
        values.append(each if value is None else each._replace(value=value))
    return values
