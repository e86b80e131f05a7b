"""Structured configs for the hardware and strategy groups, and the resolvers that read the machine."""

import os
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from lightning_dpx.machine import external_launch, usable_cpus

_MOST_CPU_DEVICES = 4


@dataclass
class Hardware:
    """What the machine decides, and nothing that changes the run."""

    accelerator: str = "cpu"
    devices: int = 1
    num_nodes: int = 1
    backend: str | None = None
    num_workers: int | str | None = None
    pin_memory: bool | None = None


@dataclass
class Strategy:
    _target_: str = "lightning_dpx.strategies.factory.make_strategy"
    name: str = MISSING
    namespace: str = "lightning.pytorch"
    batch_size_is: str = "global"
    lr_scaling: str = "none"
    base_batch_size: int | None = None
    lr_warmup_steps: int = 0
    micro_batch_size: int | str | None = None
    loss_weight: Any = None  # "sum", or a config whose _target_ gives a function.
    batch_norm: str = "global"
    seed: int | None = None
    stream_is: str = "auto"
    num_workers: Any = "${oc.select:hardware.num_workers,null}"
    pin_memory: bool | None = "${oc.select:hardware.pin_memory,null}"  # type: ignore[assignment]
    fuse_optimizer: bool = True
    shard_optimizer: bool = False
    grad_compression: str | None = None
    stall_timeout: float = 1800
    on_nonfinite: str = "warn"
    deal_batches: bool = False


@dataclass
class DDPStrategy(Strategy):
    process_group_backend: str | None = "${oc.select:hardware.backend,null}"


def read_machine(fact: str) -> Any:
    gpus, launch = torch.cuda.device_count(), external_launch()
    # On the CPU, half the cores are left to loader workers.
    own_devices = gpus or max(1, min(usable_cpus() // 2, _MOST_CPU_DEVICES))
    return {
        "accelerator": "cuda" if gpus else "cpu",
        "has_gpus": gpus > 0,
        "devices": launch.tasks_per_node if launch else own_devices,
        "tasks_per_node": launch.tasks_per_node if launch else 1,
        "nodes": launch.nodes if launch else 1,
    }[fact]


def job_name() -> str:
    """A name for an output folder that all ranks of a job agree on, and that a restart of the job keeps."""
    launch, env = external_launch(), os.environ
    if launch and launch.launcher == "SLURM":
        return f"slurm-{env.get('SLURM_JOB_ID', 'job')}.{env.get('SLURM_STEP_ID', 0)}"
    now = datetime.now().strftime("%Y-%m-%d/%H-%M-%S")
    if launch and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(minutes=5))
        return store.compare_set("dpx/job name", "", now).decode()
    return now


def register() -> None:
    store = ConfigStore.instance()
    for name, schema in (("hardware", Hardware), ("ddp", DDPStrategy), ("dp", Strategy)):
        store.store(name, schema, group="dpx_schema", provider="lightning_dpx")
    OmegaConf.register_new_resolver("dpx.machine", read_machine, replace=True)
    OmegaConf.register_new_resolver("dpx.job", job_name, replace=True, use_cache=True)
