"""dpx_ddp: one process a device."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.lone_metrics import keep_lone_metrics_local
from lightning_dpx.adapter.namespace import find, is_orderly_exit
from lightning_dpx.adapter.strategy_base import AdaptedDDPStrategy
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.options import reject_unknown
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.processes import ProcessParallelism
from lightning_dpx.strategies.base import SameRun, is_default_group
from lightning_dpx.strategies.planning import Topology
from lightning_dpx.supervision import children, job
from lightning_dpx.sync.gather import is_replicated, reduce_among

NAMES = {"popen": "dpx_ddp", "spawn": "dpx_ddp_spawn", "fork": "dpx_ddp_notebook"}
# Arguments of torch's DistributedDataParallel and Lightning's strategy that would make each rank's run its own.
_UNSUPPORTED = (
    "process_group",
    "device_mesh",
    "mixed_precision",
    "delay_all_reduce_named_params",
    "model_averaging_period",
)


class DistributedRun(SameRun, AdaptedDDPStrategy):
    """Distributed data parallel with one process a device, which gives the same run on any number of devices.

    It takes the arguments of Lightning's ``DDPStrategy`` too, such as start_method, process_group_backend, timeout,
    bucket_cap_mb and ddp_comm_hook. find_unused_parameters and static_graph are not needed, and have no effect.
    """

    @override
    def check_arguments(self, kwargs: Mapping[str, object]) -> None:
        lightnings = inspect.signature(find(self.namespace, "strategies.DDPStrategy")).parameters
        reject_unknown(kwargs, [*lightnings, *inspect.signature(DistributedDataParallel).parameters])
        self.refuse_shard_units()
        for name in _UNSUPPORTED:
            if (value := kwargs.get(name)) is not None:
                raise ConfigurationError(f'{name}={value!r} cannot give the same run. Leave it out, or use "ddp".')
        if kwargs.get("ddp_comm_hook") is not None and self.options.grad_compression:
            raise ConfigurationError("grad_compression and ddp_comm_hook both replace the gradient exchange. Pass one.")

    @property
    def name(self) -> str:
        return NAMES.get(self.start_method, "dpx_ddp_spawn")

    def parallelism_class(self) -> Callable[..., Parallelism]:
        """How the model lives on several processes."""
        return ProcessParallelism

    @property
    @override
    def root_device(self) -> torch.device:
        """This process's device. It avoids ``self.local_rank``, which would count as the user's read of the rank."""
        assert self.parallel_devices is not None
        return self.parallel_devices[0 if self.cluster_environment is None else self.cluster_environment.local_rank()]

    @override
    def run_here(self, trainer: Trainer, call: Callable[[], object]) -> object:
        assert self.accelerator is not None and self.cluster_environment is not None
        self.set_world_ranks()
        if self.world_size != self.num_nodes * self.num_processes:
            raise ConfigurationError(
                f"The launcher started {self.world_size} tasks, and the Trainer has devices={self.num_processes} on "
                f"num_nodes={self.num_nodes}. Start one task for each device."
            )
        self.accelerator.setup_device(self.root_device)
        topology = Topology(strategy=self.name, accelerator=self.root_device.type, nodes=self.num_nodes)
        placed: dict[str, Any] = {"options": self.options, "device": self.root_device}
        if self.world_size == 1:
            solo = SoloGroup()
            with job.connected_alone(self.backend):
                return self.run_with_parts(trainer, call, solo, topology, partial(Parallelism, group=solo, **placed))

        os.environ["MASTER_ADDR"] = self.cluster_environment.main_address
        os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
        # The watchdog must speak before a collective gives up.
        timeout = max(self.collective_timeout, timedelta(seconds=self.options.stall_timeout + 300))
        if job.connect(self.backend, self.global_rank, self.world_size, self.root_device, timeout):
            keep_lone_metrics_local()
        group = job.new_group(self, self.root_device, timeout)
        parallelize = partial(self.parallelism_class(), group=group, settings=self.ddp_settings(), **placed)

        def step() -> int | None:
            """The step for the watchdog's messages, or None until this call's first batch."""
            parts = self._assembly
            has_started = parts is not None and parts.parallelism.group is group and parts.steps.has_started
            return trainer.global_step if has_started else None

        with job.supervised(group, self.options.stall_timeout, step, is_orderly_exit):
            return self.run_with_parts(trainer, call, group, topology, parallelize)

    @override
    def teardown(self) -> None:
        was_aborted = isinstance(self._processes, ProcessGroup) and self._processes.was_aborted
        with children.ending_job_if_stuck() if was_aborted else nullcontext():
            super().teardown()

    @override
    def reduce(self, tensor: Tensor, group: object = None, reduce_op: Any = "mean") -> Tensor:
        if not isinstance(tensor, Tensor) or self.group.broken:
            return tensor
        if is_default_group(group):
            home = None if self._assembly is None else self._assembly.parallelism.home
            if home is not None and home.has_global_view and is_replicated(home, tensor):
                return tensor
            if home is not None and home.apart:  # torch's collective would wait for the ranks that have no rows.
                return reduce_among(home.group, tensor, reduce_op)
            self.group.barrier("a reduction")
        return super().reduce(tensor, group, reduce_op)
