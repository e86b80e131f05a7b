"""The report of a step on slices, from which each rank learns its share in the loss of the global batch."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import override

from lightning_dpx.comm.packed_sums import PackedSums
from lightning_dpx.comm.rank import Rank
from lightning_dpx.slices.gpu_shares import GPUShare, Number, as_number, is_on_gpu, ratio, start_share, unless_zero
from lightning_dpx.slices.shares import Shares, pack_losses
from lightning_dpx.sync.logs import LogCall, common_value, pack_logs, reduce_logs
from lightning_dpx.sync.report import Correction, MicroBatchReport, Outcome, Report, StepFlags


class _Guess:
    """Scales for a rank's micro-batches: rows / global batch for the first, and in proportion for the others."""

    def __init__(self, size: int) -> None:
        self.total: Number = 0.0
        self._size = size
        self._per_weight: Number = 0.0

    def scale(self, micro_batch: MicroBatchReport, *, is_only: bool) -> Number:
        source, denominator = micro_batch.terms[0]
        scale: Number
        if source == "sum":
            scale = 1.0
        elif is_only:  # Nothing to stay in proportion with, so the weight need not be read.
            scale = micro_batch.rows / self._size
        else:
            weight = as_number(denominator)
            self._per_weight = unless_zero(self._per_weight, ratio(micro_batch.rows / self._size, weight))
            scale = weight * self._per_weight
        self.total = self.total + scale
        return scale


class SliceReport(Report):
    """Reports each micro-batch's loss with its denominator.

    The backward need not wait for the exchange: it runs on a guess of a micro-batch's share. Gradients are linear in
    the loss, so a factor corrects the guess afterwards. Only when the forward has mixed the slices must the true share
    come first. On a GPU, what the backward needs to know is worked out on the device.
    """

    def __init__(
        self, rank: Rank, size: int, weigh: Callable[[PackedSums], Shares], manual: Sequence[Any] = (), **settings: bool
    ) -> None:
        """``manual`` are the reports of the step's own backwards, whose losses it may have logged."""
        super().__init__(rank, **settings)
        self._size = size
        self._weigh = weigh
        self._manual = manual
        self._shares = Shares()
        self._guess = _Guess(size)
        self.rows_out_of_memory = 0  # Of the largest micro-batch, if one did not fit.
        self._is_exact = False  # The backward has run on the true share.
        self._gpu_share: Callable[[], GPUShare] | None = None

    @override
    def add(self, micro_batch: MicroBatchReport) -> None:
        super().add(micro_batch)
        self._stays_local &= all(source != "given" for source, _ in micro_batch.terms)  # It may be 0, or not valid.

    # The exchange

    def _losses(self) -> list["SliceReport"]:
        return [report for report in (*self._manual, self) if not report._stays_local]

    @override
    def _write(self, packed: PackedSums) -> None:
        rank = self.rank.group.rank
        pack_losses(packed, self._on_host, rank)
        earlier = 0
        for place, (rows, loss, _, logs) in enumerate(self._on_host):
            calls = pack_logs(packed, logs, rows, (rank, earlier), has_loss=loss is not None)
            earlier += len(logs)
            for number, report in enumerate(self._losses()):
                _pack_logged_loss(packed, number, report._on_host[place], zip(calls, (log.value for log in logs)))

    @override
    def _read(self, packed: PackedSums) -> Outcome:
        shares = self._shares = self._weigh(packed)
        losses = [report._shares for report in self._losses()]
        return Outcome(
            flags=StepFlags.read(packed),
            logs=lambda: reduce_logs(packed, _logged_losses(packed, losses), replicated=False),
            loss=shares.loss,
            nonfinite=shares.nonfinite,
            first_nonfinite_rank=shares.first_nonfinite_rank,
        )

    # The backward

    def weigh_on_gpu(self) -> None:
        """Start to work out the true share on the device. All ranks call this after their last forward, or none."""
        counted = [each for each in self._micro_batches if each.terms and each.loss is not None]
        self._gpu_share = start_share(self.rank, counted, skips_nonfinite=self._skips_nonfinite)

    def scale_of_latest(self, *, is_last: bool) -> Number:
        """The factor for the latest micro-batch's loss. Unless ranks are coupled, 0 means that it needs no backward."""
        latest = self._micro_batches[-1]
        if self.rank.forward.coupled and not self.rank.micro_batched:
            self._is_exact = True
            return self._share() if self._gpu_share is None else self._gpu_share().share
        if not latest.counts:
            return 0.0
        return self._guess.scale(latest, is_only=is_last and len(self._micro_batches) == 1)

    @property
    def latest_may_lack_weight(self) -> bool:
        """Whether the latest micro-batch's denominator is 0, or has not been read."""
        return any(is_on_gpu(weight) or not weight for _, weight in self._micro_batches[-1].terms[:1])

    def _share(self) -> float:
        self.outcome()
        return sum(map(self._shares.of, self._on_host))

    def early_correction(self) -> Correction:
        """The correction for gradients that leave during the backward, for which a GPU's host does not wait."""
        if self._gpu_share is None:
            return self.correction()
        share, counted = self._gpu_share()
        factor = self._factor(share, self._guess.total)
        return Correction(factor * counted.double() if self._skips_nonfinite else factor, counted)

    @override
    def correction(self) -> Correction:
        if self._stays_local:
            return super().correction()
        share = self._share()
        guess = self._guess
        if is_on_gpu(guess.total):  # The same again, from the numbers that are on the host by now.
            guess = _Guess(self._size)
            for micro_batch in self._on_host:
                if micro_batch.counts:
                    guess.scale(micro_batch, is_only=False)
        return Correction(self._factor(share, guess.total), self.loss is not None)

    def _factor(self, share: Number, guessed: Number) -> Number:
        if self._is_exact:  # A stand-in has no part in the others' losses either.
            return float(self._micro_batches[0].rows > 0)
        return ratio(share, guessed)


def _pack_logged_loss(packed: PackedSums, number: int, micro_batch: MicroBatchReport, logged: Any) -> None:
    """Note which logs are the loss. It is known by its value, so that ``loss.detach()`` and ``loss.item()`` count."""
    if not micro_batch.counts:
        return
    loss, weight = micro_batch.loss, micro_batch.weight
    as_float32 = struct.unpack("f", struct.pack("f", loss))[0] if abs(loss) < 3e38 else loss
    for call, value in logged:
        if value in (loss, as_float32) or (value != value and math.isnan(loss)):
            packed.add(("as loss", call, number), sums=(weight, weight * value if weight else 0))


def _logged_losses(packed: PackedSums, losses: Sequence[Shares]) -> dict[LogCall, float]:
    """The values of the logs that were a loss on every slice. Their mean goes by that loss's weights."""
    values = {}
    for key, as_loss in packed.entries.items():
        if type(key) is not tuple or key[0] != "as loss":
            continue
        _, call, number = key
        entry = packed.entries[call]
        loss = losses[number]
        weight, by_weight = as_loss.sums
        if call.key.reduction == "mean" and as_loss.count == entry.count and loss.unit is not None and weight:
            common = common_value(entry)
            mean = by_weight / weight if common is None else common
            values[call] = mean * loss.micro_batches if loss.unit == "sum" else mean
    return values
