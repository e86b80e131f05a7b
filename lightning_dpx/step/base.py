"""The interface of a step, and what its kinds have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, UserBatch
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.seeding import derive_seed, seed_all, seed_device, seed_host
from lightning_dpx.step.backward import Backward
from lightning_dpx.step.framework import Framework
from lightning_dpx.sync import lazy_layers
from lightning_dpx.sync.logs import Log
from lightning_dpx.sync.metrics import Metrics
from lightning_dpx.sync.report import Report, StepFlags
from lightning_dpx.view.view import View
from lightning_dpx.view_choice import Reason

T = TypeVar("T")
R = TypeVar("R", bound=Report)


@dataclass(frozen=True)
class StepContext:
    """What all steps of one Trainer call share."""

    parallelism: Parallelism
    framework: Framework
    metrics: Metrics
    signals: Callable[[], int] = int  # The flags that this process has raised, such as a request to stop.
    needs_all_ranks: Callable[[str], bool] = bool  # Whether a step of this name calls collectives of its own.


class BatchHooks(NamedTuple):
    """What the user's batch hooks, such as ``on_train_batch_end``, do in one stage."""

    exist: bool = False
    use_batch: bool = False
    use_outputs: bool = False


class Batch(NamedTuple):
    """A global batch as it comes from the loaders, and its place in the run."""

    fetched: object  # A GlobalBatch, or a collection with one for each loader.
    hook: str  # Such as "training_step".
    seed: int
    dataloader_idx: int = 0
    hooks: BatchHooks = BatchHooks()

    def map(self, change: Callable[[GlobalBatch], GlobalBatch]) -> object:
        """``fetched``, with each loader's batch changed."""
        fetched = self.fetched
        return change(fetched) if type(fetched) is GlobalBatch else tree_map_only(GlobalBatch, change, fetched)


@dataclass
class StepCall:
    """One call of the user's step by Lightning. An optimizer such as L-BFGS makes several for one batch."""

    args: tuple[object, ...]  # The first is the batch, on its device and as the hooks have left it.
    backward: Backward | None = None  # None in evaluation and in manual optimization.
    manual_reports: list[Report] = field(default_factory=list)  # Of the backwards that the step has run itself.


@dataclass
class Pass(Generic[R]):
    """One rank's forward, on its way to the backward."""

    report: R
    loss: Tensor | None  # That still awaits its backward.
    outputs: list[object]  # Of each micro-batch.


class Step(ABC, Generic[R]):
    """One global batch, from the moment it is fetched until its last hook has run.

    Lightning's loop gets ``for_hooks`` as its batch. When it calls the user's step, the engine goes through
    ``prepare``, ``forward``, ``report``, ``backward`` and ``close``. The middle three run once for each rank.
    """

    for_hooks: UserBatch
    output: object = None  # What the batch-end hooks get of the step.
    view: View | None = None
    sees_all_rows = False  # The step and its hooks do, and so read a world size of 1.

    def __init__(
        self, context: StepContext, batch: Batch, loaded: GlobalBatch, by_loader: list[GlobalBatch | None]
    ) -> None:
        self.batch = batch
        self.loaded = loaded  # All loaders' batches as one.
        self.by_loader = by_loader
        self.call = StepCall(())
        self._context = context
        self._parallelism = context.parallelism
        first = loaded.micro_batches[0][0]
        self.for_hooks = first.batch
        self._parallelism.home.forward = Forward(range(first.start, first.start + self.rows))
        self._seed_transfer(first, self._parallelism.home)

    @property
    def rows(self) -> int:
        """How many rows this process's code sees."""
        return sum(micro_batch.rows for own in self.loaded.micro_batches for micro_batch in own)

    # The user's step

    def prepare(self, call: StepCall) -> None:
        """Get ready for a call."""
        self.call = call

    @abstractmethod
    def forward(self, rank: Rank) -> Pass[R]:
        """Run the user's step."""

    def report(self, forward: Pass[R]) -> None:
        """Begin the step's one exchange."""
        backward = self.call.backward
        model = "" if backward is None else self._parallelism.describe_model()

        def flags() -> StepFlags:
            raised = self._context.signals() | (0 if backward is None else backward.flags)
            return self._flags(forward, raised)

        forward.report.send(f"the end of {self.batch.hook}{model}", flags)

    @abstractmethod
    def _flags(self, forward: Pass[R], raised: int) -> StepFlags: ...

    @abstractmethod
    def backward(self, forward: Pass[R], backward: Backward) -> None:
        """Run the backward of a pass whose report is on its way."""

    @abstractmethod
    def close(self, passes: Sequence[Pass[R]], flags: StepFlags) -> bool:
        """End the call, with the flags of all ranks. False if the engine has to run it again."""

    @abstractmethod
    def manual_pass(self, loss: Tensor) -> Pass[R]:
        """A pass for a loss that the user's step gives to ``manual_backward``."""

    # The hooks around it

    @abstractmethod
    def transfer(self, hook: Callable[[UserBatch], UserBatch], batch: UserBatch) -> UserBatch:
        """Call a transfer hook of the user's."""

    @property
    def skips_hooks_somewhere(self) -> bool:
        """Whether some process has no rows and runs no batch hooks. They must then go through ``call_hook``."""
        return False

    def call_hook(self, hook: Callable[[], T]) -> T | None:
        """Call a batch hook of the user's."""
        return hook()

    def before_hooks(self, batch: UserBatch) -> None:
        """Call with what the batch-start hooks are about to get."""

    def release(self) -> None:
        """End the batch, after its last hook or after a failure."""
        self._parallelism.home.forward = Forward()

    # Code that is written for ranks

    @property
    def has_live_rows(self) -> bool:
        """Whether the code that runs now may use tensors whose operations need all ranks."""
        return False

    def gather_live_tensors(self, doing: str) -> None:
        """Call on all ranks at a place from which only some may go on to use the batch."""

    def give_rank(self, name: str, rank: int) -> int:
        """What the user's code gets when it reads its rank under this name."""
        return rank

    def note_rank_code(self, reason: Reason) -> None:
        """Say that the user's code does something that speaks for slices, but leaves this step's result right."""

    # For subclasses

    def _report_settings(self, *, is_unsliced: bool) -> dict[str, bool]:
        policy = self._parallelism.options.on_nonfinite
        return {"skips_nonfinite": policy == "skip", "stays_local": is_unsliced and policy == "warn"}

    def _seed_transfer(self, micro_batch: MicroBatch, rank: Rank) -> None:
        seed_all(derive_seed(self.batch.seed, "transfer", micro_batch.start), rank.device)

    def _enter_step(self, rank: Rank, micro_batch: MicroBatch) -> list[Log]:
        """Tell the user's step its rows and seed it. Returns the list that collects its logs."""
        logs: list[Log] = []
        rows = range(micro_batch.start, micro_batch.start + micro_batch.rows)
        rank.forward = Forward(rows, self.loaded.size, in_step=True, logs=logs)
        seed = derive_seed(self.batch.seed, micro_batch.start)
        if not self._parallelism.share_a_generator:
            with lazy_layers.building:  # Another thread's lazy layer may have borrowed this generator.
                seed_device(seed, rank.device)
        if len(self._parallelism.ranks) == 1:
            seed_host(seed)
        return logs

    def _call_step(self, rank: Rank, batch: UserBatch) -> object:
        output = self._context.framework.call_step(rank.module, self.batch.hook, batch, *self.call.args[1:])
        rank.forward.logs = None  # What the backward's hooks log is not this micro-batch's.
        return output
