"""dpx_fsdp: one process a device, each with a shard of the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import override

from lightning_dpx.adapter.loading import load_mapped
from lightning_dpx.checkpoint.entry import Checkpoint
from lightning_dpx.checkpoint.files import PathLike
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.strategies.base import SameRun
from lightning_dpx.strategies.ddp import DistributedRun

# lightning_dpx.fsdp is imported where it is used: torch's FSDP is slow to import, and few runs need it.


@contextmanager
def configuring(strategy: SameRun) -> Iterator[None]:
    """Call ``configure_model`` in here. It may shard the model as it would under ``ModelParallelStrategy``."""
    from lightning_dpx.fsdp.configured import configured_before, taking_over

    assert strategy.lightning_module is not None
    with taking_over(strategy.lightning_module, strategy.root_device):
        yield
    strategy.parts.parallelism.configured_units = configured_before(strategy.lightning_module)


class ShardedRun(DistributedRun):
    """Fully sharded data parallel, for models that do not fit on one device. It gives the same run as dpx_ddp.

    It takes the arguments of Lightning's ``DDPStrategy`` too, such as start_method, process_group_backend and timeout.
    """

    @property
    @override
    def name(self) -> str:
        return "dpx_fsdp"

    @override
    def check_arguments(self, kwargs: Mapping[str, object]) -> None:
        super().check_arguments(kwargs)
        options = self.options
        for_slices = {name: value for name, value in options.for_slices().items() if name != "deal_batches"}
        for name, value in (for_slices | ({"view": "slice"} if options.view == "slice" else {})).items():
            raise ConfigurationError(
                f"{name}={value!r} trains on slices, and dpx_fsdp only under the global view. Leave it out, or use "
                "dpx_ddp. To save activation memory, lower the batch size and raise accumulate_grad_batches."
            )
        for name, value in {
            "grad_compression": options.grad_compression,
            "ddp_comm_hook": kwargs.get("ddp_comm_hook"),
        }.items():
            if value is not None:
                raise ConfigurationError(f"{name}={value!r} needs dpx_ddp: FSDP exchanges the gradients. Leave it out.")

    @override
    def refuse_shard_units(self) -> None:
        """They are this strategy's."""

    @override
    def parallelism_class(self) -> Callable[..., Parallelism]:
        from lightning_dpx.fsdp.parallelism import ShardedParallelism

        return ShardedParallelism

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Build layers on the host, since the device may not have room for all."""
        with torch.device("meta" if empty_init else "cpu"), self.precision_plugin.tensor_init_context():
            yield

    @override
    def model_sharded_context(self) -> Any:
        return configuring(self)

    @override
    def read_checkpoint(self, path: PathLike, *args: Any, **options: Any) -> Checkpoint:
        may_map = self.world_size > 1 and type(self.checkpoint_io) is self.atomic_io
        mapped = load_mapped(path, *args, **options) if may_map else None
        return mapped or super().read_checkpoint(path, *args, **options)

    @override
    def save_checkpoint(self, checkpoint: Checkpoint, filepath: PathLike, storage_options: object = None) -> None:
        if isinstance(self.group, ProcessGroup) and not self.group.broken:
            from lightning_dpx.fsdp.peers import PEERS

            PEERS.use(self.group)  # Another Trainer may have run since.
        super().save_checkpoint(checkpoint, filepath, storage_options)
