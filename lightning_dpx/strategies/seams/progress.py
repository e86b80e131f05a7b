"""Follow a fit's position, and put it into checkpoints with all that the rest of the epoch needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_dpx.checkpoint.entry import TENSORS_KEY, Entry, Phase, Position
from lightning_dpx.data.feed import Cursor, Load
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
        self.pending_gradients = False  # A backward has run since the last optimizer step.
        self._unstepped: list[Any] = []  # The optimizers that have not used that backward yet.
        self.resume: Resume | None = None
        self._frozen: _Carried | None = None  # Set while the live values are not those of the position.
        self._last_whole: tuple[Position, _Carried | None, BufferSnapshot | None] | None = None
        self._saves_on_failure = False

    def install(self) -> None:
        run, patches, trainer = self._run, self._run.patches, self._run.trainer
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._saves_on_failure = any(
            getattr(callback, "save_on_exception", False) or type(callback).__name__ == "OnExceptionCheckpoint"
            for callback in trainer.callbacks
        )
        patches.after(trainer._checkpoint_connector, "restore_loops", self._restored)
        patches.before(fit_loop, "run", lambda: self.resume.enter_fit() if self.resume else None)
        patches.wrap(
            fit_loop, "on_advance_start", lambda start: self.resume.start_epoch(start) if self.resume else start()
        )
        patches.replace(epoch_loop, "on_run_start", self._enter_epoch)
        patches.after(epoch_loop.batch_progress, "increment_processed", self._stepped)
        patches.before(epoch_loop.val_loop, "on_run_start", self._freeze)
        patches.after(epoch_loop.val_loop, "_on_evaluation_epoch_end", self._validated)
        patches.after(epoch_loop, "on_advance_end", lambda: self._reach("settled"))
        patches.wrap(fit_loop, "on_advance_end", self._end_epoch)
        patches.after(
            run.module, "on_train_epoch_end", lambda: self._reach("ending") if self.position.exhausted else None
        )

    def _restored(self) -> None:
        if checkpoint := self._run.trainer._checkpoint_connector._loaded_checkpoint:
            self.resume = Resume.of(self._run, checkpoint)
            self.position = self.resume.position if self.resume else self.position

    def _enter_epoch(self, fetcher: Any) -> None:
        """Stands in for Lightning's ``on_run_start``, which would not start the first epoch's loaders again."""
        run, trainer = self._run, self._run.trainer
        loop = trainer.fit_loop.epoch_loop
        fetcher._start_profiler, fetcher._stop_profiler = loop._on_before_fetch, loop._on_after_fetch
        resume, self.resume, self._frozen = self.resume, None, None
        run.logs.rows_seen[True] = 0
        if resume is not None and resume.position.batches:
            resume.enter_epoch(fetcher)
            return
        if resume is not None:
            resume.restore_metrics()
        self.position = Position(
            epoch=trainer.current_epoch,
            cursors=(Cursor(),) * len(run.loaders.training),
            total_batches=loop.batch_progress.total.completed,
            logged_steps=loop._batches_that_stepped,
            loaded_in_epoch=trainer.fit_loop._last_train_dl_reload_epoch,
        )
        iter(fetcher)

    def note_backward(self) -> None:
        self.pending_gradients, self._unstepped = True, list(self._run.strategy.optimizers)

    def note_step(self, optimizer: Any) -> None:
        self.pending_gradients = False
        self._unstepped = [other for other in self._unstepped if other is not optimizer]

    def before_batch(self) -> None:
        if not self.pending_gradients:
            exact = self._saves_on_failure
            self._last_whole = (
                self.position,
                self._carry() if exact else None,
                BufferSnapshot(self._run.module) if exact else None,
            )

    def _stepped(self) -> None:
        loop = self._run.trainer.fit_loop.epoch_loop
        self.position = replace(
            self.position,
            batches=loop.batch_progress.current.processed,
            phase="stepped",
            exhausted=bool(loop._num_ready_batches_reached()),
            cursors=tuple(old if load is None else load.cursor for old, load in zip(self.position.cursors, self.loads)),
            total_batches=loop.batch_progress.total.processed,
        )
        self.loads = []
        if not self.pending_gradients:
            self._last_whole = None

    def _reach(self, phase: Phase) -> None:
        logged_steps = self._run.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.position = replace(self.position, phase=phase, logged_steps=logged_steps)

    def _validated(self) -> None:
        self._frozen = None
        if not self._run.trainer.sanity_checking:
            self._reach("validated")

    def _end_epoch(self, end: Callable[[], None]) -> None:
        """Lightning also ends an epoch that max_steps or should_stop cut short. A resume goes on with that epoch."""
        if self._run.trainer.fit_loop._data_fetcher.done:
            self.position, self._last_whole = replace(self.position, exhausted=True), None
        if not self.position.exhausted:
            self._freeze()
        end()
        if self.position.exhausted:
            self.position = self.position.next_epoch()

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
        """After a failure, a checkpoint holds the last whole optimizer step."""
        if self._last_whole is not None:
            self.position, self._frozen, buffers = self._last_whole
            self.pending_gradients, self._unstepped = False, []
            if buffers is not None:
                buffers.restore()

    def _unused_gradients(self) -> dict[str, torch.Tensor]:
        run = self._run
        if not self._unstepped or run.group.broken:
            return {}
        run.crew.gradients.complete()
        waiting = {p for optimizer in self._unstepped for own in optimizer.param_groups for p in own["params"]}
        gradients = {name: p.grad for name, p in run.module.named_parameters() if p in waiting and p.grad is not None}
        return {name: gradient.detach().to("cpu", copy=True) for name, gradient in gradients.items()}

    def entry(self, checkpoint: dict[str, Any], group: Group) -> Entry:
        """The checkpoint's entry. Any tensors that it needs go into ``checkpoint``. All ranks call this."""
        run = self._run
        if self.resume is not None:  # Saved again before it has been taken up.
            checkpoint.update({TENSORS_KEY: self.resume.tensors} if self.resume.tensors else {})
            return replace(self.resume.entry, seed=run.seed, position=self.position)
        carried = self._frozen or self._carry()
        tensors: dict[str, Any] = {}
        states = {name: state for name, state in carried.metrics.states().items() if name not in carried.spent}
        ranks = [] if group.broken else group.exchange(SAVING, states)
        if names := sorted({name for own in ranks for name in own}):
            tensors["metrics"] = {name: [own[name] for own in ranks if name in own] for name in names}
        if gradients := self._unused_gradients():
            tensors["gradients"] = gradients
        checkpoint.update({TENSORS_KEY: tensors} if tensors else {})
        return Entry(
            seed=run.seed,
            position=self.position,
            devices=run.crew.layout.devices,
            loaders=[{"samples": feed.samples, "global_batch": feed.global_batch} for feed in run.loaders.training],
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


def _number(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.item()
