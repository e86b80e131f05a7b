"""The strategies for ``lightning.pytorch``. ``lightning_dpx.pytorch_lightning`` has those of the other namespace."""

from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, StrategyRegistry

from lightning_dpx.adapter.writers import AtomicWrites
from lightning_dpx.strategies.ddp import DistributedRun
from lightning_dpx.strategies.dp import ThreadedRun
from lightning_dpx.strategies.registry import register


class AtomicCheckpointIO(AtomicWrites, TorchCheckpointIO):
    """Writes beside the target, flushes and renames."""


class DPXDDPStrategy(DistributedRun, DDPStrategy):
    """One process a device, and the same run on any number of them. It takes ``DDPStrategy``'s arguments too."""

    namespace = "lightning.pytorch"
    atomic_io = AtomicCheckpointIO


class DPXDataParallelStrategy(ThreadedRun, ParallelStrategy):
    """One process with a thread a device, and the same run as ``DPXDDPStrategy``."""

    namespace = "lightning.pytorch"
    atomic_io = AtomicCheckpointIO


register(StrategyRegistry, DPXDDPStrategy, DPXDataParallelStrategy)
