"""The optimizers of a run: sharded, fused and scaled as the options say, and the gradients that wait for them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict
from torch.utils._pytree import tree_map

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.adapter.namespace import find
from lightning_dpx.comm.group import Group
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.optim.fusing import Fusing
from lightning_dpx.optim.scaling import ScaledRates, full_factor
from lightning_dpx.optim.sharding import is_sharded, load_unsharded_state, parameters_of, shard, unsharded_state
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches
from lightning_dpx.shards import copy_to_host, is_shard, placed_like

T = TypeVar("T")


@dataclass(eq=False)
class Optimizers:
    """Applies the options to the Trainer's optimizers, and knows which of them have yet to use a backward."""

    _trainer: Trainer
    _parallelism: Parallelism
    _loaders: Loaders
    _patches: Patches

    def __post_init__(self) -> None:
        self.fusing = Fusing()
        self.steps: list[int] = []  # Of each optimizer, for the warm-up.
        self.base_lr: tuple[float, ...] = ()
        self.has_pending_gradients = False  # A backward has run since the last optimizer step.
        self.before_saving: Callable[[], None] = lambda: None  # Leaves the gradients of all batches so far in `.grad`.
        self._options = self._parallelism.options
        self._rates: ScaledRates | None = None  # Of the step under way.
        self._unstepped: list[Optimizer] = []  # Those that have not used that backward yet.

    def prepare(self) -> None:
        """Call once ``configure_optimizers`` has run."""
        trainer = self._trainer
        parallelism = self._parallelism
        find(trainer, "strategies.strategy._optimizers_to_device")(trainer.optimizers, parallelism.home.device)
        if self._options.shard_optimizer and parallelism.group.size > 1 and not parallelism.shards_weights:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            trainer.optimizers = [shard(optimizer, schedulers) for optimizer in trainer.optimizers]
        for optimizer in trainer.optimizers:
            parallelism.adopt(optimizer, self._patches)
        self._fuse()
        self.steps = [trainer.global_step] * len(trainer.optimizers)

        optimized = {parameter for optimizer in trainer.optimizers for parameter in parameters_of(optimizer)}
        if parallelism.layout.devices > 1 and not optimized <= set(parallelism.module.parameters()):
            parallelism.notes.warn(
                "outside parameters",
                "The optimizer has parameters that the LightningModule does not hold, so their gradients are not "
                "combined over devices. Make the module that owns them an attribute of the LightningModule.",
            )
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        rates = (group.get("initial_lr", group["lr"]) for group in groups if group.get("lr") is not None)
        self.base_lr = tuple(map(float, rates))

    def _fuse(self) -> None:
        if self._options.fuse_optimizer:
            for optimizer in self._trainer.optimizers:
                self.fusing.apply(optimizer)

    # Scaled rates

    def full_factor(self) -> float:
        """The factor for the rates, once any warm-up is over."""
        global_batch = self._loaders.training[0].global_batch_size if self._loaders.training else None
        return full_factor(self._options, global_batch, self._trainer.accumulate_grad_batches)

    def with_scaled_rates(self, read: Callable[..., T], *args: object) -> T:
        """Call ``read`` with the rates of the next update in place, as a monitor should log them."""
        with ExitStack() as stack:
            for optimizer in self._trainer.optimizers:
                stack.enter_context(self._rates_of(optimizer))
            return read(*args)

    def _rates_of(self, optimizer: Optimizer) -> ScaledRates:
        step = self.steps[self._index(optimizer)]
        factor, warmup = self.full_factor(), self._options.lr_warmup_steps
        return ScaledRates(optimizer, 1 + (factor - 1) * step / warmup if step < warmup else factor)

    def _index(self, optimizer: Optimizer) -> int:
        known = self._trainer.optimizers
        self.steps += [self._trainer.global_step] * (len(known) - len(self.steps))
        return next((index for index, other in enumerate(known) if other is optimizer), 0)

    # Steps

    def step(self, optimizer: Optimizer, closure: Callable[[], T], step: Callable[[Callable[[], T]], T]) -> T:
        """Run ``step``, which is Lightning's and takes the closure, with complete gradients and scaled rates."""
        rates = self._rates = self._rates_of(optimizer)

        def completed() -> T:
            rates.undo()  # Until before_update.
            self._parallelism.outside_update()
            loss = closure()
            self._parallelism.before_optimizer_step()
            return loss

        with rates:  # LBFGS reads its rate before it calls the closure.
            result = step(completed)
        self._parallelism.outside_update()
        self._rates = None
        self.steps[self._index(optimizer)] += 1
        self.has_pending_gradients = False
        self._unstepped = [other for other in self._unstepped if other is not optimizer]
        return result

    def before_update(self, optimizer: Optimizer) -> None:
        """Call at the last moment before the weights change, after the user's hooks and clipping."""
        if self._rates is not None:
            self._rates.apply()
        self._parallelism.before_update()
        self.fusing.align_gradients(optimizer)

    def note_backward(self) -> None:
        self.has_pending_gradients = True
        self._unstepped = list(self._trainer.optimizers)

    def forget_backward(self) -> None:
        self.has_pending_gradients = False
        self._unstepped = []

    # Checkpoints

    def unused_gradients(self) -> dict[str, Tensor]:
        """The gradients that an optimizer has yet to use, by name. All ranks call this."""
        parallelism = self._parallelism
        if not self._unstepped or parallelism.group.broken:
            return {}
        self.before_saving()
        parallelism.gradients.complete()
        waiting = {parameter for optimizer in self._unstepped for parameter in parameters_of(optimizer)}
        return {
            name: copy_to_host(parameter.grad)
            for name, parameter in parallelism.module.named_parameters()
            if parameter in waiting and parameter.grad is not None
        }

    def state(self, optimizer: Optimizer, group: Group) -> StateDict:
        if not (is_sharded(optimizer) and isinstance(group, ProcessGroup)):
            return self.fusing.as_written(optimizer, optimizer.state_dict())
        if group.broken:
            return {}
        return self.fusing.as_written(optimizer, unsharded_state(optimizer, group))

    def load(self, states: Sequence[StateDict]) -> None:
        for optimizer, state in zip(self._trainer.optimizers, states):
            if is_sharded(optimizer):
                load_unsharded_state(optimizer, state)
            else:
                optimizer.load_state_dict(_sharded_like_parameters(optimizer, state))
        self._fuse()


def _sharded_like_parameters(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """A saved state with only this rank's rows for each sharded parameter. The optimizer would load all of them."""
    parameters = parameters_of(optimizer)
    if not any(map(is_shard, parameters)):
        return saved
    by_index = dict(zip((index for group in saved["param_groups"] for index in group["params"]), parameters))

    def own(parameter: Tensor | None, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        is_cut = is_shard(parameter) and value.shape == parameter.shape and value.is_floating_point()
        return placed_like(parameter, value) if is_cut else value.clone()  # type: ignore[arg-type]  # Out of the mapped file.

    states = saved["state"].items()
    return {**saved, "state": {index: tree_map(partial(own, by_index.get(index)), state) for index, state in states}}
