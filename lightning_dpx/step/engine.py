"""Run a step on this process's ranks, and agree on its outcome in one exchange."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dpx.comm.rank import Forward
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.seeding import derive_seed, seed_all
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.base import Pass, Step, StepCall, StepContext
from lightning_dpx.step.framework import BackwardRequest
from lightning_dpx.step.losses import NonFiniteLosses
from lightning_dpx.sync.logs import Reduced
from lightning_dpx.sync.module_state import BufferSnapshot
from lightning_dpx.sync.report import SIGNALS, Report, StepFlags


class StepResult(NamedTuple):
    """What Lightning's loop needs to know of a step, beside its output."""

    loss: Tensor | float | None  # Of the global batch. None if it had no backward, or counts for nothing.
    signals: int  # That any rank has raised.


class StepEngine:
    """Takes any kind of step through its five parts."""

    def __init__(self, context: StepContext, take_logs: Callable[[list[Reduced]], object] = len) -> None:
        """``take_logs`` gets each step's reduced logs, while its gradients are still on their way."""
        self._parallelism = parallelism = context.parallelism
        self._framework = context.framework
        self._take_logs = take_logs
        self.nonfinite = NonFiniteLosses(parallelism.options, speaks=parallelism.group.rank == 0)

    def run(self, step: Step, args: tuple[object, ...], request: BackwardRequest | None = None) -> StepResult:
        """Call the user's step. Without a request it has no backward, or runs its own through ``manual_backward``."""
        parallelism = self._parallelism
        backward = None if request is None else Backward(parallelism, self._framework, request)
        call = StepCall(args, backward)
        skips_nonfinite = step.batch.hook == "training_step" and parallelism.options.on_nonfinite == "skip"
        buffers = BufferSnapshot(parallelism.module) if skips_nonfinite else None

        is_done = False
        while not is_done:
            step.prepare(call)
            # Threads share the default dtype, so it stays set until the last has finished.
            with self._framework.default_dtype() if len(parallelism.ranks) > 1 else nullcontext():
                passes = parallelism.run(partial(self._run_rank, step))
            outcome = passes[0].report.outcome()
            if outcome.flags.checksum == -1:
                raise different_batches_error(self._framework.step)
            if backward is not None:
                backward.wait_for_all_ranks()
            is_done = step.close(passes, outcome.flags)

        # Draws between steps, in hooks or in the optimizer, must be the same on all ranks.
        seed_all(derive_seed(step.batch.seed, "after"), parallelism.home.device)
        self._take_logs(outcome.logs())
        reports = [each.report for each in passes]
        loss = None if backward is None else self._finish(backward, reports)
        if buffers is not None and any(each.outcome().nonfinite for each in (*call.manual_reports, *reports)):
            buffers.restore()
        return StepResult(loss, outcome.flags.raised & SIGNALS)

    def _run_rank(self, step: Step, index: int) -> Pass:
        rank = self._parallelism.ranks[index]
        backward = step.call.backward
        try:
            # Autograd's own thread for a GPU would not know its rank, and replicas on one card would queue for it.
            with torch.autograd.set_multithreading_enabled(False):
                forward = step.forward(rank)
                step.report(forward)
                if backward is not None and backward.request.wanted:
                    step.backward(forward, backward)
        finally:
            rank.forward = Forward(rank.forward.rows)
        forward.loss = None  # It would keep the graph alive.
        forward.report.outcome()
        return forward

    def manual_backward(self, step: Step | None, loss: Tensor, request: BackwardRequest) -> Tensor | float | None:
        """Run a backward from within the step. Returns the global batch's loss, or None if it counts for nothing."""
        if step is None or not self._parallelism.home.forward.in_step:
            raise ConfigurationError("manual_backward is weighted by the step's slice, so call it in training_step.")
        backward = Backward(self._parallelism, self._framework, request)
        forward = step.manual_pass(loss)
        forward.report.send(f"manual_backward{self._parallelism.describe_model()}", lambda: StepFlags(backward.flags))
        step.backward(forward, backward)
        forward.report.outcome()
        step.call.manual_reports.append(forward.report)
        backward.wait_for_all_ranks()
        return self._finish(backward, [forward.report])

    def _finish(self, backward: Backward, reports: list[Report]) -> Tensor | float | None:
        backward.finish(reports)
        self.nonfinite.check(reports[0].outcome(), self._framework.step, self._framework.epoch)
        return reports[0].loss


def different_batches_error(step: int) -> ConfigurationError:
    """The error for ranks whose loaders disagree."""
    return ConfigurationError(
        f"The ranks drew different global batches at step {step}, so their slices do not fit together. If the sampler "
        "or stream shards by rank, say so with Trainer(use_distributed_sampler=False). If it shuffles with an unseeded "
        "generator of its own, seed that, keep it as an attribute of the sampler, or draw from the global ones, which "
        "the strategy seeds."
    )
