"""Batches too small to slice are dealt out whole: each device runs one of every round, and all learn the results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_dpx.data.feed import Load
from lightning_dpx.seeding import derive_seed, random_state, seed_all, seed_device, seed_host
from lightning_dpx.strategies.planning import note_random_draws
from lightning_dpx.strategies.seams import host
from lightning_dpx.strategies.seams.signals import stop_if_asked
from lightning_dpx.strategies.step import require_same_batches
from lightning_dpx.sync.group import SoloGroup
from lightning_dpx.sync.logs import Log, Reduced, reduce_logs
from lightning_dpx.sync.seat import Seat, seated
from lightning_dpx.sync.shares import Shares
from lightning_dpx.sync.tally import Tally

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run

# Limits on what happens between two exchanges: a signal waits for the next one, and all results are held until then.
_MOST_ROUNDS = 16
_MOST_SECONDS = 5.0
_MOST_BYTES = 2**26


@dataclass
class DealtBatch:
    load: Load
    batch_idx: int
    dataloader_idx: int
    seed: int
    on_device: Any = None
    output: Any = None
    logs: list[Log] = field(default_factory=list)


class Outcome(NamedTuple):
    """What the other processes learn of a batch."""

    batch_idx: int
    logs: list[Reduced]
    shared: Any


class Dealer:
    """Stands in for the step of Lightning's evaluation or prediction loop.

    The transfer, the batch hooks and the step run only in the process that has the batch. ``share`` picks what the
    others get of it, and all processes then call ``record`` for each batch, in order.
    """

    def __init__(
        self,
        run: "Run",
        loop: Any,
        name: str,
        *,
        share: Callable[[DealtBatch], Any],
        record: Callable[[DealtBatch, Outcome], None],
    ) -> None:
        self._run = run
        self._loop = loop
        self._name = name
        self._share = share
        self._record = record
        self._round: list[DealtBatch] = []  # A batch for each device, not yet run.
        self._waiting: list[DealtBatch] = []  # All batches since the last exchange.
        self._outcomes: list[Outcome] = []  # Of this process's among them.
        self._rounds_between_exchanges = 1
        self._round_seconds = 0.0
        self._looks_for_draws = True
        # A start hook may set up its batch's step, and the next batch's hook would overwrite that.
        self._runs_side_by_side = not host.has_user_hook(run.trainer, [f"on_{name}_batch_start"])
        self._is_watched = host.has_user_hook(run.trainer, [f"on_{name}_batch_end"])

    def add(self, load: Load, place: tuple[int | str, ...], batch_idx: int, dataloader_idx: int) -> None:
        if self._waiting and self._waiting[0].dataloader_idx != dataloader_idx:
            self.finish()
        batch = DealtBatch(load, batch_idx, dataloader_idx, derive_seed(self._run.seeds.call, *place))
        self._waiting.append(batch)
        self._round.append(batch)
        devices = self._run.crew.layout.devices
        if len(self._waiting) == devices * self._rounds_between_exchanges:
            self.finish()
        elif len(self._round) == devices:
            self._run_round()

    def _run_round(self) -> None:
        run = self._run
        own = [batch for batch in self._round if batch.load.pieces]
        self._round = []
        if not own:
            return
        run.started |= not run.trainer.sanity_checking
        began = time.monotonic()
        for together in [own] if self._runs_side_by_side else [[batch] for batch in own]:
            self._run_batches(together)
        self._round_seconds = time.monotonic() - began
        for batch in own:
            self._outcomes.append(self._outcome(batch))
            batch.load.pieces, batch.on_device, batch.output, batch.logs = [], None, None, []

    def _rounds_to_go_alone(self) -> int:
        """Ranks that met after every round would each time wait for the slowest batch."""
        if self._run.group.size == 1:
            return 1
        arrays = [leaf for leaf in tree_leaves(self._outcomes[-1:]) if isinstance(leaf, Tensor | np.ndarray)]
        round_bytes = self._run.group.size * sum(array.nbytes for array in arrays)
        limits = (
            _MOST_ROUNDS,
            _MOST_SECONDS / max(self._round_seconds, 1e-9),
            _MOST_BYTES / max(round_bytes, 1),
        )
        return max(1, int(min(limits)))

    def finish(self) -> None:
        """Run what is left, and learn the results of all batches so far."""
        run = self._run
        if not self._waiting:
            return
        self._run_round()
        checksum = hash(tuple(batch.load.checksum for batch in self._waiting))
        report = (run.flags(), checksum, self._rounds_to_go_alone(), self._outcomes)
        batches, self._waiting, self._outcomes = self._waiting, [], []
        flags, checksums, rounds, outcomes = zip(*run.group.exchange(f"sharing dealt {self._name} batches", report))
        self._rounds_between_exchanges = min(rounds)
        require_same_batches(checksums, run.trainer.global_step)
        for raised in flags:
            run.obey(raised)
        by_index = {outcome.batch_idx: outcome for some in outcomes for outcome in some}
        seed_all(derive_seed(batches[-1].seed, "after"), run.crew.home.device)
        for batch in batches:
            for stage in ("ready", "started", "processed", "completed"):
                getattr(self._loop.batch_progress, f"increment_{stage}")()
            self._record(batch, by_index[batch.batch_idx])
        stop_if_asked(run)

    def loader_index(self, batch: DealtBatch) -> int | None:
        """Hooks get the loader's index only where there are several."""
        return batch.dataloader_idx if self._loop.num_dataloaders > 1 else None

    def arguments(self, batch: DealtBatch, data: Any) -> Any:
        return self._loop._build_kwargs(data, batch.batch_idx, self.loader_index(batch))

    @contextmanager
    def _alone(self, seat: Seat, batch: DealtBatch) -> Iterator[None]:
        with seated(Seat(SoloGroup(), seat.device, seat.module, apart=True, logs=batch.logs)):
            yield

    def _run_batches(self, batches: list[DealtBatch]) -> None:
        """One on each of this process's first devices."""
        run, crew = self._run, self._run.crew
        crew.before_step()
        for seat, batch in zip(crew.seats, batches):
            seed_all(derive_seed(batch.seed, "transfer", 0), seat.device)
            with self._alone(seat, batch):
                data = batch.load.pieces[0][0].batch
                batch.on_device = host.transfer(run.trainer, seat.module, data, seat.device, batch.dataloader_idx)
            if self._name != "predict":
                run.trainer._logger_connector.on_batch_start(batch.on_device, self.loader_index(batch))
            with self._alone(crew.home, batch):
                arguments = self.arguments(batch, batch.on_device).values()
                host.call_hooks(run.trainer, f"on_{self._name}_batch_start", *arguments)

        self._run_steps(batches)
        for index, seat in enumerate(crew.seats):
            seat.standing_in = index >= len(batches)
        crew.after_step([])
        crew.seats[0].standing_in = False

        for batch in batches:
            seed_all(derive_seed(batch.seed, "after"), crew.home.device)
            output, data = batch.output, batch.on_device
            if self._is_watched and len(crew.seats) > 1:
                output, data = host.to_device(run.trainer, (output, data), crew.home.device)
            with self._alone(crew.home, batch):
                host.call_hooks(
                    run.trainer, f"on_{self._name}_batch_end", output, *self.arguments(batch, data).values()
                )

    def _run_steps(self, batches: list[DealtBatch]) -> None:
        run, crew = self._run, self._run.crew
        hook = f"{self._name}_step"

        def step(index: int) -> None:
            if index >= len(batches):
                return
            seat, batch = crew.seats[index], batches[index]
            seed_device(derive_seed(batch.seed, 0), seat.device)
            arguments = self._loop._build_step_args_from_hook_kwargs(self.arguments(batch, batch.on_device), hook)
            with self._alone(seat, batch):
                batch.output = host.call_step(run.strategy, seat.module, hook, *arguments)

        seed_host(derive_seed(batches[0].seed, 0))
        threads = len(batches) > 1
        watches = threads and self._looks_for_draws and crew.home.device.type == "cpu"
        before = random_state(crew.home.device) if watches else None
        # Precision plugins set the default dtype, which threads share: keep it set until the last has finished.
        with run.strategy.precision_plugin.tensor_init_context() if threads else nullcontext():
            host.call_as_hook(run.module, hook, crew.run, step)
        if watches:
            self._looks_for_draws = False
            if before != random_state(crew.home.device):
                note_random_draws(run, hook)

    def _outcome(self, batch: DealtBatch) -> Outcome:
        run, rows = self._run, batch.load.size
        run.logs.rows_seen[False] += rows
        alone = Seat(SoloGroup(), run.crew.home.device)
        tally = Tally(alone, rows, lambda reports: Shares([], reports, None, []), skips_nonfinite=False)
        tally.add(rows, logs=batch.logs)
        tally.send("")
        return Outcome(batch.batch_idx, reduce_logs(tally.shares().reports), self._share(batch))
