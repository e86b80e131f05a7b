"""Run the user's step over the micro-batches of a global batch, and agree on the outcome in one exchange."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_dpx.comm.busy import among_the_busy, wait_for_the_busy
from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.data.sliced_loader import MicroBatch
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.exact import lazy_layers
from lightning_dpx.exact.denominator import Term
from lightning_dpx.exact.logs import Reduced
from lightning_dpx.exact.metrics import Metrics
from lightning_dpx.exact.module_state import BufferSnapshot
from lightning_dpx.exact.reports import KEEPS_ROWS, LATE_GRADIENTS, NEEDS_SLICES, OUT_OF_MEMORY, Log
from lightning_dpx.exact.shares import Weigher
from lightning_dpx.exact.step_report import News, StepReport
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.seeding import derive_seed, seed_all, seed_device, seed_host
from lightning_dpx.step import viewed
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.batch import StepBatch
from lightning_dpx.step.draws import warning_of_draws
from lightning_dpx.step.framework import BackwardRequest, Framework
from lightning_dpx.step.losses import NonFiniteLosses, loss_of, terms_of
from lightning_dpx.step.retry import Undo, halve_micro_batches, is_out_of_memory
from lightning_dpx.step.views import Views
from lightning_dpx.step.whole_report import WholeReport


@dataclass(frozen=True, kw_only=True)
class StepResult:
    output: object  # The micro-batches' outputs as one, for the batch-end hooks.
    outputs: list[object]  # Of each real micro-batch of this process.
    loss: Tensor | float | None  # Of the global batch. None if it had no backward, or counts for nothing.
    flags: int  # That any rank has raised.


@dataclass
class _Step:
    """The step under way."""

    hook: str
    batch: StepBatch
    args: tuple[object, ...]  # The first is the batch that the hooks have seen.
    backward: Backward | None
    watches_draws: bool
    micro_batch: MicroBatch | None = None  # The latest to start.
    manual_losses: list[StepReport] = field(default_factory=list)


class StepEngine:
    def __init__(
        self,
        parallelism: Parallelism,
        framework: Framework,
        metrics: Metrics,
        views: Views,
        flags: Callable[[], int] = int,
        take_logs: Callable[[list[Reduced]], object] = len,
    ) -> None:
        """``flags`` gives those that this process wants the others to know of, such as a request to stop.

        ``take_logs`` gets each step's reduced logs, while its gradients are still on their way.
        """
        self._take_logs = take_logs
        self._parallelism = parallelism
        self._framework = framework
        self._metrics = metrics
        self._views = views
        self._flags = flags
        self._options = parallelism.options
        self._weigher = Weigher(parallelism.notes)
        self._nonfinite = NonFiniteLosses(self._options, speaks=parallelism.group.rank == 0)
        self._halves = self._options.micro_batch_size == "auto"
        self._hooks_seen: set[str] = set()  # On slices.
        self._step: _Step | None = None

    def train(self, batch: StepBatch, args: tuple[object, ...], request: BackwardRequest | None) -> StepResult:
        """Without a request, the step runs its own backwards through ``manual_backward``."""
        self._parallelism.check_training()
        backward = None
        if request is not None:
            backward = Backward(self._parallelism, self._framework, request, is_whole=batch.is_whole)
        return self._run("training_step", batch, args, backward)

    def evaluate(self, hook: str, batch: StepBatch, args: tuple[object, ...]) -> StepResult:
        return self._run(hook, batch, args, None)

    def manual_backward(self, loss: Tensor, request: BackwardRequest) -> Tensor | float | None:
        """Returns the loss of the global batch, or None if it counts for nothing."""
        step = self._step
        if step is None or step.micro_batch is None:
            raise ConfigurationError("manual_backward is weighted by the step's slice, so call it in training_step.")
        rank = self._parallelism.ranks[0]
        is_whole = step.batch.is_whole
        report = self._new_report(rank, step.batch)
        terms = self._terms(loss, None, step.micro_batch, step.batch)
        report.add(step.micro_batch.rows, loss.sum(), terms)
        backward = Backward(self._parallelism, self._framework, request, is_whole=is_whole)
        report.send(f"manual_backward{self._parallelism.describe_model()}", lambda: News(flags=backward.flags))
        self._run_backward(backward, rank, report, loss, is_last=True, sent=True)
        step.manual_losses.append(report)
        return self._finish_backward(backward, [report])

    def check_losses(self) -> None:
        """Wait for those that are still on their way from the GPU."""
        self._nonfinite.catch_up(waits=True)

    def _terms(self, loss: Tensor | None, output: object, micro_batch: MicroBatch, batch: StepBatch) -> list[Term]:
        if self._views.view is not None:  # The loss is the global batch's, and has nothing to be weighed against.
            return [] if loss is None else [Term("rows", micro_batch.rows)]
        return terms_of(loss, output, micro_batch, self._options, is_whole=batch.is_whole)

    def _new_report(self, rank: Rank, batch: StepBatch) -> StepReport:
        weigh = partial(self._weigher, step=self._framework.step)
        policy = self._options.on_nonfinite
        if self._views.view is not None and not batch.is_whole:
            return WholeReport(rank, batch.loaded.size, weigh, self._views.view.sums, skips_nonfinite=policy == "skip")
        return StepReport(
            rank,
            batch.loaded.size,
            weigh,
            skips_nonfinite=policy == "skip",
            may_stay_unread=batch.is_whole and policy == "warn" and not self._halves,
        )

    def _run(self, hook: str, batch: StepBatch, args: tuple[object, ...], backward: Backward | None) -> StepResult:
        watches_draws = self._views.view is None and hook not in self._hooks_seen
        step = self._step = _Step(hook, batch, args, backward, watches_draws)
        if watches_draws:
            self._hooks_seen.add(hook)
        self._views.begin_step()
        skips_nonfinite = hook == "training_step" and self._options.on_nonfinite == "skip"
        buffers = BufferSnapshot(self._parallelism.module) if skips_nonfinite else None
        try:
            own_reports, outputs = self._attempt_until_it_fits(step)
        finally:
            self._step = None

        outcome = own_reports[0].outcome()
        if not outcome.has_one_batch:
            raise different_batches_error(self._framework.step)
        self._views.end_step(outcome.flags)
        self._parallelism.after_step(outcome.changed_buffers)
        # Draws between steps, in hooks or in the optimizer, must be the same on all ranks.
        seed_all(derive_seed(batch.seed, "after"), self._parallelism.home.device)
        self._take_logs(outcome.logs())
        loss = None if backward is None else self._finish_backward(backward, own_reports)
        if buffers is not None and any(each.outcome().shares.nonfinite for each in (*step.manual_losses, *own_reports)):
            buffers.restore()
        return StepResult(
            output=_as_one(batch, outputs) if backward is None else _beside_the_loss(batch, outputs, loss),
            outputs=outputs,
            loss=loss,
            flags=outcome.flags & ~(LATE_GRADIENTS | KEEPS_ROWS | NEEDS_SLICES),
        )

    def _finish_backward(self, backward: Backward, reports: Sequence[StepReport]) -> Tensor | float | None:
        viewed.require_one_loss(self._views, reports[0])
        backward.finish(reports)
        self._nonfinite.check(reports[0].outcome(), self._framework.step, self._framework.epoch)
        return reports[0].loss

    def _attempt_until_it_fits(self, step: _Step) -> tuple[list[StepReport], list[object]]:
        undo = Undo(self._parallelism, self._metrics) if self._halves else None
        while True:
            own_reports, outputs = self._attempt(step)
            outcome = own_reports[0].outcome()
            if undo is None or not outcome.flags & OUT_OF_MEMORY:
                return own_reports, outputs
            undo()
            if step.backward is not None:
                step.backward.take_back()
            halve_micro_batches(self._parallelism, outcome.rows_out_of_memory, self._framework.step)
            step.batch.recut()

    def _attempt(self, step: _Step) -> tuple[list[StepReport], list[object]]:
        """Each rank's report, and the outputs of the real micro-batches."""
        parallelism = self._parallelism
        parallelism.before_step()
        by_rank = step.batch.on_device(step.args[0])

        def work(index: int) -> tuple[StepReport, list[object]]:
            # Autograd's own thread for a GPU would not know its rank, and replicas on one card would queue for it.
            with torch.autograd.set_multithreading_enabled(False):
                return self._work(step, parallelism.ranks[index], by_rank[index])

        has_threads = len(by_rank) > 1
        if has_threads:  # They share the host's generators, so these get one seed for the whole batch.
            seed_host(derive_seed(step.batch.seed, 0))
        if parallelism.share_a_generator:
            for index, rank in enumerate(parallelism.ranks):
                seed_device(derive_seed(step.batch.seed, "shared", index), rank.device)
        # They share the default dtype too, so it stays set until the last has finished.
        with self._framework.default_dtype() if has_threads else nullcontext():
            results = parallelism.run(work)
        reports, outputs = zip(*results)
        real = [own for own, rank in zip(outputs, parallelism.ranks) if not rank.forward.standing_in]
        return list(reports), [output for own in real or outputs[:1] for output in own]

    def _work(self, step: _Step, rank: Rank, micro_batches: list[MicroBatch]) -> tuple[StepReport, list[object]]:
        """One rank's part of an attempt."""
        report = self._new_report(rank, step.batch)
        outputs = []
        try:
            for micro_batch in micro_batches:
                is_last = micro_batch is micro_batches[-1]
                output = self._run_micro_batch(step, rank, micro_batch, report, is_last=is_last)
                if len(micro_batches) > 1:
                    output = apply_to_collection(output, Tensor, Tensor.detach)
                outputs.append(output)
            if self._halves:
                self._send(step, rank, report)
        except (RuntimeError, MemoryError) as error:
            if not (self._halves and is_out_of_memory(error)):
                raise
            report = self._new_report(rank, step.batch)
            report.add(max(micro_batch.rows for micro_batch in micro_batches))
            self._send(step, rank, report, OUT_OF_MEMORY)
        finally:
            rank.forward = Forward(rank.forward.rows)
        report.outcome()
        return report, outputs

    def _run_micro_batch(
        self, step: _Step, rank: Rank, micro_batch: MicroBatch, report: StepReport, *, is_last: bool
    ) -> object:
        logs: list[Log] = []
        rows = range(micro_batch.start, micro_batch.start + micro_batch.rows)
        rank.forward = Forward(rows, step.batch.loaded.size, in_step=True, logs=logs)
        step.micro_batch = micro_batch
        forward = partial(self._forward, step, rank)
        if self._views.view is None:
            output = forward(micro_batch)
        else:
            output = viewed.forward(self._views, forward, micro_batch, has_loss=step.backward is not None)
        rank.forward.logs = None  # What the backward's hooks log is not this micro-batch's.

        loss = None if step.backward is None else loss_of(output)
        terms = self._terms(loss, output, micro_batch, step.batch)
        report.add(micro_batch.rows, loss, terms, logs if micro_batch.rows else ())
        sent = is_last and not self._halves  # A rank that may yet run out of memory cannot speak before its backward.
        if sent:
            self._send(step, rank, report)
        if step.backward is not None:
            self._run_backward(step.backward, rank, report, loss, is_last=is_last, sent=sent)
        return output if self._views.view is None or self._views.keeps_outputs else None

    def _run_backward(
        self, backward: Backward, rank: Rank, report: StepReport, loss: Tensor | None, *, is_last: bool, sent: bool
    ) -> None:
        if self._views.view is None:
            backward.of_micro_batch(rank, report, loss, is_last=is_last, sent=sent)
        else:
            viewed.backward(self._views, backward, rank, report, loss)

    def _forward(self, step: _Step, rank: Rank, micro_batch: MicroBatch) -> object:
        ranks = self._parallelism.ranks
        seed = derive_seed(step.batch.seed, micro_batch.start)
        if not self._parallelism.share_a_generator:
            with lazy_layers.building:  # Another thread's lazy layer may have borrowed this generator.
                seed_device(seed, rank.device)
        if len(ranks) == 1:
            seed_host(seed)
        call = partial(self._framework.call_step, rank.module, step.hook, micro_batch.batch, *step.args[1:])
        if step.hook == "predict_step":
            call = partial(_without_stand_ins, call, rank, step.batch)
        if not (step.watches_draws and rank is ranks[0]):
            return call()
        with warning_of_draws(self._parallelism, step.hook, rank.device):
            return call()

    def _send(self, step: _Step, rank: Rank, report: StepReport, flags: int = 0) -> None:
        if rank is self._parallelism.ranks[0]:
            flags |= self._flags()
        tag = f"the end of {step.hook}"
        if step.backward is not None:
            tag += self._parallelism.describe_model()

        def news() -> News:
            return News(
                flags=flags | self._views.flags() | (0 if step.backward is None else step.backward.flags),
                checksum=step.batch.loaded.checksum,
                changed_buffers=self._parallelism.changed_buffers(),
            )

        report.send(tag, news, step.manual_losses)


