"""Which view the steps get, and the life of the global one: from a loaded batch to the end of its step."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_dpx.data.combining import combine
from lightning_dpx.data.cutting import map_leaves, tensors_in
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.errors import ViewError
from lightning_dpx.exact.metrics import Metrics
from lightning_dpx.exact.reports import KEEPS_ROWS, NEEDS_SLICES
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.view import scopes
from lightning_dpx.view.batch import from_cut, from_slice, from_whole
from lightning_dpx.view.meter import Meter
from lightning_dpx.view.split import Rows
from lightning_dpx.view.tensor import Sliced, View
from lightning_dpx.view_choice import ViewChoice


class NeedsSlicesError(ViewError):
    """``cause`` is a reason for slices, as the plan gives it."""

    def __str__(self) -> str:
        return f'view="global" cannot run this step, because {self.cause}. Pass view="slice".'


class Views:
    def __init__(
        self, parallelism: Parallelism, metrics: Metrics, training: ViewChoice, evaluation: ViewChoice
    ) -> None:
        self.training = training
        self.evaluation = evaluation
        self.choice = training  # Of the stage under way.
        self.view: View | None = None  # Of the batch under way.
        self.can_take_back = False  # Nothing of this batch has left the rank or changed the weights beyond recall.
        self.is_watching = False  # Code that runs now may use sliced tensors.
        self.is_watched = False  # Hooks of the user's work with this batch.
        self.keeps_outputs = False  # They work with its step's outputs.
        self.noticed: str | None = None  # A reason for slices that this rank has met in this batch.
        self.all_need_slices = False  # Some rank has.
        self._parallelism = parallelism
        self._metrics = metrics
        self._known_rows: dict[int, Rows] = {}
        self._rows: dict[int, Rows] = {}  # Of this batch, by the size of each loader's part.
        self._of_loop: View | None = None
        self._shares_batch = False
        self._parameters: list[Tensor] = []

    def enter(self, choice: ViewChoice) -> None:
        """Call on all ranks, whenever a stage begins or its choice may have changed."""
        parallelism = self._parallelism
        self.choice = choice
        if parallelism.show(is_global=choice.is_global):
            self._parameters = list(parallelism.module.parameters())
            self._metrics.watch_copies([rank.module for rank in parallelism.ranks[1:]])
            self._metrics.regroup(parallelism.group, parallelism.notes, alike=choice.is_global)

    # A batch

    def take(self, fetched: object, *, is_watched: bool) -> tuple[GlobalBatch, list[GlobalBatch | None]]:
        """As ``data.combining.combine``."""
        parallelism = self._parallelism
        if not self.choice.is_global:
            return combine(_for_each_loader(_as_slices, fetched), parallelism.layout.devices, parallelism.notes)
        self.view = View(parallelism.home, parallelism.notes)
        # Tensors that the loop only hands on belong to a view of their own, and are never gathered.
        view = self._of_loop = self.view if is_watched else View(parallelism.home, parallelism.notes)
        self._rows = {}
        self.is_watched = self.is_watching = is_watched
        loaded, by_loader = combine(_for_each_loader(partial(self._as_global, view), fetched), 1, parallelism.notes)
        is_empty = loaded.micro_batches[0][0].batch is None
        if self.choice.is_on_trial and self._rows and not (is_empty or view.census.alive()):
            raise NeedsSlicesError("the batch has no tensor with a row for each sample")
        return loaded, by_loader

    def _as_global(self, view: View, loaded: GlobalBatch) -> GlobalBatch:
        """From here on, every rank seems to have all rows."""
        batch = loaded.micro_batches[0][0].batch
        if self.choice.is_on_trial:  # Slices may yet need it as it was.
            batch = map_leaves(batch, Tensor.clone)
        if loaded.size > 1:  # Every rank has a single row, if only as its stand-in.
            rows = self._rows[loaded.size] = self._rows_of(loaded.size)
            if loaded.form == "cut":
                batch = from_cut(batch, loaded.cut_dims, rows, view)
            elif loaded.form == "whole" or len(rows.sizes) == 1:
                batch = from_whole(batch, {loaded.size: rows}, view)
            else:
                batch = from_slice(batch, rows, view)
        return replace(loaded, micro_batches=[[MicroBatch(batch, 0, loaded.size)]], recut=None)

    def _rows_of(self, size: int) -> Rows:
        parallelism = self._parallelism
        if size not in self._known_rows:
            self._known_rows[size] = Rows(parallelism.layout.slices(size), parallelism.group.rank, parallelism.devices)
        return self._known_rows[size]

    def through(self, hook: Callable[..., UserBatch], batch: UserBatch, *args: object, **kwargs: object) -> UserBatch:
        """Call a transfer hook of the user's. Whatever it keeps of the batch will be gathered."""
        if self.view is None or self._of_loop is None or self.is_watched:
            return hook(batch, *args, **kwargs)
        self.is_watching = True
        moved = hook(from_whole(batch, {}, self.view), *args, **kwargs)
        return from_whole(moved, {}, self._of_loop)

    def end_batch(self) -> None:
        self.view = self._of_loop = None
        self.can_take_back = self.is_watching = False

    @property
    def has_rows(self) -> bool:
        """Whether the latest batch was sliced at all, and so told something about the step."""
        return bool(self._rows)

    # Its step, which an optimizer may run several times

    def begin_step(self) -> None:
        if self.view is None:
            return
        self.is_watching = True
        self._shares_batch = self.is_watched
        if self.view.is_settled or self.view.is_closed:
            self.view.close()
            self.view = View(self._parallelism.home, self._parallelism.notes)
            self._shares_batch = False

    def for_step(self, batch: UserBatch) -> UserBatch:
        """Unless hooks share the batch, the step gets tensors of its own, which then show whether it has kept any."""
        assert self.view is not None
        return batch if self._shares_batch else from_whole(batch, self._rows, self.view)

    @contextmanager
    def in_forward(self, batch: UserBatch) -> Iterator[None]:
        view = self.view
        assert view is not None
        meter = None
        with ExitStack() as stack:
            stack.enter_context(scopes.in_forward(view, self._rows))
            if self.choice.is_on_trial and "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            if self.choice.is_on_trial and self.choice.last_used is None and self._rows:
                meter = stack.enter_context(Meter(view))
                meter.follow(each for each in tensors_in(batch) if type(each) is not Sliced)
            yield
        view.on_gather = None
        if meter is not None and meter.is_mostly_whole:
            self.notice("most of the step's work would run whole on every device")
        if self.noticed is not None:  # The step may have caught the error.
            self.notice(self.noticed)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        assert self.view is not None
        with scopes.in_backward(self.view, self._parameters):
            yield

    def before_backward(self) -> None:
        """Only a trial keeps what it would take to undo one."""
        self.can_take_back &= self.choice.is_on_trial

    @property
    def is_wary(self) -> bool:
        """Whether the ranks may have parted ways in the forward, which they must learn before the backward."""
        return self.choice.is_on_trial or (self.view is not None and self.view.is_settled)

    def flags(self) -> int:
        """For the step's report."""
        view = self.view
        if view is None:
            return 0
        return KEEPS_ROWS * view.may_keep_rows | NEEDS_SLICES * (self.noticed is not None)

    def end_step(self, flags: int) -> None:
        """Whatever outlives the step becomes a plain tensor. ``flags`` are those of all ranks."""
        view = self.view
        if view is None:
            return
        self.all_need_slices |= bool(flags & NEEDS_SLICES)
        if flags & KEEPS_ROWS:
            self.settle("what outlives the step")
        view.close()
        self.can_take_back = self.is_watching = False

    # Code that is written for ranks

    def settle(self, doing: str) -> None:
        """All ranks come to this place, and only some may go on to use the batch's tensors."""
        if self.view is not None and not self.view.is_closed and not self.view.settle(doing):
            self.require_slices("only some ranks keep a tensor of the batch")

    def notice(self, reason: str) -> None:
        """A trial ends here. A later step goes on, and is the last under the global view."""
        self.noticed = self.noticed or reason
        if self.choice.is_on_trial and self.can_take_back:
            raise NeedsSlicesError(reason)

    def require_slices(self, reason: str) -> None:
        """For what all ranks find out together, and what makes this step wrong."""
        if self.can_take_back or not self.choice.may_change:
            raise NeedsSlicesError(reason)
        self.all_need_slices = True
        self.noticed = self.noticed or reason


def _for_each_loader(change: Callable[[GlobalBatch], GlobalBatch], fetched: object) -> object:
    return change(fetched) if type(fetched) is GlobalBatch else tree_map_only(GlobalBatch, change, fetched)


def _as_slices(loaded: GlobalBatch) -> GlobalBatch:
    """It may have been loaded ahead, while the global view still held."""
    if loaded.form == "sliced":
        return loaded
    assert loaded.recut is not None
    return replace(loaded, micro_batches=loaded.recut(), form="sliced")
