"""Under ``view="auto"`` a stage's first step is a trial. If the global view fails it, it runs again on slices."""

import gc
import textwrap
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch

from lightning_dpx.comm.group import VIEW
from lightning_dpx.errors import DPXError, OutOfStepError, ViewError, say
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.step.retry import is_out_of_memory
from lightning_dpx.step.state import State
from lightning_dpx.step.views import NeedsSlicesError, Views

_GIVING_UP = f"{VIEW} end"
_PARTED = "its ranks do different things with the batch"


class Trials:
    def __init__(self, views: Views, parallelism: Parallelism) -> None:
        self.tries_batch_sizes = False  # Then running out of memory is expected, and somebody else's business.
        self._views = views
        self._parallelism = parallelism
        self._state: State | None = None

    def begin(self, take_state: Callable[[], State]) -> None:
        """Call once a batch has been fetched, before any code of the user's sees it."""
        choice = self._views.choice
        self._views.can_take_back = choice.is_global and choice.may_change
        if choice.is_on_trial:
            self._state = take_state()
            self._parallelism.group.is_wary = True

    def run(self, batch: Callable[[], None], forget: Callable[[], None]) -> None:
        """``batch`` runs a batch with its hooks, and ``forget`` drops what a failed one has left in the loop."""
        views = self._views
        choice = views.choice
        reason = self._attempt(batch)
        state = self._state
        self._state = None
        if reason is not None:
            forget()
            if state is not None:
                self._parallelism.gradients.discard()
                state.restore()
            gc.collect()
            torch.cuda.empty_cache()
            self._take_slices(reason)
            batch()
            self._say(reason, "That step ran twice, and so did its changes to counters, buffers and metrics.")
        choice.has_passed_trial |= views.has_rows
        was_global = choice.is_global
        if views.all_need_slices and was_global:
            choice.last_used = "global"
            reason = self._agreed(views.noticed)
            self._take_slices(reason)
            self._say(reason, "In that step each rank had all rows, so a value gathered or summed there is too large.")
        choice.last_used = choice.name
        views.all_need_slices = False
        if not choice.is_global:  # Otherwise it came after the step's report, and goes with the next.
            views.noticed = None

    def _attempt(self, batch: Callable[[], None]) -> str | None:
        """The reason for slices, if the batch has to run again."""
        views = self._views
        group = self._parallelism.group
        try:
            batch()
        except Exception as error:
            if not (views.can_take_back and self._may_be_the_views(error)):
                raise
            if not isinstance(error, OutOfStepError):
                with suppress(OutOfStepError):  # The others meet this in their next exchange, wherever they are.
                    group.barrier(_GIVING_UP)
            return self._agreed(views.noticed or _reason_from(error))
        finally:
            group.is_wary = False
            views.end_batch()
        return None

    def _may_be_the_views(self, error: Exception) -> bool:
        views = self._views
        if isinstance(error, ViewError):
            return True
        if isinstance(error, StopIteration) or (self.tries_batch_sizes and _is_of_memory(error)):
            return False
        if self._parallelism.group.runs_ahead and not views.is_wary:  # The other GPUs may stand in a collective.
            return False
        if isinstance(error, OutOfStepError):
            return any(tag.startswith(VIEW) for tag in error.tags)
        if isinstance(error, DPXError):
            return False
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        is_in_view = any(frame.f_globals.get("__name__", "").startswith("lightning_dpx.view.") for frame in frames)
        return views.choice.is_on_trial or views.noticed is not None or is_in_view

    def _agreed(self, own: str | None) -> str:
        return next(filter(None, self._parallelism.group.exchange("agreeing on slices", own)), _PARTED)

    def _take_slices(self, reason: str) -> None:
        self._views.choice.take_slices(reason)
        self._views.enter(self._views.choice)

    def _say(self, reason: str, of_that_step: str) -> None:
        choice = self._views.choice
        stage = "training" if choice is self._views.training else "evaluation"
        parallelism = self._parallelism
        if choice.last_used is None:
            if parallelism.group.rank == 0:
                say(f"dpx: {stage} takes slices, because {reason}")
            return
        parallelism.notes.warn(
            f"late slices in {stage}",
            f"{stage.capitalize()} began under the global view and goes on with slices, because {reason}. "
            f"{of_that_step} From here on, draws and losses that look across samples depend on the device count. Pass "
            'view="slice" to have slices from the start.',
        )


def _is_of_memory(error: Exception) -> bool:
    return is_out_of_memory(error) or isinstance(error, OutOfStepError)


def _reason_from(error: Exception) -> str | None:
    if isinstance(error, OutOfStepError):
        return None
    if isinstance(error, NeedsSlicesError):
        return error.cause
    if "fail_on_recompile" in str(error):
        return "the step runs compiled code"
    text = error.cause if isinstance(error, ViewError) else f"{type(error).__name__}: {error}"
    return f"the step fails under the global view ({textwrap.shorten(text, 200).rstrip('.')})"
