"""Lightning strategies that give the same run on any number of devices.

Importing the package registers ``dpx_ddp``, ``dpx_ddp_spawn``, ``dpx_ddp_notebook``, ``dpx_dp`` and ``dpx_fsdp`` with
``lightning.pytorch`` and ``pytorch_lightning``. It imports neither: each takes over Lightning's logger when it is
imported, so the names are registered once the program has imported its own.
"""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_dpx.checkpoint.latest import latest_checkpoint
from lightning_dpx.checkpoint.weights import export_weights, load_weights
from lightning_dpx.diagnostics.verification import Verification, verify
from lightning_dpx.diagnostics.workers import find_num_workers
from lightning_dpx.errors import DPXError, DPXWarning, IdleDevicesWarning
from lightning_dpx.import_hooks import when_imported
from lightning_dpx.plan import Plan
from lightning_dpx.strategies.factory import BINDINGS
from lightning_dpx.supervision.sweeps import travel_with_hydra_jobs
from lightning_dpx.sync.gather import gather_batch
from lightning_dpx.view.local_map import local_map

if TYPE_CHECKING:
    from lightning_dpx import pytorch_lightning
    from lightning_dpx.strategies.bindings import DPXDataParallelStrategy, DPXDDPStrategy, DPXFSDPStrategy

__all__ = [
    "DPXDDPStrategy",
    "DPXDataParallelStrategy",
    "DPXError",
    "DPXFSDPStrategy",
    "DPXWarning",
    "IdleDevicesWarning",
    "Plan",
    "Verification",
    "export_weights",
    "find_num_workers",
    "gather_batch",
    "latest_checkpoint",
    "load_weights",
    "local_map",
    "pytorch_lightning",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "pytorch_lightning":
        return import_module(BINDINGS["pytorch_lightning"])
    if name in ("DPXDDPStrategy", "DPXDataParallelStrategy", "DPXFSDPStrategy"):
        return getattr(import_module(BINDINGS["lightning.pytorch"]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


for _namespace, _bindings in BINDINGS.items():
    when_imported(_namespace, partial(import_module, _bindings))
when_imported("hydra", travel_with_hydra_jobs)
