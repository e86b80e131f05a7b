"""Lightning's side of dealing under the global view: what to watch, and what rules it out from the start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch.nn.parameter import is_lazy

from lightning_dpx.adapter.choosing import Selectors
from lightning_dpx.adapter.hooks import STAGES, as_in_hook, has_transfer_hooks, is_users, users_hooks
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.namespace import all_callbacks, callbacks_of
from lightning_dpx.adapter.reading import Reading, definition_of, uses_arguments
from lightning_dpx.adapter.windows import Window
from lightning_dpx.data.lookahead import settings_of
from lightning_dpx.data.sliced_loader import GlobalBatch, SlicedLoader
from lightning_dpx.dealing.alone import Host
from lightning_dpx.dealing.dealer import Dealer
from lightning_dpx.dealing.step import DealtStep
from lightning_dpx.dealing.turns import is_worth_dealing
from lightning_dpx.dealing.watch import Scope
from lightning_dpx.errors import package_of
from lightning_dpx.optim.sharding import parameters_of
from lightning_dpx.plan import LoaderPlan
from lightning_dpx.step.base import Batch, StepContext
from lightning_dpx.step.selector import Mode, Selector
from lightning_dpx.step.snapshot import Variable
from lightning_dpx.view_choice import Reason

_VERIFY = "lightning_dpx.diagnostics."
_IN_BACKWARD = ("on_before_backward", "backward", "on_after_backward")
# These run within a window, between the moment at which its batches run ahead and their playback.
_IN_WINDOW = ("on_before_zero_grad", "optimizer_zero_grad", "optimizer_step")


class Dealing:
    """The dealers of one Trainer call, and what keeps them from dealing at all."""

    def __init__(self, trainer: Trainer, context: StepContext, selectors: Selectors, host: Host) -> None:
        self._trainer = trainer
        self._context = context
        self._selectors = selectors
        self._loader: SlicedLoader | None = None  # Of the batch under way.
        self._in_code: dict[str, Reason | None] = {}
        self._in_parameters: dict[str, Reason | None] = {}
        names = {"train": "training", "validation": "validation", "test": "test"}
        self._dealers = {stage: Dealer(name, context, host, self._scope) for stage, name in names.items()}

    def _scope(self) -> Scope:
        return _scope_of(self._trainer, self._loader)

    def _selector(self, stage: str) -> Selector:
        return self._selectors.training if stage == "train" else self._selectors.evaluation

    def applies_to(self, stage: str, fetched: object) -> bool:
        """Whether a batch is of the kind that may be dealt. ``stage`` is spelled as in the hooks' names."""
        parallelism = self._context.parallelism
        is_small = type(fetched) is GlobalBatch and fetched.size < parallelism.layout.devices
        is_on = parallelism.options.deal_batches is not False and self._selector(stage).mode is Mode.GLOBAL
        return self._dealers[stage].has_hand or (is_small and is_on and not self._selector(stage).expects_out_of_memory)

    def obstacle(self, stage: str) -> Reason | None:
        """Why a stage's small batches keep their order, as far as that is known by now."""
        if stage not in self._in_code:
            self._in_code[stage] = _obstacle_in_code(self._trainer, stage)
        return self._in_code[stage] or self._in_parameters.get(stage) or self._dealers[stage].reason

    @contextmanager
    def around(self, batch: Batch, window: Window) -> Iterator[DealtStep | None]:
        """Run a batch in here. Yields the step that plays it back, or None if it has to run in order."""
        stage = STAGES[batch.hook]
        dealer = self._dealers[stage]
        self._loader = window.loader
        if not (dealer.has_hand or (window.room > 1 and self._may_deal(stage))):
            yield None
            return
        with dealer.taking(window.first, window) as record:
            yield None if record is None else DealtStep(self._context, batch, dealer, record)

    def _may_deal(self, stage: str) -> bool:
        self.obstacle(stage)
        if not self._in_code[stage] and self._dealers[stage].is_due:
            self._in_parameters[stage] = _obstacle_in_parameters(self._trainer)
        return not (self._in_code[stage] or self._in_parameters[stage])

    def describe(self, stage: str, plan: LoaderPlan) -> LoaderPlan:
        """A loader's entry in the plan, with whether its small batches are dealt."""
        trainer = self._trainer
        devices = self._context.parallelism.layout.devices
        window = trainer.accumulate_grad_batches if stage == "train" else devices
        is_on = self._context.parallelism.options.deal_batches is not False and self._selector(stage).is_global
        size = plan.global_batch
        may_be_dealt = size is not None and size < devices and is_worth_dealing([size] * window, devices)
        if not (is_on and plan.verdict == "sliced" and (may_be_dealt or self._dealers[stage].has_dealt)):
            return plan
        if reason := self.obstacle(stage):
            return replace(plan, reason=f"in order and not dealt, because {reason}")
        how = f"from each window of {window}, " * (stage == "train") + "while no batch changes what a later one reads"
        return replace(plan, verdict="dealt", reason=how, slices=() if size is None else (size,))

    def stages_that_dealt(self) -> tuple[str, ...]:
        return tuple(dealer.stage for dealer in self._dealers.values() if dealer.has_dealt)

    def confirm(self, step: DealtStep) -> bool:
        """Whether a step's record still holds, now that Lightning calls the step."""
        with as_in_hook(self._trainer.lightning_module, None):
            return step.dealer.confirm(hooks_have_run=_has_hooks_in_window(self._trainer, STAGES[step.batch.hook]))

    def stop(self) -> None:
        """Call on all ranks when a loop turns to something else than its next batch."""
        with as_in_hook(self._trainer.lightning_module, None):
            for dealer in self._dealers.values():
                dealer.stop()

    def close(self) -> None:
        for dealer in self._dealers.values():
            dealer.close()


