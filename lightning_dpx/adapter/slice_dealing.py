"""Deal out small batches on slices, as in prediction: a batch's step and hooks run only on the device that has it."""

import time
from collections import OrderedDict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_dpx.adapter.hooks import as_in_hook, call_hooks
from lightning_dpx.adapter.lightning_types import Trainer, _Progress
from lightning_dpx.adapter.namespace import find
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Forward, Rank, acting_as
from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.seeding import Place, derive_seed, seed_all, seed_device, seed_host
from lightning_dpx.slices.draws import warning_of_draws
from lightning_dpx.step.engine import different_batches_error
from lightning_dpx.sync.logs import Log, Reduced
from lightning_dpx.sync.report import exchange_logs

# Limits on what happens between two exchanges: a signal waits for the next one, and all results are held until then.
_MOST_ROUNDS = 16
_MOST_SECONDS = 5.0
_MOST_BYTES = 2**26


@dataclass
class DealtBatch:
    """A batch that one device runs alone, and what it has given there."""

    loaded: GlobalBatch
    batch_idx: int
    dataloader_idx: int
    index_for_hooks: int | None
    seed: int
    on_device: object = None
    output: object = None
    logs: list[Log] = field(default_factory=list)


class Outcome(NamedTuple):
    """What the other processes learn of a batch."""

    batch_idx: int
    logs: list[Reduced]
    shared: object


class DealingLoop(Protocol):
    """An evaluation or prediction loop."""

    @property
    def stage_name(self) -> str: ...

    @property
    def num_dataloaders(self) -> int: ...

    @property
    def batch_progress(self) -> _Progress: ...

    def _build_kwargs(self, batch: object, batch_idx: int, dataloader_idx: int | None) -> OrderedDict[str, object]: ...

    def _build_step_args_from_hook_kwargs(
        self, hook_kwargs: OrderedDict[str, object], step_hook_name: str
    ) -> tuple[object, ...]: ...

    def share_dealt(self, batch: DealtBatch) -> object:
        """What the other processes get of a batch that ran here, beside its logs."""

    def record_dealt(self, batch: DealtBatch, outcome: Outcome) -> None:
        """Called in all processes for each batch, in order."""


def index_for_hooks(loop: DealingLoop, dataloader_idx: int) -> int | None:
    """The loader's index as hooks get it: only where there are several."""
    return dataloader_idx if loop.num_dataloaders > 1 else None


