"""The seats that one process drives: a single one under DDP, one for each device under DP."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_dpx.data.slicing import Layout
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.options import Options
from lightning_dpx.patching import Patches
from lightning_dpx.sync.batch_norm import batch_norm_layers, install_batch_norm
from lightning_dpx.sync.buckets import Bucket, BucketedGradients
from lightning_dpx.sync.gradients import Gradients, LocalGradients
from lightning_dpx.sync.group import UNBUILT, Group, SoloGroup
from lightning_dpx.sync.lazy_layers import is_unbuilt
from lightning_dpx.sync.module_state import BufferWatch, copy_from_first_rank, differing, shared_tensors
from lightning_dpx.sync.processes import ProcessGroup
from lightning_dpx.sync.replicas import Replica, parameter_copies
from lightning_dpx.sync.reports import Report
from lightning_dpx.sync.seat import Seat, seated
from lightning_dpx.sync.threads import Team

T = TypeVar("T")


class Crew:
    """One device on its own. Subclasses add the other ranks, or the other threads."""

    gradients: Gradients

    def __init__(self, options: Options, device: torch.device, group: Group | None = None) -> None:
        self.options, self.group = options, group or SoloGroup()
        micro = options.micro_batch_size
        self.layout = Layout(self.group.size, (self.group.rank,), micro if isinstance(micro, int) else None)
        self.home = Seat(self.group, device, micro_batched=micro is not None)  # Where hooks between steps run.
        self.seats = [self.home]
        self.local_processes = 1
        self.lazy_layers: dict[str, nn.Module] = {}

    @property
    def global_batch_norm(self) -> bool:
        return self.options.batch_norm == "global" and self.options.micro_batch_size is None and self.layout.devices > 1

    def set_up(self, module: nn.Module, notes: Notes, patches: Patches, *, training: bool) -> None:
        self.home.module, self.notes = module, notes
        self.gradients = LocalGradients(lambda: parameter_copies(module, ()))
        if self.layout.devices == 1 and self.home.micro_batched:
            install_batch_norm(self.home, patches, across_slices=False)

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Call ``work`` with the index of each seat, in that seat."""
        return [work(0)]

    def before_step(self) -> None:
        pass

    def changed_buffers(self) -> tuple[int, ...]:
        return ()

    def describe_unbuilt(self) -> str:
        """For the tag of a step's exchange: processes with different layers cannot exchange gradients."""
        names = [name for name, layer in self.lazy_layers.items() if is_unbuilt(layer)]
        return f", {UNBUILT} {names}" if names and self.group.size > 1 else ""

    def after_step(self, reports: Sequence[Report]) -> None:
        pass

    def before_evaluation(self) -> None:
        pass

    def before_epoch(self) -> None:
        pass

    def after_epoch(self) -> None:
        pass

    def before_optimizer_step(self) -> None:
        pass


