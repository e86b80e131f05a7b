"""The reasons for slices that can be seen before a step has run."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn

from lightning_dpx.adapter.hooks import has_compiled_steps, is_users
from lightning_dpx.adapter.namespace import all_callbacks
from lightning_dpx.adapter.rank_watch import is_collective
from lightning_dpx.checkpoint.entry import Entry
from lightning_dpx.options import Options
from lightning_dpx.parallel.replicas import is_compiled
from lightning_dpx.step.reading import Reading, own_names
from lightning_dpx.view_choice import ViewChoice

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_RANKS = ("global_rank", "local_rank", "get_rank")
_SIZES = ("world_size", "get_world_size")
_OTHER_STAGES = {
    "fit": ("test", "predict"),
    "validate": ("train", "fit", "test", "predict"),
    "test": ("train", "fit", "validation", "predict"),
}


def choices_for(call: str, options: Options, saved: Entry) -> tuple[ViewChoice, ViewChoice]:
    """For training, and for evaluation or prediction."""
    if call == "predict":  # predict_step often writes files.
        choice = ViewChoice(is_global=False, reason="prediction handles each row once in the whole job")
        return choice, choice
    training = ViewChoice.of_option(options.view)
    evaluation = ViewChoice.of_option(options.view)
    for stage, choice in (("training", training), ("evaluation", evaluation)):
        for name, value in options.for_slices().items():
            if name != "deal_batches" or choice is evaluation:
                choice.take_slices(f"of {name}={value!r}")
        if call == "fit" and choice.may_change:
            choice.last_used = saved.views.get(stage)
            if choice.last_used == "slice":
                choice.take_slices("the checkpoint was written on slices")
    return training, evaluation


def look_at_code(trainer: Trainer, training: ViewChoice, evaluation: ViewChoice) -> None:
    """Call once the module and all callbacks are known."""
    module = trainer.lightning_module
    call = trainer.state.fn
    if has_compiled_code(module):
        training.take_slices("the model is compiled or scripted")
        evaluation.take_slices("the model is compiled or scripted")
    stages = {"test" if call == "test" else "validation": evaluation}
    if call == "fit":
        stages["train"] = training
    stages = {stage: choice for stage, choice in stages.items() if choice.is_global and choice.may_change}
    if not stages:
        return

    assert call is not None
    holders = [module, *all_callbacks(trainer), *filter(None, [vars(trainer)["datamodule"]])]
    hooks = [
        (name, hook)
        for holder in holders
        for name in dir(holder)
        if name.startswith("on_") and not any(stage in name for stage in _OTHER_STAGES[call])
        if is_users(hook := inspect.getattr_static(holder, name))
    ]
    # A collective at an epoch's end would count each row once a rank, and by then it is too late.
    functions = Reading([hook for _, hook in hooks], holders, follows_objects=True).functions
    collectives = sorted(function.__name__ for function in functions if is_collective(function))
    for stage, choice in stages.items():
        if collectives:
            choice.take_slices(f"a hook calls the collective {collectives[0]}")
        elif reason := _for_ranks(stage, hooks, holders):
            choice.take_slices(reason)


def _for_ranks(stage: str, hooks: Sequence[tuple[str, object]], holders: Sequence[object]) -> str | None:
    """The first of ``holders`` is the module."""

    def reading(*beginnings: str) -> Reading:
        return Reading([hook for name, hook in hooks if name.startswith(beginnings)], holders, follows_objects=False)

    # Only the step's own lines: what it calls often reads the rank behind a setting, and the trial will tell.
    step = "training_step" if stage == "train" else f"{stage}_step"
    if read := sorted(own_names(getattr(holders[0], step)).intersection([*_RANKS, *_SIZES])):
        return f"{step} reads {read[0]}"
    of_batches = reading(
        "on_before_batch_transfer", "on_after_batch_transfer", f"on_{stage}_batch", f"on_{stage}_epoch_end"
    )
    if not of_batches.names.isdisjoint(_SIZES):
        return "a hook that handles batches or their results reads world_size"
    if stage != "train" and reading(f"on_{stage}_epoch_end", f"on_{stage}_end").uses_beyond_comparing(_RANKS):
        return "a hook at the epoch's end works with each rank's own results"
    return None


def has_compiled_code(module: nn.Module) -> bool:
    forwards = (vars(each).get("forward") for each in module.modules())
    has_compiled_forward = any(hasattr(each, "_torchdynamo_orig_callable") for each in forwards)
    return has_compiled_steps(module) or any(map(is_compiled, module.modules())) or has_compiled_forward


def variables_of_step(trainer: Trainer, hook: str) -> list[object]:
    """The globals and closures that a step names, where it may count its calls or keep results."""
    module = trainer.lightning_module
    variables = Reading([getattr(module, hook)], [module], follows_objects=False).variables
    return [each for each in variables if type(each) in (list, dict, set) or isinstance(each, nn.Module)]