def _without_stand_ins(call: Callable[[], object], rank: Rank, batch: StepBatch) -> object:
    """Micro-batches exchange nothing within the step, so nobody has to wait for them."""
    idle = () if rank.micro_batched else batch.idle_devices()
    if rank.forward.standing_in:
        if idle:
            wait_for_the_busy(rank.group)
        return None
    with among_the_busy(rank, idle) if idle else nullcontext():
        return call()


def _as_one(batch: StepBatch, outputs: list[object]) -> object:
    return batch.join(outputs, "outputs") if batch.watched and len(outputs) > 1 else outputs[0]


def _beside_the_loss(batch: StepBatch, outputs: list[object], loss: object) -> dict[str, object] | None:
    """The other keys that an automatic training step has returned."""
    if loss is None:
        return None
    extras = [dict(output) if isinstance(output, Mapping) else {} for output in outputs]
    if not (batch.watched and len(extras) > 1):
        return extras[0]
    for extra in extras:
        extra.pop("loss", None)
        extra.pop("loss_weight", None)
    return dict(batch.join(extras, "outputs"))


def different_batches_error(step: int) -> ConfigurationError:
    return ConfigurationError(
        f"The ranks drew different global batches at step {step}, so their slices do not fit together. If the sampler "
        "or stream shards by rank, say so with Trainer(use_distributed_sampler=False). If it shuffles with an unseeded "
        "generator of its own, seed that, keep it as an attribute of the sampler, or draw from the global ones, which "
        "the strategy seeds."
    )
