"""Choose between the global view and slices. A stage's first step is a probe, which runs again if the view fails it."""

import gc
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch

from lightning_dpx.comm.group import VIEW, Group
from lightning_dpx.errors import (
    ConfigurationError,
    DPXError,
    NeedsSlicesError,
    Notes,
    OutOfStepError,
    RankFailedError,
    ViewError,
    is_out_of_memory,
    line_of,
    say,
    view_errors,
)
from lightning_dpx.step.snapshot import Snapshot
from lightning_dpx.view_choice import Reason, ViewChoice, ViewName

_CONSEQUENCE = "dropout, other draws, and losses or lists that look across samples depend on the device count"
_SAME_CODE = "Ask for the rank in the step and not from a value kept earlier, and loop over sorted(...) of a set."
_GIVING_UP = f"{VIEW} end"


class Mode(Enum):
    """A stage's view. It is alike on all ranks, and only ever moves down this list."""

    PROBING = auto()  # The global view, which no step has passed yet.
    GLOBAL = auto()
    SLICES = auto()


class _Attempt(Enum):
    """The state of the batch under way."""

    REPEATABLE = auto()
    CONFIRMING = auto()  # It has failed once, and runs again only to show whether that error was a passing one.
    COMMITTED = auto()  # It has changed what cannot be restored.


class RepeatableBatch(Protocol):
    """A batch with its hooks, as the selector needs it."""

    @property
    def line(self) -> str:
        """Where its step is defined."""

    def run(self) -> None:
        """Run it under the view that the selector now has."""

    def snapshot(self) -> Snapshot: ...

    def forget(self) -> None:
        """Drop what a failed run has left in the loop, and its gradients."""

    def reload(self) -> bool:
        """Collate it again, since a failed run may have changed it in place. False if its loader cannot."""


class _Failure(NamedTuple):
    """A failed run of a batch, as the ranks have agreed on it."""

    reason: Reason
    is_views: bool  # If not, the user's code has raised, which may or may not be due to the view.
    error: Exception  # This rank's.


class _PassedError(Exception):
    """Ends a confirming run that has got through."""


