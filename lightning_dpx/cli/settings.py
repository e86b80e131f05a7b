"""Complete a composed config with its defaults, resolve it, and refuse the values that cannot run."""

import importlib
import inspect
import os
import re
import sys
from dataclasses import fields
from typing import Any, get_args

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from lightning_dpx.cli import schema
from lightning_dpx.cli.config_files import MAX_DEPTH
from lightning_dpx.cli.recorded_config import RecordedConfig, leaves
from lightning_dpx.errors import ConfigurationError, say
from lightning_dpx.machine import external_launch
from lightning_dpx.options import nearest
from lightning_dpx.strategies.factory import BINDINGS
from lightning_dpx.supervision.deadlines import if_longer_than

BAD_INPUT = 2
MAX_DEVICES = 65_536
MAX_CPU_DEVICES = 256  # On one node.
MAX_ACCUMULATION = 65_536
MAX_RESOLVING_SECONDS = 10
_DEFAULTS: dict[str, Any] = {"seed": 0, "resume": "auto", "allow_changes": [], "trainer": {}, "data": None}
_GROUPS = ("hardware", "strategy", "model")
_ENDLESS = sys.maxsize
# The bounds of the Trainer's counts, where they are not those of any count.
_BOUNDS = {
    "max_epochs": (-1, _ENDLESS),
    "max_steps": (-1, _ENDLESS),
    "num_sanity_val_steps": (-1, _ENDLESS),
    "check_val_every_n_epoch": (1, _ENDLESS),
    "accumulate_grad_batches": (1, MAX_ACCUMULATION),
}


