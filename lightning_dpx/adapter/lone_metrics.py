"""After a run, one rank may score the model with a one-device Trainer.

The ranks stay connected between Trainer calls, and torchmetrics syncs whenever torch has a process group. It would
wait for ranks that are not taking part. Under the global view it would count each row once a rank.
"""

import inspect

import torchmetrics.metric
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_dpx.comm.rank import current_rank


def _is_in_one_device_trainer() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_and_handle_interrupt":  # Every Trainer call goes through it.
            return bool(frame.f_locals["trainer"].world_size == 1)
        frame = frame.f_back
    return False


def _gather(tensor: Tensor, group: object = None) -> list[Tensor]:
    rank = current_rank()
    is_whole = _is_in_one_device_trainer() or (rank is not None and rank.has_global_view)
    return [tensor] if is_whole else gather_all_tensors(tensor, group)


def keep_lone_metrics_local() -> None:
    """Call when a process group starts that will outlive the Trainer's call."""
    vars(torchmetrics.metric)["gather_all_tensors"] = _gather
