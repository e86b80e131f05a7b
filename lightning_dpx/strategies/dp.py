"""dpx_dp: one process, with a thread and a replica for each device."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from lightning_dpx.adapter.framework import fields_of_a_replica
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.machine import external_launch
from lightning_dpx.options import reject_unknown
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.threads import ThreadParallelism
from lightning_dpx.strategies.base import SameRun
from lightning_dpx.strategies.planning import Topology

_LIGHTNINGS = ("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin")


def _tasks_of_job() -> int:
    if launch := external_launch():
        return launch.tasks_per_node * launch.nodes
    return dist.get_world_size() if dist.is_initialized() else 1


class ThreadedRun(SameRun):
    """Data parallel in one process, which gives the same run as ``DPXDDPStrategy``.

    It suits notebooks and debuggers. It runs on one node.
    """

    num_nodes = 1

    @override
    def check_arguments(self, kwargs: Mapping[str, object]) -> None:
        reject_unknown(kwargs, _LIGHTNINGS)
        self.refuse_shard_units()
        for name in ("shard_optimizer", "grad_compression"):
            if value := getattr(self.options, name):
                raise ConfigurationError(f"{name}={value!r} needs several processes, and dpx_dp has one. Use dpx_ddp.")

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[0]

    @override
    def run_here(self, trainer: Trainer, call: Callable[[], object]) -> object:
        tasks = _tasks_of_job()
        if max(tasks, self.num_nodes) > 1:
            raise ConfigurationError(
                f"dpx_dp runs in one process, and this job has {tasks} tasks on num_nodes={self.num_nodes}. "
                "Use dpx_ddp."
            )
        topology = Topology(strategy="dpx_dp", accelerator=self.root_device.type, nodes=1)
        return self.run_with_parts(trainer, call, SoloGroup(), topology, self._parallelize)

    def _parallelize(self, module: nn.Module, notes: Notes) -> Parallelism:
        assert self.parallel_devices
        if len(self.parallel_devices) == 1:
            return Parallelism(module, self.options, self.root_device, SoloGroup(), notes)
        return ThreadParallelism(module, self.options, self.parallel_devices, notes, fields_of_a_replica)

    @override
    def reduce(self, tensor: Tensor, group: object = None, reduce_op: object = "mean") -> Tensor:
        return tensor
