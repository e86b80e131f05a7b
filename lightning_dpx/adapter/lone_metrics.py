"""Keep torchmetrics from syncing where it must not, as when one rank scores the model with a one-device Trainer.

The ranks stay connected between Trainer calls, and torchmetrics syncs whenever torch has a process group. It would
wait for ranks that are not taking part. Under the global view it would count each row once a rank.
"""

import inspect

import torchmetrics.metric
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_dpx.comm.rank import current_rank
from lightning_dpx.sync.metrics import is_replicated


def _has_all_it_needs() -> bool:
    """Whether the metric that is being computed has the state of all ranks, or is in a Trainer with one device."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_sync_dist" and is_replicated(frame.f_locals["self"]):
            return True
        if frame.f_code.co_name == "_call_and_handle_interrupt":  # Every Trainer call goes through it.
            return bool(frame.f_locals["trainer"].world_size == 1)
        frame = frame.f_back
    return False


def _gather(tensor: Tensor, group: object = None) -> list[Tensor]:
    rank = current_rank()
    is_local = (rank is not None and rank.has_global_view) or _has_all_it_needs()
    return [tensor] if is_local else gather_all_tensors(tensor, group)


def keep_lone_metrics_local() -> None:
    """Call when a process group starts that will outlive the Trainer's call."""
    vars(torchmetrics.metric)["gather_all_tensors"] = _gather
