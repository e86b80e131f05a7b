"""Run a whole batch on one of this process's devices, with the very code of a run that has only one."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import acting_as
from lightning_dpx.data.cutting import tensors_in
from lightning_dpx.data.sliced_loader import MicroBatch, UserBatch
from lightning_dpx.dealing.guards import Write, needs_order, swapped
from lightning_dpx.dealing.state import State
from lightning_dpx.dealing.turns import Turn
from lightning_dpx.dealing.watch import Tensors
from lightning_dpx.devices import as_current
from lightning_dpx.errors import Notes, view_errors
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.gradients import Gradients
from lightning_dpx.step.base import Step, StepContext
from lightning_dpx.step.engine import StepEngine
from lightning_dpx.step.global_step import GlobalCache, GlobalStep
from lightning_dpx.step.losses import NonFiniteLosses
from lightning_dpx.step.selector import Selector
from lightning_dpx.step.snapshot import Variable
from lightning_dpx.sync.logs import Reduced
from lightning_dpx.sync.report import Correction


class Record(NamedTuple):
    """All that a batch has given, for every rank to play back."""

    loss: Tensor | float | None
    logs: list[Reduced]
    writes: list[Write]
    output: object  # Only if hooks use it.
    batch: UserBatch  # Likewise, and as the step has left it.


class Host(Protocol):
    """The loop's side of a batch that runs outside it."""

    def as_current(self, step: Step) -> AbstractContextManager[object]:
        """In here, this is the step under way."""

    def bring(self, batch: UserBatch, device: torch.device, dataloader_idx: int) -> UserBatch:
        """Bring the batch of the step under way to a device, as the loop would."""


class _Accumulating(Gradients):
    """Leaves gradients to add up in ``.grad``."""

    def begin(self, *, sync: bool) -> None:
        """Nothing is put aside."""

    def discard(self) -> None:
        """Whoever has cleared ``.grad`` for the batches drops it."""

    def finish(self, corrections: Sequence[Correction], *, some_are_late: bool = False) -> None:
        """A whole batch's gradients need no correction."""


@dataclass
class _Copies:
    """The model's tensors on another device."""

    replacements: list[tuple[Variable, object]] = field(default_factory=list)
    by_original: dict[Tensor, Tensor] = field(default_factory=dict)


class LoneDevice:
    """A device that runs whole batches. If the model lies on another, copies take its tensors' places meanwhile."""

    def __init__(self, context: StepContext, host: Host, device: torch.device) -> None:
        run = context.parallelism
        self.device = device
        self._home = run.device
        self._host = host
        # It must learn nothing about kernels that the run's other ranks do not, and the playback reports losses.
        notes = Notes(speaks=False)
        alone = Parallelism(run.module, replace(run.options, on_nonfinite="warn"), device, SoloGroup(), notes)
        alone.gradients = _Accumulating()
        alone.host_watch = run.host_watch
        alone.show(is_global=True)
        self._context = replace(context, parallelism=alone)
        self._selector = Selector("a dealt batch", "global", alone.group, notes)
        self._cache = GlobalCache()
        self._logs: list[Reduced] = []
        self._engine = StepEngine(self._context, self._logs.extend)
        self._engine.nonfinite = NonFiniteLosses(alone.options, speaks=False)
        self._copies = _Copies()
        self.watched_copies = Tensors([])

    @contextmanager
    def with_model(self, state: State, tensors: Sequence[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
        """Keep copies of those of the model's tensors that lie on the first device. Yields them by their originals."""
        if self.device != self._home:
            copies = {each: _copy_on(self.device, each) for each in tensors if each.device == self._home}
            places = state.places_of([*copies, *(each for each in state.devices if each == self._home)])
            replacements = [(place, copies.get(place.get(), self.device)) for place in places]
            self._copies = _Copies(replacements, copies)  # type: ignore[arg-type]
            self.watched_copies = Tensors(list(copies.values()))
        try:
            yield self._copies.by_original
        finally:
            self._copies = _Copies()
            self.watched_copies = Tensors([])

    def run(self, turn: Turn, writes: list[Write]) -> Record:
        """Run the batch's transfer, step and backward. ``writes`` is the list that the guards fill meanwhile."""
        size = turn.loaded.size
        own = _copied(turn.loaded.micro_batches[0][0].batch)  # It may have to run again.
        batch = turn.batch._replace(fetched=replace(turn.loaded, micro_batches=[[MicroBatch(own, 0, size)]]))
        self._logs.clear()
        with ExitStack() as stack:
            stack.callback(view_errors.reset, view_errors.set([]))
            for context in (swapped(self._copies.replacements), as_current(self.device), turn.in_its_place()):
                stack.enter_context(context)
            stack.enter_context(acting_as(self._context.parallelism.home))
            step = GlobalStep(self._context, batch, self._selector, self._cache)
            stack.enter_context(self._host.as_current(step))
            on_device = self._host.bring(step.for_hooks, self.device, batch.dataloader_idx)
            loss = self._engine.run(step, (on_device, *turn.args), turn.request).loss
            if step.view.accumulations:
                needs_order("runs a backward of its own")
        return Record(loss, list(self._logs), writes, step.output, on_device if batch.hooks.use_batch else ())


def _copy_on(device: torch.device, tensor: Tensor) -> Tensor:
    if type(tensor) not in (Tensor, nn.Parameter):
        needs_order(f"uses a {type(tensor).__name__}, which cannot be copied to another device")
    moved = tensor.detach().to(device)
    return nn.Parameter(moved, tensor.requires_grad) if type(tensor) is nn.Parameter else moved


def _copied(batch: UserBatch) -> UserBatch:
    """A deep copy, without the rest of a storage that a tensor lies in, and in pinned memory where that was."""

    def clone(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor) if tensor.is_pinned() else tensor.clone()

    return copy.deepcopy(batch, {id(each): clone(each) for each in tensors_in(batch) if type(each) is Tensor})
