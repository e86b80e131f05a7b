"""Where Lightning 2.4 to 2.6 differ. Each function asks the object in hand, so the two namespaces may differ too."""

from __future__ import annotations

import dataclasses
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import EarlyStopping
    from lightning.pytorch.loops.loop import _Loop
    from lightning.pytorch.loops.progress import _ReadyCompletedTracker


def callback_class(namespace: str, name: str) -> type[Any] | None:
    """``WeightAveraging`` came in 2.6."""
    found: type[Any] | None = getattr(importlib.import_module(f"{namespace}.callbacks"), name, None)
    return found


def end_restart(loop: _Loop) -> None:
    """Switch Lightning's own restart logic off. 2.4 has only the flag."""
    if hasattr(loop, "on_iteration_done"):
        loop.on_iteration_done()
    loop._restarting = False


def set_count(tracker: _ReadyCompletedTracker, value: int) -> None:
    """2.4 has no ``increment_by``."""
    for stage in dataclasses.fields(tracker):
        setattr(tracker, stage.name, value)


def validates_by_the_clock(trainer: Trainer) -> bool:
    """A ``val_check_interval`` in time came in 2.6."""
    return getattr(trainer, "_val_check_time_interval", None) is not None


def has_stopped(stopping: EarlyStopping) -> bool:
    """``stopping_reason`` came in 2.6. Before, a stop in the first epoch shows only in the count."""
    if hasattr(stopping, "stopping_reason"):
        return bool(stopping.stopping_reason.value)
    return stopping.stopped_epoch > 0 or stopping.wait_count >= max(1, stopping.patience)
