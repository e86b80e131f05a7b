"""Give lazy layers, which take their shapes from their first input, the same weights on every device."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_dpx.patching import Patches
from lightning_dpx.seeding import derive_seed, seed_device

building = threading.Lock()  # The threads of dpx_dp may reach a layer together.


def is_unbuilt(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.lazy.LazyModuleMixin) and "_initialize_hook" in vars(layer)


def build_hook_id(layer: Any) -> int:
    return int(layer._initialize_hook.id)


def seed_lazy_layers(module: nn.Module, seed: int, device: torch.device, patches: Patches) -> None:
    """Give each unbuilt layer a seed of its own."""
    layers = {name: layer for name, layer in module.named_modules() if is_unbuilt(layer)}
    for name, layer in layers.items():
        key = build_hook_id(layer)
        torchs = layer._forward_pre_hooks[key]
        layer._forward_pre_hooks[key] = partial(_build, torchs, derive_seed(seed, "lazy", name), device)
        patches.callback(_put_back, layer, key, torchs)


def _build(
    torchs: Callable[..., None], seed: int, device: torch.device, layer: nn.Module, args: object, kwargs: object = None
) -> None:
    gpus = [device] if device.type in ("cuda", "mps") else []
    with building, torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
        if is_unbuilt(layer):
            torch.default_generator.manual_seed(seed)
            seed_device(seed, device)
            torchs(layer, args, kwargs)


def _put_back(layer: nn.Module, key: int, torchs: Callable[..., None]) -> None:
    if is_unbuilt(layer):
        layer._forward_pre_hooks[key] = torchs
