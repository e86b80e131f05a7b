"""Decide when a stage's small batches are dealt, and hand their results to the loop one by one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor

from lightning_dpx.data.sliced_loader import GlobalBatch
from lightning_dpx.dealing.ahead import Failure, Run, Runner, changed_state, lost_state_error
from lightning_dpx.dealing.alone import Host, Record
from lightning_dpx.dealing.metrics import WaitingMetrics
from lightning_dpx.dealing.statistics import RunningStatistics
from lightning_dpx.dealing.turns import Turn, is_worth_dealing
from lightning_dpx.dealing.watch import Scope, Watch
from lightning_dpx.errors import ConfigurationError, say
from lightning_dpx.seeding import random_state, set_random_state
from lightning_dpx.step.base import StepContext
from lightning_dpx.sync.batch_norm import batch_norm_layers
from lightning_dpx.view_choice import Reason

_LONGEST_PAUSE = 1024  # Batches in order, before dealing is tried again.
# In evaluation, between two exchanges. A signal waits for the next one, and all results are held until then.
_MOST_ROUNDS = 16
_MOST_SECONDS = 5.0
_MOST_BYTES = 2**26


class Upcoming(Protocol):
    """The batch that the loop is about to run, and those after it."""

    @property
    def room(self) -> float:
        """How many come before the loop does something else, such as an optimizer step or a validation."""

    def turns(self, count: int) -> list[Turn]:
        """Load the first ones. There are fewer if the loader ends."""


@dataclass
class _Hand:
    """Batches that have run ahead, and how many of them the loop has played back."""

    turns: list[Turn]
    run: Run
    statistics: RunningStatistics
    played: int = 0


class Dealer:
    """Deals the batches of training, or of evaluation, for as long as that gives the run of one device.

    It first watches one batch run in order. If that changes no state, the batches after it run ahead. If one of those
    needs order after all, they are undone and run in order, and a pause follows that doubles with each such failure.
    """

    def __init__(self, stage: str, context: StepContext, host: Host, scope: Callable[[], Scope]) -> None:
        self.reason: Reason | None = None  # Why batches keep their order for now.
        self.has_dealt = False
        self.stage = stage
        self._context = context
        self._parallelism = context.parallelism
        self._metrics = WaitingMetrics(context.metrics)
        self._watch = Watch(scope, lambda: self._metrics.objects)
        self._runner = Runner(context, host, self._watch, self._metrics)
        self._hand: _Hand | None = None
        self._pause: int | None = 0  # Batches until the next is watched. None while they are dealt.
        self._penalty = 0
        self._rounds = 1  # Of evaluation's next hand. A round is a batch for each device.
        self._has_spoken = False

    @property
    def has_hand(self) -> bool:
        """Whether some batches have run ahead, and have yet to be played."""
        return self._hand is not None

    @property
    def is_due(self) -> bool:
        """Whether it would watch or deal the next batch."""
        return not self._pause

    # Around a batch

    @contextmanager
    def taking(self, loaded: GlobalBatch, upcoming: Upcoming) -> Iterator[Record | None]:
        """Run the loop's next batch in here, on all ranks. Yields its record, or None if it has to run in order."""
        is_watched = False
        if self._hand is None and self._pause:
            self._pause -= 1
        elif self._hand is None and upcoming.room > 1 and self._is_small(loaded):
            is_watched = self._pause is not None
            self._begin_watch() if is_watched else self._deal(upcoming)
        yield None if self._hand is None else self._hand.run.records[self._hand.played]
        if is_watched:
            self._judge_watched_batch()

    def _is_small(self, loaded: GlobalBatch) -> bool:
        return loaded.form == "unsliced" and loaded.size < self._parallelism.layout.devices

    def _begin_watch(self) -> RunningStatistics:
        statistics = RunningStatistics(batch_norm_layers(self._parallelism.module))
        self._watch.begin(left_out=list(statistics.by_path.values()))
        return statistics

    def _judge_watched_batch(self) -> None:
        changed, grown = self._agree_on_changes()
        self._watch.end()
        self._watch.hold(grown)
        if changed:
            self._fail(Failure(-1, changed_state("the step or a hook", changed[0])))
        else:
            self._pause = None

    def _agree_on_changes(self) -> tuple[list[str], list[str]]:
        changed, grown = self._watch.changes()
        own = changed or self._watch.changed_values(), grown
        by_rank = self._parallelism.group.exchange("comparing what a batch has changed", own)
        return [path for paths, _ in by_rank for path in paths], [path for _, paths in by_rank for path in paths]

    def _deal(self, upcoming: Upcoming) -> None:
        devices = self._parallelism.layout.devices
        count = upcoming.room if self.stage == "training" else min(upcoming.room, self._rounds * devices)
        turns = list(takewhile(lambda turn: self._is_small(turn.loaded), upcoming.turns(int(count))))
        if not is_worth_dealing([turn.loaded.size for turn in turns], devices):
            return
        statistics = self._begin_watch()
        run = self._runner.run(turns, statistics)
        losses = [float(record.loss) for record in run.records if record.loss is not None]
        if run.failure is not None:
            self._fail(run.failure)
        elif self._parallelism.options.on_nonfinite == "skip" and not all(map(math.isfinite, losses)):
            self._pause = len(turns) - 1  # Its gradients are among the others'.
        else:
            self._hand = _Hand(turns, run, statistics)
            limits = _MOST_SECONDS / max(run.seconds, 1e-9), _MOST_BYTES / max(run.size, 1)
            self._rounds = max(1, min(_MOST_ROUNDS, int(self._rounds * min(2, *limits))))
            return
        self._watch.end()

    def _fail(self, failure: Failure) -> None:
        """Run in order up to the batch that has failed, and then for a pause."""
        self._watch.hold(failure.grown_lists)
        self._penalty = min(_LONGEST_PAUSE, 2 * self._penalty or 1)
        self._pause = max(0, failure.index + self._penalty - 1)
        self._rounds = 1
        is_lasting = self.reason is not None  # One failure alone may be a cache that is being filled.
        self.reason = failure.reason
        if is_lasting and not self._has_spoken and self._parallelism.group.rank == 0:
            say(f"dpx: {self.stage} runs its small batches in order and not side by side, because {self.reason}.")
        self._has_spoken |= is_lasting

    # In its step

    def confirm(self, *, hooks_have_run: bool) -> bool:
        """Whether the record that was taken still holds, now that the loop calls the step."""
        if self._hand is not None and hooks_have_run:
            changed, grown = self._agree_on_changes()
            if changed or grown:
                self.stop()
                self._fail(Failure(0, changed_state("a hook", [*changed, *grown][0]), () if changed else grown))
        return self._hand is not None

    def play(self) -> tuple[dict[Tensor, Tensor] | None, int]:
        """Make the next batch's writes. The last batch gives this process's gradients, and the signals of all."""
        hand = self._hand
        assert hand is not None
        targets = hand.statistics.by_path | self._watch.state.held
        with self._context.framework.default_dtype(), torch.no_grad():
            for write in hand.run.records[hand.played].writes:
                if write.path in targets:
                    getattr(targets[write.path], write.method)(*write.args)
                else:
                    self._metrics.play(write)
        hand.played += 1
        if hand.played < len(hand.turns):
            return None, 0
        self._hand = None
        self._watch.end()
        self._penalty = max(0, self._penalty - 1)
        self.reason = None
        self.has_dealt = True
        return hand.run.gradients, hand.run.signals

    # Between batches

    def stop(self) -> None:
        """Forget the batches that have yet to be played, because the loop turns to something else. On all ranks."""
        hand, self._hand = self._hand, None
        self._rounds = 1
        if hand is None:
            return
        if hand.played and hand.turns[0].request is not None:
            hand.run.gradients.clear()
            self._redo_gradients(hand.turns[: hand.played], hand.statistics)
        self._watch.end()

    def _redo_gradients(self, turns: Sequence[Turn], statistics: RunningStatistics) -> None:
        """Run the batches that have been played once more, in the state that they saw, for their gradients alone."""
        device = self._parallelism.device
        by_rank = self._parallelism.group.exchange("taking dealt batches back", self._watch.overwritten())
        if lost := [path for paths in by_rank for path in paths]:
            raise lost_state_error(lost)
        drawn = random_state(device)
        present = self._watch.twin()
        present.begin(left_out=list(statistics.by_path.values()))
        self._watch.restore()
        with torch.enable_grad():
            run = self._runner.run(turns, statistics)
        present.restore()
        set_random_state(drawn, device)
        if run.failure is not None:
            raise ConfigurationError(
                f"A window was cut short, and its first batches could not run again, because {run.failure.reason}. "
                "Pass deal_batches=False, with which the latest checkpoint resumes."
            )
        self._parallelism.gradients.add(run.gradients, sync=False)

    def close(self) -> None:
        """Let go of the model's state."""
        self._hand = None
        self._watch.close()
