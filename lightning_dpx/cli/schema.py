"""Structured configs for the hardware and strategy groups, and the resolvers that read the machine."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, make_dataclass
from datetime import datetime, timedelta
from functools import reduce
from operator import or_
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from lightning_dpx.machine import external_launch, usable_cpus
from lightning_dpx.options import Options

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


def _config_type(annotation: object) -> object:
    """OmegaConf has no literals or functions. The strategy checks the values itself."""
    if get_origin(annotation) is Literal:
        return str
    if get_origin(annotation) in (Union, UnionType):
        kinds = [_config_type(kind) for kind in get_args(annotation)]
        return Any if Any in kinds else reduce(or_, kinds)
    return Any if get_origin(annotation) is Callable else annotation  # As a config whose _target_ gives the function.


# The options that the hardware profile decides, unless the strategy's config sets them.
_FROM_HARDWARE = {
    "num_workers": (Any, "${oc.select:hardware.num_workers,null}"),
    "pin_memory": (bool | None, "${oc.select:hardware.pin_memory,null}"),
}
_KEYS: list[Any] = [
    ("_target_", str, "lightning_dpx.strategies.factory.make_strategy"),
    ("name", str, MISSING),
    ("namespace", str, "lightning.pytorch"),
    *((each.name, *_FROM_HARDWARE.get(each.name, (_config_type(each.type), each.default))) for each in fields(Options)),
]
if TYPE_CHECKING:
    Strategy = object
else:
    Strategy = make_dataclass("Strategy", _KEYS)
    Strategy.__module__ = __name__  # Hydra's launchers pickle it by name.


@dataclass
class DDPStrategy(Strategy):
    process_group_backend: str | None = "${oc.select:hardware.backend,null}"


def read_machine(fact: str) -> Any:
    gpus = torch.cuda.device_count()
    launch = external_launch()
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
    launch = external_launch()
    env = os.environ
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
