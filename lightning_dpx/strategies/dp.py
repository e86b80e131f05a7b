"""dpx_dp: one process, with a thread and a replica for each device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.machine import external_launch
from lightning_dpx.options import reject_unknown
from lightning_dpx.strategies.base import SameRun
from lightning_dpx.strategies.crew import Crew, ThreadCrew
from lightning_dpx.strategies.seams.launch import Launcher

_LIGHTNINGS = ("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin")


class ThreadedRun(SameRun):
    num_nodes = 1

    def _check_arguments(self, kwargs: dict[str, Any]) -> None:
        reject_unknown(kwargs, _LIGHTNINGS)
        for name in ("shard_optimizer", "grad_compression"):
            if value := getattr(self.options, name):
                raise ConfigurationError(f"{name}={value!r} needs several processes, and dpx_dp has one. Use dpx_ddp.")

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[0]

    def _configure_launcher(self) -> None:
        self._launcher = Launcher(self)  # type: ignore[assignment]

    def run_here(self, trainer: Any, call: Callable[[], Any]) -> Any:
        launch = external_launch()
        tasks = (
            launch.tasks_per_node * launch.nodes if launch else dist.get_world_size() if dist.is_initialized() else 1
        )
        if max(tasks, self.num_nodes) > 1:
            raise ConfigurationError(
                f"dpx_dp runs in one process, and this job has {tasks} tasks on num_nodes={self.num_nodes}. "
                "Use dpx_ddp."
            )
        assert self.parallel_devices
        devices = self.parallel_devices
        crew = ThreadCrew(self.options, devices) if len(devices) > 1 else Crew(self.options, devices[0])
        with self._begin_run(trainer, crew, "dpx_dp").active():
            return call()

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor
