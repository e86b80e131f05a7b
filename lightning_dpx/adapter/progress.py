"""Follow a fit's position, and the running values that belong to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.adapter.namespace import all_callbacks, callbacks_of
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.results import Logs, RunningValue
from lightning_dpx.checkpoint.entry import Phase, Position
from lightning_dpx.checkpoint.model_changes import changed_switches, pruned_names, read_switches
from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.sliced_loader import Cursor, GlobalBatch
from lightning_dpx.sync.metrics import Metrics, Snapshot
from lightning_dpx.sync.module_state import BufferSnapshot


@dataclass(frozen=True)
class RunningValues:
    """The epoch's logs and metrics at one moment."""

    logs: list[RunningValue]
    callback_metrics: dict[str, Tensor]
    metrics: Snapshot
    spent: set[str]  # Metrics that Lightning is about to reset.


@dataclass
class _Restart:
    """The moment before the batches of the optimizer step under way."""

    position: Position
    bookmarks: list[Bookmark | None]
    values: RunningValues | None = None
    buffers: BufferSnapshot | None = None


@dataclass(eq=False)
class Progress:
    """A fit's position, kept up to date by its loops, and the way back to a resumable one after a failure."""

    _trainer: Trainer
    loaders: Loaders
    logs: Logs
    metrics: Metrics
    optimizers: Optimizers

    def __post_init__(self) -> None:
        self._loop = self._trainer.fit_loop.epoch_loop
        self.position = self._start_of_epoch()
        self.bookmarks: list[Bookmark | None] = []  # Of the position, for each loader.
        self.switches: dict[str, bool] = {}  # That the run has changed.
        self.pruned_at_start: set[str] = set()
        self.has_failed = False
        self.is_half_done = False  # An update or a group of hooks is under way, which a failure could not take back.
        self._switches_at_start: dict[str, bool] = {}
        self.fetched: Sequence[GlobalBatch | None] = ()  # For the step under way, from each loader.
        self._frozen: RunningValues | None = None  # Set while the live values are not those of the position.
        self._restart: _Restart | None = None
        self._saves_on_failure = False

    def set_up(self) -> None:
        """Call once the module and all callbacks are known."""
        trainer = self._trainer
        self._switches_at_start = read_switches(trainer.lightning_module)
        self.pruned_at_start = pruned_names(trainer.lightning_module)
        has_option = any(getattr(callback, "save_on_exception", False) for callback in all_callbacks(trainer))
        self._saves_on_failure = has_option or bool(callbacks_of(trainer, "OnExceptionCheckpoint"))

    def note_switches(self) -> None:
        self.switches = changed_switches(self._trainer.lightning_module, self._switches_at_start)

    # Epochs

    def enter_epoch(self) -> None:
        self._frozen = None
        self.logs.rows_seen[True] = 0
        self.note_switches()

    def _start_of_epoch(self) -> Position:
        batches = self._loop.batch_progress.total.completed
        steps = self._loop._batches_that_stepped
        return Position(epoch=self._trainer.current_epoch, total_batches=batches, logged_steps=steps)

    def start_at_first_batch(self) -> None:
        cursors = (Cursor(),) * len(self.loaders.training)
        loaded_in = int(self._trainer.fit_loop._last_train_dl_reload_epoch)
        self.position = replace(self._start_of_epoch(), cursors=cursors, loaded_in_epoch=loaded_in, started=True)
        self._mark_between_passes()

    def _mark_between_passes(self) -> None:
        self.bookmarks = [sliced.between_passes() for sliced in self.loaders.training]

    def exhaust(self) -> None:
        """Note that the epoch has no more batches."""
        self.position = replace(self.position, exhausted=True)
        self._mark_between_passes()

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Mark the hooks at an epoch's end. If max_steps or should_stop has cut it short, a resume goes on with it."""
        if not self.position.exhausted:
            self.freeze()
        with self.changing():
            yield
        self.note_switches()
        if self.position.exhausted:
            self.position = self.position.next_epoch()

    def after_epoch_hooks(self) -> None:
        if self.position.exhausted:
            self.reach("ending")
        else:
            self.position = replace(self.position, ended="epoch")

    def end_fit(self) -> None:
        self.position = replace(self.position, ended="fit")

    # Batches

    def before_batch(self) -> None:
        if self.optimizers.has_pending_gradients:
            return
        self._restart = _Restart(self.position, self.bookmarks)
        if self._saves_on_failure:
            self._restart.values = self._read_values()
            self._restart.buffers = BufferSnapshot(self._trainer.lightning_module)

    def stepped(self, *, is_last: bool) -> None:
        fetched = self.fetched or [sliced.last_batch for sliced in self.loaders.training]  # Or by the step.
        self.fetched = ()
        cursors = (old if batch is None else batch.cursor for old, batch in zip(self.position.cursors, fetched))
        self.position = replace(
            self.position,
            batches=self._loop.batch_progress.current.ready,
            phase="stepped",
            cursors=tuple(cursors),
            total_batches=self._loop.batch_progress.total.ready,
        )
        self.bookmarks = [old if batch is None else batch.bookmark for old, batch in zip(self.bookmarks, fetched)]
        if is_last:
            self.exhaust()
        if not self.optimizers.has_pending_gradients:
            self._restart = None

    def reach(self, phase: Phase) -> None:
        self.position = replace(self.position, phase=phase, logged_steps=self._loop._batches_that_stepped)

    # Running values

    def freeze(self) -> None:
        """Keep the present running values for checkpoints, until ``thaw``."""
        self._frozen = self._read_values()

    def thaw(self) -> None:
        self._frozen = None

    def running_values(self) -> RunningValues:
        return self._frozen or self._read_values()

    def _read_values(self) -> RunningValues:
        trainer = self._trainer
        logging = trainer._logger_connector
        is_ending = self.position.phase == "ending"
        spent = self.logs.metrics_to_be_reset(training=False)
        if is_ending:
            spent |= self.logs.metrics_to_be_reset(training=True)
        has_new_step_values = self.position.phase == "stepped" and trainer.training
        updates = has_new_step_values and logging._first_loop_iter is not None
        callback_metrics = trainer.callback_metrics if updates else logging._callback_metrics
        logs = [] if is_ending else self.logs.running()
        return RunningValues(logs, dict(callback_metrics), Snapshot(self.metrics), spent)

    # Failures

    def begin_change(self) -> None:
        """Call before an update or a group of hooks: from here on, there is no way back."""
        self._restart = None
        self.is_half_done = True

    def end_change(self) -> None:
        self.is_half_done = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.begin_change()
        yield
        self.end_change()

    def roll_back(self, *, has_all_ranks: bool, has_trained_weights: bool) -> None:
        """After a failure, a checkpoint holds the last complete optimizer step, or says that it does not."""
        self.has_failed = True
        self.is_half_done |= not has_trained_weights
        if (restart := self._restart) is None:
            gradients_are_safe = self._trainer.validating and has_all_ranks
            self.is_half_done |= self.optimizers.has_pending_gradients and not gradients_are_safe
            return
        self.position = restart.position
        self.bookmarks = restart.bookmarks
        self._frozen = restart.values
        self.optimizers.forget_backward()
        if restart.buffers is not None:
            restart.buffers.restore()
