"""Seams in the training loop."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_dpx.data.combining import combine
from lightning_dpx.strategies.backward import Backward
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.fetching import own_fetching
from lightning_dpx.strategies.seams.signals import stop_if_asked

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run

_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
# Hooks around the step that can log or stop. A run that has none needs only the step's own exchange.
_OTHER_HOOKS = (
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "lr_scheduler_step",
)


class _Fetcher:
    """Takes the loads out of Lightning's fetcher, and hands on the batch that its hooks expect."""

    def __init__(self, run: "Run", fetcher: Any, watched: bool) -> None:
        self._run, self._fetcher, self._watched = run, fetcher, watched

    @property
    def done(self) -> bool:
        return bool(self._fetcher.done)

    def __next__(self) -> tuple[Any, int, int]:
        run = self._run
        run.progress.before_batch()
        batch, batch_idx, dataloader_idx = next(self._fetcher)
        load, parts = combine(batch, run.crew.layout.devices, run.notes)
        run.progress.loads = parts
        place = ("train", run.trainer.current_epoch, run.progress.position.batches)
        return run.take(load, place, watched=self._watched), batch_idx, dataloader_idx


def install(run: "Run") -> None:
    trainer, patches = run.trainer, run.patches
    fit_loop, epoch_loop, logging = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer._logger_connector
    watched = host.has_user_hook(trainer, _BATCH_HOOKS)
    hooked = watched or host.has_user_hook(trainer, _OTHER_HOOKS)
    fetches_itself = host.takes_iterator(run.module, "training_step")
    saves: list[Callable[[], None]] = []

    def end_batch() -> None:
        if not trainer.training:
            return
        run.progress.end_change()
        if hooked:
            run.agree("the end of a training batch")
        run.release()
        while saves:
            saves.pop(0)()

    def save_later(save: Callable[..., None], *args: Any) -> None:
        saves.append(partial(host.call_as_hook, run.module, "on_train_batch_end", save, *args))

    def advance(advance: Callable[[Any], None], fetcher: Any) -> None:
        if not fetches_itself:
            advance(_Fetcher(run, fetcher, watched))
            return
        run.progress.before_batch()
        with own_fetching(run, ("train", trainer.current_epoch, run.progress.position.batches)):
            advance(fetcher)

    def begin_batch(begin: Callable[..., None], batch: Any, *args: Any) -> None:
        if trainer.training and watched:
            run.batch.remember(batch)
        begin(batch, *args)

    def after_batch() -> None:
        if not (run.progress.pending_gradients and run.module.automatic_optimization):
            stop_if_asked(run)

    def start_epoch() -> None:
        run.agree("the start of an epoch")
        run.crew.before_epoch()

    patches.before(fit_loop, "on_advance_start", lambda: run.seed_hooks("epoch", trainer.current_epoch))
    patches.after(fit_loop, "on_advance_start", start_epoch)
    patches.wrap(epoch_loop, "advance", advance)
    patches.replace(epoch_loop, "_broadcast_sigterm_tensor", lambda: None)  # The flag travels with the step.
    patches.wrap(logging, "on_batch_start", begin_batch)
    patches.before(logging, "on_batch_end", end_batch)
    patches.wrap(epoch_loop.automatic_optimization, "_make_closure", partial(_make_closure, run))
    patches.wrap(run.strategy.precision_plugin, "_after_closure", partial(_before_update, run))
    # Monitoring callbacks come right after the module's hook, and read what it has logged.
    patches.after(run.module, "on_train_epoch_end", lambda: run.logs.end_epoch("on_train_epoch_end"))
    patches.before(fit_loop, "on_advance_end", lambda: run.seed_hooks("epoch end", trainer.current_epoch))
    patches.after(fit_loop, "on_advance_end", run.crew.after_epoch)
    run.progress.install()  # Inside the two below, so that a stop saves a position that is up to date.
    patches.after(epoch_loop, "on_advance_end", after_batch)
    patches.after(fit_loop, "on_advance_end", lambda: stop_if_asked(run))

    for callback in trainer.checkpoint_callbacks:
        if watched:  # Lightning would save before the module's own hook, which may update a moving average.
            patches.wrap(callback, "on_train_batch_end", save_later)
        if getattr(callback, "save_last", None) == "link":
            patches.wrap(callback, "_link_checkpoint", partial(_link_unless_diverged, run))
    if trainer._val_check_time_interval is not None:  # Each rank has its own clock.
        patches.wrap(epoch_loop, "_should_check_val_fx", lambda due, fetcher: run.strategy.broadcast(due(fetcher)))
    if run.options.lr_scaling != "none":
        _show_scaled_rates(run)


def _make_closure(run: "Run", make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
    """Lightning's closure runs one forward, then zero_grad, then one backward. The strategy's step does all three."""
    trainer = run.trainer
    closure = make(kwargs, optimizer, batch_idx)
    zero_grad, wanted = closure._zero_grad_fn, closure._backward_fn is not None
    result_type = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls
    call_strategy = host.find(run.strategy.namespace, "trainer.call._call_strategy_hook")

    def step() -> Any:
        run.backward = Backward(run, optimizer, zero_grad, trainer.accumulate_grad_batches, wanted)
        output = call_strategy(trainer, "training_step", *kwargs.values())
        run.backward = None
        return result_type.from_training_step_output(output, trainer.accumulate_grad_batches)

    closure._step_fn, closure._zero_grad_fn, closure._backward_fn = step, None, None
    return closure


def _before_update(run: "Run", hooks: Callable[..., None], module: Any, optimizer: Any) -> None:
    """The last moment before the weights change, after the user's hooks and clipping."""
    hooks(module, optimizer)
    run.progress.begin_change()
    run.optimizers.rates.reapply()
    run.optimizers.fusing.align_gradients(optimizer)


def _link_unless_diverged(run: "Run", link: Callable[..., None], *args: Any) -> None:
    run.strategy.barrier() if run.guard.bad_keys else link(*args)  # Linking ends with a barrier too.


def _show_scaled_rates(run: "Run") -> None:
    def scaled(read: Callable[..., Any], *args: Any) -> Any:
        with run.optimizers.scaled(run.strategy.optimizers):
            return read(*args)

    for monitor in host.callbacks_of(run.trainer, "LearningRateMonitor"):
        run.patches.wrap(monitor, "_extract_stats", scaled)
