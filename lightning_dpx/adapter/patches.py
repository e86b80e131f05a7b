"""Single methods that are replaced for the length of a call, on objects that cannot be given a subclass.

The user's module, callbacks and plugins keep their classes, whose names go into checkpoints. No method is replaced
twice, so the order here decides nothing.
"""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch.optim import Optimizer

from lightning_dpx.adapter.averaging import ValidationWeights
from lightning_dpx.adapter.hooks import as_in_hook, has_compiled_steps, has_transfer_hooks
from lightning_dpx.adapter.lightning_types import LightningModule, Trainer
from lightning_dpx.adapter.namespace import callbacks_of
from lightning_dpx.adapter.progress import Progress
from lightning_dpx.adapter.saving import Saver
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.dealing.guards import needs_order
from lightning_dpx.patching import Patches, attributes_set
from lightning_dpx.view.pending import Pending


def start_with(trainer: Trainer, start: Callable[..., object], patches: Patches) -> None:
    """Make the Trainer call ``start(run, model, ckpt_path, ...)`` once it knows its model and checkpoint."""
    patches.wrap(trainer, "_run", start)


def for_every_call(trainer: Trainer, steps: Steps, patches: Patches) -> None:
    home = steps.parallelism.home

    def for_one_rank(count: Callable[[object], int], batch: object) -> float:
        """The monitor multiplies by the world size."""
        return count(batch) / home.group.size if home.has_global_view else count(batch)

    for monitor in callbacks_of(trainer, "ThroughputMonitor"):
        for name in ("batch_size_fn", "length_fn"):
            if getattr(monitor, name) is not None:
                patches.wrap(monitor, name, for_one_rank)
    # Lightning's own handlers run collectives, wherever the signal happens to interrupt. They stay registered a little
    # longer than a subclass would last.
    patches.replace(trainer._signal_connector, "_sigterm_notifier_fn", steps.signals.on_sigterm)
    patches.replace(trainer._signal_connector, "_slurm_sigusr_handler_fn", steps.signals.on_requeue_signal)
    module = trainer.lightning_module
    if home.group.size > 1:
        patches.wrap(module, "_LightningModule__to_tensor", _as_logged)
    if has_transfer_hooks(trainer):
        patches.wrap(module, "_on_before_batch_transfer", steps.transfer)
        patches.wrap(module, "_apply_batch_transfer_handler", steps.transfer)
    if has_compiled_steps(module):  # Dynamo fails on the signature check inside self.log.
        patches.replace(module, "log", torch.compiler.disable(module.log))


def _as_logged(lightnings: Callable[..., object], value: object, name: str) -> object:
    """Lightning's clones, detaches and squeezes, each of which a pending sum would write down."""
    if type(value) is Pending and value.value is None and value.ndim == 0:
        return value.sums.detached_copy(value)
    return lightnings(value, name)


def for_fit(
    trainer: Trainer, steps: Steps, progress: Progress, saver: Saver, weights: ValidationWeights, patches: Patches
) -> None:
    module = trainer.lightning_module

    def after_epoch_hooks() -> None:
        """Monitoring callbacks come right after the module's hook, and read what it has logged."""
        steps.agree_on_epoch("on_train_epoch_end")
        progress.after_epoch_hooks()

    def before_update(hooks_and_clipping: Callable[..., None], model: LightningModule, optimizer: Optimizer) -> None:
        hooks_and_clipping(model, optimizer)
        progress.begin_change()
        steps.optimizers.before_update(optimizer)

    def save_after_the_module(save: Callable[..., None], *args: object) -> None:
        """Lightning would save before the module's own hook, which may update a moving average."""

        def later() -> None:
            with as_in_hook(module, "on_train_batch_end"):
                save(*args)

        steps.after_hooks.append(later)

    def link_unless_diverged(link: Callable[..., None], *args: object) -> None:
        if saver.guard.bad_keys:
            trainer.strategy.barrier()  # Linking ends with one too.
        else:
            link(*args)

    def with_trained_weights(save: Callable[..., None], *args: object, **kwargs: object) -> None:
        needs_order("saves a checkpoint")
        if steps.current is not None:
            steps.current.gather_live_tensors("a checkpoint")
        with weights.trained():
            save(*args, **kwargs)

    def after_meeting(write: Callable[..., None], *args: object, **kwargs: object) -> None:
        steps.parallelism.meet_before_write()
        write(*args, **kwargs)

    # Lightning inspects the step for each batch and for each `self.log`. A stored signature halves the time for that.
    if inspect.isfunction(step := inspect.unwrap(type(module).training_step)):
        patches.enter_context(attributes_set(step, {"__signature__": inspect.signature(step)}))
    patches.after(module, "on_train_epoch_end", after_epoch_hooks)
    patches.wrap(trainer.precision_plugin, "_after_closure", before_update)
    patches.wrap(trainer, "save_checkpoint", with_trained_weights)
    if steps.parallelism.shards_weights:  # A hook on one rank may still be reading the gradients.
        patches.wrap(trainer.precision_plugin, "clip_grad_by_value", after_meeting)
        patches.wrap(module, "optimizer_zero_grad", after_meeting)
    saver.save_again_after_validation(patches)
    for callback in trainer.checkpoint_callbacks:
        if steps.hooks.around["training_step"].exist:
            patches.wrap(callback, "on_train_batch_end", save_after_the_module)
        if getattr(callback, "save_last", None) == "link":
            patches.wrap(callback, "_link_checkpoint", link_unless_diverged)
    for monitor in callbacks_of(trainer, "LearningRateMonitor"):
        patches.wrap(monitor, "_extract_stats", steps.optimizers.with_scaled_rates)
    for averaging in callbacks_of(trainer, "WeightAveraging"):
        patches.after(averaging, "_swap_models", partial(weights.note_swap, averaging))
