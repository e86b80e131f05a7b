"""dpx_ddp: one process a device."""

import inspect
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.options import reject_unknown
from lightning_dpx.strategies.base import SameRun
from lightning_dpx.strategies.crew import Crew, ProcessCrew
from lightning_dpx.strategies.seams import host, tuner
from lightning_dpx.strategies.seams.launch import ScriptLauncher, SpawnLauncher
from lightning_dpx.supervision import job
from lightning_dpx.sync.processes import ProcessGroup

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _DDPStrategy
else:
    _DDPStrategy = object

NAMES = {"popen": "dpx_ddp", "spawn": "dpx_ddp_spawn", "fork": "dpx_ddp_notebook"}
# Below torch's 25: a large gradient then leaves, and its memory is free again, before the next one is made.
_BUCKET_MEGABYTES = 10
# Arguments of torch's DistributedDataParallel and Lightning's strategy that would make each rank's run its own.
_UNSUPPORTED = (
    "process_group",
    "device_mesh",
    "mixed_precision",
    "delay_all_reduce_named_params",
    "model_averaging_period",
)


class DistributedRun(SameRun, _DDPStrategy):
    def _check_arguments(self, kwargs: dict[str, Any]) -> None:
        lightnings = inspect.signature(host.find(self.namespace, "strategies.DDPStrategy")).parameters
        reject_unknown(kwargs, [*lightnings, *inspect.signature(DistributedDataParallel).parameters])
        for name in _UNSUPPORTED:
            if kwargs.get(name) is not None:
                raise ConfigurationError(
                    f'{name}={kwargs[name]!r} cannot give the same run. Leave it out, or use "ddp".'
                )
        if kwargs.get("ddp_comm_hook") is not None and self.options.grad_compression:
            raise ConfigurationError("grad_compression and ddp_comm_hook both replace the gradient exchange. Pass one.")

    def _configure_launcher(self) -> None:
        tuner.allow_batch_size_search(self.namespace)
        launcher = ScriptLauncher(self) if self._start_method == "popen" else SpawnLauncher(self, self._start_method)
        self._launcher = launcher  # type: ignore[assignment]

    def run_here(self, trainer: Any, call: Callable[[], Any]) -> Any:
        """Join the other ranks and make the Trainer's call. Launchers call this in each process."""
        assert self.accelerator is not None and self.cluster_environment is not None
        self.set_world_ranks()
        self._check_world_size()
        self.accelerator.setup_device(self.root_device)
        # The watchdog must speak before a collective gives up.
        timeout = max(self._timeout or timedelta(minutes=30), timedelta(seconds=self.options.stall_timeout + 300))
        if self.world_size > 1:
            os.environ["MASTER_ADDR"] = self.cluster_environment.main_address
            os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
        connected = job.connect(
            self._get_process_group_backend(), self.global_rank, self.world_size, self.root_device, timeout
        )
        name = NAMES.get(self._start_method, "dpx_ddp_spawn")
        if self.world_size == 1:
            try:
                with self._begin_run(trainer, Crew(self.options, self.root_device), name).active():
                    return call()
            finally:
                if connected:  # It was there only for user code that asks torch.distributed for its rank.
                    job.disconnect()
        group = job.new_group(self, self.root_device, timeout)
        run = self._begin_run(trainer, self._crew(group), name)
        if self._ddp_comm_hook is not None:
            run.notes.add("hook", "ddp_comm_hook exchanges the gradients. If it is lossy, the run is not the same.")
        step = lambda: trainer.global_step if run.started else None  # noqa: E731
        with job.supervised(group, self.options.stall_timeout, step, host.is_orderly_exit), run.active():
            return call()

    def _check_world_size(self) -> None:
        if self.world_size != self.num_nodes * self.num_processes:
            raise ConfigurationError(
                f"The launcher started {self.world_size} tasks, and the Trainer has devices={self.num_processes} on "
                f"num_nodes={self.num_nodes}. Start one task for each device."
            )

    def _crew(self, group: ProcessGroup) -> ProcessCrew:
        hook = self._ddp_comm_hook
        if hook is not None and self._ddp_comm_wrapper is not None:
            hook = self._ddp_comm_wrapper(hook)
        return ProcessCrew(
            self.options,
            self.root_device,
            group,
            local_processes=self.num_processes,
            bucket_bytes=int((self._ddp_kwargs.get("bucket_cap_mb") or _BUCKET_MEGABYTES) * 2**20),
            hook=hook and partial(hook, self._ddp_comm_state),
            shares_buffers=self._ddp_kwargs.get("broadcast_buffers") is not False,
        )

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.group.broken:
            return tensor
        if host.is_whole_world(group):
            self.group.exchange("a reduction")
        return super().reduce(tensor, group, reduce_op)

    def teardown(self) -> None:
        self._layer_sync, layer_sync = None, self._layer_sync  # Layers were never converted, so none is converted back.
        super().teardown()
        self._layer_sync = layer_sync
