"""Give a model that was built on the meta device its first weights, the same on any number of devices.

Each layer draws on the CPU, from a seed that follows its name. A sharded weight keeps its rows of the same draw.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

from lightning_dpx.comm.group import Group
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.seeding import derive_seed, host_states, seed_host, set_host_states
from lightning_dpx.shards import become, own_part

_METHODS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
_UNSET_BYTE = 0xA5  # Of integers and booleans. Other numbers are NaN until something sets them.


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def allocate_in_full(tensor: Tensor) -> None:
    values = torch.empty_like(tensor, device="cpu", requires_grad=False)
    become(tensor, nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values)


def initialize(model: nn.Module, seed: int, allocate: Callable[[Tensor], None] = allocate_in_full) -> dict[str, Tensor]:
    """Allocate and initialize the tensors that are on the meta device. Returns them by name, for ``require_set``."""
    fresh = {name: tensor for name, tensor in _tensors(model).items() if tensor.is_meta}
    _refuse_meta_metrics(model)
    if not fresh:
        return {}
    due: dict[str, int] = {}  # Each one's version, once it has been written to as often as by the constructors.
    for name, tensor in fresh.items():
        writes = tensor._version
        allocate(tensor)
        vars(tensor).pop("_is_hf_initialized", None)  # transformers would pass it over.
        _unset(tensor)
        due[name] = tensor._version + writes
    is_fresh = set(fresh.values()).__contains__
    states = host_states()
    for name, layer, initializers in _layers(model, "", ()):
        tensors = _tensors(layer).values()
        if not any(map(is_fresh, tensors)):
            continue
        # A model may be only partly on the meta device, such as a new head on pretrained weights.
        kept = [(each, each.detach().clone()) for each in tensors if initializers and not is_fresh(each)]
        with torch.no_grad():
            seed_host(derive_seed(seed, "meta", name))
            for call in initializers:
                call(layer)
            for tensor, values in kept:
                tensor.copy_(values)
    set_host_states(states)
    for name, tensor in fresh.items():
        if tensor._version < due[name]:  # A constructor has an initialization of its own, which nothing has repeated.
            _unset(tensor)
    return {name: tensor for name, tensor in _tensors(model).items() if is_fresh(tensor)}


def _unset(tensor: Tensor) -> None:
    values = own_part(tensor).detach()
    values.fill_(torch.nan) if _can_be_nan(values) else values.unsqueeze(-1).view(torch.uint8).fill_(_UNSET_BYTE)


def _layers(
    module: Any, name: str, owners: tuple[Any, ...]
) -> Iterator[tuple[str, nn.Module, list[Callable[..., object]]]]:
    """Each layer with what initializes it, in the order of a constructor: a layer comes after its parts."""
    owners = (*owners, module) if callable(getattr(type(module), "_init_weights", None)) else owners
    for key, child in module.named_children():
        yield from _layers(child, f"{name}.{key}", owners)
    method = next((each for each in _METHODS if _initializes_itself(module, each)), None)
    initializers: list[Callable[..., object]] = [] if method is None else [lambda layer: getattr(layer, method)()]
    initializers += [owner._init_weights for owner in owners[-1:] if _takes_a_layer(owner._init_weights)]
    if hasattr(type(module), "reset_lora_parameters"):  # peft starts its second factor at zero.
        initializers.append(lambda layer: [layer.reset_lora_parameters(each, True) for each in layer.r])
    yield name, module, initializers


def _initializes_itself(module: nn.Module, name: str) -> bool:
    method = getattr(module, name) if hasattr(type(module), name) else None
    # transformers' `init_weights` only gives each layer to `_init_weights` once more.
    return callable(method) and not _takes_a_layer(method) and method.__module__ != "transformers.modeling_utils"


def _takes_a_layer(method: Callable[..., object]) -> bool:
    return any(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        for each in inspect.signature(method).parameters.values()
    )


def _refuse_meta_metrics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Metric) and any(getattr(each, "is_meta", False) for each in module._defaults.values()):
            raise ConfigurationError(
                f"The metric {name} was made on the meta device, which has dropped its initial state. Make it outside "
                'of `with torch.device("meta")`, or in setup().'
            )


def _can_be_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def require_set(fresh: Mapping[str, Tensor], group: Group) -> None:
    """Refuse tensors to which neither an initializer nor a checkpoint has given values. All ranks call this."""

    def is_unset(values: Tensor) -> bool:
        if _can_be_nan(values):
            return bool(values.isnan().any())
        return (
            bool((values.flatten().unsqueeze(-1).view(torch.uint8) == _UNSET_BYTE).all(-1).all()) and values.numel() > 0
        )

    if not fresh:
        return
    own = [name for name, tensor in fresh.items() if is_unset(own_part(tensor).detach())]
    if names := sorted(set().union(*group.exchange("checking the initialized weights", own))):
        raise ConfigurationError(
            f"{', '.join(names[:6])}{' and more' * (len(names) > 6)} came from the meta device, which drops the "
            "values that a constructor gives, and nothing has set them again. Move that code into a method "
            "reset_parameters() of the same module, or build the module on the CPU."
        )
