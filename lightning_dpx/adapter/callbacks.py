"""What Lightning's own callbacks need in order to resume, and do not save themselves."""

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.namespace import callbacks_of, set_hyperparameter
from lightning_dpx.checkpoint.entry import TENSORS_KEY
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.patching import Patches


def unsaved_state(trainer: Trainer) -> dict[str, object]:
    state: dict[str, object] = {}
    for pruning in callbacks_of(trainer, "ModelPruning"):
        if pruning._original_layers:  # The lottery ticket, which an unseeded script would draw anew.
            state[pruning.state_key] = [layer["data"].state_dict() for layer in pruning._original_layers.values()]
    for finder in callbacks_of(trainer, "BatchSizeFinder"):
        state[finder.state_key] = finder.optimal_batch_size
    for finder in callbacks_of(trainer, "LearningRateFinder"):
        state[finder.state_key] = None  # The optimizer's state has the rate.
    return state


def fix_spike_detection(trainer: Trainer) -> None:
    """Call before the callbacks' states are loaded."""
    for detection in callbacks_of(trainer, "SpikeDetection"):
        vars(detection).setdefault("running", detection.running_mean)  # Its load_state_dict misspells this name.


def restore_unsaved_state(trainer: Trainer, patches: Patches) -> None:
    """Call before ``on_fit_start``, where a finder would search again and Lightning would lose the position."""
    state = trainer._checkpoint_connector._loaded_checkpoint.get(TENSORS_KEY, {}).get("callbacks", {})
    for pruning in callbacks_of(trainer, "ModelPruning"):
        for layer, saved in zip((pruning._original_layers or {}).values(), state.get(pruning.state_key, ())):
            layer["data"].load_state_dict(saved, assign=True)
    for finder in callbacks_of(trainer, "BatchSizeFinder", "LearningRateFinder"):
        if finder.state_key in state:
            patches.mute(finder, "on_fit_start")
    for finder in callbacks_of(trainer, "BatchSizeFinder"):
        if finder.state_key in state:
            finder.optimal_batch_size = state[finder.state_key]
            set_hyperparameter(trainer, finder._batch_arg_name, finder.optimal_batch_size)
    for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
        # on_train_end reads this, and a run that resumes after the BatchNorm epoch has never set it.
        averaging._accumulate_grad_batches = trainer.accumulate_grad_batches


def tie_lottery_tickets(trainer: Trainer) -> None:
    """Make each pruned weight one tensor with its lottery ticket. Call it once the model is pruned again.

    Lightning's reset does that where the ticket is on the model's device, and training then changes both.
    """
    for pruning in callbacks_of(trainer, "ModelPruning"):
        for layer in (pruning._original_layers or {}).values():
            for index, name in layer["names"]:
                weight = getattr(pruning._parameters_to_prune[index][0], f"{name}_orig", None)
                ticket = getattr(layer["data"], name)
                if weight is not None and weight.device == ticket.device and weight.equal(ticket):
                    weight.data = ticket.data


def will_step_without_backward(trainer: Trainer) -> bool:
    """Whether SWA's BatchNorm epoch is due, which ends with an optimizer step on the gradients left before it."""
    return any(
        averaging._model_contains_batch_norm and trainer.current_epoch >= averaging.swa_end
        for averaging in callbacks_of(trainer, "StochasticWeightAveraging")
    )


def refuse_meta_averages(trainer: Trainer) -> None:
    """Such a callback has copied the model in its ``setup``, before that had any values."""
    for averaging in (*callbacks_of(trainer, "WeightAveraging"), *callbacks_of(trainer, "StochasticWeightAveraging")):
        if averaging._average_model is not None and any(each.is_meta for each in averaging._average_model.parameters()):
            raise ConfigurationError(
                f"{type(averaging).__name__} has copied a model that is still on the meta device. Build the model on "
                "the CPU, or keep the average in a frozen module of its own."
            )
