"""Notice when the user's code asks for its rank, or talks to the other ranks itself."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType, SimpleNamespace

import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_dpx.adapter.choosing import JOINING, NO_COLLECTIVE, Selectors, step_names_collectives
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.compiling.dynamo import COMPILER, FOLDS_CONSTANTS
from lightning_dpx.dealing.guards import needs_order
from lightning_dpx.errors import FRAMEWORKS, ConfigurationError, NeedsSlicesError, users_line
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.patching import attributes_set
from lightning_dpx.slices.check import CannotCheckError
from lightning_dpx.step.base import Step
from lightning_dpx.view_choice import Reason

_QUESTIONS = {"get_rank": "rank", "get_world_size": "world_size"}
_PROPERTIES = ("global_rank", "local_rank", "world_size", "_as_read")
# The user's code under these handles gradients or data, and no rows of a step.
_NOT_OF_STEPS = ("torch.optim.", "lightning_dpx.parallel.", "lightning_dpx.data.", "lightning_dpx.adapter.loaders")
# Collectives that need one shape on all ranks, and the argument that has it.
_EVEN = {"all_gather": "tensor", "all_gather_into_tensor": "input_tensor", "all_gather_single": "input_tensor"}
_EVEN |= dict.fromkeys(("all_reduce", "gather", "reduce"), "tensor")
_PAIRWISE = ("send", "recv", "isend", "irecv", "send_object_list", "recv_object_list")
_ASKING = "code that asks for its rank"


def _module_of(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__", ""))


def _is_users(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] not in FRAMEWORKS


class _WatchedRank(int):
    """The rank that ``@rank_zero_only`` and a logger's ``experiment`` compare with 0. It reports each comparison."""

    on_read: Callable[[], None]
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        self.on_read()
        return int(self) == other

    def __gt__(self, other: int) -> bool:
        self.on_read()
        return int(self) > other


