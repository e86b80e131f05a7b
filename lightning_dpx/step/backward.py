"""The backward of one global batch, over all the micro-batches of this process."""

from collections.abc import Sequence

from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.exact.gather import backward_without_loss
from lightning_dpx.exact.step_report import StepReport
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.step.framework import BackwardRequest, Framework


class Backward:
    def __init__(
        self, parallelism: Parallelism, framework: Framework, request: BackwardRequest, *, is_whole: bool
    ) -> None:
        self._parallelism = parallelism
        self._framework = framework
        self._request = request
        self._is_whole = is_whole
        self._has_begun = False
        self._first_report: StepReport | None = None

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if self._request.zero_grad is not None:
            self._request.zero_grad()
        correction = None if self._first_report is None else self._first_report.correction
        self._parallelism.gradients.begin(correction, sync=self._request.sync)

    def of_micro_batch(self, rank: Rank, report: StepReport, loss: Tensor | None, *, is_last: bool, sent: bool) -> None:
        """``sent``: the report is on its way, so that gradients can be corrected and leave during this backward."""
        request = self._request
        if not request.wanted:
            return
        is_first_rank = rank is self._parallelism.ranks[0]
        if is_first_rank:
            self._first_report = report
            self._begin()

        scale = report.scale_of_last(is_last=is_last)
        coupled = rank.forward.coupled
        if coupled and not scale and (loss is None or not loss.isfinite().all()):
            loss = backward_without_loss(rank, loss)
            scale = 1.0
        if loss is None:
            return
        if request.accumulation != 1:
            loss = loss / request.accumulation
        loss = self._framework.prepare_loss(loss, with_hooks=is_first_rank)

        # A loss without a graph comes from a slice on which no parameter was used.
        if not (scale or coupled) or not (loss.requires_grad or self._is_whole):
            return
        if is_first_rank and sent and not request.expects_out_of_memory:
            self._parallelism.gradients.expect_last_backward()
        self._framework.backward(loss if scale == 1 else loss * scale, rank.module, request)

    def finish(self, reports: Sequence[StepReport]) -> None:
        """Complete the gradients. There is a report for each rank of this process."""
        if self._request.expects_out_of_memory:
            self._parallelism.group.barrier("the end of a backward")
        if self._request.wanted:
            self._begin()
            self._parallelism.gradients.finish([report.correction() for report in reports])