@dataclass(eq=False)
class SliceDealer:
    """Runs dealt batches in the place of a loop's step. The transfer, hooks and step run only where the batch is."""

    _trainer: Trainer
    _steps: Steps

    def __post_init__(self) -> None:
        self._parallelism = self._steps.parallelism
        self._waiting: list[DealtBatch] = []  # All batches since the last exchange.
        self._outcomes: list[Outcome] = []  # Of this process's among them.
        self._rounds_between_exchanges = 1  # A round is a batch for each device.
        self._round_seconds = 0.0
        self._has_looked_for_draws = False

    def add(self, loop: DealingLoop, loaded: GlobalBatch, place: Place, batch_idx: int, dataloader_idx: int) -> None:
        if self._waiting and self._waiting[0].dataloader_idx != dataloader_idx:
            self.finish(loop)
        seed = derive_seed(self._steps.seed, *place)
        batch = DealtBatch(loaded, batch_idx, dataloader_idx, index_for_hooks(loop, dataloader_idx), seed)
        self._waiting.append(batch)
        devices = self._parallelism.layout.devices
        if len(self._waiting) == devices * self._rounds_between_exchanges:
            self.finish(loop)
        elif len(self._waiting) % devices == 0:
            self._run_round(loop)

    def finish(self, loop: DealingLoop) -> None:
        """Run what is left, and learn the results of all batches so far."""
        if not self._waiting:
            return
        self._run_round(loop)
        batches = self._waiting
        checksum = hash(tuple(batch.loaded.checksum for batch in batches))
        report = (self._steps.signals.flags(), checksum, self._rounds_until_exchange(), self._outcomes)
        self._waiting = []
        self._outcomes = []
        reports = self._parallelism.group.exchange(f"sharing dealt {loop.stage_name} batches", report)
        flags, checksums, rounds, outcomes = zip(*reports)

        self._rounds_between_exchanges = min(rounds)
        if len(set(checksums)) > 1:
            raise different_batches_error(self._steps.framework.step)
        for raised in flags:
            self._steps.signals.obey(raised)
        by_index = {outcome.batch_idx: outcome for some in outcomes for outcome in some}
        seed_all(derive_seed(batches[-1].seed, "after"), self._parallelism.home.device)
        for batch in batches:
            for stage in ("ready", "started", "processed", "completed"):
                getattr(loop.batch_progress, f"increment_{stage}")()
            loop.record_dealt(batch, by_index[batch.batch_idx])
        self._steps.signals.stop_if_asked()

    def _rounds_until_exchange(self) -> int:
        """How many rounds to run before the next exchange, at which the ranks wait for the slowest."""
        processes = self._parallelism.group.size
        if processes == 1:
            return 1
        arrays = [leaf for leaf in tree_leaves(self._outcomes[-1:]) if isinstance(leaf, Tensor | np.ndarray)]
        round_bytes = processes * sum(array.nbytes for array in arrays)
        limits = (_MOST_ROUNDS, _MOST_SECONDS / max(self._round_seconds, 1e-9), _MOST_BYTES / max(round_bytes, 1))
        return max(1, int(min(limits)))

    def _run_round(self, loop: DealingLoop) -> None:
        own = [batch for batch in self._waiting if batch.loaded.micro_batches]  # Those that have run have none left.
        if not own:
            return
        self._steps.has_started |= not self._trainer.sanity_checking
        began = time.monotonic()
        if self._steps.hooks.any_of(f"on_{loop.stage_name}_batch_start"):
            for batch in own:  # The hook may set up its batch's step, and the next batch's would overwrite that.
                self._run_side_by_side(loop, [batch])
        else:
            self._run_side_by_side(loop, own)
        self._round_seconds = time.monotonic() - began

        for batch in own:
            self._steps.logs.rows_seen[False] += batch.loaded.size
            logs = exchange_logs(self._alone(self._parallelism.home, batch), "", batch.loaded.size, batch.logs).logs()
            self._outcomes.append(Outcome(batch.batch_idx, logs, loop.share_dealt(batch)))
            batch.loaded.micro_batches = []
            batch.on_device = batch.output = None
            batch.logs = []

    @staticmethod
    def _alone(rank: Rank, batch: DealtBatch) -> Rank:
        forward = Forward(range(batch.loaded.size), logs=batch.logs)
        return Rank(SoloGroup(), rank.device, rank.module, apart=True, forward=forward)

    def _run_side_by_side(self, loop: DealingLoop, batches: list[DealtBatch]) -> None:
        """Run one batch on each of this process's first devices."""
        parallelism = self._parallelism
        parallelism.before_step()
        for rank, batch in zip(parallelism.ranks, batches):
            self._start_batch(loop, rank, batch)
        seed_host(derive_seed(batches[0].seed, 0))  # Threads share the host's generators.
        with ExitStack() as undo:
            self._set_for_steps(f"{loop.stage_name}_step", undo, has_threads=len(batches) > 1)
            parallelism.run(lambda index: self._step(loop, index, batches))
        for index, rank in enumerate(parallelism.ranks[1:], 1):
            rank.forward = Forward(range(batches[index].loaded.size if index < len(batches) else 0))
        parallelism.after_step([])
        for batch in batches:
            self._end_batch(loop, batch)

    def _start_batch(self, loop: DealingLoop, rank: Rank, batch: DealtBatch) -> None:
        seed_all(derive_seed(batch.seed, "transfer", 0), rank.device)
        with acting_as(self._alone(rank, batch)):
            collated = batch.loaded.micro_batches[0][0].batch
            batch.on_device = self._steps.framework.transfer(rank.module, collated, rank.device, batch.dataloader_idx)
        if loop.stage_name != "predict":
            self._trainer._logger_connector.on_batch_start(batch.on_device, batch.index_for_hooks)
        arguments = loop._build_kwargs(batch.on_device, batch.batch_idx, batch.index_for_hooks)
        with acting_as(self._alone(self._parallelism.home, batch)):
            call_hooks(self._trainer, f"on_{loop.stage_name}_batch_start", *arguments.values())

    def _set_for_steps(self, hook: str, undo: ExitStack, *, has_threads: bool) -> None:
        """Set what threads share: the hook's name and the default dtype."""
        device = self._parallelism.home.device
        undo.enter_context(as_in_hook(self._trainer.lightning_module, hook))
        if has_threads:
            undo.enter_context(self._steps.framework.default_dtype())
        if has_threads and device.type == "cpu" and not self._has_looked_for_draws:
            self._has_looked_for_draws = True
            undo.enter_context(warning_of_draws(self._parallelism, hook, device))

    def _step(self, loop: DealingLoop, index: int, batches: list[DealtBatch]) -> None:
        if index >= len(batches):
            return
        rank, batch, hook = self._parallelism.ranks[index], batches[index], f"{loop.stage_name}_step"
        seed_device(derive_seed(batch.seed, 0), rank.device)
        for_hooks = loop._build_kwargs(batch.on_device, batch.batch_idx, batch.index_for_hooks)
        arguments = loop._build_step_args_from_hook_kwargs(for_hooks, hook)
        with acting_as(self._alone(rank, batch)):
            batch.output = self._steps.framework.call_step(rank.module, hook, *arguments)

    def _end_batch(self, loop: DealingLoop, batch: DealtBatch) -> None:
        home = self._parallelism.home
        hook = f"on_{loop.stage_name}_batch_end"
        seed_all(derive_seed(batch.seed, "after"), home.device)
        seen = (batch.output, batch.on_device)
        if self._steps.hooks.any_of(hook) and len(self._parallelism.ranks) > 1:
            seen = find(self._trainer, "utilities.move_data_to_device")(seen, home.device)
        output, data = seen
        arguments = loop._build_kwargs(data, batch.batch_idx, batch.index_for_hooks)
        with acting_as(self._alone(home, batch)):
            call_hooks(self._trainer, hook, output, *arguments.values())
