"""Find the view for a call that passes ``__torch_function__`` by, such as that of a custom function."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightning_dpx.view.arguments import first_of
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.view import View

_RUN_ENGINE = torch.autograd._engine_run_backward.__code__
_ABOVE_USERS_CODE = ("lightning_dpx.step.base", "lightning_dpx.view.functions")
_runs: list[Callable[[], View | None]] = []  # A step may start another Trainer.


@contextmanager
def following(view: Callable[[], View | None]) -> Iterator[None]:
    _runs.append(view)
    try:
        yield
    finally:
        _runs.remove(view)


def of_step() -> View | None:
    """The view of the step under way."""
    return _runs[-1]() if _runs else None


def current() -> View | None:
    """The view of the step under way, unless a declared kernel or a recorded call is running on a device's rows."""
    view = of_step()
    return None if view is None or view.is_local or (view.recorder is not None and view.recorder.is_in_call) else view


def is_followed(view: View, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call has the step's tensors. The plain ones of a rule, or of autograd, are one device's rows.

    A weight of a tensor subclass may call a custom function from within any rule, and a flag would cost them all.
    """
    if first_of(Sliced, (args, kwargs)) is not None:
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module in _ABOVE_USERS_CODE or (module == "torch.utils.checkpoint" and view.backwards):
            return not view.is_closed
        if module.startswith("lightning_dpx.view.rules") or frame.f_code is _RUN_ENGINE:
            break
    return False
