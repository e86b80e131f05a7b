"""Between Lightning's loops and the step engine: the batch under way, and what becomes of a step's result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_dpx.adapter.choosing import Selectors
from lightning_dpx.adapter.dealing import Dealing
from lightning_dpx.adapter.framework import LightningFramework
from lightning_dpx.adapter.hooks import UserHooks, batch_hooks_of
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.optimizers import Optimizers
from lightning_dpx.adapter.rank_watch import RankWatch
from lightning_dpx.adapter.reading import definition_of
from lightning_dpx.adapter.results import Logs
from lightning_dpx.adapter.signals import Signals
from lightning_dpx.adapter.windows import Window
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.dealing.step import DealtStep, LateStep
from lightning_dpx.devices import as_scalar
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import Patches, attributes_set
from lightning_dpx.seeding import Place, derive_seed
from lightning_dpx.shards import is_shard
from lightning_dpx.slices.shares import Weigher
from lightning_dpx.slices.step import SliceStep
from lightning_dpx.step.base import Batch, BatchHooks, Step, StepContext
from lightning_dpx.step.engine import StepEngine
from lightning_dpx.step.framework import BackwardRequest
from lightning_dpx.step.global_step import GlobalCache, GlobalStep
from lightning_dpx.step.selector import Selector
from lightning_dpx.step.snapshot import Snapshot
from lightning_dpx.sync.metrics import Metrics


@dataclass(eq=False)
class Steps:
    """Makes a step of each batch, and answers Lightning's calls of the strategy while that step lasts."""

    _trainer: Trainer
    parallelism: Parallelism
    framework: LightningFramework
    _metrics: Metrics
    logs: Logs
    optimizers: Optimizers
    signals: Signals
    hooks: UserHooks
    selectors: Selectors
    seed: int

    def __post_init__(self) -> None:
        self.current: Step | None = None
        self.last_loss: Tensor | float = 0.0  # Of the latest global batch.
        self.has_started = False  # The first batch has arrived, so waiting can be a stall.
        self.rank_watch = RankWatch(self._trainer, self.parallelism, self.selectors, lambda: self.current)
        self.context = StepContext(
            self.parallelism, self.framework, self._metrics, self.signals.flags, self.rank_watch.needs_all_ranks
        )
        self._engine = StepEngine(self.context, self.logs.apply)
        self._global_cache = GlobalCache()
        self._weigher = Weigher(self.parallelism.notes)
        self._hooks_on_slices: set[str] = set()
        self._syncs_gradients = True
        self._request: BackwardRequest | None = None  # Of the closure under way, in automatic optimization.
        self.dealing = Dealing(self._trainer, self.context, self.selectors, self)
        self.optimizers.before_saving = self.dealing.stop
        self.after_hooks: list[Callable[[], None]] = []  # Actions that are put off until the batch is released.

    def enter(self, selector: Selector) -> None:
        """Set the model and its metrics up for a stage's view. Call it on all ranks."""
        self.selectors.active = selector
        parallelism = self.parallelism
        metrics = self._metrics
        if metrics.are_replicated is not selector.is_global:
            parallelism.show(is_global=selector.is_global)
            metrics.watch([rank.module for rank in parallelism.ranks[1:]])
            metrics.regroup(parallelism.group, parallelism.notes, alike=selector.is_global)
            self._global_cache.parameters = [each for each in parallelism.module.parameters() if not is_shard(each)]

    # A batch

    def run(
        self,
        hook: str,
        fetched: object,
        place: Place,
        loop: Callable[[Step], None],
        *,
        dataloader_idx: int = 0,
        counters: Sequence[object] = (),
        window: Callable[[Batch], Window] | None = None,
    ) -> None:
        """Run a global batch. ``loop`` is Lightning's code for one batch, and ``counters`` are those that it raises.

        Without ``fetched``, the step takes ``dataloader_iter`` and fetches for itself. ``window`` tells what follows a
        batch that is small enough to be dealt.
        """
        hooks = BatchHooks() if fetched is None else self.hooks.around[hook]
        fetched = GlobalBatch([[MicroBatch(None, 0, 1)]], 1) if fetched is None else fetched
        batch = Batch(fetched, hook, derive_seed(self.seed, *place), dataloader_idx, hooks)
        selector = self.selectors.training if hook == "training_step" else self.selectors.evaluation
        self.has_started |= not self._trainer.sanity_checking
        dealing = nullcontext() if window is None else self.dealing.around(batch, window(batch))
        with self.rank_watch.of_decorators(), dealing as dealt:
            run = partial(self._run_once, selector, batch, loop, dealt)
            selector.run(_LoopBatch(self, selector, batch, run, counters))

    def _run_once(self, selector: Selector, batch: Batch, loop: Callable[[Step], None], dealt: Step | None) -> None:
        """Take a batch through Lightning's code, as the kind of step that the selector has chosen."""
        self.enter(selector)
        step: Step
        if selector.is_global:
            step = dealt or GlobalStep(self.context, batch, selector, self._global_cache)
        else:
            step = SliceStep(self.context, batch, selector.choice.reason, self._weigher, self._hooks_on_slices)
        self.current = self.logs.step = step
        try:
            with self._hooks_through(step) if step.skips_hooks_somewhere else nullcontext():
                loop(step)
        finally:
            self.after_hooks.clear()
            self.release()

    def _hooks_through(self, step: Step) -> Patches:
        patches = Patches()
        for holder, name in batch_hooks_of(self._trainer, step.batch.hook):
            patches.wrap(holder, name, lambda hook, *args: step.call_hook(partial(hook, *args)))
        return patches

    @contextmanager
    def as_current(self, step: Step) -> Iterator[None]:
        """Make a step the one under way, for the length of a block."""
        with attributes_set(self, {"current": step}), attributes_set(self.logs, {"step": step}):
            yield

    def bring(self, batch: UserBatch, device: torch.device, dataloader_idx: int) -> UserBatch:
        """Bring the batch of the step under way to a device, as Lightning's loops do."""
        module = self._trainer.lightning_module
        batch = module._on_before_batch_transfer(self._trainer.precision_plugin.convert_input(batch), dataloader_idx)
        return module._apply_batch_transfer_handler(batch, device, dataloader_idx)

    def transfer(self, hook: Callable[..., UserBatch], batch: UserBatch, *args: object, **kwargs: object) -> UserBatch:
        """Call a transfer hook of the user's."""
        if self.current is None:
            return hook(batch, *args, **kwargs)
        return self.current.transfer(lambda own: hook(own, *args, **kwargs), batch)

    def release(self) -> None:
        """End the batch under way, if there is one."""
        if self.current is not None:
            self.current.release()
            self.current = self.logs.step = None
        while self.after_hooks:
            self.after_hooks.pop(0)()

    def forget_failed_step(self) -> None:
        """Drop its logs and its gradients, in order to go on."""
        self.parallelism.gradients.discard()
        self.logs.held.clear()
        self.framework.leave_step()

    def agree(self, where: str) -> None:
        """Meet the other ranks between steps, to reduce what hooks have logged and to share flags."""
        self.signals.obey(self.logs.flush(where, self.signals.flags()))

    def agree_on_epoch(self, where: str) -> None:
        self._engine.nonfinite.catch_up(waits=True)
        self.agree(where)
        self.logs.compute_epoch_metrics()

    # The user's step

    def call(self, args: tuple[object, ...]) -> object:
        """Run the user's step, and in automatic optimization its backward too. Returns what Lightning expects."""
        step = self.current
        assert step is not None
        if isinstance(step, DealtStep) and not self.dealing.confirm(step):
            late = LateStep(self.context, step.batch, self.selectors.active, self._global_cache, self)
            self.current = self.logs.step = step = late
        request = self._request
        result = self._engine.run(step, args, request)
        self.signals.obey(result.signals)
        self.logs.rows_seen[self._trainer.training] += step.rows
        if request is None:
            return step.output
        if (loss := self._after_backward(result.loss, request)) is None:
            return None
        return {**(step.output if isinstance(step.output, Mapping) else {}), "loss": loss}

    def manual_backward(self, loss: Tensor, request: BackwardRequest) -> Tensor:
        request = self._completed(request)
        self._after_backward(self._engine.manual_backward(self.current, loss, request), request)
        return loss.detach()

    def _after_backward(self, number: Tensor | float | None, request: BackwardRequest) -> Tensor | None:
        """Call the backward's hooks, and return the loss of the global batch as a tensor."""
        if number is None:
            self.framework.after_backward(None, request)
            return None
        self.last_loss = number
        is_double = self._trainer.lightning_module.dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        loss = as_scalar(number, dtype, self.parallelism.home.device)
        if request.wanted:
            self.optimizers.note_backward()
            self.framework.after_backward(loss, request)
        return loss

    def _completed(self, request: BackwardRequest) -> BackwardRequest:
        selector = self.selectors.training
        may_fail = selector.expects_out_of_memory or selector.is_probing
        sync = self._syncs_gradients or self.hooks.any_of("on_after_backward")  # That hook may read `.grad`.
        return request._replace(sync=sync, may_fail=may_fail)

    def with_backward(self, request: BackwardRequest) -> AbstractContextManager[None]:
        """A training step in here runs its backward too."""
        return attributes_set(self, {"_request": self._completed(request)})

    def without_gradient_sync(self) -> AbstractContextManager[None]:
        return attributes_set(self, {"_syncs_gradients": False})


class _LoopBatch:
    """A batch in one of Lightning's loops, which the selector may run more than once."""

    def __init__(
        self, steps: Steps, selector: Selector, batch: Batch, run: Callable[[], None], counters: Sequence[object]
    ) -> None:
        self.run = run
        self._steps = steps
        self._batch = batch
        self._counts = [(vars(counter), dict(vars(counter))) for counter in counters] if selector.is_global else []

    @property
    def line(self) -> str:
        return definition_of(getattr(self._steps.context.parallelism.module, self._batch.hook))

    def snapshot(self) -> Snapshot:
        return self._steps.framework.snapshot(self._batch.hook)

    def forget(self) -> None:
        for live, saved in self._counts:
            live.update(saved)
        self._steps.forget_failed_step()

    def reload(self) -> bool:
        parts = [part for part in tree_leaves(self._batch.fetched) if part is not None]
        for part in parts:
            if part.recut is not None:
                part.micro_batches, part.form = part.recut(), "sliced"
        return all(part.recut is not None for part in parts)
