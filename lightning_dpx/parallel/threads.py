"""One process for all devices. On slices, each has a thread and a replica of the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn
from typing_extensions import override

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank, acting_as
from lightning_dpx.comm.threads import ReplicaThreads
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.options import Options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.crossing import Crossing
from lightning_dpx.parallel.gradients import LocalGradients
from lightning_dpx.parallel.replicas import Replica, parameter_copies
from lightning_dpx.patching import Patches

T = TypeVar("T")
OwnFields = Callable[[torch.device], Mapping[str, object]]  # What a replica on a device keeps for itself.

_STEPS_COMPARED = 4  # Looking for dropped state waits for the devices, so only a run's first steps do it.


class ThreadParallelism(Parallelism):
    """The devices of one process: with replicas and threads on slices, and without under the global view."""

    def __init__(
        self, module: nn.Module, options: Options, devices: Sequence[torch.device], notes: Notes, own_fields: OwnFields
    ) -> None:
        super().__init__(module, options, devices[0], SoloGroup(), notes)
        self.layout.devices = len(devices)
        self.layout.own = tuple(range(len(devices)))
        self.devices = devices
        self._cores = torch.get_num_threads()
        self._patches = Patches()
        self._is_manual = False
        self._replica_ranks: list[Rank] = []
        self._own_fields = own_fields
        self._threads = ReplicaThreads(devices, options.stall_timeout)
        self._replicas: list[Replica] = []
        self._steps = {False: 0, True: 0}  # In evaluation, and in training.

    @override
    def set_up(self, patches: Patches, *, training: bool, manual_optimization: bool) -> None:
        self._patches = patches
        self._is_manual = training and manual_optimization
        patches.enter_context(self._of_slices)
        patches.callback(self._threads.close)
        patches.callback(self._replicas.clear)
        patches.callback(torch.set_num_threads, self._cores)
        self.gradients = LocalGradients(lambda: parameter_copies(self.module, self._replicas[: len(self.ranks) - 1]))

    @override
    def show(self, *, is_global: bool) -> None:
        super().show(is_global=is_global)
        self.share_a_generator = not is_global and len(set(self.devices)) < len(self.devices)
        if self.home.device.type == "cpu":  # Each thread gets its share of the cores, as each process of DDP would.
            torch.set_num_threads(max(1, self._cores // len(self.ranks)))

    @override
    def check_training(self) -> None:
        if self._is_manual:
            raise ConfigurationError(
                "On slices, dpx_dp cannot run manual optimization on several devices, because every replica would step "
                "the optimizer. Use dpx_ddp, or dpx_ddp_notebook in a notebook."
            )

    @override
    def _ranks_on_slices(self) -> list[Rank]:
        if not self._replica_ranks:
            self._make_replicas()
        return self._replica_ranks

    def _make_replicas(self) -> None:
        for device in self.devices[1:]:
            crossing = Crossing(self.device, device)
            self._replicas.append(Replica(self.module, crossing, self.notes, self._patches, self._own_fields(device)))
        modules = [self.module, *(replica.module for replica in self._replicas)]
        for group, device, module in zip(self._threads.groups, self.devices, modules):
            self._replica_ranks.append(Rank(group, device, module, self.home.micro_batched))

    @override
    def run(self, work: Callable[[int], T]) -> list[T]:
        if len(self.ranks) == 1:
            return super().run(work)

        def work_as_rank(index: int) -> T:
            with acting_as(self.ranks[index]):
                return work(index)

        return self._threads.run(work_as_rank)

    @override
    def before_step(self) -> None:
        for replica in self._replicas:
            replica.refresh()

    @override
    def after_step(self, changed_buffers: Sequence[int]) -> None:
        training = self.module.training
        self._steps[training] += 1
        for replica, rank in zip(self._replicas, self.ranks[1:]):
            if not rank.forward.standing_in:
                replica.hand_back(compare=self._steps[training] <= _STEPS_COMPARED)
