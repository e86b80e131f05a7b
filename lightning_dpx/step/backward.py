"""The backward of one global batch, over all the micro-batches of this process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.denominator import is_plain_cross_entropy
from lightning_dpx.exact.gather import backward_without_loss
from lightning_dpx.exact.reports import LATE_GRADIENTS
from lightning_dpx.exact.step_report import StepReport
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.step.framework import BackwardRequest, Framework


class Backward:
    def __init__(
        self, parallelism: Parallelism, framework: Framework, request: BackwardRequest, *, is_whole: bool
    ) -> None:
        self._parallelism = parallelism
        self._gradients = parallelism.gradients
        self._framework = framework
        self._request = request
        self._is_whole = is_whole
        self._has_begun = False

    @property
    def flags(self) -> int:
        """For the step's report."""
        return LATE_GRADIENTS if self._gradients.are_late else 0

    def take_back(self) -> None:
        """Drop the fresh gradients. Until it has begun, ``.grad`` holds only earlier ones."""
        if self._has_begun:
            self._gradients.discard()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if self._request.zero_grad is not None:
            self._request.zero_grad()
        self._gradients.begin(sync=self._request.sync)

    def of_micro_batch(
        self,
        rank: Rank,
        report: StepReport,
        loss: Tensor | None,
        *,
        is_last: bool,
        sent: bool,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """``sent``: the report is on its way, so that gradients can be corrected and leave during this backward."""
        if not self._request.wanted:
            return
        is_first_rank = rank is self._parallelism.ranks[0]
        if is_first_rank:
            self._begin()
        overlaps = sent and self._gradients.can_overlap and not self._request.may_fail
        if rank.group.runs_ahead and (overlaps or (sent and rank.forward.coupled)):
            report.weigh_on_gpu()
        scale = report.scale_of_last(is_last=is_last)
        # A loss of 0 / 0 would send NaN to other ranks or micro-batches, so a GPU is asked whether this is one.
        may_be_nan = isinstance(scale, Tensor) and report.last_may_lack_weight
        if may_be_nan and loss is not None and not is_plain_cross_entropy(loss) and not scale:
            loss, scale = (backward_without_loss(rank, loss), 1.0) if rank.forward.coupled else (loss, 0.0)
        scaled = self._scaled(rank, loss, scale, with_hooks=is_first_rank)
        with self._gradients.overlapping(report.early_correction) if overlaps else nullcontext():
            if scaled is not None:
                with around():
                    self._framework.backward(scaled, rank.module, self._request)

    def _scaled(self, rank: Rank, loss: Tensor | None, scale: Tensor | float, *, with_hooks: bool) -> Tensor | None:
        """What to run the backward on, if anything."""
        coupled = rank.forward.coupled
        is_zero = not isinstance(scale, Tensor) and not scale
        # A GPU's loss is not read. There a stand-in's NaN is stopped where it would leave the rank.
        if coupled and is_zero and (loss is None or not (rank.group.runs_ahead or loss.isfinite().all())):
            loss = backward_without_loss(rank, loss)
            scale = 1.0
        if loss is None:
            return None
        if self._request.accumulation != 1:
            loss = loss / self._request.accumulation
        loss = self._framework.prepare_loss(loss, with_hooks=with_hooks)

        # A loss without a graph comes from a slice on which no parameter was used.
        if (is_zero and not coupled) or not (loss.requires_grad or self._is_whole):
            return None
        if isinstance(scale, Tensor):
            return loss * scale.to(loss.dtype)
        return loss if scale == 1 else loss * scale

    def finish(self, reports: Sequence[StepReport]) -> None:
        """Complete the gradients. There is a report for each rank of this process."""
        if self._request.may_fail:
            self._parallelism.group.barrier("the end of a backward")
        if self._request.wanted:
            self._begin()
            some_are_late = bool(reports[0].outcome().flags & LATE_GRADIENTS)
            self._gradients.finish([report.correction() for report in reports], some_are_late=some_are_late)
