"""A step under the global view: the user's code runs once, on tensors with the global batch's shape."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.combining import combine
from lightning_dpx.data.cutting import map_leaves, tensors_in
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.errors import NeedsSlicesError
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.base import Batch, Pass, Step, StepCall, StepContext
from lightning_dpx.step.global_report import GlobalReport
from lightning_dpx.step.losses import loss_of
from lightning_dpx.step.selector import Selector
from lightning_dpx.sync.report import KEEPS_ROWS, NEEDS_SLICES, MicroBatchReport, StepFlags
from lightning_dpx.view import scopes
from lightning_dpx.view.autograd import start_of_backward
from lightning_dpx.view.batch import from_cut, from_slice, from_unsliced
from lightning_dpx.view.meter import Meter
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View


class _Phase(Enum):
    LOADED = auto()  # Only Lightning's loop has the batch.
    HOOKS = auto()  # The user's hooks have it too.
    FORWARD = auto()
    BACKWARD = auto()
    CLOSED = auto()  # All that is left of it is plain.


@dataclass
class GlobalCache:
    """What global steps would otherwise work out anew for each batch."""

    parameters: list[Tensor] = field(default_factory=list)
    rows: dict[int, Rows] = field(default_factory=dict)  # By the size of the global batch.


class GlobalStep(Step[GlobalReport]):
    """Wraps the batch's tensors, and gathers those that outlive the step.

    Tensors that the loop only hands on belong to a view of their own, and are never gathered. The step gets others,
    which then show whether it has kept any. Only where hooks use the batch do the loop and the step share one view.
    """

    view: View

    def __init__(self, context: StepContext, batch: Batch, selector: Selector, cache: GlobalCache) -> None:
        self._parallelism = context.parallelism
        self._selector = selector
        self._cache = cache
        self._rows: dict[int, Rows] = {}  # Of each loader's batch, by its size.
        self._reason: str | None = None  # For slices, which this rank has met.
        self._phase = _Phase.HOOKS if batch.hooks.use_batch else _Phase.LOADED
        self.view = self._new_view()
        self._loop_view = self.view if batch.hooks.use_batch else self._new_view()
        super().__init__(context, batch, *combine(batch.map(self._wrap), 1, context.parallelism.notes))
        if selector.is_probing and self._rows and self.for_hooks is not None and not self._loop_view.live.alive():
            raise NeedsSlicesError("the batch has no tensor with a row for each sample")

    def _new_view(self) -> View:
        return View(self._parallelism.home, self._parallelism.notes)

    def _wrap(self, loaded: GlobalBatch) -> GlobalBatch:
        """One loader's batch, in which every rank seems to have all rows."""
        batch = loaded.micro_batches[0][0].batch
        if self._selector.is_probing:  # Another run may need it as it was.
            batch = map_leaves(batch, Tensor.clone)
        if loaded.size > 1:  # Every rank has a single row, if only as its stand-in.
            rows = self._rows[loaded.size] = self._rows_of(loaded.size)
            if loaded.form == "cut":
                batch = from_cut(batch, loaded.cut_dims, rows, self._loop_view)
            elif loaded.form == "unsliced" or len(rows.sizes) == 1:
                batch = from_unsliced(batch, {loaded.size: rows}, self._loop_view)
            else:
                batch = from_slice(batch, rows, self._loop_view)
        return replace(loaded, micro_batches=[[MicroBatch(batch, 0, loaded.size)]], recut=None)

    def _rows_of(self, size: int) -> Rows:
        parallelism = self._parallelism
        if size not in self._cache.rows:
            self._cache.rows[size] = Rows(parallelism.layout.slices(size), parallelism.group.rank, parallelism.devices)
        return self._cache.rows[size]

    @override
    def transfer(self, hook: Callable[[UserBatch], UserBatch], batch: UserBatch) -> UserBatch:
        if self.view is self._loop_view or self._phase not in (_Phase.LOADED, _Phase.HOOKS):
            return hook(batch)
        self._phase = _Phase.HOOKS
        return from_unsliced(hook(from_unsliced(batch, {}, self.view)), {}, self._loop_view)

    @override
    def prepare(self, call: StepCall) -> None:
        super().prepare(call)
        if self.view.is_replicated or self.view.is_closed:
            self.view.close()
            self.view = self._new_view()

    @override
    def forward(self, rank: Rank) -> Pass[GlobalReport]:
        """Leaves no sliced tensor alive but those that the user's code keeps, or that hooks will look at."""
        batch = self.call.args[0]
        if self.view is not self._loop_view:
            batch = from_unsliced(batch, self._rows, self.view)
        logs = self._enter_step(rank, MicroBatch(batch, 0, self.loaded.size))
        self._phase = _Phase.FORWARD
        with scopes.in_forward(self.view, self._rows):
            output = self._probe(rank, batch) if self._selector.is_probing else self._call_step(rank, batch)
        self._selector.raise_caught_error()
        self._phase = _Phase.BACKWARD
        loss = None if self.call.backward is None else loss_of(output)
        self.output = output if self.batch.hooks.use_outputs else None
        del batch, output
        return self._pass(MicroBatchReport(self.loaded.size, loss, logs=logs), loss)

    def _probe(self, rank: Rank, batch: UserBatch) -> object:
        """Call the step, and find out whether it compiles code, or would not share its work."""
        meter = Meter(self.view)
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            if self._rows and not self._selector.choice.has_run:
                stack.enter_context(meter).follow(each for each in tensors_in(batch) if type(each) is not Sliced)
            try:
                output = self._call_step(rank, batch)
            except RuntimeError as error:
                if "fail_on_recompile" in str(error):
                    raise NeedsSlicesError("the step runs compiled code") from error
                raise
        self.view.on_gather = None
        if meter.is_mostly_replicated:
            raise NeedsSlicesError("most of the step's work would run replicated on every device")
        return output

    @override
    def manual_pass(self, loss: Tensor) -> Pass[GlobalReport]:
        return self._pass(MicroBatchReport(self.loaded.size, loss.sum()), loss)

    def _pass(self, results: MicroBatchReport, loss: Tensor | None) -> Pass[GlobalReport]:
        settings = self._report_settings(is_unsliced=self._parallelism.group.size == 1)
        report = GlobalReport(self._parallelism.home, self.view.sums, **settings)
        report.add(results)
        return Pass(report, loss, [])

    @override
    def _flags(self, forward: Pass[GlobalReport], raised: int) -> StepFlags:
        raised |= KEEPS_ROWS * self.view.may_keep_rows | NEEDS_SLICES * (self._reason is not None)
        return StepFlags(raised, self.loaded.checksum)

    @override
    def backward(self, forward: Pass[GlobalReport], backward: Backward) -> None:
        rank = forward.report.rank
        may_have_diverged = self._selector.is_probing or self.view.is_replicated
        if may_have_diverged or not rank.group.runs_ahead:
            forward.report.outcome()  # It raises if the ranks' losses differ.
        self._selector.before_backward()
        loss = None if forward.loss is None else start_of_backward(forward.loss, self.view)
        backward.begin(rank)
        loss = None if loss is None else backward.scaled(rank, loss)
        with scopes.in_backward(self.view, self._cache.parameters):
            backward.run(rank, loss, forward.report.early_correction)
        self._selector.raise_caught_error()

    @override
    def close(self, passes: Sequence[Pass[GlobalReport]], flags: StepFlags) -> bool:
        if flags.raised & KEEPS_ROWS:
            self.gather_live_tensors("what outlives the step")
        self.view.close()
        self._phase = _Phase.CLOSED
        self._selector.commit()
        if flags.raised & NEEDS_SLICES:
            reasons = self._parallelism.group.exchange("agreeing on slices", self._reason)
            self._selector.report(next(filter(None, reasons)))
        return True

    @property
    @override
    def has_live_rows(self) -> bool:
        return self._phase not in (_Phase.LOADED, _Phase.CLOSED)

    @override
    def gather_live_tensors(self, doing: str) -> None:
        if self.view.is_closed or self.view.gather_live_tensors(doing):
            return
        reason = "only some ranks keep a tensor of the batch"
        if self._selector.is_probing or not self._selector.may_change:
            raise NeedsSlicesError(reason)
        self._selector.report(reason)

    @override
    def note_rank_code(self, reason: str, *, in_forward_only: bool = False) -> None:
        """The first step ends here. A later one goes on, and is the last under the global view."""
        if not self._selector.may_change or (in_forward_only and self._phase is not _Phase.FORWARD):
            return
        if self._selector.is_probing:
            raise NeedsSlicesError(reason)
        self._reason = self._reason or reason
