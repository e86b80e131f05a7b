"""The backward of one global batch, over all the micro-batches of this process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from torch import Tensor

from lightning_dpx.comm.rank import Rank
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.step.framework import BackwardRequest, Framework
from lightning_dpx.sync.report import LATE_GRADIENTS, Correction, Report


class Backward:
    """Runs the backwards that a request asks for, and leaves the global batch's gradients in ``.grad``."""

    def __init__(self, parallelism: Parallelism, framework: Framework, request: BackwardRequest) -> None:
        self.request = request
        self._parallelism = parallelism
        self._gradients = parallelism.gradients
        self._framework = framework
        self._has_begun = False
        self._is_replaced = False

    @property
    def flags(self) -> int:
        """The flags for the step's report."""
        return LATE_GRADIENTS if self._gradients.are_late else 0

    @property
    def can_overlap(self) -> bool:
        """Whether gradients may leave while the last backward is still running."""
        return self._gradients.can_overlap and not self.request.may_fail

    def begin(self, rank: Rank, *, is_corrected: bool = True) -> None:
        """Call before each backward. The first one of the process's first rank calls ``zero_grad``."""
        if self._has_begun or rank is not self._parallelism.ranks[0]:
            return
        self._has_begun = True
        if self.request.zero_grad is not None:
            self.request.zero_grad()
        if is_corrected or self.request.may_fail:
            self._gradients.begin(sync=self.request.sync)
        else:
            self._gradients.begin_uncorrected(sync=self.request.sync)

    def scaled(self, rank: Rank, loss: Tensor) -> Tensor:
        """The loss as Lightning would scale it, for accumulation and for mixed precision."""
        if self.request.accumulation != 1:
            loss = loss / self.request.accumulation
        return self._framework.prepare_loss(loss, with_hooks=rank is self._parallelism.ranks[0])

    def run(self, rank: Rank, loss: Tensor | None, correction: Callable[[], Correction] | None) -> None:
        """Run one backward. With a ``correction``, it is the last, and its gradients leave as they arrive."""
        with self._gradients.overlapping(correction) if correction and self.can_overlap else nullcontext():
            if loss is not None:
                with self._parallelism.host_watch.around(rank.device, is_first=rank is self._parallelism.ranks[0]):
                    self._framework.backward(loss, rank.module, self.request)

    def replace_with(self, gradients: Mapping[Tensor, Tensor] | None) -> None:
        """Take in gradients that were computed earlier, in the place of all that is asked for but ``zero_grad``."""
        self._is_replaced = True
        if self.request.zero_grad is not None:
            self.request.zero_grad()
        if gradients is not None:
            self._gradients.add(gradients, sync=self.request.sync)

    def wait_for_all_ranks(self) -> None:
        """Learn of a rank whose backward has failed, where that is expected."""
        if self.request.may_fail:
            self._parallelism.group.barrier("the end of a backward")

    def discard(self) -> None:
        """Drop the fresh gradients. Until the backward has begun, ``.grad`` holds only earlier ones."""
        if self._has_begun:
            self._gradients.discard()

    def finish(self, reports: Sequence[Report]) -> None:
        """Complete the gradients. There is a report for each rank of this process."""
        if self.request.wanted and not self._is_replaced:
            self.begin(self._parallelism.ranks[0])
            some_are_late = bool(reports[0].outcome().flags.raised & LATE_GRADIENTS)
            self._gradients.finish([report.correction() for report in reports], some_are_late=some_are_late)
