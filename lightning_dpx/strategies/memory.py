"""Estimate the memory that a device needs for weights, gradients and optimizer state, with and without sharding."""

import copy
import inspect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_dpx.fsdp.choosing import choose_units, wanted_units
from lightning_dpx.optim.sharding import parameters_of
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.plan import describe_bytes
from lightning_dpx.shards import is_shard
from lightning_dpx.sync.module_state import stored_values

_UNITS_IN_FULL = 2  # At once: the one in use, and the one on its way. In training, so are their gradients.


class Memory(NamedTuple):
    """Bytes on one device, without activations. An unknown optimizer's state is left out of the totals."""

    model: int  # Unsharded, with its buffers.
    optimizer: int | None  # Unsharded.
    unsharded: int
    sharded: int
    units: int


def _bytes_of(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else (tensor if is_shard(tensor) else stored_values(tensor)).nbytes


def estimate(parallelism: Parallelism, optimizers: Sequence[Optimizer], *, trains: bool) -> Memory:
    module, devices = parallelism.module, parallelism.layout.devices
    option = parallelism.options.shard_units
    is_unknown = option == "configured" and not parallelism.configured_units  # On one device it need not be.
    given, sharded = wanted_units(module, "auto" if is_unknown else option, parallelism.configured_units)
    units = [sum(map(_bytes_of, unit.parameters)) for unit in choose_units(module, sharded, given) if unit.parameters]
    factors = [_state_factors(optimizer) for optimizer in optimizers]

    def state_of(tensors: Collection[Tensor]) -> int:
        return round(sum(own.get(each, 0) * _bytes_of(each) for own in factors if own for each in tensors))

    def total_of(tensors: Collection[Tensor]) -> int:
        return sum(_bytes_of(each) * (1 + (trains and each.requires_grad)) for each in tensors) + state_of(tensors)

    tensors = [*module.parameters(), *module.buffers()]
    unsharded = total_of(tensors)
    in_full = sum(sorted(units)[-_UNITS_IN_FULL:]) * (1 + trains) if devices > 1 else 0
    saved = total_of(sharded) * (devices - 1) // devices - in_full
    state = None if None in factors else state_of(tensors)
    return Memory(sum(map(_bytes_of, tensors)), state, unsharded, unsharded - saved, len(units))


def _state_factors(optimizer: Optimizer) -> dict[Tensor, float] | None:
    """The state's size over each parameter's, from one step on a small one. None for an optimizer that refuses that."""
    inner: Any = getattr(optimizer, "optim", optimizer)
    if not type(inner).__module__.startswith("torch.optim.") or any(map(is_lazy, parameters_of(optimizer))):
        return None
    accepted = inspect.signature(type(inner)).parameters.keys() - {"params", "fused", "capturable", "foreach"}
    factors: dict[Tensor, float] = {}
    for group in optimizer.param_groups:
        probe = nn.Parameter(torch.ones(32, 32, device="cpu"))
        probe.grad = torch.ones_like(probe)
        try:
            tried = type(inner)([probe], **copy.deepcopy({key: group[key] for key in accepted & group.keys()}))
            tried.step()
        except (TypeError, ValueError, RuntimeError):
            return None
        held = sum(value.numel() for value in tried.state[probe].values() if getattr(value, "ndim", 0))
        factors |= {parameter: held / probe.numel() for parameter in group["params"] if parameter.requires_grad}
    return factors


def capacity(accelerator: str, device: torch.device, devices_of_node: int) -> int | None:
    """The memory of one device. None if this machine has none of that kind, as in a plan for another."""
    if accelerator in ("cuda", "gpu", "auto") and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device.index or 0).total_memory)
    return psutil.virtual_memory().total // devices_of_node if accelerator in ("cpu", "auto") else None


def advice(needed: int, sharded: int, room: int | None, *, is_sharded: bool) -> list[str]:
    """A note for a model that will not fit."""
    if room is None or needed <= room:
        return []
    if is_sharded or sharded > room:
        remedy = "Use more devices" + ' and strategy="dpx_fsdp"' * (not is_sharded)
    else:
        remedy = f'With strategy="dpx_fsdp" it is {describe_bytes(sharded)}, and the run stays the same'
    return [
        f"The model will not fit: its weights, gradients and optimizer state take {describe_bytes(needed)} a device, "
        f"which has {describe_bytes(room)}. {remedy}."
    ]
