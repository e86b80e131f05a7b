"""Put a fit's position into a checkpoint, with all that the rest of the run needs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_dpx.adapter import callbacks
from lightning_dpx.adapter.choosing import Selectors
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.results import RunningValue
from lightning_dpx.adapter.resume import Resume
from lightning_dpx.call_seeds import Seeds
from lightning_dpx.checkpoint.entry import Entry, Tensors
from lightning_dpx.checkpoint.model_changes import pruned_names, pruning_state
from lightning_dpx.comm.group import SAVING, Group
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.shards import copy_to_host


@dataclass(eq=False)
class FitEntry:
    """The source of a fit's entry in checkpoints. It outlives the fit, for a save after a later test."""

    _trainer: Trainer
    _parallelism: Parallelism
    progress: Progress
    _resume: Resume
    _seeds: Seeds
    _selectors: Selectors

    def gather(self, group: Group) -> tuple[Entry, Tensors]:
        """Collect the entry and its tensors. All ranks call this, and only rank 0's result is complete."""
        progress = self.progress
        seeds = self._seeds
        module = self._parallelism.module
        pruning = pruning_state(module, pruned_names(module) - progress.pruned_at_start)
        if (saved := self._resume.saved) is not None:  # Saved again before it has been taken up.
            entry = replace(saved.entry, seed=seeds.base, call_seed=seeds.call, position=progress.position)
            return entry, {**saved.tensors, "pruning": pruning}
        if self._trainer.training and not progress.has_failed:  # At other times, a freeze may be only for the moment.
            progress.note_switches()

        values = progress.running_values()
        states = {name: state for name, state in values.metrics.states().items() if name not in values.spent}
        if values.metrics.are_replicated and group.rank != 0:
            states = {}
        lacks_metrics = group.broken and bool(states) and not values.metrics.are_replicated
        own = {} if lacks_metrics else states, self._own_bookmarks(group)
        by_rank = [own] if group.broken else group.gather_to_first(SAVING, own)
        all_states = [theirs for theirs, _ in by_rank]
        names = sorted(set().union(*all_states))
        by_loader = [list(column) for column in zip(*(bookmarks for _, bookmarks in by_rank))]
        unused = progress.optimizers.unused_gradients()
        tensors: Tensors = {
            "metrics": {name: [each[name] for each in all_states if name in each] for name in names},
            "gradients": unused,
            "used_gradients": {name: value for name, value in self._used_gradients().items() if name not in unused},
            "bookmarks": by_loader if any(map(any, by_loader)) else [],
            "pruning": pruning,
            "callbacks": callbacks.unsaved_state(self._trainer),
        }

        loaders = progress.loaders.training
        lacks_streams = group.broken and any(each.verdict == "sharded" and each.has_own_state for each in loaders)
        logged = values.callback_metrics.items()
        scalars = {name: float(value) for name, value in logged if isinstance(value, Tensor) and value.numel() == 1}
        choices = {"training": self._selectors.training.choice, "evaluation": self._selectors.evaluation.choice}
        entry = Entry(
            seed=seeds.base,
            call_seed=seeds.call,
            position=progress.position,
            whole=not (progress.has_failed and (progress.is_half_done or lacks_streams)),
            should_stop=bool(self._trainer.should_stop),
            switches=progress.switches,
            devices=self._parallelism.layout.devices,
            loaders=[sliced.record() for sliced in loaders],
            optimizer_steps=list(progress.optimizers.steps),
            epoch_logs=[_plain(running) for running in values.logs],
            callback_metrics=scalars,
            has_metrics=not lacks_metrics,
            views={stage: choice.name for stage, choice in choices.items() if choice.has_run},
        )
        return entry, tensors

    def _own_bookmarks(self, group: Group) -> list[dict[str, object] | None]:
        """This rank's place in each stream. Ranks that slice one stream share a place, which rank 0 saves."""
        return [
            bookmark.to_dict() if bookmark and (sliced.verdict == "sharded" or group.rank == 0) else None
            for sliced, bookmark in zip(self.progress.loaders.training, self.progress.bookmarks)
        ]

    def _used_gradients(self) -> dict[str, Tensor]:
        """Gradients that an optimizer has stepped with, where nothing may clear them before the next step."""
        is_manual = not self._parallelism.module.automatic_optimization and not self.progress.has_failed
        if not (is_manual or callbacks.will_step_without_backward(self._trainer)):
            return {}
        parameters = self._parallelism.module.named_parameters()
        return {name: copy_to_host(each.grad) for name, each in parameters if each.grad is not None}


def _plain(running: RunningValue) -> list[object]:
    key, total, weight = running
    is_double = total is not None and total.dtype == torch.float64
    return [list(key), None if total is None else total.item(), None if weight is None else weight.item(), is_double]
