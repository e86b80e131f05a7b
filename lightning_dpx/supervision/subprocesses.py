"""Run a function on a few short-lived CPU processes, which leaves the caller's objects and generators untouched."""

import copy
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lightning_dpx.errors import DPXError
from lightning_dpx.supervision import children

T = TypeVar("T")


def on_processes(function: Callable[[], T], processes: int) -> list[T]:
    """Call ``function`` in new processes, each a rank of a one-node job, and return the results by rank."""
    if dist.is_initialized():
        raise DPXError("This starts processes of its own, so call it before a Trainer with dpx_ddp or ddp has run.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    forks = _can_fork()  # Unlike spawning, that takes any model as it is, even one defined in a notebook.
    with tempfile.TemporaryDirectory(prefix="dpx-") as folder:
        arguments = (function, forks, port, os.getpid(), Path(folder))
        mp.start_processes(_as_rank, arguments, processes, start_method="fork" if forks else "spawn")
        return [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(processes)]


def _can_fork() -> bool:
    """Whether a fork of this process can train on the CPU.

    Where there are GPUs, any backward starts autograd's device threads, and a later fork then cannot run one. Only a
    fork can tell.
    """
    if "fork" not in mp.get_all_start_methods() or torch.cuda.is_initialized():
        return False
    if not torch.cuda.device_count():
        return True
    probe = mp.get_context("fork").Process(target=_try_a_backward)
    probe.start()
    probe.join()
    return probe.exitcode == 0


def _try_a_backward() -> None:
    try:
        torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError:
        sys.exit(1)


def _as_rank(rank: int, function: Callable[[], object], forked: bool, port: int, parent: int, folder: Path) -> None:
    for name in ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "SLURM_NTASKS", "GROUP_RANK"):
        os.environ.pop(name, None)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", LOCAL_RANK=str(rank))
    os.environ.update({"OMP_NUM_THREADS": "1", children.PARENT_VARIABLE: str(parent)})
    torch.set_num_threads(1)  # The parent's thread pool is not usable after a fork.
    # Lightning and the optimizers start CUDA wherever it is available, also on the CPU. That fails in a fork of a
    # process that has called torch.cuda.is_available(). The fork inherits the answer, whatever CUDA_VISIBLE_DEVICES is.
    vars(torch.cuda).update(is_available=lambda: False, device_count=lambda: 0)
    children.die_with_parent()
    result = function() if forked else copy.deepcopy(function)()  # Spawning shares tensors' memory with the parent.
    (folder / str(rank)).write_bytes(pickle.dumps(result))
