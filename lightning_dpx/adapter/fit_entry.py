"""Put a fit's position into a checkpoint, with all that the rest of the run needs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_dpx.adapter import callbacks
from lightning_dpx.adapter.choosing import Selectors
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.results import RunningValue, is_scalar
from lightning_dpx.adapter.resume import Resume
from lightning_dpx.call_seeds import Seeds
from lightning_dpx.checkpoint.entry import Entry, Tensors
from lightning_dpx.checkpoint.pruning import pruned_names, pruning_state
from lightning_dpx.comm.group import SAVING, Group

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class FitEntry:
    """It outlives its fit: a checkpoint that is saved after a later test still holds the fit's position."""

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        *,
        progress: Progress,
        resume: Resume,
        loaders: Loaders,
        optimizers: Optimizers,
        seeds: Seeds,
        devices: int,
        selectors: Selectors,
    ) -> None:
        self._selectors = selectors
        self.optimizers = optimizers
        self._trainer = trainer
        self._module = module
        self._progress = progress
        self._resume = resume
        self._loaders = loaders
        self._seeds = seeds
        self._devices = devices

    def gather(self, group: Group) -> tuple[Entry, Tensors]:
        """All ranks call this, and rank 0's result is whole."""
        progress = self._progress
        seeds = self._seeds
        pruning = pruning_state(self._module, pruned_names(self._module) - progress.pruned_at_start)
        if (saved := self._resume.saved) is not None:  # Saved again before it has been taken up.
            entry = replace(saved.entry, seed=seeds.base, call_seed=seeds.call, position=progress.position)
            return entry, {**saved.tensors, "pruning": pruning}
        if self._trainer.training and not progress.has_failed:  # At other times, a freeze may be only for the moment.
            progress.note_switches()

        values = progress.running_values()
        states = {name: state for name, state in values.metrics.states().items() if name not in values.spent}
        if values.metrics.are_alike and group.rank != 0:
            states = {}
        lacks_metrics = group.broken and bool(states) and not values.metrics.are_alike
        bookmarks = self._own_bookmarks(group)
        by_rank = (
            [({} if lacks_metrics else states, bookmarks)]
            if group.broken
            else group.gather_to_first(SAVING, (states, bookmarks))
        )
        all_states = [own for own, _ in by_rank]
        all_bookmarks = [own for _, own in by_rank]
        names = sorted({name for own in all_states for name in own})
        by_loader = [list(column) for column in zip(*all_bookmarks)]
        unused = self.optimizers.unused_gradients()
        tensors: Tensors = {
            "metrics": {name: [own[name] for own in all_states if name in own] for name in names},
            "gradients": unused,
            "used_gradients": {name: value for name, value in self._used_gradients().items() if name not in unused},
            "bookmarks": by_loader if any(map(any, by_loader)) else [],
            "pruning": pruning,
            "callbacks": callbacks.unsaved_state(self._trainer),
        }

        loaders = self._loaders.training
        lacks_streams = group.broken and any(each.verdict == "sharded" and each.has_own_state for each in loaders)
        scalars = {name: float(value) for name, value in values.callback_metrics.items() if is_scalar(value)}
        choices = {"training": self._selectors.training.choice, "evaluation": self._selectors.evaluation.choice}
        entry = Entry(
            seed=seeds.base,
            call_seed=seeds.call,
            position=progress.position,
            whole=not (progress.has_failed and (progress.is_half_done or lacks_streams)),
            should_stop=bool(self._trainer.should_stop),
            switches=progress.switches,
            devices=self._devices,
            loaders=[sliced.record() for sliced in loaders],
            optimizer_steps=list(self.optimizers.steps),
            epoch_logs=[_plain(running) for running in values.logs],
            callback_metrics=scalars,
            has_metrics=not lacks_metrics,
            views={stage: choice.name for stage, choice in choices.items() if choice.has_run},
        )
        return entry, tensors

    def _own_bookmarks(self, group: Group) -> list[dict[str, object] | None]:
        """Ranks that slice one stream all stand at the same place in it, so rank 0 speaks for them."""
        return [
            bookmark.to_dict() if bookmark and (sliced.verdict == "sharded" or group.rank == 0) else None
            for sliced, bookmark in zip(self._loaders.training, self._progress.bookmarks)
        ]

    def _used_gradients(self) -> dict[str, Tensor]:
        """Gradients that an optimizer has stepped with, where nothing may clear them before the next step."""
        is_manual = not self._module.automatic_optimization and not self._progress.has_failed
        if not (is_manual or callbacks.will_step_without_backward(self._trainer)):
            return {}
        parameters = self._module.named_parameters()
        return {name: each.grad.to("cpu", copy=True) for name, each in parameters if each.grad is not None}


def _plain(running: RunningValue) -> list[object]:
    key, total, weight = running
    is_double = total is not None and total.dtype == torch.float64
    return [list(key), None if total is None else total.item(), None if weight is None else weight.item(), is_double]
