"""One process, with a thread and a replica of the model for each device."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn
from typing_extensions import override

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank, acting_as
from lightning_dpx.comm.threads import ReplicaThreads
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.exact.batch_norm import install_batch_norm
from lightning_dpx.options import Options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.gradients import LocalGradients
from lightning_dpx.parallel.replicas import OwnFields, Replica, parameter_copies
from lightning_dpx.patching import Patches

T = TypeVar("T")

_STEPS_COMPARED = 4  # Looking for dropped state waits for the devices, so only a run's first steps do it.


class ThreadParallelism(Parallelism):
    def __init__(
        self, module: nn.Module, options: Options, devices: Sequence[torch.device], notes: Notes, own_fields: OwnFields
    ) -> None:
        super().__init__(module, options, devices[0], SoloGroup(), notes)
        self.layout.devices = len(devices)
        self.layout.own = tuple(range(len(devices)))
        self._devices = devices
        self._own_fields = own_fields
        self._threads = ReplicaThreads(devices, options.stall_timeout)
        self._replicas: list[Replica] = []
        self._steps = {False: 0, True: 0}  # In evaluation, and in training.

    @override
    def set_up(self, patches: Patches, *, training: bool, manual_optimization: bool) -> None:
        if self.home.has_global_view:
            raise ConfigurationError(
                'view="global" needs every device to draw from generators of its own, and the threads of dpx_dp share '
                "the host's. Use dpx_ddp, or dpx_ddp_notebook in a notebook."
            )
        if training and manual_optimization:
            raise ConfigurationError(
                "dpx_dp cannot run manual optimization on several devices, because every replica would step the "
                "optimizer. Use dpx_ddp, or dpx_ddp_notebook in a notebook."
            )
        patches.callback(self._threads.close)
        self._replicas = [
            Replica(self.module, self.home.device, device, self.notes, patches, self._own_fields)
            for device in self._devices[1:]
        ]
        patches.callback(self._replicas.clear)
        modules = [self.module, *(replica.module for replica in self._replicas)]
        self.ranks = [
            Rank(group, device, module, self.home.micro_batched)
            for group, device, module in zip(self._threads.groups, self._devices, modules)
        ]
        for rank in self.ranks:
            install_batch_norm(rank, patches, across_slices=self.global_batch_norm)
        self.gradients = LocalGradients(lambda: parameter_copies(self.module, self._replicas))
        if self.home.device.type == "cpu":  # Each thread gets its share of the cores, as each process of DDP would.
            cores = torch.get_num_threads()
            torch.set_num_threads(max(1, cores // len(self._devices)))
            patches.callback(torch.set_num_threads, cores)

    @override
    def run(self, work: Callable[[int], T]) -> list[T]:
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
