"""Split optimizer state over the ranks, with checkpoints in the ordinary, unsharded format."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import StateDict

from lightning_dpx.comm.group import SAVING
from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.errors import ConfigurationError


def is_sharded(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def shard(optimizer: Optimizer, schedulers: Iterable[Any]) -> Optimizer:
    """A ZeroRedundancyOptimizer in the place of ``optimizer``, with the same groups and schedulers."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow to import, and few runs need it.

    if is_sharded(optimizer):
        return optimizer
    accepted = inspect.signature(type(optimizer)).parameters
    if isinstance(optimizer, LBFGS) or next(iter(accepted), None) != "params":
        raise ConfigurationError(
            "shard_optimizer=True needs an optimizer that is built from `params` and updates each of them on its own, "
            f"and got {type(optimizer).__name__}. Leave shard_optimizer out."
        )
    if any(map(torch.nn.parameter.is_lazy, parameters_of(optimizer))):
        raise ConfigurationError(
            "shard_optimizer=True shares parameters out by their sizes, and the model has lazy layers, which have none "
            "yet. Run one batch through it in setup(), or leave shard_optimizer out."
        )
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    sharded = ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), **settings)
    sharded.defaults.update(optimizer.defaults)
    todo = list(schedulers)
    while todo:
        scheduler = todo.pop()
        todo += getattr(scheduler, "_schedulers", [])
        if scheduler.optimizer is optimizer:
            scheduler.optimizer = sharded
    return sharded


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def unsharded_state(sharded: Any, group: ProcessGroup) -> StateDict:
    """The state of all shards on rank 0, and nothing on the others."""
    own = {index: sharded.optim.state[p] for index, p in enumerate(parameters_of(sharded)) if p in sharded.optim.state}
    shards = group.gather_to_first(SAVING, apply_to_collection(own, torch.Tensor, torch.Tensor.cpu))
    if not shards:
        return {}
    state = dict(sorted(item for each in shards for item in each.items()))
    return {**Optimizer.state_dict(sharded), "state": state}


def load_unsharded_state(sharded: Any, saved: StateDict) -> None:
    """Keep this rank's part. The optimizer's own ``load_state_dict`` would hold on to a second copy."""
    index_of = {parameter: index for index, parameter in enumerate(parameters_of(sharded))}
    groups = []
    for group, local, loaded in zip(
        sharded.param_groups, sharded.optim.param_groups, saved["param_groups"], strict=True
    ):
        group.update({key: value for key, value in loaded.items() if key != "params"})
        groups.append({**loaded, "params": [index_of[parameter] for parameter in local["params"]]})
    own = {index: saved["state"][index] for group in groups for index in group["params"] if index in saved["state"]}
    sharded.optim.load_state_dict({"state": own, "param_groups": groups})