def _scope_of(trainer: Trainer, loader: SlicedLoader | None) -> Scope:
    """All that a step or its hooks may change, and that a later batch may read."""
    bars = callbacks_of(trainer, "ProgressBar")
    callbacks = [each for each in all_callbacks(trainer) if each not in bars]
    roots: dict[str, object] = {"self": trainer.lightning_module, "datamodule": vars(trainer)["datamodule"]}
    for number, callback in enumerate(callbacks):
        if is_users(type(callback)) or callback in callbacks_of(trainer, "LambdaCallback"):
            name = type(callback).__name__
            roots[f"{name} {number}" if name in roots else name] = callback
    surfaces: dict[str, Any] = {} if loader is None or loader.workers else settings_of(loader.loader)
    for name in ("should_stop", "accumulate_grad_batches"):
        surfaces[f"trainer.{name}"] = Variable.of_attribute(trainer, name)
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    surfaces |= {f"param_groups[{number}]": group for number, group in enumerate(groups)}
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    surfaces |= {f"scheduler {number}": vars(scheduler) for number, scheduler in enumerate(schedulers)}
    return Scope(roots, surfaces)


def _hooks(trainer: Trainer, *names: str) -> list[tuple[object, Any]]:
    """The user's hooks with their holders, apart from those that only show the run: progress bars, and ``verify``."""
    bars = callbacks_of(trainer, "ProgressBar")
    found = ((holder, getattr(holder, name)) for holder, name in users_hooks(trainer, names))
    others = ((holder, hook) for holder, hook in found if holder not in bars)
    return [(holder, hook) for holder, hook in others if not str(getattr(hook, "__module__", "")).startswith(_VERIFY)]


def _has_hooks_in_window(trainer: Trainer, stage: str) -> bool:
    """Whether the user's code runs while batches are played back."""
    names = (f"on_{stage}_batch_start", f"on_{stage}_batch_end", *(_IN_WINDOW if stage == "train" else ()))
    return bool(_hooks(trainer, *names))


def _obstacle_in_code(trainer: Trainer, stage: str) -> Reason | None:
    """Why batches can never run ahead of this module's and these callbacks' hooks."""
    module = trainer.lightning_module
    for holder, hook in _hooks(trainer, f"on_{stage}_batch_start"):
        if uses_arguments(hook, [0 if holder is module else 2]):
            return Reason(f"on_{stage}_batch_start uses the batch, and may change it", line=definition_of(hook))
        if has_transfer_hooks(trainer):
            return Reason(
                f"on_{stage}_batch_start comes between a transfer hook and the step", line=definition_of(hook)
            )
    if stage != "train":
        return None
    for name in _IN_BACKWARD:
        for _, hook in _hooks(trainer, name):
            return Reason(f"the hook {name} runs in each batch's backward", line=definition_of(hook))
    hooks = [module.training_step, *(hook for _, hook in _hooks(trainer, "on_train_batch_start", "on_train_batch_end"))]
    reading = Reading(hooks, [module, *all_callbacks(trainer)], follows_objects=False)
    names = ["zero_grad"] if "autograd" in reading.names else ["zero_grad", "grad"]
    if line := reading.line_that_names(names):
        return Reason("the step or a batch hook uses the gradients that have accumulated", line=line)
    return None


def _obstacle_in_parameters(trainer: Trainer) -> Reason | None:
    """Why batches cannot run ahead with the parameters as they now are."""
    parameters = set(trainer.lightning_module.parameters())
    if any(map(is_lazy, parameters)):
        return Reason("a lazy layer has yet to be built")
    if not trainer.training:
        return None
    if not all(parameters.issuperset(parameters_of(optimizer)) for optimizer in trainer.optimizers):
        return Reason("the optimizer has parameters that the module does not hold")
    hooks = (each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters)
    if not all(package_of(hook) == "lightning_dpx" for own in hooks if own for hook in own.values()):
        return Reason("a parameter has a hook on its gradient")
    return None