def prepare(config: DictConfig) -> RecordedConfig:
    """Complete, resolve and check ``config`` in place, and return it in the form that files may hold."""
    _complete(config)
    written = OmegaConf.to_container(config)
    for path, _ in leaves(written):
        if len(path) > MAX_DEPTH:
            raise ConfigurationError(f"{path[0]} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
    with if_longer_than(MAX_RESOLVING_SECONDS, _give_up):
        # Resolving in place would let strings that each repeat the one before fill the memory at once.
        OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    OmegaConf.resolve(config)
    _check_hardware(config)
    if config.strategy.namespace not in BINDINGS:
        raise ConfigurationError(f"namespace={config.strategy.namespace} is not valid. Pass {' or '.join(BINDINGS)}.")
    trainer = importlib.import_module(config.strategy.namespace).Trainer
    types = {name: each.annotation for name, each in inspect.signature(trainer).parameters.items()}
    _check_trainer(config, types)
    _check_top_level(config, written, list(types))
    return RecordedConfig(written, OmegaConf.to_container(config))


def _complete(config: DictConfig) -> None:
    """Fill in the defaults, since a primary config of the user's own may leave out all but the model."""
    with open_dict(config):
        for key, default in _DEFAULTS.items():
            if key not in config or (key == "trainer" and config.trainer is None):
                config[key] = default
        for key in (*_GROUPS, "trainer", "data"):
            if not isinstance(value := config.get(key), DictConfig | None):
                raise ConfigurationError(f"{key}={value!r} is no mapping. Pick a file by `- {key}: NAME` in defaults.")
        name = (config.get("strategy") or {}).get("name", "dpx_ddp")
        kind = schema.Strategy if name == "dpx_dp" else schema.DDPStrategy
        config.strategy = OmegaConf.merge(kind, {"name": name}, config.get("strategy") or {})
        config.hardware = OmegaConf.merge(schema.Hardware, config.get("hardware") or {})
    for key in ("model", "data"):
        if (key == "model" or config.data) and "_target_" not in (config.get(key) or {}):
            hint = nearest(key, [str(each) for each in config if each != key])
            raise ConfigurationError(f"The config has no {key}._target_, the class or function that builds it.{hint}")


def _give_up() -> None:
    message = f"The config's interpolations take over {MAX_RESOLVING_SECONDS} s, as when each repeats the one before."
    say(f"dpx: {message}", sys.stderr)
    os._exit(BAD_INPUT)


def _count(key: str, value: object, least: int, most: int) -> int:
    """The value as a whole number within these bounds."""
    value = schema.as_number(value)
    if type(value) is not int or not least <= value <= most:
        wanted = f"at least {least}" + (f" and at most {most:,}" if most < _ENDLESS else "")
        raise ConfigurationError(f"{key}={value!r} is not valid. Pass a whole number of {wanted}.")
    return value


def count_devices(hardware: DictConfig) -> int:
    """The devices of one node, which a profile gives as a count or as a list of GPU indices."""
    return hardware.devices if isinstance(hardware.devices, int) else len(hardware.devices)


def _check_hardware(config: DictConfig) -> None:
    hardware = config.hardware
    if hardware.accelerator == "auto":
        hardware.accelerator = schema.read_machine("accelerator")
    if hardware.accelerator not in ("cpu", "cuda", "gpu"):
        raise ConfigurationError(f"hardware.accelerator={hardware.accelerator} is not valid. Pass cpu, cuda or auto.")
    hardware.devices = schema.as_number(hardware.devices)
    if hardware.devices in ("auto", -1):
        hardware.devices = schema.read_machine("devices", hardware.accelerator)
    if OmegaConf.is_list(hardware.devices):
        hardware.devices = [_count("an index in hardware.devices", each, 0, MAX_DEVICES) for each in hardware.devices]
        if hardware.accelerator == "cpu" or not 0 < len(set(hardware.devices)) == len(hardware.devices):
            raise ConfigurationError(
                f"hardware.devices={hardware.devices} is not valid on {hardware.accelerator}. Pass a count or, "
                "on cuda, a list of different GPU indices."
            )
    else:
        _count("hardware.devices", hardware.devices, 1, MAX_DEVICES)
    _count("hardware.num_nodes", hardware.num_nodes, 1, MAX_DEVICES // count_devices(hardware))
    if hardware.backend not in (None, "gloo", "mpi", "ucc") + ("nccl",) * (hardware.accelerator != "cpu"):
        raise ConfigurationError(
            f"hardware.backend={hardware.backend} does not run on {hardware.accelerator}. Pass gloo, or null."
        )
    if config.strategy.name == "dpx_dp" and hardware.num_nodes > 1:
        raise ConfigurationError(
            f"strategy=dp runs on one node, and hardware.num_nodes={hardware.num_nodes}. Pass strategy=ddp."
        )


def from_other_groups(config: DictConfig) -> dict[str, object]:
    """The Trainer's arguments that the hardware and strategy groups decide."""
    hardware = {key: config.hardware[key] for key in ("accelerator", "devices", "num_nodes")}
    return {"strategy": config.strategy, **hardware}


def _check_trainer(config: DictConfig, types: dict[str, Any]) -> None:
    """Check the Trainer's arguments by their types. Lightning checks few of them, and takes any text for true."""
    decided = from_other_groups(config)
    for name, value in list(config.trainer.items()):
        key = f"trainer.{name}"
        if name not in (*types, "_target_"):
            raise ConfigurationError(f"{key} is no argument of Lightning's Trainer.{nearest(str(name), list(types))}")
        if name in decided and schema.as_number(value) != decided[name]:
            raise ConfigurationError(f"{key} differs from the hardware and strategy groups. Set it there.")
        allowed = set(get_args(types.get(name)) or [types.get(name)])
        if value is None and type(None) in allowed:
            continue
        allowed.discard(type(None))
        is_switch = allowed == {bool} or (name == "deterministic" and value != "warn")
        if allowed == {int}:
            config.trainer[name] = _count(key, value, *_BOUNDS.get(name, (0, _ENDLESS)))
        elif is_switch and not isinstance(value, bool):
            raise ConfigurationError(f"{key}={value!r} is not valid. Pass true or false, without quotes.")
        elif allowed == {int, float} and not (type(value) in allowed and value >= 0):
            raise ConfigurationError(f"{key}={value!r} is not valid. Pass a number of at least 0.")


def _check_top_level(config: DictConfig, written: object, trainer_arguments: list[str]) -> None:
    if config.seed is not None:
        config.seed = _count("seed", config.seed, 0, 2**32 - 1)
    if not OmegaConf.is_list(config.allow_changes):
        raise ConfigurationError(f"allow_changes={config.allow_changes} is not a list. Pass allow_changes=[KEY,KEY].")
    interpolations = " ".join(text for _, text in leaves(written) if isinstance(text, str) and "${" in text)
    referenced = set(re.findall(r"[\w-]+", interpolations))
    known = {name: name for name in (*_DEFAULTS, *_GROUPS)}
    nested = {name: f"trainer.{name}" for name in trainer_arguments}
    nested |= {each.name: f"hardware.{each.name}" for each in fields(schema.Hardware)}
    nested |= {str(name): f"{group}.{name}" for group in ("strategy", "data", "model") for name in config[group] or ()}
    candidates = {name: key for name, key in (nested | known).items() if name not in ("name", "namespace")}
    for name in sorted({str(each) for each in config} - known.keys() - referenced):
        if hint := nearest(name, candidates):
            raise ConfigurationError(f"Nothing reads the config's key {name!r}.{hint}")
        say(f"dpx: nothing in the config reads its key {name!r}", sys.stderr)


def check_machine(config: DictConfig) -> None:
    """Refuse a profile whose hardware is not here."""
    hardware, launch, profile = config.hardware, external_launch(), HydraConfig.get().runtime.choices.get("hardware")
    devices = count_devices(hardware)
    needed = devices if isinstance(hardware.devices, int) else max(hardware.devices) + 1
    if hardware.accelerator == "cpu":
        _count("on the CPU, hardware.devices", devices, 1, MAX_CPU_DEVICES)
    elif torch.cuda.device_count() < needed:
        raise ConfigurationError(
            f"hardware.devices={hardware.devices} needs {needed} GPUs, and {torch.cuda.device_count()} are "
            "visible here. Pass hardware=auto or hardware=cpu, or see what it would do with `dpx plan`."
        )
    if profile in ("slurm", "torchrun") and (launch is None or launch.launcher.lower() != profile):
        command = "srun" if profile == "slurm" else "torchrun"
        raise ConfigurationError(
            f"hardware={profile} needs a job that {command} has started. Use it, or pass hardware=auto."
        )
    tasks = devices if config.strategy.name == "dpx_ddp" else 1
    if launch and (launch.tasks_per_node, launch.nodes) != (tasks, hardware.num_nodes):
        raise ConfigurationError(
            f"{launch.launcher} started {launch.tasks_per_node} tasks on each of {launch.nodes} nodes, and the profile "
            f"with {config.strategy.name} needs {tasks} on each of {hardware.num_nodes}. Pass "
            f"hardware={launch.launcher.lower()} strategy=ddp, or start that many."
        )
