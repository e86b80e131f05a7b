"""The optimizers of a run: sharded, fused and scaled as the options say."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_dpx.optim.fusing import Fusing
from lightning_dpx.optim.scaling import ScaledRates, factor_at, full_factor
from lightning_dpx.optim.sharding import is_sharded, load_whole_state, shard, whole_state
from lightning_dpx.sync.group import Group
from lightning_dpx.sync.processes import ProcessGroup

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


class Optimizers:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self.fusing, self.rates = Fusing(), ScaledRates()
        self.steps: list[int] = []  # Of each optimizer, for the warm-up.
        self.base_lr: tuple[float, ...] = ()

    def prepare(self) -> None:
        run, strategy = self._run, self._run.strategy
        if run.options.shard_optimizer and run.group.size > 1:
            schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
            strategy.optimizers = [shard(optimizer, schedulers) for optimizer in strategy.optimizers]
        self._fuse()
        self.steps = [run.trainer.global_step] * len(strategy.optimizers)
        groups = [group for optimizer in strategy.optimizers for group in optimizer.param_groups]
        own = set(run.module.parameters())
        if run.crew.layout.devices > 1 and any(p not in own for group in groups for p in group["params"]):
            run.notes.warn(
                "outside parameters",
                "The optimizer has parameters that the LightningModule does not hold, so their gradients are not "
                "combined over devices. Make the module that owns them an attribute of the LightningModule.",
            )
        self.base_lr = tuple(
            float(group.get("initial_lr", group["lr"])) for group in groups if group.get("lr") is not None
        )

    def _fuse(self) -> None:
        for optimizer in self._run.strategy.optimizers if self._run.options.fuse_optimizer else ():
            self.fusing.apply(optimizer)

    def full_factor(self) -> float:
        run = self._run
        return full_factor(run.options, run.loaders.global_batch, run.trainer.accumulate_grad_batches)

    @contextmanager
    def scaled(self, optimizers: list[Optimizer]) -> Iterator[None]:
        run = self._run
        if run.options.lr_scaling == "none":
            yield
            return
        steps = [self.steps[self._index(optimizer)] for optimizer in optimizers]
        factors = [factor_at(step, self.full_factor(), run.options.lr_warmup_steps) for step in steps]
        with self.rates.applied(optimizers, factors):
            yield

    def _index(self, optimizer: Optimizer) -> int:
        known = self._run.strategy.optimizers
        self.steps += [self._run.trainer.global_step] * (len(known) - len(self.steps))
        return next((index for index, other in enumerate(known) if other is optimizer), 0)

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        with self.scaled([optimizer]):
            result = step()
        self.steps[self._index(optimizer)] += 1
        self._run.progress.note_step(optimizer)
        return result

    def state(self, optimizer: Optimizer, group: Group) -> dict[str, Any]:
        if not (is_sharded(optimizer) and isinstance(group, ProcessGroup)):
            return self.fusing.as_written(optimizer, optimizer.state_dict())
        return {} if group.broken else self.fusing.as_written(optimizer, whole_state(optimizer, group))

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self._run.strategy.optimizers, checkpoint["optimizer_states"]):
            if is_sharded(optimizer):
                load_whole_state(optimizer, state)
            else:
                optimizer.load_state_dict(state)
        self._fuse()
