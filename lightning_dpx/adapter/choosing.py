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
from lightning_dpx.compiling.dynamo import missing_names, why_unsupported
from lightning_dpx.errors import Notes
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.replicas import is_compiled
from lightning_dpx.step.selector import Selector
from lightning_dpx.view_choice import Reason

# The beginnings of the names of torch's collectives that join what the ranks have.
JOINING = ("all_reduce", "all_gather", "all_to_all", "gather", "reduce", "scatter", "send", "recv", "isend", "irecv")
NO_COLLECTIVE = "Every rank has all rows, so leave it out, or call it in the step only `if world_size > 1`."
_WRAPPERS = ("gather_all_tensors", "_sync_ddp", "_sync_ddp_if_available", "_all_gather_ddp_if_available")
_RANKS = ("global_rank", "local_rank", "get_rank")
_SIZES = ("world_size", "get_world_size")
_OTHER_STAGES = {
    "fit": ("test", "predict"),
    "validate": ("train", "fit", "test", "predict"),
    "test": ("train", "fit", "validation", "predict"),
}

Hooks = Sequence[tuple[str, object]]  # With their names.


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
            if stage == "training" and parallelism.shards_weights:
                made.keep_for_shards()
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


def look_at_code(trainer: Trainer, selectors: Selectors, notes: Notes) -> None:
    """Report what the module's and the callbacks' code shows. Call it once all are known."""
    module = trainer.lightning_module
    call = trainer.state.fn
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        selectors.training.report("the model is scripted")
        selectors.evaluation.report("the model is scripted")
    if selectors.is_any_global and missing_names() and has_compiled_code(module):
        unsupported = why_unsupported()
        selectors.training.report(unsupported)
        selectors.evaluation.report(unsupported)
        notes.warn("compiler", f"The run takes slices, because {unsupported}. {unsupported.remedy}")
    stages = {"test" if call == "test" else "validation": selectors.evaluation}
    if call == "fit":
        stages["train"] = selectors.training
    stages = {stage: selector for stage, selector in stages.items() if selector.is_probing or selector.is_for_shards}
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
    collective = _collective_in(hooks, holders)
    for stage, selector in stages.items():
        if reason := collective or _results_by_rank(stage, hooks, holders):
            selector.report(reason)


def _collective_in(hooks: Hooks, holders: Sequence[object]) -> Reason | None:
    """A collective after the steps would count each row once a rank, and by then it is too late for slices."""

    def asks_for_one_device(name: str, hook: object) -> bool:
        """A batch hook will read a world size of 1."""
        return "_batch_" in name and Reading([hook], holders, follows_objects=False).compares_with_one(_SIZES)

    others = [hook for name, hook in hooks if not asks_for_one_device(name, hook)]
    reading = Reading(others, holders, follows_objects=True)
    if not (names := sorted(function.__name__ for function in reading.functions if is_collective(function))):
        return None
    return Reason(f"a hook calls the collective {names[0]}", NO_COLLECTIVE, reading.line_that_names(names))


def _results_by_rank(stage: str, hooks: Hooks, holders: Sequence[object]) -> Reason | None:
    """A reason to think that a stage's last hooks expect each rank's own results. The first holder is the module."""

    def reading(*beginnings: str) -> Reading:
        return Reading([hook for name, hook in hooks if name.startswith(beginnings)], holders, follows_objects=False)

    remedy = "Every rank has the results of all rows, so use those of rank 0 as they are."
    if line := reading(f"on_{stage}_epoch_end").line_that_names(_SIZES):
        return Reason("a hook at the epoch's end reads world_size", remedy, line)
    at_end = reading(f"on_{stage}_epoch_end", f"on_{stage}_end")
    if not at_end.uses_beyond_comparing(_RANKS):
        return None
    if stage == "train":  # Its last hooks often only print the rank, so they must also name what the steps fill.
        in_steps = reading("on_before_batch_transfer", "on_after_batch_transfer", "on_train_batch").names
        shared = at_end.names & (in_steps | own_names(getattr(holders[0], "training_step", None)))
        if not any(_holds_results(name, holders) for name in shared):
            return None
    return Reason(
        "a hook at the epoch's end works with each rank's own results", remedy, at_end.line_that_names(_RANKS)
    )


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
