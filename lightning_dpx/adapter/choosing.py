"""The selectors of a Trainer call, and the reasons for slices that can be seen before a step has run."""

import builtins
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lightning_dpx.adapter.hooks import batch_hooks_of, has_compiled_steps, hook_holders, is_users
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.reading import Reading, own_names
from lightning_dpx.checkpoint.entry import Entry
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.replicas import is_compiled
from lightning_dpx.step.selector import Selector

# The beginnings of the names of torch's collectives that join what the ranks have.
JOINING = ("all_reduce", "all_gather", "all_to_all", "gather", "reduce", "scatter", "send", "recv", "isend", "irecv")
_WRAPPERS = ("gather_all_tensors", "_sync_ddp", "_sync_ddp_if_available", "_all_gather_ddp_if_available")
_RANKS = ("global_rank", "local_rank", "get_rank")
_SIZES = ("world_size", "get_world_size")
_OTHER_STAGES = {
    "fit": ("test", "predict"),
    "validate": ("train", "fit", "test", "predict"),
    "test": ("train", "fit", "validation", "predict"),
}


@dataclass
class Selectors:
    """Training and evaluation choose their views apart. Prediction counts as evaluation."""

    training: Selector
    evaluation: Selector
    active: Selector  # Of the stage under way.

    @classmethod
    def of_call(cls, call: str, parallelism: Parallelism, saved: Entry) -> "Selectors":
        options = parallelism.options

        def selector(stage: str) -> Selector:
            if call == "predict":  # predict_step often writes files.
                made = Selector(stage, "auto", parallelism.group, parallelism.notes)
                made.report("prediction handles each row once in the whole job")
                return made
            earlier = saved.views.get(stage) if call == "fit" else None
            made = Selector(stage, options.view, parallelism.group, parallelism.notes, earlier)
            for name, value in options.for_slices().items():
                if name != "deal_batches" or stage == "evaluation":
                    made.report(f"of {name}={value!r}")
            return made

        training, evaluation = selector("training"), selector("evaluation")
        return cls(training, evaluation, training if call == "fit" else evaluation)

    @property
    def is_any_global(self) -> bool:
        return self.training.is_global or self.evaluation.is_global

    @property
    def has_run_global(self) -> bool:
        """Whether steps have left every rank with results of all rows."""
        return any(each.is_global and each.choice.has_run for each in (self.training, self.evaluation))


def is_collective(function: Callable[..., object], kinds: tuple[str, ...] = JOINING) -> bool:
    """Whether a function is one of torch's collectives. By default, a barrier or a broadcast does not count."""
    is_torchs = (function.__module__ or "").startswith("torch.distributed") and function.__name__.startswith(kinds)
    return is_torchs or function.__name__ in _WRAPPERS


def step_names_collectives(trainer: Trainer, step: str) -> bool:
    """Whether the code of a step or of its batch hooks leads to any of torch's collectives."""
    hooks = [getattr(trainer.lightning_module, step), *(getattr(*each) for each in batch_hooks_of(trainer, step))]
    functions = Reading(hooks, hook_holders(trainer), follows_objects=True).functions
    return any(is_collective(function, (*JOINING, "broadcast", "barrier")) for function in functions)


def look_at_code(trainer: Trainer, selectors: Selectors) -> None:
    """Report what the module's and the callbacks' code shows. Call it once all are known."""
    module = trainer.lightning_module
    call = trainer.state.fn
    if has_compiled_code(module):
        selectors.training.report("the model is compiled or scripted")
        selectors.evaluation.report("the model is compiled or scripted")
    stages = {"test" if call == "test" else "validation": selectors.evaluation}
    if call == "fit":
        stages["train"] = selectors.training
    stages = {stage: selector for stage, selector in stages.items() if selector.is_probing}
    if not stages:
        return

    assert call is not None
    holders = hook_holders(trainer)
    hooks = [
        (name, hook)
        for holder in holders
        for name in {*dir(holder), *dir(module)}
        if name.startswith("on_") and not any(stage in name for stage in _OTHER_STAGES[call])
        if not isinstance(inspect.getattr_static(holder, name, None), property)
        if is_users(hook := getattr(holder, name, None))
    ]
    # A collective at an epoch's end would count each row once a rank, and by then it is too late.
    functions = Reading([hook for _, hook in hooks], holders, follows_objects=True).functions
    collectives = sorted(function.__name__ for function in functions if is_collective(function))
    for stage, selector in stages.items():
        if collectives:
            selector.report(f"a hook calls the collective {collectives[0]}")
        elif reason := _for_ranks(stage, hooks, holders):
            selector.report(reason)


def _for_ranks(stage: str, hooks: Sequence[tuple[str, object]], holders: Sequence[object]) -> str | None:
    """A reason to take a stage's code for written for ranks. The first of ``holders`` is the module."""

    def reading(*beginnings: str) -> Reading:
        return Reading([hook for name, hook in hooks if name.startswith(beginnings)], holders, follows_objects=False)

    # Only the step's own lines: what it calls often reads the rank behind a setting, and the probe will tell.
    step = "training_step" if stage == "train" else f"{stage}_step"
    in_step = own_names(getattr(holders[0], step))
    if read := sorted(in_step.intersection([*_RANKS, *_SIZES])):
        return f"{step} reads {read[0]}"
    of_batches = reading("on_before_batch_transfer", "on_after_batch_transfer", f"on_{stage}_batch")
    if not of_batches.names.isdisjoint(_SIZES) or not reading(f"on_{stage}_epoch_end").names.isdisjoint(_SIZES):
        return "a hook that handles batches or their results reads world_size"
    at_end = reading(f"on_{stage}_epoch_end", f"on_{stage}_end")
    # Training's last hooks often only print the rank, so there they must also name something that the steps fill.
    shared = at_end.names & (in_step | of_batches.names)
    has_results = stage != "train" or any(_holds_results(name, holders) for name in shared)
    if has_results and at_end.uses_beyond_comparing(_RANKS):
        return "a hook at the epoch's end works with each rank's own results"
    return None


def _holds_results(name: str, holders: Sequence[object]) -> bool:
    """Whether a name may be that of a collection, which a hook may also have yet to make."""
    values = [getattr(holder, name) for holder in holders if name in vars(holder)]
    is_known = name == "torch" or any(name in dir(each) for each in (builtins, torch, torch.Tensor, *holders))
    return any(isinstance(value, Collection) and not isinstance(value, str) for value in values) or not is_known


def has_compiled_code(module: nn.Module) -> bool:
    """Whether the module, one of its steps or one of its layers is compiled or scripted."""
    forwards = (vars(each).get("forward") for each in module.modules())
    has_compiled_forward = any(hasattr(each, "_torchdynamo_orig_callable") for each in forwards)
    return has_compiled_steps(module) or any(map(is_compiled, module.modules())) or has_compiled_forward