class ProcessCrew(Crew):
    group: ProcessGroup

    def __init__(
        self,
        options: Options,
        device: torch.device,
        group: ProcessGroup,
        *,
        local_processes: int,
        bucket_bytes: int,
        hook: Callable[[Bucket], Any] | None,
        shares_buffers: bool,
    ) -> None:
        super().__init__(options, device, group)
        self.local_processes = local_processes
        self._bucket_bytes, self._hook, self._shares_buffers = bucket_bytes, hook, shares_buffers
        self._buffers: BufferWatch | None = None
        self._buckets: BucketedGradients | None = None

    def set_up(self, module: nn.Module, notes: Notes, patches: Patches, *, training: bool) -> None:
        super().set_up(module, notes, patches, training=training)
        copy_from_first_rank(self.group, [*self._parameters().values(), *self._module_buffers().values()])
        install_batch_norm(self.home, patches, across_slices=self.global_batch_norm)
        if self._shares_buffers:
            self._buffers = BufferWatch(module, self.group, notes)
        if training:
            compression = {"bf16": torch.bfloat16, "fp16": torch.float16, None: None}[self.options.grad_compression]
            self.gradients = self._buckets = BucketedGradients(
                module, self.group, bucket_bytes=self._bucket_bytes, compression=compression, hook=self._hook
            )
            patches.callback(self.gradients.close)

    def _parameters(self) -> dict[str, torch.Tensor]:
        return shared_tensors(self.home.module, self.home.module.named_parameters())

    def _module_buffers(self) -> dict[str, torch.Tensor]:
        return shared_tensors(self.home.module, self.home.module.named_buffers())

    def before_step(self) -> None:
        if self._buffers is not None:
            self._buffers.mark()

    def changed_buffers(self) -> tuple[int, ...]:
        return () if self._buffers is None else self._buffers.changed()

    def after_step(self, reports: Sequence[Report]) -> None:
        if self._buffers is not None and (changed := {number for r in reports for number in r.changed_buffers}):
            self._buffers.share(sorted(changed))

    def before_evaluation(self) -> None:
        """All ranks evaluate the model that rank 0 saves."""
        if self._shares_buffers and not self.global_batch_norm and (layers := batch_norm_layers(self.home.module)):
            copy_from_first_rank(self.group, [buffer for layer in layers.values() for buffer in layer.buffers()])

    def before_epoch(self) -> None:
        assert self._buckets is not None
        self._buckets.cover(list(self._parameters().values()))

    def after_epoch(self) -> None:
        buffers = self._module_buffers() if self._shares_buffers and self.global_batch_norm else {}
        if self._hook is None and (names := differing(self.group, {**self._parameters(), **buffers})):
            self.notes.warn(
                "drift",
                f"The ranks no longer agree on {names[:4]}: something other than the optimizer sets them from a slice. "
                "Rank 0's are saved, so the run depends on the device count. Compute such updates from "
                "gather_batch(...) of the data.",
            )

    def before_optimizer_step(self) -> None:
        assert self._buckets is not None
        if self._buckets.stray and not self.home.module.automatic_optimization:
            raise ConfigurationError(
                "The optimizer is about to use gradients from loss.backward(), which only this rank has. Call "
                "self.manual_backward(loss) in its place."
            )
        self._buckets.complete()


class ThreadCrew(Crew):
    _STEPS_COMPARED = 4  # Looking for dropped state waits for the devices, so only a run's first steps do it.

    def __init__(self, options: Options, devices: Sequence[torch.device]) -> None:
        super().__init__(options, devices[0])
        self._devices = devices
        self.layout.devices, self.layout.own = len(devices), tuple(range(len(devices)))
        self._replicas: list[Replica] = []
        self._steps = {False: 0, True: 0}

    def set_up(self, module: nn.Module, notes: Notes, patches: Patches, *, training: bool) -> None:
        super().set_up(module, notes, patches, training=training)
        if training and not module.automatic_optimization:
            raise ConfigurationError(
                "dpx_dp cannot run manual optimization on several devices, because every replica would step the "
                "optimizer. Use dpx_ddp, or dpx_ddp_notebook in a notebook."
            )
        self._team = Team(self._devices, self.options.stall_timeout)
        patches.callback(self._team.close)
        self._replicas = [Replica(module, device, notes, patches) for device in self._devices[1:]]
        modules = [module, *(replica.module for replica in self._replicas)]
        self.seats = [
            Seat(group, device, own, self.home.micro_batched)
            for group, device, own in zip(self._team.groups, self._devices, modules)
        ]
        for seat in self.seats:
            install_batch_norm(seat, patches, across_slices=self.global_batch_norm)
        self.gradients = LocalGradients(lambda: parameter_copies(module, self._replicas))
        patches.callback(self._replicas.clear)
        if self.home.device.type == "cpu":  # Each thread gets its share of the cores, as each process of DDP would.
            threads = torch.get_num_threads()
            torch.set_num_threads(max(1, threads // len(self._devices)))
            patches.callback(torch.set_num_threads, threads)

    def run(self, work: Callable[[int], T]) -> list[T]:
        def seated_work(index: int) -> T:
            with seated(self.seats[index]):
                return work(index)

        return self._team.run(seated_work)

    def before_step(self) -> None:
        for replica in self._replicas:
            replica.refresh()

    def after_step(self, reports: Sequence[Report]) -> None:
        training = self.home.module.training
        self._steps[training] += 1
        for replica, seat in zip(self._replicas, self.seats[1:]):
            if not seat.standing_in:
                replica.hand_back(self.home.device, compare=self._steps[training] <= self._STEPS_COMPARED)