class RankWatch:
    """Tells the step and the selectors of code that is written for ranks, and refuses what would go wrong."""

    def __init__(
        self, trainer: Trainer, parallelism: Parallelism, selectors: Selectors, step: Callable[[], Step | None]
    ) -> None:
        self._trainer = trainer
        self._group = parallelism.group
        self._home = parallelism.home
        self._selectors = selectors
        self._step = step
        self._has_collectives: dict[str, bool] = {}  # By the name of the step.
        self._thread = threading.get_ident()
        self._rank = _WatchedRank(parallelism.group.rank)
        self._rank.on_read = self._before_asking_if_first

    def of_decorators(self) -> AbstractContextManager[None]:
        """Watch ``@rank_zero_only``, for the length of a batch."""
        return attributes_set(rank_zero_only, {"rank": self._rank})

    @contextmanager
    def of_collectives(self) -> Iterator[None]:
        """Watch torch's collectives, ``get_rank`` and ``get_world_size``, also where they were imported by name.

        Each collective first asks one private function, and the two questions go to the group that another returns.
        """
        if not dist.is_available():
            yield
            return
        c10d = dist.distributed_c10d
        is_outsider = c10d._rank_not_in_group
        default_group = c10d._get_default_group

        def before_collective(group: dist.ProcessGroup | None) -> bool:
            self._before_torch_distributed(sys._getframe(1), group)
            return is_outsider(group)

        def group_to_ask() -> object:
            group = default_group()
            caller = sys._getframe(1)
            if caller.f_code.co_name not in ("get_rank", "_get_group_size") or (step := self._step()) is None:
                return group
            called = _called_by_user(caller)
            if called is None or (name := _QUESTIONS.get(called.f_code.co_name)) is None:
                return group
            if name == "rank" and _module_of(called.f_back).startswith(FOLDS_CONSTANTS) and step.sees_all_rows:
                raise NeedsSlicesError("compiled code calls get_rank", "Ask for it outside of the compiled code.")
            answer = self._answer(name, group.rank() if name == "rank" else group.size())
            return SimpleNamespace(rank=lambda: answer, size=lambda: answer)

        with attributes_set(c10d, {"_rank_not_in_group": before_collective, "_get_default_group": group_to_ask}):
            yield

    def needs_all_ranks(self, hook: str) -> bool:
        """Whether a step or its batch hooks name a collective, or have called one. All ranks must ask."""
        if self._group.size == 1:
            return False
        if hook not in self._has_collectives:
            self._has_collectives[hook] = step_names_collectives(self._trainer, hook)
        return any(self._group.exchange("looking for collectives", self._has_collectives[hook]))

    def _is_on_main_thread(self) -> bool:
        if threading.get_ident() != self._thread:
            return False
        if self._home.is_checking:
            raise CannotCheckError
        return True

    def _live_step(self) -> Step | None:
        """The step, if the code that runs now may use its sliced tensors."""
        step = self._step()
        return step if step is not None and self._is_on_main_thread() and step.has_live_rows else None

    # Reads of the rank

    def _before_asking_if_first(self) -> None:
        needs_order("asks for its rank")
        if step := self._live_step():
            step.gather_live_tensors(_ASKING)

    def as_read(self, name: str, value: int) -> int:
        """What the strategy's property of this name gives. Lightning's own code gets the truth."""
        if self._step() is None:
            return value
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_name in _PROPERTIES:
            frame = frame.f_back
        if _is_users(frame):
            return self._answer(name, value)
        if name != "world_size":
            self._before_asking_if_first()
        return value

    def _answer(self, name: str, value: int) -> int:
        """What the user's code gets for its rank or the world size, in a step or in its batch hooks."""
        step = self._step()
        if step is None or not self._is_on_main_thread() or not step.sees_all_rows:
            return value
        if name == "world_size":
            return 1
        answer = step.give_rank(name, value)
        self._before_asking_if_first()
        return answer

    # Collectives

    def _before_torch_distributed(self, innermost: FrameType, group: dist.ProcessGroup | None) -> None:
        called = _called_by_user(innermost)
        if called is None or not self._is_on_main_thread():
            return
        name = called.f_code.co_name
        if name.startswith((*JOINING, "broadcast", "barrier", "monitored_barrier")):
            needs_order(f"calls the collective {name}")
            is_of_all_ranks = self._group.size > 1 and group in (None, dist.group.WORLD)
            if is_of_all_ranks and self._home.apart:
                raise _idle_ranks_error(name)
            self._before_collective(name, repeats_count=_repeats_count(called))
            if is_of_all_ranks and called is innermost and self._group.serve is not None and name not in _PAIRWISE:
                self._group.barrier(f"the project's own {name}")  # Another rank may first need this one's shards.
            if is_of_all_ranks and called is innermost and name in _EVEN and not self._home.has_global_view:
                self._require_one_shape(name, tuple(called.f_locals[_EVEN[name]].shape))

    def _before_collective(self, name: str, *, repeats_count: bool) -> None:
        """``repeats_count``: its result is too large if every rank gives the values of all rows."""
        selectors = self._selectors
        if (current := self._step()) is not None:
            self._has_collectives[current.batch.hook] = True
        is_wrong = repeats_count and self._group.size > 1 and selectors.active.is_global
        if step := self._live_step():
            reason = Reason(f"the step calls the collective {name}", NO_COLLECTIVE, users_line())
            if is_wrong:
                raise NeedsSlicesError(*reason)
            if "barrier" not in name:
                step.note_rank_code(reason)
            if self._group.before_next_exchange is not None:
                self._group.before_next_exchange()
        elif is_wrong and (current is not None or selectors.has_run_global) and not self._trainer.sanity_checking:
            raise ConfigurationError(
                f"The project calls the collective {name} under the global view, where every rank has all rows, so it "
                f'would count each {self._group.size} times. Pass view="slice", with which the latest checkpoint '
                "resumes, or leave the collective out."
            )
        elif repeats_count and selectors.evaluation.is_global and selectors.evaluation.may_change:
            reason = Reason(f"the project calls the collective {name}", NO_COLLECTIVE, users_line())
            selectors.training.report(reason)
            selectors.evaluation.report(reason)

    def _require_one_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """gloo would end the process, and NCCL would hang. In a step, only uneven slices are worth the exchange."""
        step = self._step()
        if step is not None and step.loaded.size % self._group.size == 0:
            return
        shapes = self._group.exchange(f"the project's own {name}", shape)
        if len(set(shapes)) > 1:
            raise ConfigurationError(
                f"torch.distributed.{name} needs one shape on every rank, and got {shapes}: slices can be uneven, "
                "since no sample is repeated to fill them. Use lightning_dpx.gather_batch(tensor), which joins them "
                "along the first dimension."
            )


def _idle_ranks_error(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"The project calls the collective {name} for a batch that leaves some ranks without rows, and they will not "
        "come. Use lightning_dpx.gather_batch or self.all_gather, which go by the ranks that have rows."
    )


def _repeats_count(collective: FrameType) -> bool:
    operation = collective.f_locals.get("op")
    is_extreme = operation is not None and operation in (dist.ReduceOp.MAX, dist.ReduceOp.MIN)
    return collective.f_code.co_name.startswith(JOINING) and not is_extreme


def _called_by_user(innermost: FrameType) -> FrameType | None:
    """The frame of the function of torch.distributed that the user's code has called, if it has."""
    called = None
    is_users = False
    frame: FrameType | None = innermost
    while frame is not None:
        module = _module_of(frame)
        if module.startswith(_NOT_OF_STEPS):
            return None
        if called is not None and called.f_back is frame and module.startswith(COMPILER):
            return called if module.startswith(FOLDS_CONSTANTS) else None
        if module.startswith("lightning_dpx.") and not module.startswith("lightning_dpx.view."):
            break
        if _is_users(frame):
            is_users = True
        elif module == "torch.distributed.distributed_c10d" and not is_users:
            called = frame
        frame = frame.f_back
    return called if is_users else None
