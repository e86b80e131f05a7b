"""The strategies for projects that import ``pytorch_lightning``."""

# The mixins are typed against lightning.pytorch, whose classes are these under other names.
# mypy: disable-error-code="misc"

from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy, ParallelStrategy, StrategyRegistry

from lightning_dpx.adapter.writers import AtomicWrites
from lightning_dpx.strategies.ddp import DistributedRun
from lightning_dpx.strategies.dp import ThreadedRun
from lightning_dpx.strategies.registry import register

__all__ = ["DPXDDPStrategy", "DPXDataParallelStrategy"]


class AtomicCheckpointIO(AtomicWrites, TorchCheckpointIO):
    """Writes beside the target, flushes and renames."""


class DPXDDPStrategy(DistributedRun, DDPStrategy):
    """One process a device, and the same run on any number of them. It takes ``DDPStrategy``'s arguments too."""

    namespace = "pytorch_lightning"
    atomic_io = AtomicCheckpointIO


class DPXDataParallelStrategy(ThreadedRun, ParallelStrategy):
    """One process with a thread a device, and the same run as ``DPXDDPStrategy``."""

    namespace = "pytorch_lightning"
    atomic_io = AtomicCheckpointIO


register(StrategyRegistry, DPXDDPStrategy, DPXDataParallelStrategy)
