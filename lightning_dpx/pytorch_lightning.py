"""The strategies for projects that import ``pytorch_lightning``."""

# The mixins are typed against lightning.pytorch, whose classes are these under other names.
# mypy: disable-error-code="misc"

from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy, ParallelStrategy, StrategyRegistry

from lightning_dpx.adapter.writers import AtomicWrites
from lightning_dpx.options import with_options
from lightning_dpx.strategies.ddp import DistributedRun
from lightning_dpx.strategies.dp import ThreadedRun
from lightning_dpx.strategies.factory import register
from lightning_dpx.strategies.fsdp import ShardedRun

__all__ = ["DPXDDPStrategy", "DPXDataParallelStrategy", "DPXFSDPStrategy"]


class AtomicCheckpointIO(AtomicWrites, TorchCheckpointIO):
    """The default checkpoint writer, which writes beside the target, flushes and renames."""


class DPXDDPStrategy(DistributedRun, DDPStrategy):
    __doc__ = with_options(DistributedRun.__doc__)
    namespace = "pytorch_lightning"
    atomic_io = AtomicCheckpointIO


class DPXFSDPStrategy(ShardedRun, DDPStrategy):
    __doc__ = with_options(ShardedRun.__doc__)
    namespace = "pytorch_lightning"
    atomic_io = AtomicCheckpointIO


class DPXDataParallelStrategy(ThreadedRun, ParallelStrategy):
    __doc__ = with_options(ThreadedRun.__doc__)
    namespace = "pytorch_lightning"
    atomic_io = AtomicCheckpointIO


register(StrategyRegistry, DPXDDPStrategy, DPXDataParallelStrategy, DPXFSDPStrategy)
