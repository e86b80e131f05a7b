"""From a composed config to checked objects."""

import importlib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from lightning_dpx.adapter.namespace import namespace_of
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.machine import external_launch

_ACCELERATORS = ("cpu", "cuda", "gpu")
_FROM_OTHER_GROUPS = ("accelerator", "devices", "num_nodes", "strategy")


@dataclass(frozen=True)
class Job:
    config: DictConfig
    lightning: Any  # The namespace's module.
    strategy: Any
    model: Any
    data: Any
    settings: dict[str, Any]  # The Trainer's.

    @classmethod
    def of(cls, config: DictConfig) -> "Job":
        OmegaConf.resolve(config)
        _check_profile(config)
        strategy = instantiate(config.strategy)
        lightning = importlib.import_module(config.strategy.namespace)
        known = inspect.signature(lightning.Trainer.__init__).parameters
        for name in config.trainer:
            if name not in known or name in _FROM_OTHER_GROUPS:
                remedy = (
                    "Set it in hardware or strategy." if name in known else "Lightning's Trainer has no such argument."
                )
                raise ConfigurationError(f"trainer.{name!s} cannot be set. {remedy}")
        if config.seed is not None:
            if not isinstance(config.seed, int) or not 0 <= config.seed < 2**32:
                raise ConfigurationError(
                    f"seed={config.seed!r} is not valid. Pass a whole number below 2**32, or null."
                )
            lightning.seed_everything(config.seed, verbose=False)
        model = instantiate(config.model, _convert_="all")
        if (own := namespace_of(model)) != config.strategy.namespace:
            raise ConfigurationError(f"{type(model).__name__} is written in {own}. Pass strategy.namespace={own}.")
        data = instantiate(config.data, _convert_="all") if config.get("data") else None
        return cls(config, lightning, strategy, model, data, instantiate(config.trainer, _convert_="all"))


def _check_profile(config: DictConfig) -> None:
    hardware = config.hardware
    if hardware.accelerator not in _ACCELERATORS:
        raise ConfigurationError(f"hardware.accelerator={hardware.accelerator} is not valid. Pass cpu or cuda.")
    for name in ("devices", "num_nodes"):
        if hardware[name] < 1:
            raise ConfigurationError(f"hardware.{name}={hardware[name]} is not valid. Pass at least 1.")
    if hardware.backend not in (None, "gloo", "mpi", "ucc") + ("nccl",) * (hardware.accelerator != "cpu"):
        raise ConfigurationError(
            f"hardware.backend={hardware.backend} does not run on {hardware.accelerator}. Pass gloo, or null."
        )
    if config.strategy.name == "dpx_dp" and hardware.num_nodes > 1:
        raise ConfigurationError(
            f"strategy=dp runs on one node, and hardware.num_nodes={hardware.num_nodes}. Pass strategy=ddp."
        )


def check_machine(config: DictConfig) -> None:
    """Whether the hardware that the profile describes is here."""
    hardware, launch, profile = config.hardware, external_launch(), HydraConfig.get().runtime.choices.get("hardware")
    if hardware.accelerator != "cpu" and torch.cuda.device_count() < hardware.devices:
        raise ConfigurationError(
            f"hardware={profile} asks for {hardware.devices} GPUs, and {torch.cuda.device_count()} are visible here. "
            "Pass hardware=auto or hardware=cpu, or see what it would do with `dpx plan`."
        )
    if profile in ("slurm", "torchrun") and (launch is None or launch.launcher.lower() != profile):
        command = "srun" if profile == "slurm" else "torchrun"
        raise ConfigurationError(
            f"hardware={profile} needs a job that {command} has started. Use it, or pass hardware=auto."
        )
    tasks = hardware.devices if config.strategy.name == "dpx_ddp" else 1
    if launch and (launch.tasks_per_node, launch.nodes) != (tasks, hardware.num_nodes):
        raise ConfigurationError(
            f"{launch.launcher} started {launch.tasks_per_node} tasks on each of {launch.nodes} nodes, and "
            f"hardware={profile} with {config.strategy.name} needs {tasks} on each of {hardware.num_nodes}. Pass "
            f"hardware={launch.launcher.lower()} strategy=ddp, or start that many."
        )
