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
from lightning_dpx.data.feed import Cursor
from lightning_dpx.strategies.seams import host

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
        return cls(run, entry, entry.position, checkpoint.get(TENSORS_KEY, {}))

    def _move_to(self, position: Position) -> None:
        self.position = self._run.progress.position = position

    def _set_epoch(self, epoch: int) -> None:
        _count(self._fit_loop.epoch_progress.total, epoch)
        _count(self._fit_loop.epoch_progress.current, epoch)

    def enter_fit(self) -> None:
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

        # train_dataloader() is called as of the epoch in which the unbroken run last called it.
        self._set_epoch(position.loaded_in_epoch if self.entry.devices else position.epoch)
        self._fit_loop.setup_data()
        self._set_epoch(position.epoch)
        if position.phase == "ending":
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._move_to(position.next_epoch())
            self._set_epoch(self.position.epoch)
        self._compare_loaders()
        for feed in run.loaders.training:
            feed.replay(range(position.loaded_in_epoch, self.position.epoch + self.position.exhausted))

    def _compare_loaders(self) -> None:
        for feed, saved in zip(self._run.loaders.training, self.entry.loaders):
            if saved["samples"] != feed.samples and feed.verdict == "sliced":
                self._run.notes.warn(
                    f"resumed {feed.name} length",
                    f"The {feed.name} dataset had {saved['samples']} samples at the checkpoint and has {feed.samples} "
                    "now. Its order changes with its length, so this is not the run that was saved.",
                )
            if saved["global_batch"] != feed.global_batch and feed.verdict != "undecided":
                self._run.notes.warn(
                    f"resumed {feed.name} batch",
                    f"The {feed.name} global batch was {saved['global_batch']} at the checkpoint and is "
                    f"{feed.global_batch} now. Training goes on from the same sample, but this is not the run that "
                    "was saved.",
                )

    def start_epoch(self, start: Callable[[], None]) -> None:
        """Run the epoch's start hooks again, for what they set that no checkpoint holds, such as a curriculum.

        What they do to the weights, rates and schedulers has been done once already, and is taken back.
        """
        run = self._run
        if not (self.position.batches and host.has_user_hook(run.trainer, ["on_train_epoch_start"])):
            start()
            return
        state = {k: v.to("cpu", copy=True) for k, v in run.module.state_dict().items() if isinstance(v, torch.Tensor)}
        groups = [(group, copy.copy(group["lr"])) for each in run.strategy.optimizers for group in each.param_groups]
        schedulers = [(c.scheduler, copy.deepcopy(c.scheduler.state_dict())) for c in run.strategy.lr_scheduler_configs]
        start()
        run.module.load_state_dict(state, strict=False)
        for scheduler, saved in schedulers:
            scheduler.load_state_dict(saved)
        for group, rate in groups:
            group["lr"] = rate

    def restore_metrics(self) -> None:
        run = self._run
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
        self.restore_metrics()
        run.trainer._logger_connector._first_loop_iter = False  # Or the next self.log would reset the epoch's values.
        for name, gradient in self.tensors.get("gradients", {}).items():
            parameter = run.module.get_parameter(name)
            parameter.grad = gradient.to(parameter)
            run.progress.note_backward()
        if not position.exhausted:
            iter(fetcher)
            fetcher.fetched += position.batches
            fetcher.done |= fetcher.length is not None and position.batches >= fetcher.length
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
            if saved["global_batch"] != feed.global_batch and feed.verdict != "undecided":
                cursors[number] = cursors[number]._replace(batches=feed.batches_before(cursors[number]))
                if not cursors[number].lap:
                    position = replace(position, batches=cursors[number].batches)
        for feed, cursor in zip(feeds, cursors):
            feed.seek(cursor)
        self._move_to(replace(position, cursors=tuple(cursors)))
