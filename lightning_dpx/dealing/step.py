"""The step of a batch that some device has run ahead, and that the loop has now come to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.sliced_loader import GlobalBatch, UserBatch
from lightning_dpx.dealing.alone import Host, Record
from lightning_dpx.dealing.dealer import Dealer
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.base import Batch, Pass, Step, StepCall, StepContext
from lightning_dpx.step.global_step import GlobalCache, GlobalStep
from lightning_dpx.step.selector import Selector
from lightning_dpx.sync.report import Outcome, Report, StepFlags


class DealtStep(Step[Report]):
    """Plays a batch's record back, on all ranks and without an exchange. Hooks run around it as ever."""

    sees_all_rows = True

    def __init__(self, context: StepContext, batch: Batch, dealer: Dealer, record: Record) -> None:
        assert isinstance(batch.fetched, GlobalBatch)
        super().__init__(context, batch, batch.fetched, [batch.fetched])
        self.dealer = dealer
        self.for_hooks = record.batch
        self._record = record
        self._gradients: dict[Tensor, Tensor] | None = None

    @override
    def transfer(self, hook: Callable[[UserBatch], UserBatch], batch: UserBatch) -> UserBatch:
        return batch

    @override
    def forward(self, rank: Rank) -> Pass[Report]:
        loss, logs, _, self.output, _ = self._record
        self._gradients, signals = self.dealer.play()
        is_nonfinite = loss is not None and not math.isfinite(loss)
        outcome = Outcome(flags=StepFlags(signals), logs=lambda: logs, loss=loss, nonfinite=is_nonfinite)
        return Pass(Report.known(rank, outcome), None, [])

    @override
    def report(self, forward: Pass[Report]) -> None:
        """All ranks have it already."""

    @override
    def _flags(self, forward: Pass[Report], raised: int) -> StepFlags:
        return forward.report.outcome().flags

    @override
    def backward(self, forward: Pass[Report], backward: Backward) -> None:
        backward.replace_with(self._gradients)
        self._gradients = None

    @override
    def close(self, passes: Sequence[Pass[Report]], flags: StepFlags) -> bool:
        return True

    @override
    def manual_pass(self, loss: Tensor) -> Pass[Report]:
        raise AssertionError("The user's step does not run in here.")


class LateStep(GlobalStep):
    """Takes a dealt step's place when its record no longer holds. The loop has passed the batch's transfer by then."""

    def __init__(self, context: StepContext, batch: Batch, selector: Selector, cache: GlobalCache, host: Host) -> None:
        super().__init__(context, batch._replace(hooks=batch.hooks._replace(use_batch=False)), selector, cache)
        with host.as_current(self):
            self._on_device = host.bring(self.for_hooks, context.parallelism.device, batch.dataloader_idx)

    @override
    def prepare(self, call: StepCall) -> None:
        super().prepare(replace(call, args=(self._on_device, *call.args[1:])))