class Selector:
    """Owns the view of training, or of evaluation. Everything else only reads it, and reports reasons for slices."""

    def __init__(self, stage: str, option: str, group: Group, notes: Notes, earlier: ViewName | None = None) -> None:
        """``option`` is the strategy's ``view``, and ``earlier`` that of the run which this one resumes."""
        self.mode = {"auto": Mode.PROBING, "global": Mode.GLOBAL, "slice": Mode.SLICES}[option]
        self.may_change = option == "auto"
        self.expects_out_of_memory = False  # As the batch-size finder does, which deals with that itself.
        self.is_for_shards = False
        self._stage = stage
        self._group = group
        self._notes = notes
        self._reason = 'of view="slice"' if option == "slice" else ""
        self._has_run = self.may_change and earlier is not None
        self._attempt = _Attempt.COMMITTED
        self._has_changed_state: Callable[[], bool] | None = None  # None once the steps are known to keep state.
        if self.may_change and earlier == "slice":
            self.mode = Mode.SLICES
            self._reason = "the checkpoint was written on slices"

    def keep_for_shards(self) -> None:
        """Rule out slices, whose gradients would be reduced before they have their weights."""
        self.mode = Mode.GLOBAL
        self.may_change = False
        self.is_for_shards = True
        self._reason = ""

    @property
    def is_global(self) -> bool:
        return self.mode is not Mode.SLICES

    @property
    def is_probing(self) -> bool:
        return self.mode is Mode.PROBING

    @property
    def choice(self) -> ViewChoice:
        """A frozen copy, for the plan and for checkpoints."""
        return ViewChoice("global" if self.is_global else "slice", self._reason, self._has_run)

    def report(self, reason: Reason | str) -> None:
        """Take slices from the next batch on. All ranks must report alike. A text goes only into the plan."""
        if self.is_global:
            self._take_slices(reason if isinstance(reason, Reason) else Reason(reason))
            if isinstance(reason, Reason):
                self._announce(reason)

    def _take_slices(self, reason: Reason) -> None:
        if self.is_for_shards:
            raise ConfigurationError(
                f"dpx_fsdp trains only under the global view, which is ruled out because {reason}. {reason.remedy} Or "
                "use dpx_ddp, which then takes slices."
            )
        if not self.may_change:
            raise ConfigurationError(
                f'view="global" cannot show the step one global batch, because {reason}. {reason.remedy} Or leave the '
                "option out to take slices."
            )
        if self._has_run:
            self._notes.warn(
                f"late slices in {self._stage}",
                f"{self._stage.capitalize()} began under the global view and goes on with slices, because {reason}. "
                f'From here on, {_CONSEQUENCE}. {reason.remedy} Or pass view="slice" to have slices from the start.',
            )
        self.mode = Mode.SLICES
        self._reason = str(reason)

    def _announce(self, reason: Reason) -> None:
        if self._group.rank == 0 and not self._has_run:
            say(f"dpx: {self._stage} takes slices, because {reason}. So {_CONSEQUENCE}. {reason.remedy}")

    # A batch

    def run(self, batch: RepeatableBatch) -> None:
        """Run a batch, and run it again on slices if the global view fails it."""
        if self.mode is Mode.SLICES:
            batch.run()
        elif self.mode is Mode.PROBING:
            self._probe(batch)
        elif failure := self._try(batch, _Attempt.REPEATABLE if self.may_change else _Attempt.COMMITTED):
            self._repeat_later_batch(batch, failure)
        self._has_run = True

    def _probe(self, batch: RepeatableBatch) -> None:
        snapshot = batch.snapshot()
        failure = self._try(batch, _Attempt.REPEATABLE)
        if failure is None:
            self._has_changed_state = None if snapshot.has_changed() else snapshot.has_changed
            self.mode = Mode.GLOBAL if self.is_probing else self.mode
            return
        snapshot.restore()
        if not failure.is_views:
            is_passing = self._try(batch, _Attempt.CONFIRMING) is None
            snapshot.restore()
            if is_passing:
                raise failure.error
        del snapshot
        self._repeat_on_slices(batch, failure)

    def _repeat_later_batch(self, batch: RepeatableBatch, failure: _Failure) -> None:
        """There is no snapshot, so the batch can run again only if the steps have left nothing to restore."""
        is_unchanged = self._has_changed_state is not None and not self._has_changed_state()
        if not all(self._group.exchange("agreeing on a repeat", is_unchanged and batch.reload())):
            raise ConfigurationError(
                f"{self._stage.capitalize()} began under the global view and cannot go on with it, because "
                f"{failure.reason}. Running this step again on slices would count it twice in the module's buffers, "
                'metrics or lists. Pass view="slice", with which the latest checkpoint resumes.'
            ) from failure.error
        self._repeat_on_slices(batch, failure)

    def _repeat_on_slices(self, batch: RepeatableBatch, failure: _Failure) -> None:
        first = failure.error
        first.__traceback__ = None if failure.is_views else first.__traceback__  # Its frames hold the activations.
        gc.collect()
        torch.cuda.empty_cache()
        self._take_slices(failure.reason)
        try:
            batch.run()
        except Exception as second:
            if not failure.is_views and _without_numbers(second) == _without_numbers(first):
                raise first from None  # The user's own error, and here with the shapes of the global batch.
            raise
        self._announce(failure.reason)

    def _try(self, batch: RepeatableBatch, attempt: _Attempt) -> _Failure | None:
        """Run a batch under the global view. Raises what no other run could cure."""
        self._attempt = attempt
        self._group.agrees_before_collectives = self.is_probing
        token = view_errors.set([])
        try:
            batch.run()
        except _PassedError:
            batch.forget()
        except Exception as raised:
            error = next(iter(view_errors.get() or ()), raised)  # The user's code may have raised another in its place.
            if self.is_for_shards and isinstance(error, ViewError):
                self._take_slices(_reason_from(error))
            if not self._may_be_the_views(error):
                raise
            failure = self._agree_on(error, batch.line)
            batch.forget()
            return failure
        finally:
            view_errors.reset(token)
            self._attempt = _Attempt.COMMITTED
            self._group.agrees_before_collectives = False
        return None

    def _may_be_the_views(self, error: Exception) -> bool:
        if self._attempt is _Attempt.COMMITTED:
            return False
        if isinstance(error, ViewError):
            return True
        if self.expects_out_of_memory and (is_out_of_memory(error) or isinstance(error, OutOfStepError)):
            return False
        if isinstance(error, OutOfStepError):
            is_safe = self.is_probing or not self._group.runs_ahead  # Other GPUs may stand in a collective.
            return is_safe and any(tag.startswith(VIEW) for tag in error.tags)
        return self.is_probing and not isinstance(error, DPXError | OSError | StopIteration)

    def _agree_on(self, error: Exception, line_of_step: str) -> _Failure:
        own = None
        if not isinstance(error, OutOfStepError):
            own = _reason_from(error), isinstance(error, ViewError)
            with suppress(OutOfStepError):  # The others meet this in their next exchange, wherever they are.
                self._group.barrier(_GIVING_UP)
        found = filter(None, self._group.exchange("agreeing on slices", own))
        diverged = Reason("its ranks do different things with the batch", _SAME_CODE, line_of(error)), True
        reason, is_views = max(found, key=lambda each: each[1], default=diverged)
        if own is None and not is_views:
            error = RankFailedError(f"On another rank, {reason}.")
        return _Failure(reason._replace(line=reason.line or line_of_step), is_views, error)

    # For the step under way

    def raise_caught_error(self) -> None:
        """Raise a ViewError that the user's code has caught. What it did in its place is not the one-device run."""
        if errors := view_errors.get():
            raise errors[0]

    def before_backward(self) -> None:
        """Mark a later batch as no longer repeatable.

        A backward changes the gradients, and only the probe has a snapshot from which to restore them.
        """
        if not self.is_probing:
            self._attempt = _Attempt.COMMITTED

    def commit(self) -> None:
        """Mark the batch as no longer repeatable, because its step has ended on all ranks."""
        if self._attempt is _Attempt.CONFIRMING:
            raise _PassedError
        self._attempt = _Attempt.COMMITTED


def _reason_from(error: Exception) -> Reason:
    if isinstance(error, NeedsSlicesError):
        return Reason(error.cause, error.remedy, error.line)
    if isinstance(error, ViewError):
        cause, _, remedy = error.cause.partition(". ")
        reason = Reason(f"the global view cannot follow the step: {cause.rstrip('.')}", line=error.line)
        return reason._replace(remedy=remedy or reason.remedy)
    text = textwrap.shorten(f"{type(error).__name__}: {error}", 200).rstrip(".")
    return Reason(f"the step fails under the global view with {text}", line=line_of(error))


def _without_numbers(error: Exception) -> tuple[type, str]:
    return type(error), re.sub(r"\d+", "", str(error))
