"""Lightning strategies that give the same run on any number of devices.

Importing the package registers ``dpx_ddp``, ``dpx_ddp_spawn``, ``dpx_ddp_notebook`` and ``dpx_dp`` with both
``lightning.pytorch`` and ``pytorch_lightning``, and changes nothing else.
"""

from lightning_dpx import pytorch_lightning
from lightning_dpx.checkpoint.files import latest_checkpoint
from lightning_dpx.checkpoint.weights import export_weights, load_weights
from lightning_dpx.errors import DPXError, DPXWarning
from lightning_dpx.plan import Plan
from lightning_dpx.strategies.bindings import DPXDataParallelStrategy, DPXDDPStrategy
from lightning_dpx.sync.gather import gather_batch
from lightning_dpx.verification import Verification, verify
from lightning_dpx.workers import find_num_workers

__all__ = [
    "DPXDDPStrategy",
    "DPXDataParallelStrategy",
    "DPXError",
    "DPXWarning",
    "Plan",
    "Verification",
    "export_weights",
    "find_num_workers",
    "gather_batch",
    "latest_checkpoint",
    "load_weights",
    "pytorch_lightning",
    "verify",
]
