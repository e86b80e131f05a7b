"""Resume a fit from its saved position.

Lightning's restart logic guesses the moment of a save from its counters, and often wrongly. Here it is switched off:
the counters are rewritten from the position, and whatever was still due at the save is done before the next batch.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from lightning_dpx.adapter import callbacks, versions
from lightning_dpx.adapter.hooks import overrides, takes_iterator
from lightning_dpx.adapter.lightning_types import Trainer, _DataFetcher, _Stateful
from lightning_dpx.adapter.namespace import all_callbacks, callbacks_of
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.checkpoint.entry import KEY, TENSORS_KEY, Checkpoint, Entry, Tensors, read_entry
from lightning_dpx.checkpoint.model_changes import prune_again, set_switches
from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.saved_place import SavedPlace
from lightning_dpx.data.sliced_loader import Cursor
from lightning_dpx.devices import as_scalar, widest_float
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches
from lightning_dpx.shards import copy_to_host, placed_like


class SavedFit(NamedTuple):
    """Our part of a checkpoint."""

    entry: Entry
    tensors: Tensors


@dataclass(eq=False)
class Resume:
    """Restores a fit in three stages: when its checkpoint is loaded, when it starts, and when its epoch does."""

    _trainer: Trainer
    _parallelism: Parallelism
    _progress: Progress
    saved: SavedFit | None = None  # Until its epoch has been entered.

    def __post_init__(self) -> None:
        self._fit_loop = self._trainer.fit_loop
        self._epoch_loop = self._fit_loop.epoch_loop
        self._notes = self._parallelism.notes

    def load(self, checkpoint: Checkpoint) -> None:
        """Call once Lightning has restored its loops, and the optimizers are made."""
        entry = read_entry(checkpoint)
        if entry.position is None:
            self.saved = None
            return
        if KEY not in checkpoint and entry.position.batches:
            self._notes.warn(
                "stock checkpoint",
                f"This checkpoint was saved without dpx, {entry.position.batches} batches into an epoch whose order it "
                "does not record. Training goes on from that batch of the dpx order, so with shuffling some samples "
                "repeat in this epoch.",
            )
        if not entry.whole:
            self._notes.warn(
                "half-done checkpoint",
                "A failure left this checkpoint half-way through a step or its hooks, so this may not be the run "
                "that was saved. An earlier checkpoint resumes exactly.",
            )
        self.saved = SavedFit(entry, checkpoint.get(TENSORS_KEY, {}))
        self._progress.position = entry.position
        prune_again(self._parallelism.module, self.saved.tensors.get("pruning", {}))
        callbacks.tie_lottery_tickets(self._trainer)
        set_switches(self._parallelism.module, entry.switches or {})
        self._progress.note_switches()

    def set_epoch(self, epoch: int) -> None:
        versions.set_count(self._fit_loop.epoch_progress.total, epoch)
        versions.set_count(self._fit_loop.epoch_progress.current, epoch)

    # The fit

    def enter_fit(self, saved: SavedFit) -> None:
        entry = saved.entry
        position = self._progress.position
        self._rewrite_counters(entry)
        # Other reasons to stop, such as a time limit or a preemption, do not outlast the job.
        has_stopped_early = any(map(versions.has_stopped, callbacks_of(self._trainer, "EarlyStopping")))
        if entry.should_stop is not False and has_stopped_early:
            self._trainer.should_stop = True
            self._notes.add("stopped early", "EarlyStopping has ended this run. Leave that callback out to train on.")

        # train_dataloader() is called as of the epoch in which the unbroken run last called it.
        self.set_epoch(position.loaded_in_epoch if entry.devices else position.epoch)
        self._fit_loop.setup_data()
        self.set_epoch(position.epoch)
        if position.phase == "ending":
            self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            position = self._progress.position = position.next_epoch()
            self.set_epoch(position.epoch)

        bookmarks = saved.tensors.get("bookmarks") or [[]] * len(entry.loaders)
        within_pass = bool(position.batches) and not position.exhausted
        for sliced, record, by_rank in zip(self._progress.loaders.training, entry.loaders, bookmarks):
            own = [None if values is None else Bookmark.from_dict(values) for values in by_rank]
            sliced.resume(SavedPlace(record, own, entry.devices, within_pass))
        for sliced in self._progress.loaders.training:
            sliced.replay(range(position.loaded_in_epoch, position.epoch + position.exhausted))

    def _rewrite_counters(self, entry: Entry) -> None:
        trainer = self._trainer
        position = self._progress.position
        loop = self._epoch_loop
        for each in (self._fit_loop, loop, loop.val_loop):
            versions.end_restart(each)
        versions.set_count(loop.batch_progress.total, position.total_batches)
        loop.batch_progress.reset_on_run()
        loop.val_loop.batch_progress.reset()
        loop._batches_that_stepped = position.logged_steps
        optimizers = self._progress.optimizers
        optimizers.steps = list(entry.optimizer_steps) or [trainer.global_step] * len(optimizers.steps)
        device = self._parallelism.home.device
        for name, value in entry.callback_metrics.items():
            trainer._logger_connector._callback_metrics[name] = as_scalar(value, widest_float(device), device)

    # Its epoch

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """A resumed epoch's start hooks run again, for what they set that no checkpoint holds, such as a curriculum.

        What they do to weights, rates, schedulers and callbacks has been done once already, and is taken back.
        """
        trainer = self._trainer
        module = self._parallelism.module
        hooked = [callback for callback in all_callbacks(trainer) if overrides(callback, "on_train_epoch_start")]
        has_hooks = hooked or overrides(module, "on_train_epoch_start")
        if self.saved is None or not self._progress.position.started or not has_hooks:
            yield
            return
        weights = {
            name: copy_to_host(value)
            for name, value in module.state_dict().items()
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        }
        rates = [(group, copy.copy(group["lr"])) for each in trainer.optimizers for group in each.param_groups]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        stateful: list[_Stateful[str]] = [*schedulers, *hooked]
        states = [(each, copy.deepcopy(each.state_dict())) for each in stateful]
        with Patches() as patches:
            if self.saved.entry.switches is not None:  # What it unfroze is back, and its parameter groups are there.
                for finetuning in callbacks_of(trainer, "BaseFinetuning"):
                    patches.mute(finetuning, "on_train_epoch_start")
            yield
        module.load_state_dict(weights, strict=False)
        for each, state in states:
            if state:
                each.load_state_dict(state)
        for group, rate in rates:
            group["lr"] = rate

    def restore_running_values(self, saved: SavedFit) -> None:
        """Restore metrics and gradients, both of which can outlast an epoch."""
        unused = saved.tensors.get("gradients", {})
        for name, gradient in (saved.tensors.get("used_gradients", {}) | unused).items():
            parameter = self._parallelism.module.get_parameter(name)
            parameter.grad = placed_like(parameter, gradient)
        if unused:
            self._progress.optimizers.note_backward()
        self._progress.metrics.resume(saved.tensors.get("metrics", {}), self._parallelism.group, self._notes)
        if not saved.entry.has_metrics:
            self._notes.warn(
                "lost metrics",
                "The checkpoint was saved after a rank had failed, without the states of torchmetrics metrics. Their "
                "values for this epoch cover only the batches from here on.",
            )

    def go_to_batch(self, entry: Entry, fetcher: _DataFetcher) -> None:
        self._seek(entry)
        position = self._progress.position
        versions.set_count(self._epoch_loop.batch_progress.current, position.batches)
        self._epoch_loop.batch_progress.is_last_batch = position.exhausted
        self._progress.logs.resume(entry.epoch_logs)
        self._trainer._logger_connector._first_loop_iter = False  # Or the next self.log would reset the epoch's values.
        self._progress.bookmarks = [sliced.saved_bookmark() for sliced in self._progress.loaders.training]
        if position.exhausted:
            return

        iter(fetcher)
        fetched = position.batches
        if takes_iterator(self._parallelism.module, "training_step"):  # Each step may have taken several.
            fetched = position.cursors[0].batches
        fetcher.fetched += fetched
        fetcher.done |= fetcher.length is not None and fetched >= fetcher.length
        cycling = fetcher.combined_loader._iterator
        if cycling is not None and hasattr(cycling, "_consumed"):
            cycling._consumed = [done or cursor.lap > 0 for done, cursor in zip(cycling._consumed, position.cursors)]

    def _seek(self, entry: Entry) -> None:
        position = self._progress.position
        loaders = self._progress.loaders.training
        cursors = list(position.cursors)
        if len(cursors) != len(loaders):
            cursors = [self._cursor_after(position.batches, sliced.length) for sliced in loaders]
        batches = position.batches
        for number, (sliced, record) in enumerate(zip(loaders, entry.loaders)):
            if sliced.has_other_batch_size(record):
                cursors[number] = cursors[number]._replace(batches=sliced.batches_before(cursors[number]))
                if not cursors[number].lap:
                    batches = cursors[number].batches
        for sliced, cursor in zip(loaders, cursors):
            sliced.seek(cursor)
        self._progress.position = replace(position, batches=batches, cursors=tuple(cursors), ended="nothing")

    def _cursor_after(self, batches: int, length: int | None) -> Cursor:
        """A loader's place, for a checkpoint that has only the number of batches."""
        combined = self._fit_loop._combined_loader
        if length and combined is not None and combined._mode == "max_size_cycle":
            return Cursor(*divmod(batches, length), None)
        return Cursor(0, batches, None)
