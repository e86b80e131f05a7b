"""The versions of torch that have been run, and where Lightning 2.4 to 2.6 differ.

Each function about Lightning asks the object in hand, so the two namespaces may differ too.
"""

import dataclasses
from functools import cache

import torch

from lightning_dpx.adapter.lightning_types import EarlyStopping, Trainer, _Loop, _ReadyCompletedTracker
from lightning_dpx.errors import DPXWarning, warn

_NEWEST_TORCH = (2, 14)


class UntestedVersionWarning(DPXWarning):
    """torch is newer than any version on which this package has been run."""


@cache
def warn_if_torch_is_untested() -> None:
    """Warn, once a process, if torch's minor version is newer than the newest that has been run."""
    if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_TORCH:
        newest = ".".join(map(str, _NEWEST_TORCH))
        warn(
            f"torch {torch.__version__} is newer than {newest}, the newest version that lightning_dpx has run on. "
            "It relies on private parts of torch, so a run may fail, or depend on the device count. Check your model "
            f"with lightning_dpx.verify, update lightning_dpx, or install torch {newest}.",
            UntestedVersionWarning,
        )


def end_restart(loop: _Loop) -> None:
    """Switch Lightning's own restart logic off. 2.4 has only the flag."""
    if hasattr(loop, "on_iteration_done"):
        loop.on_iteration_done()
    loop._restarting = False


def set_count(tracker: _ReadyCompletedTracker, value: int) -> None:
    """Set all of a progress tracker's counts. 2.4 has no ``increment_by``."""
    for stage in dataclasses.fields(tracker):
        setattr(tracker, stage.name, value)


def validates_by_the_clock(trainer: Trainer) -> bool:
    """Whether ``val_check_interval`` is a time, which came in 2.6."""
    return getattr(trainer, "_val_check_time_interval", None) is not None


def has_stopped(stopping: EarlyStopping) -> bool:
    """Whether it has ended the run. Before 2.6, a stop in the first epoch shows only in the count."""
    if hasattr(stopping, "stopping_reason"):
        return bool(stopping.stopping_reason.value)
    return stopping.stopped_epoch > 0 or stopping.wait_count >= max(1, stopping.patience)
