"""Follow a fit's position, and put it into checkpoints with all that the rest of the epoch needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_dpx.checkpoint.entry import TENSORS_KEY, Entry, Phase, Position
from lightning_dpx.checkpoint.pruning import pruned_names, pruning_state
from lightning_dpx.checkpoint.switches import changed_switches, read_switches
from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.feed import Cursor, Load
from lightning_dpx.strategies.seams import callbacks
from lightning_dpx.strategies.seams.averaging import ValidationWeights
from lightning_dpx.strategies.seams.results import is_scalar
from lightning_dpx.strategies.seams.resume import Resume
from lightning_dpx.sync.group import SAVING, Group
from lightning_dpx.sync.metrics import Snapshot
from lightning_dpx.sync.module_state import BufferSnapshot

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


@dataclass
class _Carried:
    """The running values of the epoch at one moment."""

    logs: list[tuple[Any, Any, Any]]
    callback_metrics: dict[str, Any]
    metrics: Snapshot
    spent: set[str]  # Metrics that Lightning is about to reset.


@dataclass
class _Restart:
    """The moment before the batches of the optimizer step under way."""

    position: Position
    bookmarks: list[Bookmark | None]
    carried: _Carried | None
    buffers: BufferSnapshot | None


class Progress:
    def __init__(self, run: "Run") -> None:
        self._run = run
        loop = run.trainer.fit_loop.epoch_loop
        self.position = Position(
            epoch=run.trainer.current_epoch,
            total_batches=loop.batch_progress.total.completed,
            logged_steps=loop._batches_that_stepped,
        )
        self.loads: list[Load | None] = []  # Of the batch under way, for each loader.
        self.bookmarks: list[Bookmark | None] = []  # Of the position, for each loader.
        self.validation_weights = ValidationWeights(run.trainer)
        self.pending_gradients = False  # A backward has run since the last optimizer step.
        self._unstepped: list[Any] = []  # The optimizers that have not used that backward yet.
        self.resume: Resume | None = None
        self._frozen: _Carried | None = None  # Set while the live values are not those of the position.
        self._last_whole: _Restart | None = None
        self._half_done = False  # An update or a group of hooks is under way, which a failure could not take back.
        self._first_switches: dict[str, bool] = {}
        self._switches: dict[str, bool] = {}
        self._first_pruned: set[str] = set()
        self._saves_on_failure = False

    def install(self) -> None:
        run, patches, trainer = self._run, self._run.patches, self._run.trainer
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._saves_on_failure = any(
            getattr(callback, "save_on_exception", False) or type(callback).__name__ == "OnExceptionCheckpoint"
            for callback in trainer.callbacks
        )
        self._first_switches, self._first_pruned = read_switches(run.module), pruned_names(run.module)
        self.validation_weights.install(patches)
        saved = trainer._checkpoint_connector._loaded_checkpoint.get(TENSORS_KEY, {})
        callbacks.take_up(trainer, saved.get("callbacks", {}), patches)
        patches.after(trainer._checkpoint_connector, "restore_loops", self._restored)
        patches.wrap(fit_loop, "run", lambda fit: self.resume.fit(fit) if self.resume else fit())
        patches.wrap(fit_loop, "on_advance_start", self._start_epoch)
        patches.replace(epoch_loop, "on_run_start", self._enter_epoch)
        patches.after(epoch_loop.batch_progress, "increment_processed", self._stepped)
        patches.before(epoch_loop.val_loop, "on_run_start", self._freeze)
        patches.wrap(epoch_loop.val_loop, "_on_evaluation_epoch_end", self._end_validation)
        patches.after(epoch_loop, "on_advance_end", self._settled)
        patches.wrap(fit_loop, "on_advance_end", self._end_epoch)
        patches.after(run.module, "on_train_epoch_end", self._after_epoch_hooks)
        patches.wrap(fit_loop, "on_run_end", self._end_fit)

    def _restored(self) -> None:
        if checkpoint := self._run.trainer._checkpoint_connector._loaded_checkpoint:
            self.resume = Resume.of(self._run, checkpoint)
        if self.resume is not None:
            self.position = self.resume.position
            self.resume.restore_model()
            self._note_switches()

    def _note_switches(self) -> None:
        self._switches = changed_switches(self._run.module, self._first_switches)

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._half_done = True
        if self.resume is None:
            start()
        else:
            self.resume.start_epoch(start)
        self._half_done = False

    def _enter_epoch(self, fetcher: Any) -> None:
        """Stands in for Lightning's ``on_run_start``, which would not start the first epoch's loaders again."""
        run, trainer = self._run, self._run.trainer
        loop = trainer.fit_loop.epoch_loop
        fetcher._start_profiler, fetcher._stop_profiler = loop._on_before_fetch, loop._on_after_fetch
        resume, self.resume, self._frozen = self.resume, None, None
        run.logs.rows_seen[True] = 0
        self._note_switches()
        if resume is not None:
            resume.restore_running_values()
        if resume is not None and resume.position.batches:
            resume.enter_epoch(fetcher)
            return
        self.position = Position(
            epoch=trainer.current_epoch,
            cursors=(Cursor(),) * len(run.loaders.training),
            total_batches=loop.batch_progress.total.completed,
            logged_steps=loop._batches_that_stepped,
            loaded_in_epoch=trainer.fit_loop._last_train_dl_reload_epoch,
            started=True,
        )
        self._mark_between_passes()
        iter(fetcher)

    def _mark_between_passes(self) -> None:
        self.bookmarks = [feed.between_passes() for feed in self._run.loaders.training]

    def note_backward(self) -> None:
        self.pending_gradients, self._unstepped = True, list(self._run.strategy.optimizers)

    def note_step(self, optimizer: Any) -> None:
        self.pending_gradients = False
        self._unstepped = [other for other in self._unstepped if other is not optimizer]

    def before_batch(self) -> None:
        if self.pending_gradients:
            return
        self._last_whole = _Restart(self.position, self.bookmarks, None, None)
        if self._saves_on_failure:
            self._last_whole.carried = self._carry()
            self._last_whole.buffers = BufferSnapshot(self._run.module)

    def begin_change(self) -> None:
        """Call before an update or a group of hooks: from here on, there is no way back."""
        self._last_whole = None
        self._half_done = True

    def end_change(self) -> None:
        self._half_done = False

    def _stepped(self) -> None:
        fit_loop = self._run.trainer.fit_loop
        loop = fit_loop.epoch_loop
        self.loads = self.loads or [feed.last_load for feed in self._run.loaders.training]  # The step has fetched.
        self.position = replace(
            self.position,
            batches=loop.batch_progress.current.processed,
            phase="stepped",
            exhausted=bool(loop._num_ready_batches_reached() or fit_loop._data_fetcher.done),
            cursors=tuple(old if load is None else load.cursor for old, load in zip(self.position.cursors, self.loads)),
            total_batches=loop.batch_progress.total.processed,
        )
        self.bookmarks = [old if load is None else load.bookmark for old, load in zip(self.bookmarks, self.loads)]
        if self.position.exhausted:
            self._mark_between_passes()
        self.loads = []
        if not self.pending_gradients:
            self._last_whole = None

    def _reach(self, phase: Phase) -> None:
        logged_steps = self._run.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.position = replace(self.position, phase=phase, logged_steps=logged_steps)

    def _end_validation(self, hooks: Callable[[], None]) -> None:
        counts = not self._run.trainer.sanity_checking
        if counts:
            self.begin_change()
        hooks()
        self._frozen = None
        if counts:
            self._reach("validated")

    def _settled(self) -> None:
        self._reach("settled")
        self.end_change()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        """Lightning also ends an epoch that max_steps or should_stop cut short. A resume goes on with that epoch."""
        if self._run.trainer.fit_loop._data_fetcher.done:
            self.position = replace(self.position, exhausted=True)
        if self.position.exhausted:
            self._mark_between_passes()
        else:
            self._freeze()
        self.begin_change()
        end()
        self.end_change()
        self._note_switches()
        if self.position.exhausted:
            self.position = self.position.next_epoch()

    def _after_epoch_hooks(self) -> None:
        if self.position.exhausted:
            self._reach("ending")
        else:
            self.position = replace(self.position, ended="epoch")

    def _end_fit(self, end: Callable[[], None]) -> None:
        self.begin_change()
        end()
        self.end_change()
        self.position = replace(self.position, ended="fit")

    def _freeze(self) -> None:
        self._frozen = self._carry()

    def _carry(self) -> _Carried:
        run, ending = self._run, self.position.phase == "ending"
        spent = run.logs.metrics_to_be_reset(training=False)
        spent |= run.logs.metrics_to_be_reset(training=True) if ending else set()
        callback_metrics = dict(run.trainer._logger_connector._callback_metrics)
        if (
            self.position.phase == "stepped"
            and run.trainer.training
            and run.trainer._logger_connector._first_loop_iter is not None
        ):
            callback_metrics = dict(run.trainer.callback_metrics)
        return _Carried([] if ending else run.logs.running(), callback_metrics, run.metrics.snapshot(), spent)

    def roll_back(self) -> None:
        """After a failure, a checkpoint holds the last whole optimizer step, or says that it does not."""
        self._half_done |= self.validation_weights.are_out_of_reach()
        restart = self._last_whole
        if restart is None:
            gradients_are_safe = self._run.trainer.validating and not self._run.group.broken
            self._half_done |= self.pending_gradients and not gradients_are_safe
            return
        self.position, self.bookmarks, self._frozen = restart.position, restart.bookmarks, restart.carried
        self.pending_gradients, self._unstepped = False, []
        if restart.buffers is not None:
            restart.buffers.restore()

    def _unused_gradients(self) -> dict[str, torch.Tensor]:
        run = self._run
        if not self._unstepped or run.group.broken:
            return {}
        run.crew.gradients.complete()
        waiting = {p for optimizer in self._unstepped for own in optimizer.param_groups for p in own["params"]}
        gradients = {name: p.grad for name, p in run.module.named_parameters() if p in waiting and p.grad is not None}
        return {name: gradient.detach().to("cpu", copy=True) for name, gradient in gradients.items()}

    def _used_gradients(self) -> dict[str, torch.Tensor]:
        """Gradients that an optimizer has stepped with, where nothing may clear them before the next step."""
        run = self._run
        is_manual = not run.module.automatic_optimization and not run.failed
        if not (is_manual or callbacks.will_step_without_backward(run.trainer)):
            return {}
        return {name: p.grad.to("cpu", copy=True) for name, p in run.module.named_parameters() if p.grad is not None}

    def entry(self, checkpoint: dict[str, Any], group: Group) -> Entry:
        """The checkpoint's entry. Any tensors that it needs go into ``checkpoint``. All ranks call this."""
        run = self._run
        pruning = pruning_state(run.module, pruned_names(run.module) - self._first_pruned)
        if self.resume is not None:  # Saved again before it has been taken up.
            _store(checkpoint, {**self.resume.tensors, "pruning": pruning})
            return replace(self.resume.entry, seed=run.seeds.base, call_seed=run.seeds.call, position=self.position)
        if run.trainer.training and not run.failed:  # At other times, parameters may be frozen only for the moment.
            self._note_switches()
        carried = self._frozen or self._carry()
        states = {name: state for name, state in carried.metrics.states().items() if name not in carried.spent}
        feeds = run.loaders.training
        # Ranks that slice one stream all stand at the same place in it.
        bookmarks = [
            bookmark.to_dict() if bookmark and (feed.verdict == "sharded" or group.rank == 0) else None
            for feed, bookmark in zip(feeds, self.bookmarks)
        ]
        ranks = [({}, bookmarks)] if group.broken else group.exchange(SAVING, (states, bookmarks))
        names = sorted({name for own, _ in ranks for name in own})
        by_loader = [list(column) for column in zip(*(own for _, own in ranks))]
        unused = self._unused_gradients()
        tensors = {
            "metrics": {name: [own[name] for own, _ in ranks if name in own] for name in names},
            "gradients": unused,
            "used_gradients": {name: value for name, value in self._used_gradients().items() if name not in unused},
            "bookmarks": by_loader if any(map(any, by_loader)) else None,
            "pruning": pruning,
            "callbacks": callbacks.unsaved_state(run.trainer),
        }
        _store(checkpoint, tensors)
        lost_streams = group.broken and any(feed.verdict == "sharded" and feed.has_own_state for feed in feeds)
        return Entry(
            seed=run.seeds.base,
            call_seed=run.seeds.call,
            position=self.position,
            whole=not (run.failed and (self._half_done or lost_streams)),
            should_stop=bool(run.trainer.should_stop),
            switches=self._switches,
            devices=run.crew.layout.devices,
            loaders=[feed.record() for feed in feeds],
            optimizer_steps=list(run.optimizers.steps),
            epoch_logs=[
                [list(key), _number(total), _number(weight), total is not None and total.dtype == torch.float64]
                for key, total, weight in carried.logs
            ],
            callback_metrics={
                name: float(value) for name, value in carried.callback_metrics.items() if is_scalar(value)
            },
            has_metrics=not (group.broken and states),
        )


def _store(checkpoint: dict[str, Any], tensors: dict[str, Any]) -> None:
    if needed := {name: value for name, value in tensors.items() if value}:
        checkpoint[TENSORS_KEY] = needed


def _number(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.item()
