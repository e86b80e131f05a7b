"""Structured configs for the hardware and strategy groups, and the resolvers that read the machine."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, make_dataclass
from datetime import datetime, timedelta
from functools import reduce
from operator import or_
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from omegaconf import II, MISSING, DictConfig, OmegaConf

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.machine import external_launch, usable_cpus
from lightning_dpx.options import Options, nearest

_MOST_CPU_DEVICES = 4
# For the command, also under a primary config of the user's own.
_OUTPUT = {
    "job": {"name": "dpx"},
    "run": {"dir": "outputs/${dpx.job:}"},
    "sweep": {"dir": "multirun/${dpx.job:}", "subdir": "${hydra.job.num}"},
}


@dataclass
class Hardware:
    """The schema of a hardware profile: what the machine decides. The defaults are the profile ``auto``."""

    accelerator: str = "${dpx.machine:accelerator}"
    devices: Any = "${dpx.machine:devices,${.accelerator}}"  # A count, or a list of GPU indices.
    num_nodes: int = II("dpx.machine:nodes")
    backend: str | None = None
    num_workers: Any = "auto"
    pin_memory: bool | None = II("dpx.machine:has_gpus")


def _config_type(annotation: object) -> object:
    """An option's type for OmegaConf, which has no literals or functions. The strategy checks the values itself."""
    if get_origin(annotation) is Literal:
        return str
    if get_origin(annotation) in (Union, UnionType):
        kinds = [_config_type(kind) for kind in get_args(annotation)]
        return Any if Any in kinds else reduce(or_, kinds)
    # A function comes as a config with a _target_, and classes as one name or a list.
    return Any if get_origin(annotation) in (Callable, Sequence) else annotation


# The options that the hardware profile decides, unless the strategy's config sets them.
_FROM_HARDWARE = {
    "num_workers": (Any, "${dpx.hardware:num_workers}"),
    "pin_memory": (bool | None, "${dpx.hardware:pin_memory}"),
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
    """The schema of the configs for ``dpx_ddp`` and its variants."""

    process_group_backend: str | None = "${dpx.hardware:backend}"


def as_number(value: object) -> object:
    """A count that was written as ``'6'`` or ``6.0``, as it comes from the environment or a template, as an int."""
    if (isinstance(value, str) and value.strip().isdecimal()) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value


def read_profile(key: str, *, _root_: DictConfig) -> object:
    """A key of the hardware profile, or None. In another app the profile may have no schema, and keys of its own."""
    profile = _root_.get("hardware") or {}
    known = [each.name for each in fields(Hardware)]
    for name in profile:
        if name not in known and (hint := nearest(name, known)):
            raise ConfigurationError(f"The hardware profile has the key {name!r}, which nothing reads.{hint}")
    return as_number(profile.get(key))


def read_machine(fact: str, accelerator: str = "auto") -> Any:
    """A fact about this machine and its launcher. The count of ``devices`` is for this accelerator."""
    gpus = torch.cuda.device_count()
    launch = external_launch()
    # On the CPU, half the cores are left to loader workers.
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not gpus)
    own_devices = max(1, min(usable_cpus() // 2, _MOST_CPU_DEVICES) if on_cpu else gpus)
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
    now = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{os.getpid()}"  # A shell loop starts several jobs within a second.
    if launch and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timedelta(minutes=5))
        return store.compare_set("dpx/job name", "", now).decode()
    return now


def register() -> None:
    store = ConfigStore.instance()
    for name, schema in (("hardware", Hardware), ("ddp", DDPStrategy), ("dp", Strategy)):
        store.store(name, schema, group="dpx_schema", provider="lightning_dpx")
    store.store("dpx", _OUTPUT, group="hydra/output", package="hydra", provider="lightning_dpx")
    OmegaConf.register_new_resolver("dpx.hardware", read_profile, replace=True)
    OmegaConf.register_new_resolver("dpx.machine", read_machine, replace=True)
    OmegaConf.register_new_resolver("dpx.job", job_name, replace=True, use_cache=True)
