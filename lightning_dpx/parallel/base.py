"""The interface of every kind of parallelism, and its simplest case: one device on its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Rank
from lightning_dpx.data.slicing import Layout
from lightning_dpx.errors import Notes
from lightning_dpx.options import Options
from lightning_dpx.parallel.gradients import Gradients, LocalGradients
from lightning_dpx.parallel.host_watch import HostWatch
from lightning_dpx.parallel.replicas import parameter_copies
from lightning_dpx.patching import Patches
from lightning_dpx.sync.batch_norm import install_batch_norm, make_sync_batch_norm_plain
from lightning_dpx.sync.meta import initialize

T = TypeVar("T")


@dataclass(eq=False)
class Parallelism:
    """The ranks that this process drives, and what keeps their copies of the model together."""

    module: nn.Module
    options: Options
    device: torch.device  # Of the first rank.
    group: Group  # Of the job's processes.
    notes: Notes
    shards_weights: ClassVar[bool] = False

    def __post_init__(self) -> None:
        micro = self.options.micro_batch_size
        self.layout = Layout(self.group.size, (self.group.rank,), micro if isinstance(micro, int) else None)
        # Where hooks between steps run.
        self.home = Rank(self.group, self.device, self.module, micro_batched=micro is not None)
        self.ranks = [self.home]
        self.devices: Sequence[torch.device] = ()  # All of the run's, where this process drives several.
        self.local_processes = 1
        self.gradients: Gradients = LocalGradients(lambda: parameter_copies(self.module, ()))
        self.share_a_generator = False  # Some of this process's ranks do: threads on the CPU, or on one card.
        self.host_watch = HostWatch(self.notes)
        self.from_meta: dict[str, Tensor] = {}  # The tensors that were built on the meta device, by name.
        self.configured_units: Sequence[Sequence[nn.Module]] = ()  # Those that `configure_model` has sharded.
        self._of_slices = Patches()  # The global view needs none, and they would break a compiler's graphs.

    @property
    def global_batch_norm(self) -> bool:
        return self.options.batch_norm == "global" and self.options.micro_batch_size is None and self.layout.devices > 1

    def place_weights(self, seed: int, patches: Patches) -> None:
        """Call once the module has its layers and its type, before any weights are loaded into it."""
        self.from_meta = initialize(self.module, seed)

    def set_up(self, patches: Patches, *, training: bool, manual_optimization: bool) -> None:
        """Call once the module is on its device, before the optimizers are made."""
        make_sync_batch_norm_plain(self.module, patches)
        patches.enter_context(self._of_slices)

    def show(self, *, is_global: bool) -> None:
        """Get ready for steps under the global view, or on slices."""
        self.home.has_global_view = is_global
        self._of_slices.close()
        self.ranks = [self.home] if is_global else self._ranks_on_slices()
        if is_global or (self.layout.devices == 1 and not self.home.micro_batched):
            return
        for rank in self.ranks:
            install_batch_norm(rank, self._of_slices, across_slices=self.global_batch_norm)

    def _ranks_on_slices(self) -> list[Rank]:
        return [self.home]

    def check_training(self) -> None:
        """Refuse a training step that cannot run as things stand."""

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Call ``work`` with the index of each rank, as that rank."""
        return [work(0)]

    def describe_model(self) -> str:
        """For the tag of a step's exchange: whatever must be alike on all ranks before gradients can be combined."""
        return ""

    def changed_buffers(self) -> tuple[int, ...]:
        """The numbers of the buffers that the step has changed, for its report."""
        return ()

    def before_step(self) -> None:
        """Call before the user's step runs on the ranks."""

    def after_step(self, changed_buffers: Sequence[int]) -> None:
        """Bring together what the step has changed. ``changed_buffers`` are those of all ranks."""

    def before_evaluation(self) -> None:
        """Give all ranks the model that rank 0 would save."""

    def before_epoch(self) -> None:
        """Take in the parameters that hooks have added."""

    def after_epoch(self) -> None:
        """Check that the ranks still have one model."""

    def before_optimizer_step(self) -> None:
        """Leave the gradients of the global batch in ``.grad``."""

    # For sharded weights

    def around_step(self) -> AbstractContextManager[object]:
        """Call the user's step in here."""
        return nullcontext()

    def dealing(self) -> AbstractContextManager[object]:
        """Each rank runs batches of its own in here, whose gradients are in ``.grad`` afterwards."""
        return nullcontext()

    def adopt(self, optimizer: Optimizer, patches: Patches) -> None:
        """Call once for each optimizer."""

    def outside_update(self) -> None:
        """Call before an optimizer runs the user's step, and once it has returned or the scaler has skipped it."""

    def before_update(self) -> None:
        """Call within an optimizer's step, after the user's hooks and clipping."""

    def meet_before_write(self) -> None:
        """Call on all ranks before weights or gradients change, which one rank's hook may still be reading."""

    def release_weights(self, *, has_failed: bool, keeps_gradients: bool = True) -> None:
        """Undo ``place_weights``, at the end of the call."""
