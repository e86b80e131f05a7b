"""Notice when the user's code asks for its rank, or talks to the other ranks itself."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import attributes_set
from lightning_dpx.step.parts_check import CannotCheckError
from lightning_dpx.step.views import Views

_JOINING = ("all_reduce", "all_gather", "all_to_all", "gather", "reduce", "scatter", "send", "recv", "isend", "irecv")
_WRAPPERS = ("gather_all_tensors", "_sync_ddp", "_sync_ddp_if_available", "_all_gather_ddp_if_available")
_QUESTIONS = ("get_rank", "get_world_size")
_PROPERTIES = ("global_rank", "local_rank", "world_size", "_before_rank_is_read")
_LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", "lightning_", "torchmetrics.")
# The user's code under these handles gradients or data, and no rows of a step.
_NOT_OF_STEPS = ("torch.optim.", "lightning_dpx.parallel.", "lightning_dpx.data.", "lightning_dpx.adapter.loaders")


def is_collective(function: Callable[..., object]) -> bool:
    """Of those that join what the ranks have. A barrier or a broadcast counts no row twice."""
    is_torchs = (function.__module__ or "").startswith("torch.distributed") and function.__name__.startswith(_JOINING)
    return is_torchs or function.__name__ in _WRAPPERS


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


class _WatchedRank(int):
    """``@rank_zero_only`` and a logger's ``experiment`` compare this with 0."""

    on_read: Callable[[], None]
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        self.on_read()
        return int(self) == other

    def __gt__(self, other: int) -> bool:
        self.on_read()
        return int(self) > other


class RankWatch:
    def __init__(self, views: Views, parallelism: Parallelism) -> None:
        self._views = views
        self._parallelism = parallelism
        self._thread = threading.get_ident()
        self._rank = _WatchedRank(parallelism.group.rank)
        self._rank.on_read = self.before_asking_if_first

    def of_decorators(self) -> AbstractContextManager[None]:
        """For the length of a batch."""
        return attributes_set(rank_zero_only, {"rank": self._rank})

    @contextmanager
    def of_collectives(self) -> Iterator[None]:
        """Each of torch's asks this first, also where a project has imported it by name."""
        if not dist.is_available():
            yield
            return
        is_outsider = dist.distributed_c10d._rank_not_in_group

        def watched(group: dist.ProcessGroup | None) -> bool:
            self._before_torch_distributed(sys._getframe(1))
            return is_outsider(group)

        with attributes_set(dist.distributed_c10d, {"_rank_not_in_group": watched}):
            yield

    def _is_on_main_thread(self) -> bool:
        if threading.get_ident() != self._thread:
            return False
        if self._parallelism.home.is_checking:
            raise CannotCheckError
        return True

    def before_asking_if_first(self) -> None:
        if self._is_on_main_thread() and self._views.is_watching:
            self._views.settle("code that asks for its rank")

    def before_reading(self, name: str) -> None:
        """``name`` is that of the strategy's property."""
        if not (self._views.is_watching or self._parallelism.home.is_checking):
            return
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_name in _PROPERTIES:
            frame = frame.f_back
        if not _module_of(frame).startswith(_LIBRARIES) and self._is_on_main_thread():
            self._for_ranks(f"the step reads {name}", settles=name != "world_size")
        elif name != "world_size":
            self.before_asking_if_first()

    def _for_ranks(self, reason: str, *, settles: bool) -> None:
        views = self._views
        if views.choice.may_change and self._parallelism.home.forward.logs is not None:
            views.notice(reason)
        if settles:
            views.settle("code that asks for its rank")

    def _before_torch_distributed(self, frame: FrameType) -> None:
        views = self._views
        if not (views.choice.is_global or views.evaluation.is_global or self._parallelism.home.is_checking):
            return
        name = _called_by_user(frame)
        if name is None or not self._is_on_main_thread():
            return
        if name in _QUESTIONS:
            if views.is_watching:
                self._for_ranks(f"the step calls {name}", settles=name == "get_rank")
        elif views.is_watching and views.choice.may_change and name.startswith((*_JOINING, "broadcast")):
            views.notice(f"the step calls the collective {name}")
        elif name.startswith(_JOINING):
            self._between_steps(name)

    def _between_steps(self, name: str) -> None:
        views = self._views
        choices = [choice for choice in (views.training, views.evaluation) if choice.is_global]
        for choice in choices:
            if choice.may_change:
                choice.take_slices(f"the project calls the collective {name}")
        if any(choice.last_used == "global" for choice in choices) and self._parallelism.group.size > 1:
            then = "The next steps take slices. Pass" if choices[0].may_change else "Pass"
            self._parallelism.notes.warn(
                "own collective",
                f"The project calls the collective {name} under the global view, where every rank has all rows. So a "
                f'value that it has just gathered or summed is too large. {then} view="slice" to have slices from the '
                "start.",
            )


def _called_by_user(innermost: FrameType) -> str | None:
    """The function of torch.distributed that the user's code has called, if it has."""
    name = None
    is_users = False
    frame: FrameType | None = innermost
    while frame is not None:
        module = _module_of(frame)
        if module.startswith(_NOT_OF_STEPS):
            return None
        if module.startswith("lightning_dpx.") and not module.startswith("lightning_dpx.view."):
            break
        if not module.startswith(_LIBRARIES):
            is_users = True
        elif module == "torch.distributed.distributed_c10d" and not is_users:
            name = frame.f_code.co_name
        frame = frame.f_back
    return name if is_users else None
