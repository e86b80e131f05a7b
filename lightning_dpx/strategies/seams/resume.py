"""Take up a saved position.

Lightning's restart logic guesses the moment of a save from its counters, and often wrongly. Here it is switched off:
the counters are rewritten from the position, and whatever was still due at the save is done before the next batch.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_dpx.checkpoint.entry import KEY, TENSORS_KEY, Entry, Position, read_entry
from lightning_dpx.checkpoint.pruning import prune_again
from lightning_dpx.checkpoint.switches import set_switches
from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.feed import Cursor
from lightning_dpx.data.saved_place import SavedPlace
from lightning_dpx.patching import Patches
from lightning_dpx.strategies.seams import callbacks, host

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def _count(tracker: Any, value: int) -> None:
    tracker.reset()
    tracker.increment_by(value)


class Resume:
    def __init__(self, run: "Run", entry: Entry, position: Position, tensors: dict[str, Any]) -> None:
        self._run, self.entry, self.position, self.tensors = run, entry, position, tensors
        self._fit_loop, self._epoch_loop = run.trainer.fit_loop, run.trainer.fit_loop.epoch_loop

    @classmethod
    def of(cls, run: "Run", checkpoint: Mapping[str, Any]) -> "Resume | None":
        entry = read_entry(checkpoint)
        if entry.position is None:
            return None
        if KEY not in checkpoint and entry.position.batches:
            run.notes.warn(
                "stock checkpoint",
                f"This checkpoint was saved without dpx, {entry.position.batches} batches into an epoch whose order it "
                "does not record. Training goes on from that batch of the dpx order, so with shuffling some samples "
                "repeat in this epoch.",
            )
        if not entry.whole:
            run.notes.warn(
                "half-done checkpoint",
                "A failure left this checkpoint half-way through a step or its hooks, so this may not be the run "
                "that was saved. An earlier checkpoint resumes exactly.",
            )
        return cls(run, entry, entry.position, checkpoint.get(TENSORS_KEY, {}))

    def _move_to(self, position: Position) -> None:
        self.position = self._run.progress.position = position

    def _set_epoch(self, epoch: int) -> None:
        _count(self._fit_loop.epoch_progress.total, epoch)
        _count(self._fit_loop.epoch_progress.current, epoch)

    def restore_model(self) -> None:
        """Bring back what the run had done to the model, beyond its weights."""
        prune_again(self._run.module, self.tensors.get("pruning", {}))
        callbacks.tie_lottery_tickets(self._run.trainer)
        set_switches(self._run.module, self.entry.switches or {})

    def fit(self, fit: Callable[[], None]) -> None:
        self._enter_fit()
        loop = self._fit_loop
        if self._run.loaders.training and loop.max_batches != 0 and loop.done:
            self._wind_up()
        else:
            fit()

    def _wind_up(self) -> None:
        """Lightning skips a fit that has no step left, and with it the hooks that were still due, such as the one
        that puts averaged weights into the model."""
        loop, position = self._fit_loop, self.position
        in_epoch = position.batches > 0 and (loop.max_epochs == -1 or position.epoch < loop.max_epochs)
        if in_epoch and position.ended != "nothing":
            self._set_epoch(position.epoch + 1)
        if position.ended == "fit":
            return
        loop.reset()
        loop.on_run_start()
        if in_epoch and position.ended == "nothing":
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
        loop.on_run_end()

    def _enter_fit(self) -> None:
        run, position, epoch_loop = self._run, self.position, self._epoch_loop
        for loop in (self._fit_loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        _count(epoch_loop.batch_progress.total, position.total_batches)
        epoch_loop.batch_progress.reset_on_run()
        epoch_loop.val_loop.batch_progress.reset()
        epoch_loop._batches_that_stepped = position.logged_steps
        run.optimizers.steps = list(self.entry.optimizer_steps) or [run.trainer.global_step] * len(run.optimizers.steps)
        device = run.crew.home.device
        saved = {
            name: torch.tensor(value, dtype=torch.float64).to(device)
            for name, value in self.entry.callback_metrics.items()
        }
        run.trainer._logger_connector._callback_metrics.update(saved)
        # Other reasons to stop, such as a time limit or a preemption, do not outlast the job.
        if self.entry.should_stop is not False and callbacks.has_stopped_early(run.trainer):
            run.trainer.should_stop = True
            run.notes.add("stopped early", "EarlyStopping has ended this run. Leave that callback out to train on.")

        # train_dataloader() is called as of the epoch in which the unbroken run last called it.
        self._set_epoch(position.loaded_in_epoch if self.entry.devices else position.epoch)
        self._fit_loop.setup_data()
        self._set_epoch(position.epoch)
        if position.phase == "ending":
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._move_to(position.next_epoch())
            self._set_epoch(self.position.epoch)
        bookmarks = self.tensors.get("bookmarks") or [[]] * len(self.entry.loaders)
        within_pass = bool(self.position.batches) and not self.position.exhausted
        for feed, record, by_rank in zip(run.loaders.training, self.entry.loaders, bookmarks):
            own = [saved and Bookmark.from_dict(saved) for saved in by_rank]
            feed.resume(SavedPlace(record, own, self.entry.devices, within_pass))
        for feed in run.loaders.training:
            feed.replay(range(position.loaded_in_epoch, self.position.epoch + self.position.exhausted))

    def start_epoch(self, start: Callable[[], None]) -> None:
        """Run the epoch's start hooks again, for what they set that no checkpoint holds, such as a curriculum.

        What they do to weights, rates, schedulers and callbacks has been done once already, and is taken back.
        """
        run = self._run
        hooked = [each for each in run.trainer.callbacks if host.overrides(each, "on_train_epoch_start")]
        if not (self.position.started and (hooked or host.overrides(run.module, "on_train_epoch_start"))):
            start()
            return
        state = {
            name: value.to("cpu", copy=True)
            for name, value in run.module.state_dict().items()
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        }
        groups = [(group, copy.copy(group["lr"])) for each in run.strategy.optimizers for group in each.param_groups]
        stateful = [config.scheduler for config in run.strategy.lr_scheduler_configs] + hooked
        states = [copy.deepcopy(each.state_dict()) for each in stateful]
        with Patches() as patches:
            if self.entry.switches is not None:  # What it unfroze is back, and its parameter groups are there.
                for finetuning in host.callbacks_of(run.trainer, "BaseFinetuning"):
                    patches.mute(finetuning, "on_train_epoch_start")
            start()
        run.module.load_state_dict(state, strict=False)
        for each, saved in zip(stateful, states):
            if saved:
                each.load_state_dict(saved)
        for group, rate in groups:
            group["lr"] = rate

    def restore_running_values(self) -> None:
        """Metrics, and gradients that wait for an optimizer. Both can outlast an epoch."""
        run = self._run
        unused = self.tensors.get("gradients", {})
        for name, gradient in {**self.tensors.get("used_gradients", {}), **unused}.items():
            parameter = run.module.get_parameter(name)
            parameter.grad = gradient.to(parameter)
        if unused:
            run.progress.note_backward()
        run.metrics.resume(self.tensors.get("metrics", {}), run.group, run.notes)
        if not self.entry.has_metrics:
            run.notes.warn(
                "lost metrics",
                "The checkpoint was saved after a rank had failed, without the states of torchmetrics metrics. Their "
                "values for this epoch cover only the batches from here on.",
            )

    def enter_epoch(self, fetcher: Any) -> None:
        """Go to the saved batch, and do what was due after it."""
        run, loop = self._run, self._epoch_loop
        self._seek()
        position = self.position
        _count(loop.batch_progress.current, position.batches)
        loop.batch_progress.is_last_batch = position.exhausted
        run.logs.resume(self.entry.epoch_logs)
        run.trainer._logger_connector._first_loop_iter = False  # Or the next self.log would reset the epoch's values.
        run.progress.bookmarks = [feed.saved_bookmark() for feed in run.loaders.training]
        if not position.exhausted:
            iter(fetcher)
            # A step that fetches for itself may have taken several batches.
            fetches_itself = host.takes_iterator(run.module, "training_step")
            fetched = position.cursors[0].batches if fetches_itself else position.batches
            fetcher.fetched += fetched
            fetcher.done |= fetcher.length is not None and fetched >= fetcher.length
            if hasattr(iterator := fetcher.combined_loader._iterator, "_consumed"):
                iterator._consumed = [
                    done or cursor.lap > 0 for done, cursor in zip(iterator._consumed, position.cursors)
                ]
        if position.phase != "settled":
            loop._skip_next_val = position.phase == "validated"
            loop.on_advance_end(fetcher)

    def _seek(self) -> None:
        position, feeds = self.position, self._run.loaders.training
        cursors = list(position.cursors)
        if len(cursors) != len(feeds):  # Only the number of batches is known.
            cycles = self._fit_loop._combined_loader._mode == "max_size_cycle"
            cursors = [
                Cursor(*divmod(position.batches, (cycles and feed.length) or position.batches + 1), None)
                for feed in feeds
            ]
        for number, (feed, saved) in enumerate(zip(feeds, self.entry.loaders)):
            if feed.has_other_batch_size(saved):
                cursors[number] = cursors[number]._replace(batches=feed.batches_before(cursors[number]))
                if not cursors[number].lap:
                    position = replace(position, batches=cursors[number].batches)
        for feed, cursor in zip(feeds, cursors):
            feed.seek(cursor)
        self._move_to(replace(position, cursors=tuple(cursors), ended="nothing"))
