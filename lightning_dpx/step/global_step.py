"""A step under the global view: the user's code runs once, on tensors with the global batch's shape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch
from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.rank import Rank
from lightning_dpx.compiling.dynamo import missing_names, why_unsupported
from lightning_dpx.data.combining import combine
from lightning_dpx.data.cutting import map_leaves
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.data.slicing import RowRange
from lightning_dpx.errors import IdleDevicesWarning, NeedsSlicesError, ViewError, line_of, users_line
from lightning_dpx.step.asked_rank import AskedRank
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.base import Batch, Pass, Step, StepCall, StepContext
from lightning_dpx.step.global_report import GlobalReport
from lightning_dpx.step.losses import loss_of
from lightning_dpx.step.selector import Selector
from lightning_dpx.sync.report import KEEPS_ROWS, NEEDS_SLICES, MicroBatchReport, StepFlags
from lightning_dpx.view.autograd import start_of_backward
from lightning_dpx.view.batch import MetadataError, from_cut, from_slice, from_unsliced, taken_over
from lightning_dpx.view.graph_batches import rows_between_graphs
from lightning_dpx.view.meter import Meter
from lightning_dpx.view.scopes import Scopes
from lightning_dpx.view.split import Rows
from lightning_dpx.view.subclasses import with_class_of, without_class
from lightning_dpx.view.view import View
from lightning_dpx.view_choice import Reason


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
    measured: set[str] = field(default_factory=set)  # The steps, by name, whose first batch has run.


class GlobalStep(Step[GlobalReport]):
    """Wraps the batch's tensors, and gathers those that outlive the step.

    Tensors that the loop only hands on belong to a view of their own, and are never gathered. The step gets others,
    which then show whether it has kept any. Only where hooks use the batch do the loop and the step share one view.
    """

    view: View
    sees_all_rows = True

    def __init__(self, context: StepContext, batch: Batch, selector: Selector, cache: GlobalCache) -> None:
        self._parallelism = context.parallelism
        self._selector = selector
        self._cache = cache
        self._sizes: list[int] = []  # Of each loader's batch.
        self._uneven: dict[int, Rows] = {}
        self._reason: Reason | None = None  # For slices, which this rank has met.
        self._meter: Meter | None = None
        self._asked_ranks: list[tuple[AskedRank, Reason]] = []
        self._phase = _Phase.HOOKS if batch.hooks.use_batch else _Phase.LOADED
        self.view = self._new_view()
        self._loop_view = self.view if batch.hooks.use_batch else self._new_view()
        super().__init__(context, batch, *combine(batch.map(self._wrap), 1, context.parallelism.notes))
        self._has_rows = bool(self._loop_view.live.alive())

    def _new_view(self) -> View:
        view = View(self._parallelism.home, self._parallelism.notes, self._parallelism.devices)
        view.bucket_bytes = self._parallelism.gradients.bucket_bytes
        return view

    def _wrap(self, loaded: GlobalBatch) -> GlobalBatch:
        """One loader's batch, in which every rank seems to have all rows."""
        batch = loaded.micro_batches[0][0].batch
        if self._selector.is_probing:  # Another run may need it as it was.
            batch = map_leaves(batch, lambda tensor: with_class_of(tensor, without_class(tensor).clone()))
        view = self._loop_view
        sizes = [loaded.size] if loaded.size > 1 else []  # Every rank has a single row, if only as its stand-in.
        self._sizes += sizes
        if view.group.size > 1 and loaded.form != "sliced":
            self._uneven |= rows_between_graphs(batch, view.rows_of)
        if loaded.form == "cut":
            batch = from_cut(batch, loaded.cuts, view)
        elif loaded.form == "unsliced" or not sizes or len(view.rows_of(loaded.size).sizes) == 1:
            batch = from_unsliced(batch, sizes, view)
        else:
            try:
                batch = from_slice(batch, view.rows_of(loaded.size), view)
            except MetadataError as error:
                if loaded.load is None:
                    raise ViewError(str(error)) from None
                remedy = "So every rank loads all of them again. With any collate_fn of your own, each is loaded once."
                view.notes.warn("metadata of a batch", f"{error} {remedy}", IdleDevicesWarning)
                batch = from_unsliced(loaded.load([RowRange(0, loaded.size)])[0], sizes, view)
        return replace(loaded, micro_batches=[[MicroBatch(batch, 0, loaded.size)]], recut=None)

    @override
    def transfer(self, hook: Callable[[UserBatch], UserBatch], batch: UserBatch) -> UserBatch:
        if self.view is self._loop_view or self._phase not in (_Phase.LOADED, _Phase.HOOKS):
            return hook(batch)
        self._phase = _Phase.HOOKS
        return taken_over(hook(taken_over(batch, self.view)), self._loop_view)

    @override
    def prepare(self, call: StepCall) -> None:
        super().prepare(call)
        if self.view.has_replicas or self.view.is_closed:
            self.view.close()
            self.view = self._new_view()
        self._scopes = Scopes(self.view)

    @override
    def forward(self, rank: Rank) -> Pass[GlobalReport]:
        """Leaves no sliced tensor alive but those that the user's code keeps, or that hooks will look at."""
        batch = self.call.args[0]
        if self.view is not self._loop_view:
            batch = from_unsliced(batch, self._sizes, self.view)
        self.view.uneven = {length: rows for length, rows in self._uneven.items() if length not in self._sizes}
        self.view.policy.lengths.update(self._sizes)
        self.view.policy.batch_sizes = tuple(self._sizes) if self._has_rows else ()
        logs = self._enter_step(rank, MicroBatch(batch, 0, self.loaded.size))
        self._phase = _Phase.FORWARD
        with self._scopes.in_forward():
            is_first = self._selector.is_probing or self.batch.hook not in self._cache.measured
            output = self._call_first_step(rank, batch) if is_first else self._call_step(rank, batch)
            self._judge_asked_ranks()
        self._selector.raise_caught_error()
        self._phase = _Phase.BACKWARD
        loss = None if self.call.backward is None else loss_of(output)
        self.output = output if self.batch.hooks.use_outputs else None
        del batch, output
        return self._pass(MicroBatchReport(self.loaded.size, loss, logs=logs), loss)

    def _call_first_step(self, rank: Rank, batch: UserBatch) -> object:
        """Call the step, and find out whether it compiles code, is alike on all ranks, and shares its work."""
        view = self.view
        view.compare_operands()
        with ExitStack() as stack:
            if self._selector.is_probing and missing_names():
                stack.enter_context(_refusing_to_compile())
            if self._parallelism.layout.devices > 1:
                self._meter = Meter(view)
                stack.enter_context(self._meter.measuring())
            return self._call_step(rank, batch)

    def _judge_asked_ranks(self) -> None:
        asked, self._asked_ranks = self._asked_ranks, []
        for rank, reason in asked:
            if not rank.only_tells_the_first:
                self.note_rank_code(reason)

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
        may_have_diverged = self._selector.is_probing or self.view.has_replicas
        if may_have_diverged or not rank.group.runs_ahead:
            forward.report.outcome()  # It raises if the ranks' losses differ.
        self._selector.before_backward()
        loss = None if forward.loss is None else start_of_backward(forward.loss, self.view)
        backward.begin(rank, is_corrected=self._parallelism.options.on_nonfinite == "skip")
        loss = None if loss is None else backward.scaled(rank, loss)
        with self._scopes.in_backward(self._cache.parameters):
            backward.run(rank, loss, forward.report.early_correction)
        self._selector.raise_caught_error()

    @override
    def close(self, passes: Sequence[Pass[GlobalReport]], flags: StepFlags) -> bool:
        if flags.raised & KEEPS_ROWS:
            self.gather_live_tensors("what outlives the step")
        self.view.close()
        self._phase = _Phase.CLOSED
        self._selector.commit()
        self._cache.measured.add(self.batch.hook)
        if self._meter is not None:
            self._meter.report(self.batch.hook)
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
        remedy = "Ask for the rank in the step, as with `if self.global_rank == 0`, and not from a value kept earlier."
        reason = Reason("only some ranks keep a tensor of the batch", remedy)
        if self._selector.is_probing or not self._selector.may_change:
            raise NeedsSlicesError(*reason)
        self._selector.report(reason)

    @override
    def give_rank(self, name: str, rank: int) -> int:
        may_be_in_own_branch = rank == 0 and self.view.has_replicas  # If it is not, the other ranks will tell.
        if self._phase is not _Phase.FORWARD or may_be_in_own_branch:
            return rank
        asked = AskedRank(rank)
        remedy = "The step sees all rows and a world size of 1, so it needs its rank only to compare it with 0."
        self._asked_ranks.append((asked, Reason(f"the step uses its {name}", remedy, users_line())))
        return asked

    @override
    def note_rank_code(self, reason: Reason) -> None:
        """The first step ends here. A later one goes on, and is the last under the global view."""
        if not self._selector.may_change:
            return
        if self._selector.is_probing:
            raise NeedsSlicesError(*reason)
        self._reason = self._reason or reason


@contextmanager
def _refusing_to_compile() -> Iterator[None]:
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            yield
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
        raise NeedsSlicesError(*why_unsupported()._replace(line=line_of(error))) from error
