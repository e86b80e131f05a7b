"""Take over a model that its own ``configure_model`` has given to ``fully_shard``, with the same units and shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.fsdp.rows import Shard
from lightning_dpx.fsdp.tensor import make_sharded
from lightning_dpx.fsdp.torchs import configured_units, remove_fsdp
from lightning_dpx.patching import attributes_set

# In a later Trainer call, configure_model usually returns at once.
_unit_of: WeakKeyDictionary[nn.Module, object] = WeakKeyDictionary()


class _NoDrawsOnShards(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if DTensor in types and torch.Tag.nondeterministic_seeded in func.tags:
            raise ConfigurationError(
                f"configure_model draws a sharded weight with {func.overloadpacket.__name__}, whose values depend on "
                "the device count. Initialize the weights before fully_shard, or leave them on the meta device."
            )
        return func(*args, **kwargs or {})


@contextmanager
def taking_over(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Call ``configure_model`` in here."""
    names = ("data_parallel", "tensor_parallel")  # Of `self.device_mesh` under Lightning's ModelParallelStrategy.
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(), 1), mesh_dim_names=names)
    with attributes_set(model, {"_device_mesh": mesh}), _NoDrawsOnShards():
        yield
    configured = configured_units(model)
    if settings := [name for unit in configured for name in unit.settings]:
        raise ConfigurationError(
            f"configure_model calls fully_shard with {settings[0]}, which dpx_fsdp does not support. Leave it out. For "
            'mixed precision, pass Trainer(precision="bf16-mixed").'
        )
    _unit_of.update({layer: mark for unit in configured for mark in [object()] for layer in unit.modules})
    remove_fsdp(model)
    replaced: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if isinstance(parameter, DTensor):
                if parameter not in replaced:
                    replaced[parameter] = _as_ours(parameter)
                module._parameters[name] = replaced[parameter]


def configured_before(model: nn.Module) -> list[list[nn.Module]]:
    """The modules of each call of ``fully_shard``."""
    units: dict[object, list[nn.Module]] = {}
    for layer in filter(_unit_of.__contains__, model.modules()):
        units.setdefault(_unit_of[layer], []).append(layer)
    return list(units.values())


def _as_ours(given: DTensor) -> nn.Parameter:
    rows = given.to_local().detach()
    if given.is_meta or given.device_mesh.size() == 1:
        return nn.Parameter(rows.new_empty(given.shape) if given.is_meta else rows, given.requires_grad)
    parameter = nn.Parameter(rows.new_empty(0), given.requires_grad)
    make_sharded(parameter, Shard(rows.reshape(-1, *given.shape[1:]), given.shape))
    return parameter
