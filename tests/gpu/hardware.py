"""Put a test's ranks on GPUs. The test's own process never touches one, because CUDA does not survive a fork."""

import os
from functools import cache, partial

import lightning.pytorch as pl
import pytest
import ranks
import torch
import torch.distributed as dist
import toys
from simulated import build, cuda
from torch.utils._pytree import tree_map_only


@cache
def real_gpus():
    def names():
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]

    return ranks.on_ranks(names)[0]


def describe():
    gpus = ", ".join(real_gpus()) or build.obstacle() or "simulated"
    return f"torch {torch.__version__}, Lightning {pl.__version__}, GPUs: {gpus}"


def _on_gpus(simulated, function):
    if simulated:
        cuda.install(simulated)
    rank = int(os.environ.get("LOCAL_RANK", 0))
    if rank >= torch.cuda.device_count():  # NCCL lets ranks share a card if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), function())


@cache
def _backend_for_shared_cards():
    def add_up():
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(0)
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        dist.init_process_group("nccl", rank=rank, world_size=2)
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        return total.item()

    try:
        return "nccl" if ranks.on_ranks(add_up, 2, timeout=40) == [2, 2] else "gloo"
    except AssertionError:
        return "gloo"


def _use(monkeypatch, simulated):
    monkeypatch.setitem(toys.QUIET, "accelerator", "cuda")
    monkeypatch.setattr(ranks, "around_each_rank", partial(_on_gpus, simulated))
    if (simulated or len(real_gpus())) < 3:
        monkeypatch.setattr(toys, "GPU_BACKEND", _backend_for_shared_cards())


def use_simulated(config, monkeypatch):
    if reason := build.obstacle():
        (pytest.fail if config.getoption("--require-gpus") else pytest.skip)(reason)
    build.library()
    _use(monkeypatch, config.getoption("--simulated-gpus"))


def use_any(config, monkeypatch):
    _use(monkeypatch, 0) if real_gpus() else use_simulated(config, monkeypatch)
